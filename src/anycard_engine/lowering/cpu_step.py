"""On a CPU, moves what lies between the quantized layers onto our kernels, and 16-bit matrices too.

A layer is changed only if it is exactly the one that we know. Any other keeps its own code.
"""

from collections.abc import Callable, Container
from functools import cache
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm, RMSNormGated
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)
from vllm.v1.attention.backend import AttentionType
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl

from anycard_engine import compat
from anycard_engine.kernels import packed

ROTARY = "apply_rotary_pos_emb"  # Each of Transformers' models has a function of this name.
Rotary = Callable[..., tuple[Tensor, Tensor]]


class Matmul:
    """A layer's `cpu_linear`, which vLLM calls with the layer's weight."""

    def __init__(self, matrix: packed.Matrix) -> None:
        self.matrix, self._linear = matrix, packed.Linear([matrix])

    def __call__(self, x: Tensor, _: Tensor, bias: Tensor | None) -> Tensor:
        return self._linear(x) if bias is None else self._linear(x).add_(bias)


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
            if layer.variance_size_override is None:
                _swap_norm(layer, offset=0.0)
        elif _runs_as(layer, GemmaRMSNorm):
            _swap_norm(layer, offset=1.0)
        elif _runs_as(layer, RMSNormGated):
            _swap_gated_norm(layer)
        elif _runs_as(layer, SiluAndMul):
            compat.choose_forward(layer, torch.ops.anycard_cpu.silu_and_mul.default)
        elif isinstance(layer, Attention):
            _swap_attention(layer)
        elif type(layer) is CPURouter:
            _swap_routing(layer)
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
        layer.cpu_linear = Matmul(matrix)


def _swap_norm(layer: Any, offset: float) -> None:
    """`offset` is added to each weight."""
    if layer.weight.dim() != 1:
        return
    ops, stock = torch.ops.anycard_cpu, compat.chosen_forward(layer)
    alone, added = ops.rms_norm.default, ops.add_rms_norm.default
    weight, width, epsilon = layer.weight.data, len(layer.weight), layer.variance_epsilon

    def forward(x: Tensor, residual: Tensor | None = None) -> Any:
        if x.dtype == weight.dtype and x.shape[-1] == width:
            if residual is None:
                return alone(x, weight, epsilon, offset)
            if (residual.dtype, residual.shape) == (x.dtype, x.shape):
                return added(x, residual, weight, epsilon, offset)
        return stock(x, residual)

    compat.choose_forward(layer, forward)


def _swap_gated_norm(layer: Any) -> None:
    is_usual = layer.norm_before_gate and layer.activation in ("silu", "swish")
    if layer.group_size is not None or not is_usual:
        return
    ours, stock = torch.ops.anycard_cpu.gated_rms_norm.default, compat.chosen_forward(layer)
    weight, epsilon = layer.weight.data, layer.eps

    def forward(x: Tensor, z: Tensor | None = None) -> Any:
        if z is not None and (z.dtype, z.shape, len(weight)) == (x.dtype, x.shape, x.shape[-1]):
            return ours(x, z, weight, epsilon)
        return stock(x, z)

    compat.choose_forward(layer, forward)


def _swap_attention(layer: Any) -> None:
    backend = layer.impl
    if type(backend) is not CPUAttentionBackendImpl or backend.attn_type != AttentionType.DECODER:
        return
    if backend.logits_soft_cap or backend.alibi_slopes is not None or backend.sinks is not None:
        return
    ours, stock = torch.ops.anycard_cpu.attention.default, backend.forward
    path = packed.chosen_path()

    def forward(
        layer: Any, query: Tensor, key: Any, value: Any, kv_cache: Tensor, step: Any, **rest: Any
    ) -> Any:
        output = rest["output"]
        # vLLM lays its cache out differently for AMX, and for heads or blocks of some sizes.
        is_ours = step is not None and layer.isa == "vec" and step.causal is True
        is_16_bit = query.itemsize == 2 and query.dtype == kv_cache.dtype == output.dtype
        if not (is_ours and is_16_bit and rest.get("output_scale") is None):
            return stock(layer, query, key, value, kv_cache, step, **rest)
        requests = step.query_start_loc, step.seq_lens, step.block_table
        ours(query, kv_cache, *requests, backend.scale, backend.sliding_window, output, path)
        return output

    vars(backend)["forward"] = forward


def _swap_routing(router: Any) -> None:
    is_custom = router.use_grouped_topk or router.custom_routing_function is not None
    if router.scoring_func == "softmax" and not is_custom:
        route = torch.ops.anycard_cpu.route.default
        settings = router.top_k, router.renormalize
        compat.choose_routing(router, lambda _x, logits, *_, **__: route(logits, *settings))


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
