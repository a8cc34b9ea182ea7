"""The live screen. However it ends, the terminal is left as it was found."""

import os
import queue
import select
import signal
import sys
import termios
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rich.console import Console
from rich.live import Live

from anycard.serve import signals
from anycard.top import view
from anycard.top.watch import Snapshot, Watch

POLL_S = 0.1
QUIT = (b"q", b"Q", b"\x04")  # The last is Ctrl-D.
SUSPEND = b"\x1a"  # Ctrl-Z.
LOCAL_MODES, CONTROL_CHARACTERS = 3, 6  # Places in termios's list of attributes.
Updates = queue.SimpleQueue[Snapshot | Exception]


def run(watch: Watch, interval_s: float) -> None:
    """Servers are read in another thread, so that one that hangs does not hold up the keys."""
    updates: Updates = queue.SimpleQueue()
    threading.Thread(target=_read, args=(watch, interval_s, updates), daemon=True).start()
    with suppress(KeyboardInterrupt), signals.as_interrupt():
        while _show(updates) == SUSPEND:
            os.killpg(0, signal.SIGTSTP)


def _read(watch: Watch, interval_s: float, updates: Updates) -> None:
    try:
        while True:
            updates.put(watch.look())
            time.sleep(interval_s)
    except Exception as error:  # It is raised again once the terminal is restored.
        updates.put(error)


def _show(updates: Updates) -> bytes:
    """Draw until a key ends it, and return that key."""
    console = Console()
    snapshot: Snapshot | None = None
    drawn_size = None
    with _single_keys(), Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            while not updates.empty():
                if isinstance(update := updates.get(), Exception):
                    raise update
                snapshot, drawn_size = update, None
            if (size := console.size) != drawn_size:
                live.update(view.as_screen(snapshot, size.width, size.height), refresh=True)
                drawn_size = size
            if select.select([0], [], [], POLL_S)[0]:
                key = os.read(0, 1) or QUIT[0]  # Nothing comes from a terminal that has closed.
                if key in (*QUIT, SUSPEND):
                    return key


@contextmanager
def _single_keys() -> Iterator[None]:
    """Keys arrive without Enter and without an echo. Ctrl-Z comes to us too, to restore first."""
    before, ours = termios.tcgetattr(sys.stdin), termios.tcgetattr(sys.stdin)
    ours[LOCAL_MODES] &= ~(termios.ECHO | termios.ICANON)
    ours[CONTROL_CHARACTERS][termios.VMIN], ours[CONTROL_CHARACTERS][termios.VTIME] = 1, 0
    ours[CONTROL_CHARACTERS][termios.VSUSP] = b"\0"
    try:
        termios.tcsetattr(sys.stdin, termios.TCSANOW, ours)
        yield
    finally:
        with suppress(termios.error):  # The terminal may be gone.
            termios.tcsetattr(sys.stdin, termios.TCSANOW, before)
