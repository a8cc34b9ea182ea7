"""The `vllm` command of the engine."""

import sys

from anycard_engine import refusal
from anycard_engine.launch import imports


def main() -> None:
    serves = sys.argv[1:2] == ["serve"] and not any(
        argument.startswith(("-h", "--help")) for argument in sys.argv
    )
    refusal.run_vllm(imports.for_one_engine if serves else None)
