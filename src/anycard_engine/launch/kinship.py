"""Linux's controls over who adopts a process, and what it gets when its parent dies."""

import ctypes
import os
import signal

from anycard.serve.supervisor.engine_process import PR_SET_PDEATHSIG

PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl  # Looked up now, since a forked child may not take locks.


def adopt_orphans(adopts: bool) -> None:
    """Whether a descendant whose parent has ended becomes our child, and not init's."""
    _prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(adopts))


def end_with(parent: int, number: signal.Signals) -> None:
    """Have the kernel signal this process when `parent` dies. It exits if that is too late."""
    _prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(number))
    if os.getppid() != parent:
        os._exit(1)
