"""Follows a start through its log until the server answers."""

import re
import sys
import time

from rich.console import Console
from rich.text import Text

from anycard.process import say
from anycard.serve.servers import running
from anycard.serve.servers.running import Server
from anycard.serve.supervisor.start_steps import step

POLL_S = 0.5
TAIL = 200
OUR_WARNING = re.compile(r"^anycard: (warning.*)$", re.MULTILINE)


def until_ready(server: Server, silence_s: float) -> str | None:
    """Wait until the server answers and return None, or return why it never will.

    We time out on silence in the log, not on total time: a healthy start can take an hour.
    """
    started = last_change = time.monotonic()
    log, reached, said = "", (-1, ""), set()
    with Console(stderr=True).status("") as status:
        while True:
            fault = server.fault()
            if not fault and running.answers(server.record):
                return None
            now = time.monotonic()
            if (latest := server.log(TAIL)) != log:
                log, last_change = latest, now
            if fault or now - last_change > silence_s:
                return fault or f"its log has been still for {silence_s:g} s (--wait)"
            if (current := step(log))[0] >= reached[0]:
                reached = current
            status.update(Text(f"{reached[1]} ({now - started:.0f} s)"))
            messages = OUR_WARNING.findall(log)
            if not sys.stderr.isatty():  # Without a terminal, the status line is not shown.
                messages.append(reached[1])
            for message in messages:
                if message not in said:
                    said.add(message)
                    say(message)
            time.sleep(POLL_S)
