"""Makes every way of being told to stop end in the same clean-up."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def caught() -> list[signal.Signals]:
    """Under nohup, SIGHUP is ignored and stays so."""
    return [s for s in STOPS if s != signal.SIGHUP or signal.getsignal(s) != signal.SIG_IGN]


@contextmanager
def handled(handler: Callable[..., object]) -> Iterator[None]:
    before = {stop: signal.signal(stop, handler) for stop in caught()}
    try:
        yield
    finally:
        for stop, previous in before.items():
            signal.signal(stop, previous)


@contextmanager
def as_interrupt() -> Iterator[None]:
    """`kill` and a closed terminal count as Ctrl-C."""
    with handled(signal.default_int_handler):
        yield


@contextmanager
def postponed() -> Iterator[None]:
    """For a step that must not be cut in half. Ctrl-C takes effect after it."""
    received: list[int] = []
    with handled(lambda number, _: received.append(number)):
        yield
    if received:
        raise KeyboardInterrupt
