"""Lets a CPU's EngineCore and workers be forked, so that they need no imports of their own.

patches/cpu-fork-the-engine.patch makes vLLM ask here. On a GPU, vLLM's own choice stands.
"""

import os
import signal
from multiprocessing.util import register_after_fork
from typing import Any

from anycard_engine.launch import descriptors, kinship, spare
from anycard_engine.refusal import MAIN_PID

METHOD = "VLLM_WORKER_MULTIPROC_METHOD"
_is_allowed = False
_config: Any = None  # The VllmConfig of the engine whose processes are forked.


def allow_forks() -> None:
    """To be called once a worker's modules are imported, and before vLLM fills in METHOD."""
    global _is_allowed
    # LLVM's OpenMP starts afresh in a child, and reads the child's binding. GNU's does neither.
    _is_allowed = os.environ.get(METHOD) != "spawn" and "libomp" in os.environ.get("LD_PRELOAD", "")
    register_after_fork(allow_forks, lambda _: _settle_child())


def start_method(vllm_config: Any) -> str:
    from vllm.config import CompilationMode

    global _config
    if vllm_config.model_config is None:
        return "spawn"
    _config, parallel = vllm_config, vllm_config.parallel_config
    # For these, vLLM sets variables that take effect only in a process that has yet to import it.
    needs_new_imports = (
        vllm_config.compilation_config.mode != CompilationMode.NONE
        or vllm_config.kv_transfer_config is not None
        or parallel.numa_bind
    )
    is_whisper = vllm_config.model_config.architecture == "WhisperForConditionalGeneration"
    if is_whisper:  # vLLM warns that it can hang in a forked worker.
        return "spawn"
    is_alone = parallel.data_parallel_size == 1 and parallel.nnodes == 1
    return "fork" if _is_allowed and is_alone and not needs_new_imports else "spawn"


def _settle_child() -> None:
    """Gives a forked child what a spawned one would have."""
    import torch

    if _config is None:  # This child is not an engine's.
        return
    signal.signal(signal.SIGUSR2, signal.SIG_DFL)
    descriptors.drop(descriptors.is_socket)  # The server's port must close with the server.
    is_engine_core = os.environ.get(MAIN_PID) == str(parent := os.getppid())
    if is_engine_core:  # Workers watch the EngineCore themselves.
        kinship.end_with(parent, signal.SIGKILL)
    has_workers = _config.parallel_config.distributed_executor_backend != "uni"
    if _config.model_config.quantization and not (is_engine_core and has_workers):
        spare.reserve()  # For the self-test.
    # vLLM has just set this, but MKL remembers the count from before the fork.
    if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        torch.set_num_threads(int(threads))
