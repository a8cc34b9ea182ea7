"""The smoke test, which checks that an OpenAI-style server gives sensible answers.

`discovery` finds the server's tasks, `runner` runs the `checks` for them, and `report` prints the
results. To add a check, add a function to checks.py. `deep` has the checks that --deep adds.
"""
