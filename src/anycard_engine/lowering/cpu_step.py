"""On a CPU, moves 16-bit matrices, RMSNorm, SwiGLU and the rotary embedding onto our kernels.

A layer is changed only if it is exactly the one that we know. Any other keeps its own code.
"""

from collections.abc import Callable, Container
from functools import cache
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

from anycard_engine import compat
from anycard_engine.kernels import packed

ROTARY = "apply_rotary_pos_emb"  # Each of Transformers' models has a function of this name.
Rotary = Callable[..., tuple[Tensor, Tensor]]


def use_our_kernels(
    model: nn.Module, is_compiled: bool, borrowed: Container[nn.Module] = ()
) -> None:
    """If the model is compiled, only the head is changed, as the compiler fuses the rest itself.

    A drafter's `borrowed` layers are its target's, and stay as they are.
    """
    packed.library()
    for layer in model.modules():
        if layer in borrowed:
            continue
        if isinstance(layer, VocabParallelEmbedding):  # Some models use it as their head too.
            _swap_head(layer)
        elif is_compiled:
            continue
        elif _runs_as(layer, RMSNorm):
            _swap_norm(layer)
        elif _runs_as(layer, SiluAndMul):
            compat.choose_forward(layer, torch.ops.anycard_cpu.silu_and_mul.default)
        else:
            _swap_rotary(layer)


def replace_torchs_matmul(model: nn.Module) -> None:
    """Moves the 16-bit layers that vLLM has left to torch onto our kernel, and then the head too.

    That happens without AVX-512. Torch then takes as long for each token of a batch as for one
    token alone, so neither a batch nor a draft would save any time.
    """
    linears = [layer for layer in model.modules() if _is_left_to_torch(layer)]
    if not linears:
        return
    for layer in linears:
        _swap_matmul(layer)
    for layer in model.modules():
        if isinstance(layer, VocabParallelEmbedding):
            _swap_head(layer)


def _is_left_to_torch(layer: Any) -> bool:
    """Each of vLLM's own kernels for a CPU takes a copy of the weight, and empties the layer's."""
    is_plain = isinstance(vars(layer).get("quant_method"), UnquantizedLinearMethod)
    if not (is_plain and "cpu_linear" in vars(layer)):
        return False
    weight = layer.weight
    return bool(weight.dim() == 2 and weight.numel() and weight.itemsize == 2 and weight.is_cpu)


def _runs_as(layer: nn.Module, kind: Any) -> bool:
    """Whether the layer computes what `kind` does, and not some subclass's variant."""
    methods = ("forward_native", "forward_cpu")
    return all(getattr(type(layer), name, None) is getattr(kind, name) for name in methods)


def _swap_head(layer: Any) -> None:
    """Our kernel reads the weights where they lie, so a tied head needs no copy of its own."""
    if isinstance(layer.quant_method, UnquantizedEmbeddingMethod):
        _swap_matmul(layer)


def _swap_matmul(layer: Any) -> None:
    if matrix := packed.Matrix.plain(layer.weight.data):
        linear = packed.Linear([matrix])
        layer.cpu_linear = lambda x, _, bias: linear(x) if bias is None else linear(x).add_(bias)


def _swap_norm(layer: Any) -> None:
    if layer.variance_size_override is not None or layer.weight.dim() != 1:
        return
    ops, stock = torch.ops.anycard_cpu, compat.chosen_forward(layer)
    alone, added = ops.rms_norm.default, ops.add_rms_norm.default
    weight, width, epsilon = layer.weight.data, len(layer.weight), layer.variance_epsilon

    def forward(x: Tensor, residual: Tensor | None = None) -> Any:
        if x.dtype == weight.dtype and x.shape[-1] == width:
            if residual is None:
                return alone(x, weight, epsilon)
            if (residual.dtype, residual.shape) == (x.dtype, x.shape):
                return added(x, residual, weight, epsilon)
        return stock(x, residual)

    compat.choose_forward(layer, forward)


def _swap_rotary(layer: nn.Module) -> None:
    """Gives the layer a copy of its `forward` that calls ours, and leaves Transformers unchanged."""
    forward = getattr(layer.forward, "__func__", None)
    if not (isinstance(forward, FunctionType) and ROTARY in forward.__code__.co_names):
        return
    if ROTARY in forward.__globals__ and (ours := rotary_like(forward.__globals__[ROTARY])):
        names = forward.__globals__ | {ROTARY: ours}
        copy = FunctionType(
            forward.__code__, names, None, forward.__defaults__, forward.__closure__
        )
        copy.__kwdefaults__ = forward.__kwdefaults__
        vars(layer)["forward"] = MethodType(copy, layer)


@cache
def rotary_like(theirs: Rotary) -> Rotary | None:
    """Our function, if it agrees with `theirs` on random inputs. Some models rotate other pairs."""
    rotate = torch.ops.anycard_cpu.rotate.default

    def ours(*given: Any, **options: Any) -> tuple[Tensor, Tensor]:
        if len(given) == 4 and not options:
            q, k, cos, sin = given
            if _fits_our_kernel(q, cos) and _fits_our_kernel(k, sin):
                return rotate(q, cos, sin), rotate(k, cos, sin)
        return theirs(*given, **options)

    seeded = torch.Generator().manual_seed(0)
    shapes = (1, 4, 3, 32), (1, 2, 3, 32), (1, 3, 32), (1, 3, 32)
    probe = [torch.randn(shape, generator=seeded, dtype=torch.float32) for shape in shapes]
    try:
        torch.testing.assert_close(ours(*probe), theirs(*probe), atol=1e-5, rtol=0)
    except Exception:  # Any failure means that it is another function.
        return None
    return ours


def _fits_our_kernel(x: Tensor, angles: Tensor) -> bool:
    shape = x.shape
    fits = len(shape) == 4 and shape[0] == 1 and angles.shape == (1, *shape[2:])
    is_dense = x.stride(-1) == angles.stride(-1) == 1
    return fits and is_dense and shape[3] % 16 == 0 and x.dtype == angles.dtype
