"""The vendors' compiled operators that a step calls, in plain torch.

Each takes the place of the compiled operator alone, so vLLM's Python around it runs as it would on
a card. Packed weights are read by the rehearsal's readers, which enforce each kernel's limits.
"""

import sys
import warnings
from collections import Counter
from functools import wraps

import torch

from rehearsal import layouts
from runner import attention, graphs

calls = Counter()
_libraries = []


def _counted(function):
    @wraps(function)
    def counting(*arguments, **options):
        calls[function.__name__] += 1
        return function(*arguments, **options)

    return graphs.one_kernel(counting)


def _bits(type_id):
    from vllm.scalar_type import ScalarType

    return ScalarType.from_id(type_id).size_bits


def _linear(x, weights, bias):
    out = x.float() @ weights.T
    return (out if bias is None else out + bias).to(x.dtype)


def marlin_gemm(x, out, words, bias, scales, global_scale, zeros, _locks, type_id, m, n, k, *_):
    from vllm.model_executor.layers.quantization.utils.marlin_utils import get_scale_perms

    weights = layouts.marlin(words, scales, zeros, _bits(type_id))
    assert (x.shape, weights.shape) == ((m, k), (n, k)) and out is None and global_scale is None
    assert x.stride(1) == 1 and x.stride(0) % 8 == 0 and scales.dtype == x.dtype
    bias = None if bias is None else layouts.restored(bias, get_scale_perms()[1])
    return _linear(x, weights, bias)


def wvSplitK_int4_g(words, x, scales, zeros, bias, _units, group):
    assert x.is_contiguous() and scales.dtype == x.dtype
    return _linear(x, layouts.rdna_hybrid(words, scales, zeros, group), bias)


def vocab_parallel_embedding(out, ids, weight, start, stop, _padding, added_start, added_stop):
    """Tokens of another rank's share of the vocabulary get zeros."""
    assert added_start == added_stop
    is_own = (start <= ids) & (ids < stop)
    out.copy_(torch.where(is_own[:, None], weight[(ids - start) * is_own], 0))


def rms_norm(out, x, weight, epsilon):
    """The CPU's operator of this name ignores strides, which the GPUs' follow."""
    normed = torch.nn.functional.rms_norm(x.float(), x.shape[-1:], eps=epsilon)
    out.copy_(normed if weight is None else normed * weight)


def topk_softmax(weights, ids, _rows, logits, renormalize, bias=None, is_padding=None):
    assert bias is None
    best = logits.float().softmax(1).topk(ids.shape[1])
    weights.copy_(best.values / best.values.sum(1, keepdim=True) if renormalize else best.values)
    ids.copy_(best.indices)
    if is_padding is not None:
        ids[is_padding] = -1


