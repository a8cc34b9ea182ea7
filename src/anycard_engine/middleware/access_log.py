"""Keeps what clients send from filling the log, and keys out of it."""

import logging
import re
import time
from collections.abc import Sequence
from contextvars import ContextVar
from urllib.parse import unquote

from anycard.secrets import redaction

logger = logging.getLogger("vllm.anycard")
HAS_KEY = ContextVar("has_key", default=False)  # Whether the current request has the key.
LOGGERS = ("uvicorn.access", "uvicorn.error")  # The second has the lines about WebSockets.
OWN_MODULES = ("server", "on")  # uvicorn's lines about its start and stop come from these.
LONGEST_VALUE = 200
SHORTEST_KEY = 8  # A shorter one would be found in ordinary words.
WINDOW_S, MOST_LINES = 60, 120  # For requests without the key.
# `top`, Prometheus and Docker ask for these every few seconds.
POLLED = re.compile(r'"GET /(health|metrics|router/status) HTTP/[\d.]+" 200$')


class Filter(logging.Filter):
    def __init__(self, keys: Sequence[str]) -> None:
        super().__init__()
        self._keys = [key for key in keys if len(key) >= SHORTEST_KEY]
        self._window_end = 0.0
        self._lines = 0

    def filter(self, record: logging.LogRecord) -> bool:
        if record.module in OWN_MODULES:
            return True
        if POLLED.search(record.getMessage()):
            return False
        if not HAS_KEY.get() and not self._has_room():
            return False
        if isinstance(record.args, tuple):
            record.args = tuple(self._safe(a) if isinstance(a, str) else a for a in record.args)
        return True

    def _has_room(self) -> bool:
        if (now := time.monotonic()) >= self._window_end:
            self._window_end, self._lines = now + WINDOW_S, 0
        self._lines += 1
        if self._lines == MOST_LINES + 1:
            logger.warning("Many requests lack the key. The rest of this minute's are not logged.")
        return self._lines <= MOST_LINES

    def _safe(self, value: str) -> str:
        """The whole query string is dropped, since a client may give a key under any name."""
        text, mark, _ = value.partition("?")
        for key in self._keys:
            text = text.replace(key, redaction.SECRET)
            if key in unquote(text):
                text = redaction.SECRET
        # A secret that the cut would halve must still be recognized.
        text = redaction.without_secrets(text[: 4 * LONGEST_VALUE])
        return f"{text[:LONGEST_VALUE]}..." if len(text) > LONGEST_VALUE else text + mark


def install(keys: Sequence[str]) -> None:
    """A logger keeps its filters when uvicorn configures it."""
    ours = Filter(keys)
    for log in map(logging.getLogger, LOGGERS):
        log.filters = [*(other for other in log.filters if not isinstance(other, Filter)), ours]
