"""`anycard completion [bash|zsh|fish]`"""

import argparse
import os
from pathlib import Path

from argcomplete.shell_integration import shellcode

SHELLS = ("bash", "zsh", "fish")
EPILOG = """Add a line to your shell's start-up file:

  ~/.bashrc                   eval "$(anycard completion bash)"
  ~/.zshrc, after compinit    eval "$(anycard completion zsh)"
  ~/.config/fish/config.fish  anycard completion fish | source"""


def main(parser: argparse.ArgumentParser, argv: list[str]) -> int:
    parser.epilog, parser.formatter_class = EPILOG, argparse.RawDescriptionHelpFormatter
    parser.add_argument(
        "shell",
        nargs="?",
        type=str.lower,
        choices=SHELLS,
        help="the shell to write the script for (default: $SHELL)",
    )
    shell = parser.parse_args(argv).shell or Path(os.environ.get("SHELL", "")).name
    if shell not in SHELLS:
        parser.error(f"name one of these shells: {', '.join(SHELLS)}")
    print(shellcode(["anycard"], shell=shell))
    return 0
