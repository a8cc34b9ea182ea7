"""What to run on some cards: a catalogue of releases, ranked by `check`'s verdicts."""
