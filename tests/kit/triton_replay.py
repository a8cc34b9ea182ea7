"""Compiles a rehearsal's Triton launches for sm_90, and prints each kernel's error or null."""

import importlib
import json
import pickle
import sys
from pathlib import Path

import torch
import triton

# The name `kernels` is taken by a package that transformers needs.
sys.path.append(str(Path(__file__).parents[1] / "kernels"))
import ahead_of_time


def launches(notes):
    for path in notes.glob("*.launches"):
        with path.open("rb") as file:
            while file.peek(1):
                yield pickle.load(file)


def solid(value):
    if isinstance(value, tuple) and value and value[0] == "tensor":
        return torch.empty(16, dtype=value[1])
    return value


def replay(notes):
    ahead_of_time.stand_in_for("sm_90")
    # vLLM uses Triton only if one of its drivers finds a card.
    triton.backends.backends["nvidia"].driver.is_active = staticmethod(lambda: True)
    errors, seen = {}, set()
    for (module, name), arguments, options in launches(notes):
        # Numbers change from step to step, and would compile most kernels several times.
        shape = module, name, *(value for value in options.values() if isinstance(value, bool))
        # Ours ran with the interpreter's huge tiles. tests/kernels compiles them with a card's.
        if shape in seen or module.startswith("anycard_engine."):
            continue
        seen.add(shape)
        try:
            kernel = getattr(importlib.import_module(module), name)
            while not isinstance(kernel, triton.JITFunction):
                kernel = kernel.fn
            kernel[(1,)](*map(solid, arguments), **{k: solid(v) for k, v in options.items()})
            errors.setdefault(name, None)
        except Exception as error:
            errors[name] = f"{type(error).__name__}: {error}"
    return errors


if __name__ == "__main__":
    print(json.dumps(replay(Path(sys.argv[1]))))
