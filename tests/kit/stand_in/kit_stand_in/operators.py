"""CPU kernels for the kit's compiled operators, under the schemas of the real libraries.

An operator that the kit does not compile gets none, so a run that calls one fails here as it would
on the card.
"""

import torch
import vllm._moe_C_stable_libtorch  # noqa: F401
from runner import vendor_ops
from vllm import ir

from kit import native
from rehearsal import layouts

LIBRARIES = {name: torch.library.Library(name, "IMPL") for name in ("_C", "_moe_C")}


def silu_and_mul(out, x):
    gate, up = x.float().chunk(2, -1)
    out.copy_(torch.nn.functional.silu(gate) * up)


def fused_add_rms_norm(x, residual, weight, epsilon):
    residual += x
    vendor_ops.rms_norm(x, residual, weight, epsilon)


def rotary_embedding(positions, query, key, head_size, cache, is_neox):
    """vLLM's own reference, in place, as the compiled operator is."""
    reference = ir.ops.rotary_embedding.impls["native"].impl_fn
    rotated = reference(positions, query, key, head_size, cache, is_neox)
    query.copy_(rotated[0])
    key.copy_(rotated[1])


def awq_marlin_repack(words, columns, rows, bits):
    return layouts.marlin_repack(layouts.from_awq(words).T, columns, rows, bits)


def install():
    written = {
        "silu_and_mul": silu_and_mul,
        "fused_add_rms_norm": fused_add_rms_norm,
        "rotary_embedding": rotary_embedding,
        "gptq_marlin_repack": layouts.marlin_repack,
        "awq_marlin_repack": awq_marlin_repack,
    }
    for extension, library in zip(native.EXTENSIONS, LIBRARIES.values(), strict=True):
        for name in extension.operators:
            if function := written.get(name) or getattr(vendor_ops, name, None):
                library.impl(name, function, "CPU")
