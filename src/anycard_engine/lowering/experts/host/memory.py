"""Lays a module's tensors out in one block of memory, so that one copy moves them all."""

import mmap
import weakref
from contextlib import suppress

import torch
from torch import Tensor, nn
from vllm.utils import torch_utils
from vllm.v1.kv_offload.cpu import host_register

from anycard.checkpoint.weight_layout import round_up

ALIGNMENT = 256  # As a card's own allocator gives. Triton compiles for aligned pointers.


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    return dict([*module.named_parameters(), *module.named_buffers()])


def size_of(module: nn.Module) -> int:
    return sum(round_up(tensor.nbytes, ALIGNMENT) for tensor in tensors_of(module).values())


def views(module: nn.Module, block: Tensor) -> dict[str, Tensor]:
    """For each of the module's tensors, one of its shape and type in `block`, which is bytes."""
    found, start = {}, 0
    for name, like in tensors_of(module).items():
        found[name] = block[start : start + like.nbytes].view(like.dtype).view(like.shape)
        start += round_up(like.nbytes, ALIGNMENT)
    return found


def bind(module: nn.Module, block: Tensor) -> None:
    """Replaces the module's tensors with their `views`. No value is copied."""
    for name, view in views(module, block).items():
        path, _, leaf = name.rpartition(".")
        owner = module.get_submodule(path)
        is_parameter = isinstance(getattr(owner, leaf), nn.Parameter)
        setattr(owner, leaf, nn.Parameter(view, requires_grad=False) if is_parameter else view)


class HostBlock:
    """Zeros in the host's RAM. Torch's pinned allocator would round their size up to a power of two."""

    def __init__(self, size: int) -> None:
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        pages.madvise(mmap.MADV_DONTFORK)  # Linux copies pinned pages at once in a fork.
        with suppress(OSError):  # The kernel may have been built without huge pages.
            pages.madvise(mmap.MADV_HUGEPAGE)
        self.data = torch.frombuffer(pages, dtype=torch.uint8)

    def pin(self) -> None:
        """Lets the card copy it at the bus's speed. If the driver refuses, vLLM warns of it."""
        if not torch_utils.PIN_MEMORY:
            return
        if host_register.host_register(self.data.data_ptr(), len(self.data)):
            # At exit the driver may be gone already, and the pages go with the process.
            weakref.finalize(self, _unpin, self.data).atexit = False


def _unpin(data: Tensor) -> None:
    host_register.host_unregister(data.data_ptr())
