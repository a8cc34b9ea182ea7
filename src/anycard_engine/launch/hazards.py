"""Reasons not to fork this process.

A child gets none of our threads, but every lock that they hold. A GPU's driver works only in the
process that opened it.
"""

import os
import re
import threading
from contextlib import suppress
from pathlib import Path

import psutil

# NVIDIA's, AMD's, any card's render node, and WSL's.
GPU_FILE = re.compile(r"/dev/(?:nvidia|kfd|dri/|dxg)\S*")


def of_a_parent() -> list[str]:
    """A parent must be as it was after its imports, with no thread and no card."""
    # A library that is ready for forks, such as OpenBLAS, ends its threads at the first one.
    if not (child := os.fork()):
        os._exit(0)
    os.waitpid(child, 0)
    found = [f"{file} is open" for file in gpu_files()[:1]]
    found += [f"{name} is initialized" for name in _initialized_runtimes()]
    if (threads := psutil.Process().num_threads()) > 1:
        found.append(f"{threads} threads are running")
    return found


def of_an_engine() -> list[str]:
    """An engine has ZeroMQ's threads by now, which share nothing with a child's own sockets."""
    others = [one.name for one in threading.enumerate() if one is not threading.main_thread()]
    # tqdm's monitor outlives a download, and sleeps while no bar is drawn.
    return [f"the thread {name} is running" for name in others if name != "tqdm_monitor"]


def gpu_files(process: Path = Path("/proc/self")) -> list[str]:
    """The device files that the process has open or mapped."""
    names = [(process / "maps").read_text(errors="replace")]
    for link in (process / "fd").iterdir():
        with suppress(OSError):  # The descriptor that listed the folder is closed by now.
            names.append(str(link.readlink()))
    return sorted(set(GPU_FILE.findall("\n".join(names))))


def _initialized_runtimes() -> list[str]:
    from vllm.utils.platform_utils import cuda_is_initialized, xpu_is_initialized

    states = {"CUDA or HIP": cuda_is_initialized(), "XPU": xpu_is_initialized()}
    return [name for name, is_initialized in states.items() if is_initialized]
