"""Tells from vLLM's log how far a start has come."""

import re

# The steps of a start, in order, with their log lines. A regex group captures the percentage.
STEPS = (
    ("starting the engine", r"non-default args|Initializing a V1 LLM engine"),
    (
        "loading the weights",
        r"Starting to load model|Loading model from scratch|Loading \w+ checkpoint shards: +(\d+)%",
    ),
    ("compiling and warming up", r"Loading weights took|Model loading took|Dynamo bytecode"),
    ("capturing graphs", r"Capturing \w+ graphs[^:\n]{0,80}: +(\d+)%"),
    ("starting the server", r"init engine \(profile|Starting vLLM (?:API )?server"),
)


def step(log: str) -> tuple[int, str]:
    """The furthest step that `log` shows, and its description."""
    for index, (name, pattern) in reversed(list(enumerate(STEPS))):
        if found := list(re.finditer(pattern, log)):
            return index, f"{name}: {found[-1][1]}%" if found[-1].lastindex else name
    return 0, STEPS[0][0]
