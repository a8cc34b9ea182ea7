"""Runs a command on a pseudo-terminal, and reads the screen as a person would see it."""

import contextlib
import fcntl
import os
import pty
import select
import signal
import struct
import subprocess
import termios
import time

import pyte

CTRL_C, CTRL_D, ENTER, UP, LEFT = "\x03", "\x04", "\r", "\x1b[A", "\x1b[D"


def pasted(text):
    return f"\x1b[200~{text}\x1b[201~"


class Terminal:
    def __init__(self, command, env, columns=100, rows=200, **popen):
        self._ours, self._theirs = pty.openpty()
        fcntl.ioctl(self._ours, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
        self._modes = termios.tcgetattr(self._theirs)
        self._screen = pyte.Screen(columns, rows)
        self._screen.write_process_input = self.type  # It answers where the cursor is.
        self._stream = pyte.ByteStream(self._screen)
        self.raw = b""
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self._theirs)
        env = {name: text for name, text in env.items() if name not in ("COLUMNS", "LINES")}
        self.process = subprocess.Popen(
            command,
            env=env | {"TERM": "xterm-256color", "NO_COLOR": ""},
            start_new_session=True,
            preexec_fn=_take_the_terminal,
            **streams | popen,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            if self.process.poll() is None:
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        os.close(self._ours)
        os.close(self._theirs)

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self._screen.display).rstrip()

    @property
    def is_restored(self):
        return termios.tcgetattr(self._theirs) == self._modes and not self._screen.cursor.hidden

    def type(self, keys):
        os.write(self._ours, keys.encode())

    def until(self, wanted, timeout=60):
        """Wait for a text to be on the screen, or for a function of the screen to be true."""
        is_there = wanted if callable(wanted) else lambda text: wanted in text
        deadline = time.monotonic() + timeout
        while not is_there(self.text):
            has_ended = self.process.poll() is not None
            assert self._read() or not has_ended, f"it ended without {wanted!r}:\n{self.text}"
            assert time.monotonic() < deadline, f"no {wanted!r}:\n{self.text}"
        return self.text

    def wait(self, timeout=60):
        deadline = time.monotonic() + timeout
        while self.process.poll() is None:
            self._read()
            assert time.monotonic() < deadline, f"it has not ended:\n{self.text}"
        while self._read():
            pass
        return self.process.returncode

    def _read(self):
        if not select.select([self._ours], [], [], 0.1)[0]:
            return False
        data = os.read(self._ours, 1 << 16)
        self.raw += data
        self._stream.feed(data)
        return True


class Chat(Terminal):
    PROMPT = ">>> Send a message (/? for help)"

    def ready(self, timeout=60):
        return self.until(lambda text: text.endswith(self.PROMPT), timeout)

    def send(self, keys, timeout=60):
        """Enter a message, and return what appears up to the next prompt, with the message."""
        before = self.ready(timeout).removesuffix(self.PROMPT)
        self.type(keys + ENTER)
        self.until(
            lambda text: text.endswith(self.PROMPT) and text != before + self.PROMPT, timeout
        )
        return self.text.removeprefix(before).removesuffix(self.PROMPT).strip()


def _take_the_terminal():
    fcntl.ioctl(2, termios.TIOCSCTTY, 0)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
