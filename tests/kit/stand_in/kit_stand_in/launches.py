"""Runs Triton's kernels in its interpreter, and notes each launch for its compiler to repeat."""

import importlib
import os
import pickle
import sys
from pathlib import Path

import torch
import triton.language as tl
from runner import interpreter
from triton.runtime.interpreter import InterpretedFunction

NOTES = Path(os.environ["KIT_NOTES"])
# A start on a card imports these too.
ONLY_ON_A_CARD = (
    "vllm.compilation.breakable_cudagraph",
    "vllm.compilation.cuda_graph",
    "vllm.distributed.device_communicators.cuda_communicator",
    "vllm.distributed.localization",
    "vllm.utils.extensible_tensor",
    "vllm.v1.kv_offload.cpu.host_register",
    "vllm.v1.worker.extensible_kv_cache",
)


def install():
    interpreter.install()
    # Triton 3.6's own conversion is an error from NumPy 2.4 on.
    tl.tensor.__index__ = lambda self: self.handle.data.item()
    run = InterpretedFunction.run

    def noted(kernel, *arguments, grid, warmup, **options):
        name = kernel.fn.__module__, kernel.fn.__name__
        launch = name, list(map(_hollow, arguments)), {k: _hollow(v) for k, v in options.items()}
        with (NOTES / f"{os.getpid()}.launches").open("ab") as file:
            file.write(pickle.dumps(launch))
        return run(kernel, *arguments, grid=grid, warmup=warmup, **options)

    InterpretedFunction.run = noted


def _hollow(value):
    """The compiler reads only a tensor's type."""
    return ("tensor", value.dtype) if isinstance(value, torch.Tensor) else value


def note_modules():
    for name in ONLY_ON_A_CARD:
        importlib.import_module(name)
    files = [
        module.__file__
        for name, module in list(sys.modules.items())
        if name.startswith(("vllm.", "anycard_engine.")) and vars(module).get("__file__")
    ]
    (NOTES / f"{os.getpid()}.modules").write_text("\n".join(files))
