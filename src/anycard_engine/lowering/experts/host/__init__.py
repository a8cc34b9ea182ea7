"""Experts in the host's RAM, for a model that is larger than its card: `--host-experts`."""