def moe_align_block_size(ids, experts, block, pairs, owners, used, expert_map=None, scatter=None):
    """Sorts the (token, choice) pairs by expert, and pads each expert's to whole blocks."""
    assert scatter is None
    ids = ids.flatten()
    if expert_map is not None:
        ids = torch.where(ids < 0, -1, expert_map[ids])
    pairs.fill_(len(ids))
    owners.fill_(-1)
    end = 0
    for expert in range(experts):
        own = (ids == expert).nonzero()[:, 0]
        start, end = end, end + -(-len(own) // block) * block
        pairs[start : start + len(own)] = own
        owners[start // block : end // block] = expert
    used.fill_(end)


def moe_sum(parts, out, ids=None, expert_map=None):
    if ids is not None and expert_map is not None:
        is_local = (ids >= 0) & (expert_map[ids] >= 0)
        parts = torch.where(is_local[..., None], parts, 0)
    out.copy_(parts.float().sum(1))


def _pairs_by_expert(pairs, owners, used, block, count):
    pairs = pairs[: used.item()].long()
    owners = owners.repeat_interleave(block)[: len(pairs)]
    for expert in set(owners.tolist()) - {-1}:
        yield expert, pairs[(owners == expert) & (pairs < count)]


def moe_wna16_marlin_gemm(
    x, out, words, bias, scales, global_scale, zeros, _locks,
    pairs, owners, used, shares, block, top_k, is_weighted, type_id, m, n, k, *_,
):  # fmt: skip
    assert (x.shape, out.shape) == ((m, k), (m * top_k, n)) and scales.dtype == x.dtype
    assert bias is None and global_scale is None
    for expert, own in _pairs_by_expert(pairs, owners, used, block, m * top_k):
        own_zeros = None if zeros is None or not zeros.numel() else zeros[expert]
        weights = layouts.marlin(words[expert], scales[expert], own_zeros, _bits(type_id))
        rows = x[own // top_k].float() @ weights.T
        out[own] = (rows * shares.flatten()[own, None] if is_weighted else rows).to(out.dtype)
    return out


def moe_gptq_gemm_rdna3(
    x, out, words, scales, zeros, shares, pairs, owners, used, top_k, block, is_weighted, summed
):
    """It adds to `out`. With `summed`, each row of that takes so many pairs."""
    assert scales.dtype == x.dtype
    for expert, own in _pairs_by_expert(pairs, owners, used, block, len(x) * top_k):
        weights = layouts.rdna3(words[expert], scales[expert], zeros[expert])
        rows = x[own // top_k].float() @ weights.T
        rows = rows * shares[own, None] if is_weighted else rows
        out.index_add_(0, own // max(summed, 1), rows.to(out.dtype))


class XpuFusedMoe:
    """Intel's experts, which vLLM builds with the weights and then calls with each step's tokens."""

    def __init__(self, w13, w13_scales, w2, w2_scales, activation, expert_map, **rest):
        assert activation == "silu" and rest["w13_bias"] is None and rest["w2_bias"] is None
        self._matrices = (w13, w13_scales), (w2, w2_scales)
        self._expert_map = expert_map

    def prepack_weights(self):
        """Its private layout is not known, so the weights stay as vLLM handed them over."""

    @graphs.one_kernel
    def apply(self, output, hidden_states, topk_weights, topk_ids, a1q_scale):
        calls["XpuFusedMoe"] += 1
        assert self._expert_map is None or (topk_ids >= 0).all(), "it would read outside the map"
        ids = topk_ids if self._expert_map is None else self._expert_map[topk_ids]
        total = torch.zeros(output.shape, dtype=torch.float32)
        for expert in set(ids.flatten().tolist()) - {-1}:
            gate_up, down = (
                layouts.bytewise(data[expert], scales[expert], None, 4)
                for data, scales in self._matrices
            )
            gate, up = (hidden_states.float() @ gate_up.T).chunk(2, 1)
            share = (topk_weights * (ids == expert)).sum(1, keepdim=True)
            total += share * ((torch.nn.functional.silu(gate) * up) @ down.T)
        output.copy_(total)


ROUTING = (topk_softmax, moe_align_block_size, moe_sum)
CACHE = (
    attention.reshape_and_cache_flash,
    attention.concat_and_cache_mla,
    attention.gather_and_maybe_dequant_cache,
)
OPERATORS = {
    "cuda": {
        "_C": [marlin_gemm, vocab_parallel_embedding, attention.merge_attn_states],
        "_moe_C": [*ROUTING, moe_wna16_marlin_gemm],
        "_C_cache_ops": CACHE,
    },
    "rocm": {"_moe_C": ROUTING, "_rocm_C": [wvSplitK_int4_g, moe_gptq_gemm_rdna3]},
    "xpu": {"_moe_C": ROUTING, "_C_cache_ops": CACHE},
}
# These the rehearsal defines, on the cards that have them.
REHEARSED = {"_rocm_C": "gptq_gemm_rdna3", "_xpu_C": "int4_gemm_w4a16"}
# vLLM has imported these by name before a job starts, so they are replaced wherever they are held.
IMPORTED = {
    "flash_attn_varlen_func": _counted(attention.flash_attn_varlen_func),
    "XpuFusedMoe": XpuFusedMoe,
}


def install(vendor):
    for namespace, functions in OPERATORS[vendor].items():
        for function in functions:
            setattr(getattr(torch.ops, namespace), function.__name__, _counted(function))
    _override("_C", "rms_norm", lambda _keys, *arguments: rms_norm(*arguments))
    for namespace, name in REHEARSED.items():
        if hasattr(getattr(torch.ops, namespace), name):
            kernel = torch.library.get_kernel(f"{namespace}::{name}", "CPU")
            _override(namespace, name, kernel.call_boxed)
    for name, ours in IMPORTED.items():
        replace_everywhere(name, ours)


def _override(namespace, name, kernel):
    """These are called from compiled graphs, so they must stay operators that torch knows."""

    def counting(keys, *arguments):
        calls[name] += 1
        return kernel(keys, *arguments)

    _libraries.append(torch.library.Library(namespace, "IMPL"))
    with warnings.catch_warnings(action="ignore"):  # torch warns of any override.
        _libraries[-1].impl(name, counting, "CPU", with_keyset=True, allow_override=True)


def replace_everywhere(name, value):
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("vllm") and hasattr(module, name):
            setattr(module, name, value)
