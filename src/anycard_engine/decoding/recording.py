"""One forward pass as a tape of operators, with all that Python read to choose them.

A pass may depend on its arguments and on vLLM's metadata for the step. Each tensor that it reads
from those becomes an input of the tape, and each other value a guard: the tape is replayed only
while the guards hold. kernels/cpu/tape.cpp has the tape itself.
"""

import copy
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from enum import Enum
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anycard_engine.kernels import packed

# These hand a tensor's memory to Python without a call that the tape could see.
ESCAPES = ("tolist", "numpy", "data_ptr", "untyped_storage", "__dlpack__")
# vLLM's attention reads only this one's address, and its length follows the context's.
VARYING = "scheduler_metadata"


class Step(NamedTuple):
    """Everything that differs from one pass to the next. The last two are by the layer's name."""

    arguments: Mapping[str, Any]
    attn_metadata: Mapping[str, Any]
    slot_mapping: Mapping[str, Tensor]


class Source(NamedTuple):
    part: int  # The position of a field in `Step`.
    key: str
    attribute: str | None = None

    def read(self, step: Step) -> Any:
        found = step[self.part].get(self.key)
        return getattr(found, self.attribute) if self.attribute else found


class Recording:
    def __init__(self) -> None:
        packed.library()
        self._tape = torch.classes.anycard_cpu.Tape()
        self._inputs: list[Source] = []
        self._guards: dict[Source, Any] = {}
        self.refusal = ""  # Why it cannot be replayed, if it cannot.

    def record(self, run: Callable[[Step], Any], step: Step) -> Any:
        """Returns what `run` does. The pass runs whole, even if it cannot be replayed."""
        output = None
        with ExitStack() as watching:
            for name in ESCAPES:
                watching.enter_context(self._refusing(name))
            self._tape.start()
            try:
                output = run(self._watched(step))
            finally:
                self.refusal = self._tape.stop(output if isinstance(output, Tensor) else None)
        return output

    def replay(self, step: Step) -> Tensor | None:
        """None if the tape does not suit this step, and then nothing has run."""
        for source, value in self._guards.items():
            now = source.read(step)
            if type(now) is not type(value) or now != value:
                return None
        inputs = [source.read(step) for source in self._inputs]
        if not all(isinstance(one, Tensor) for one in inputs):
            return None
        output: Tensor | None = self._tape.replay(inputs)
        return output

    def is_like(self, other: "Recording") -> bool:
        same_reads = (self._inputs, self._guards) == (other._inputs, other._guards)
        return same_reads and self._tape.describe() == other._tape.describe()

    def _watched(self, step: Step) -> Step:
        arguments = {key: self._take(Source(0, key), one) for key, one in step.arguments.items()}
        # The layers of one KV cache group share an object, which is watched once.
        metadata: dict[int, Any] = {}
        for name, one in step.attn_metadata.items():
            if id(one) not in metadata:
                metadata[id(one)] = self._spy(name, one)
        slots: dict[int, Tensor] = {}
        for name, one in step.slot_mapping.items():
            if id(one) not in slots:
                slots[id(one)] = self._take(Source(2, name), one)
        return Step(
            arguments,
            {name: metadata[id(one)] for name, one in step.attn_metadata.items()},
            {name: slots[id(one)] for name, one in step.slot_mapping.items()},
        )

    def _take(self, source: Source, value: Any) -> Any:
        if isinstance(value, Tensor):
            self._inputs.append(source)
            return self._tape.add_input(value, source.attribute == VARYING)
        if value is None or isinstance(value, int | float | str | Enum):
            self._guards[source] = value
        else:
            self._tape.refuse(
                f"it reads {source.attribute or source.key}, a {type(value).__name__}"
            )
        return value

    def _spy(self, layer: str, metadata: Any) -> Any:
        """A copy that notes each attribute as it is read, and passes for the original's class."""
        taken: dict[str, Any] = {}

        def read(spy: Any, name: str) -> Any:
            value = object.__getattribute__(spy, name)
            if name == "__class__" or isinstance(value, MethodType):
                return value
            if name not in taken:
                taken[name] = self._take(Source(1, layer, name), value)
            return taken[name]

        def write(spy: Any, name: str, value: Any) -> None:
            self._tape.refuse(f"it writes {name} into the step's metadata")
            taken[name] = value
            object.__setattr__(spy, name, value)

        members = {"__getattribute__": read, "__setattr__": write, "__slots__": ()}
        spy = copy.copy(metadata)
        object.__setattr__(spy, "__class__", type("Spy", (type(metadata),), members))
        return spy

    @contextmanager
    def _refusing(self, name: str) -> Iterator[None]:
        real, is_own = getattr(Tensor, name), name in vars(Tensor)
        thread = threading.get_ident()

        def noted(*given: Any, **options: Any) -> Any:
            if threading.get_ident() == thread:
                self._tape.refuse(f"it calls Tensor.{name}")
            return real(*given, **options)

        setattr(Tensor, name, noted)
        try:
            yield
        finally:
            if is_own:
                setattr(Tensor, name, real)
            else:
                delattr(Tensor, name)
