"""`python -m anycard_engine`: the `vllm` command, with refusals in one line."""

from anycard_engine.launch.command import main

main()
