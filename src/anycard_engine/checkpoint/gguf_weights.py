"""Reads a GGUF file's tensors as transformers has them. Most are views of the mapped file."""

import mmap
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from anycard.checkpoint.gguf.model import GgufModel
from anycard.checkpoint.gguf.origins import Constant, Origin, Slice, Stack
from anycard.checkpoint.gguf.rules import Swap
from anycard.checkpoint.headers import DOWNLOAD_AGAIN
from anycard.errors import AnycardError
from anycard_engine import compat
from anycard_engine.formats import ggml

# Without this flag, Linux refuses a private map of a file that is larger than the memory. Python
# has a name for it only from 3.13.
MAP_NORESERVE = 0x4000

Maps = Mapping[str, mmap.mmap]


def tensors(folder: Path, found: GgufModel) -> Iterator[tuple[str, Tensor]]:
    """A file stays mapped until the last view of it is dropped."""
    maps = {name: _mapped(folder / name) for name in found.header.files}
    for name, origin in found.origins.items():
        yield name, _read(origin, maps, name)


def _mapped(path: Path) -> mmap.mmap:
    """A private map, so that a loader which changes a tensor in place cannot change the file."""
    try:
        with path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | MAP_NORESERVE)
    except OSError as error:
        cause = f"cannot map {path.resolve()} into memory: {error.strerror}"
        raise AnycardError(cause, "Check its permissions and its disk.") from None


def _read(origin: Origin, maps: Maps, name: str) -> Tensor:
    dtype = compat.torch_dtype(origin.header.dtype)
    if isinstance(origin, Constant):
        values = torch.tensor(origin.values, dtype=dtype, device="cpu")
        return values.expand(origin.header.shape).contiguous()
    if isinstance(origin, Stack):
        stack = torch.empty(origin.header.shape, dtype=dtype, device="cpu")
        for expert, parts in zip(stack, origin.experts, strict=True):
            for place, part in enumerate(parts):
                expert[..., place :: len(parts)] = _read(part, maps, name).t()
        return stack
    return _slice(origin, maps, name).to(dtype).reshape(origin.header.shape)


def _slice(origin: Slice, maps: Maps, name: str) -> Tensor:
    stored, kind = origin.stored, origin.stored.type
    if len(maps[stored.file]) < stored.offset + stored.bytes:
        raise AnycardError(f"{stored.file} was cut short while it loaded", DOWNLOAD_AGAIN)
    data = torch.frombuffer(
        maps[stored.file], dtype=torch.uint8, count=stored.bytes, offset=stored.offset
    ).view(*stored.shape[:-1], -1)
    if origin.expert is not None:
        data = data[origin.expert]
    if not kind.is_quantized:
        data = data.view(compat.torch_dtype(kind.name))
    elif data.dim() == 1:  # A vector's blocks run across what we take as its rows.
        data = ggml.dequantize(data[None], kind, name)[0]
    data = _swapped(data[origin.rows.start : origin.rows.stop], origin.row_swap)
    if data.dtype == torch.uint8 and not origin.is_packed:
        data = ggml.dequantize(data, kind, name)
    if origin.column_swap:
        data = _swapped(data.T, origin.column_swap).T.contiguous()
    if origin.change == "subtract_one":
        return data.float() - 1
    if origin.change == "log_of_negative":
        return data.float().neg().log()
    return data


def _swapped(data: Tensor, swap: Swap | None) -> Tensor:
    if swap is None:
        return data
    tables = torch.unflatten(data[swap.start :], 0, (-1, swap.outer, swap.inner, swap.run))
    moved = tables.transpose(1, 2).flatten(0, 3)
    return torch.cat([data[: swap.start], moved]) if swap.start else moved
