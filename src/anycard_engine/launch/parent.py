"""`python -m anycard_engine.launch.parent SOCKET LAUNCHER`: imports vLLM, and forks on request.

After the imports it sends a JSON list of the reasons not to fork, and exits if there are any. Each
request then brings two descriptors: a channel, on which the new engine reads its arguments and
answers with its pid, and the engine's output.
"""

import json
import os
import signal
import socket
import sys
import tempfile
import time

from anycard_engine import refusal
from anycard_engine.launch import hazards, imports, kinship


def main() -> None:
    descriptor, launcher = map(int, sys.argv[1:])
    with socket.socket(fileno=descriptor) as control:
        try:
            imports.for_many_engines()
            found = hazards.of_a_parent()
        except Exception as error:  # An engine may not need what failed, or can say more about it.
            found = [f"an import failed with {type(error).__name__}"]
        control.send(json.dumps(found).encode())
        if found:
            return
        channel, output = _fork_on_request(control)
    _become_an_engine(channel, output, launcher)
    refusal.run_vllm()


def _fork_on_request(control: socket.socket) -> list[int]:
    """Returns only in a new engine, with the descriptors of its request.

    The engine is forked by way of a process that exits at once, so the launcher adopts it.
    """
    while descriptors := socket.recv_fds(control, 16, 2)[1]:
        if middle := os.fork():
            os.waitpid(middle, 0)
            for descriptor in descriptors:
                os.close(descriptor)
            continue
        middle = os.getpid()
        if os.fork():
            os._exit(0)
        while os.getppid() == middle:
            time.sleep(0.001)
        return descriptors
    os._exit(0)  # The launcher has gone.


def _become_an_engine(channel: int, output: int, launcher: int) -> None:
    from vllm.utils.system_utils import set_process_title

    kinship.end_with(launcher, signal.SIGTERM)
    os.setsid()
    with socket.socket(fileno=channel) as link, link.makefile("rb") as lines:
        request = json.loads(lines.readline())
        link.sendall(b"%d" % os.getpid())
    os.dup2(output, sys.stdout.fileno())
    os.dup2(output, sys.stderr.fileno())
    os.close(output)
    os.environ.update(request["env"])
    tempfile.tempdir = None  # It was worked out before TMPDIR was set.
    sys.argv[:] = ["vllm", *request["arguments"]]
    set_process_title("APIServer")  # Otherwise `ps` would show one more parent.


if __name__ == "__main__":
    main()
