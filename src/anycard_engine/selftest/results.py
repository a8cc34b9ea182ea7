"""The self-test's verdict on a kernel.

A measured output, right or wrong, is stored for later starts. Any other trial is run again.
"""

import hashlib
import json
import os
import shutil
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from pathlib import Path

from vllm import envs
from vllm.logger import init_logger

from anycard.cache import locked
from anycard_engine.selftest import fingerprint
from anycard_engine.selftest.client import WorkerProcess
from anycard_engine.selftest.trial import Outcome, Trial

logger = init_logger("vllm.anycard")
FAULTS = {"wrong": "gives wrong output", "failed": "does not run", "crashed": "crashes"}
# One bad result rules a kernel out for every layout, so that it crashes at most once a start.
faulty_kernels: set[str] = set()
_faults: dict[str, str] = {}


def passes(trial: Trial) -> bool:
    if os.environ.get("ANYCARD_KERNEL_CHECK") == "0":
        return True
    return trial.kernel not in faulty_kernels and _test_and_log(trial)


def fault_of(kernel: str) -> str:
    """The trial that ruled `kernel` out, and what went wrong in it."""
    return _faults.get(kernel, kernel)


def close() -> None:
    """Ends the subprocess, if one was started."""
    if _worker.cache_info().currsize:
        _worker().close()


def forget() -> None:
    """Deletes the stored results of every card."""
    shutil.rmtree(_root_folder(), ignore_errors=True)


@cache
def _test_and_log(trial: Trial) -> bool:
    try:
        outcome = _stored_or_new_outcome(trial)
    except OSError:  # The cache is read-only.
        outcome = _worker().attempt(trial)
    if outcome.bad:
        faulty_kernels.add(trial.kernel)
        _faults[trial.kernel] = f"{trial}: {outcome.detail.rstrip('.')}"
        logger.warning(
            "The kernel %s %s on this card (%s; %s), so the next best takes its place%s. "
            "`anycard verify` tries it again, and writes a report to send us.",
            *(trial.kernel, FAULTS[outcome.result], trial, outcome.detail),
            "" if outcome.is_lasting else " until the next start",
        )
    elif outcome.result == "unchecked":
        logger.warning("Not checked on this card: %s (%s).", trial, outcome.detail)
    else:
        logger.info_once("Checked on this card: %s (%s).", str(trial), outcome.detail)
    return not outcome.bad


def _stored_or_new_outcome(trial: Trial) -> Outcome:
    key = hashlib.sha256(f"{trial} {trial.stored.columns}".encode()).hexdigest()[:16]
    file = _results_folder() / f"{key}.json"
    with locked(file):  # Ranks on identical cards wait for the first one's result.
        with suppress(FileNotFoundError, ValueError, TypeError):
            if (stored := Outcome(**json.loads(file.read_bytes()))).is_lasting:
                return stored
        outcome = _worker().attempt(trial)
        if outcome.is_lasting:
            file.write_text(json.dumps(asdict(outcome)), encoding="utf-8")
        return outcome


def _root_folder() -> Path:
    return Path(envs.VLLM_CACHE_ROOT, "anycard-kernels")


@cache
def _results_folder() -> Path:
    return _root_folder() / fingerprint.fingerprint(fingerprint.device())


@cache
def _worker() -> WorkerProcess:
    return WorkerProcess(fingerprint.device())
