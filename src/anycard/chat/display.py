"""Prints an answer as it arrives: wrapped on a terminal, and as plain text anywhere else."""

import os
import re
import sys
from typing import TextIO

from rich.cells import cell_len
from rich.console import Console
from rich.status import Status

from anycard import terminal
from anycard.chat.client import Delta

DIM, NORMAL = "\x1b[2m", "\x1b[0m"
ERASE_REST = "\x1b[K"
TAB = 8
FENCE = "```"


class Display:
    """Stdout gets the answer. Reasoning is only for a person, so it needs a terminal."""

    def __init__(self) -> None:
        self._answer = _Writer(sys.stdout)
        watched = next((stream for stream in (sys.stdout, sys.stderr) if stream.isatty()), None)
        self._reasoning = _Writer(watched, style=DIM) if watched else None
        self._spinner: Status | None = None

    def wait(self) -> None:
        # In a pipeline, the spinner would draw over what the next command prints.
        if _is_capable(sys.stdout) and _is_capable(sys.stderr):
            self._spinner = Console(stderr=True).status("", spinner_style="dim")
            self._spinner.start()

    def show(self, delta: Delta) -> None:
        if delta.reasoning or delta.content:
            self._stop_waiting()
        if self._reasoning:
            self._reasoning.write(delta.reasoning)
            if delta.content.strip():
                self._reasoning.end("\n\n")
        self._answer.write(delta.content)

    def close(self) -> None:
        self._stop_waiting()
        for writer in filter(None, (self._reasoning, self._answer)):
            writer.end("\n")

    def _stop_waiting(self) -> None:
        if self._spinner:
            self._spinner.stop()
            self._spinner = None


class _Writer:
    """Writes one text, without blank lines around it."""

    def __init__(self, stream: TextIO, style: str = "") -> None:
        self._stream = stream
        is_capable = _is_capable(stream)
        self._style = style if is_capable and not os.environ.get("NO_COLOR") else ""
        self._wrapper = Wrapper() if is_capable else None
        self._has_begun = False
        self._held = ""  # Whitespace, which is written only if more text follows it.

    def write(self, text: str) -> None:
        text = self._held + terminal.inert(text)
        if not self._has_begun:
            text = re.sub(r"\A\s*\n|\A (?=\S)", "", text)
        shown = text.rstrip()
        self._held = text[len(shown) :]
        if not shown:
            return
        self._has_begun = True
        if self._wrapper:
            shown = self._wrapper.wrapped(
                shown, os.get_terminal_size(self._stream.fileno()).columns
            )
        self._stream.write(f"{self._style}{shown}{NORMAL}" if self._style else shown)
        self._stream.flush()

    def end(self, ending: str) -> None:
        if self._has_begun:
            self._has_begun, self._held = False, ""
            self._wrapper = self._wrapper and Wrapper()
            print(end=ending, file=self._stream, flush=True)


class Wrapper:
    """Breaks lines between words. A word is shown as it comes, and moved if it does not fit.

    Code in a fence is left to the terminal, so that it can be copied as it was written.
    """

    def __init__(self) -> None:
        self._column = 0
        self._word = ""
        self._line_start = ""  # The line's first characters, without its indentation.
        self._is_code = False

    def wrapped(self, text: str, width: int) -> str:
        return "".join(self._place(character, width) for character in text)

    def _place(self, character: str, width: int) -> str:
        if character == "\n":
            if self._line_start == FENCE:
                self._is_code = not self._is_code
            self._column, self._word, self._line_start = 0, "", ""
            return character
        self._line_start = (self._line_start + character).lstrip()[: len(FENCE)]
        cells = TAB - self._column % TAB if character == "\t" else cell_len(character)
        if cells > 1 or character.isspace():  # Chinese and Japanese may break anywhere.
            self._word = ""
        shown = character
        # The last column stays empty, since terminals differ in where the cursor is after it.
        if width and not self._is_code and self._column + cells >= width:
            moved = cell_len(self._word)
            if character.isspace():
                shown, self._column, cells = "\n", 0, 0
            elif 0 < moved < self._column:
                shown = f"\x1b[{moved}D{ERASE_REST}\n{self._word}{character}"
                self._column = moved
            elif not moved:
                shown, self._column = f"\n{character}", 0
        self._column += cells
        if width and self._column > width:  # The terminal has wrapped a word longer than a line.
            self._column -= width
        if cells <= 1 and not character.isspace():
            self._word += character
        return shown


def _is_capable(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"
