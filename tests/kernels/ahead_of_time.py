"""Launches our kernels on a card that is absent, and prints what the compiler made of them.

Only the driver is a stand-in, so the tiles and the JIT's specializations are those of a real run.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from anycard.checkpoint.encodings import BLOCK, BLOCK_ENCODINGS, ENCODINGS
from anycard_engine.kernels import portable, triton_cards

FP16, BF16 = torch.float16, torch.bfloat16
ROWS, EXPERTS, CHOICES = 4096, 8, 2
# tokens, dtype, bits, group, zero points, columns, "linear", "experts" or "act-order", and the
# encoding, unless it is "int".
SOME = [
    (1, FP16, 4, 128, False, 4096, "linear"),
    (16, BF16, 4, 128, True, 4096, "linear"),
    (2048, FP16, 4, 32, True, 4096, "linear"),
    (1, BF16, 4, 16, False, 4096, "linear", "nvfp4"),
    (16, BF16, 8, 128, False, 4096, "linear", "fp8"),
    (2048, BF16, 4, 32, False, 2880, "experts", "mxfp4"),
]
MORE = [
    (1, BF16, 8, 32, True, 768, "experts"),
    (1, BF16, 4, 16, True, 2880, "act-order"),
    (1, BF16, 16, 4096, False, 4096, "experts"),
    (16, BF16, 8, 16, True, 4096, "linear"),
    (16, FP16, 8, 128, False, 4096, "experts"),
    (16, BF16, 4, 25, True, 1000, "linear"),
    (32, FP16, 4, 128, False, 14336, "linear"),
    (64, FP16, 4, 48, True, 2888, "linear"),
    (2048, BF16, 4, 128, True, 4096, "act-order"),
    (2048, FP16, 8, 48, True, 2888, "experts"),
    (2048, BF16, 8, 128, True, 4096, "linear"),
    (1, FP16, 8, 128, False, 4096, "linear", "fp8"),
    (1, BF16, 4, 32, False, 2880, "experts", "mxfp4"),
    (16, FP16, 4, 16, False, 4096, "experts", "nvfp4"),
    (32, BF16, 8, 32, False, 4096, "linear", "mxfp8"),
    (2048, FP16, 8, 4096, False, 4096, "linear", "fp8"),
    (2048, BF16, 4, 16, False, 4096, "linear", "nvfp4"),
]
ALL = [
    (tokens, dtype, bits, group, zeros, columns, kind)
    for tokens, dtype, bits, (group, columns, zeros), kind in itertools.product(
        (1, 16, 32, 64, 2048),
        (FP16, BF16),
        (4, 8),
        [
            (128, 4096, False),
            (128, 4096, True),
            (32, 2880, True),
            (16, 4096, True),
            (48, 2888, True),
            (25, 1000, True),
        ],
        ("linear", "experts"),
    )
    if kind == "linear" or tokens not in (32, 64)
]
FLOATS = [
    (tokens, dtype, bits, group, False, columns, kind, encoding)
    for tokens, dtype, (encoding, bits, group, columns), kind in itertools.product(
        (1, 16, 32, 64, 2048),
        (FP16, BF16),
        [
            ("fp8", 8, 128, 4096),
            ("fp8", 8, 2888, 2888),
            ("mxfp8", 8, 32, 4096),
            ("nvfp4", 4, 16, 4096),
            ("mxfp4", 4, 32, 2880),
        ],
        ("linear", "experts"),
    )
    if kind == "linear" or tokens not in (32, 64)
]
SOME_BLOCKS = [
    (1, BF16, 4, 256, False, 4096, "linear", "q4_k"),
    (1, FP16, 6, 256, False, 4096, "linear", "q6_k"),
    (1, BF16, 4, 256, False, 768, "experts", "iq4_xs"),
    (16, BF16, 6, 256, False, 4096, "linear", "q6_k"),
    (2048, FP16, 4, 256, False, 4096, "linear", "q4_k"),
]
# These are compiled as on an Arc, with no inline assembly. There is no compiler for Intel here.
PLAIN_BLOCKS = [
    (1, FP16, 4, 256, False, 4096, "linear", "iq4_xs"),
    (16, BF16, 5, 256, False, 4096, "linear", "q5_k"),
]
# Whole groups; an odd count of blocks, whose rows are not aligned; a rank's part of super-blocks.
BLOCKS = [
    (tokens, dtype, blocks.bits, group if blocks.sub_block else BLOCK, False, columns, kind, name)
    for name, blocks in BLOCK_ENCODINGS.items()
    for tokens, dtype, group, columns, kind in [
        *itertools.product((1, 16, 32, 64, 2048), [BF16], [256], [4096], ["linear"]),
        *itertools.product((1, 16), [FP16], [32], [2912], ["linear"]),
        *itertools.product((1, 16, 2048), [FP16], [64], [2880], ["experts"]),
    ]
]


def stand_in_for(card):
    """Returns the list to which each launch then adds its compiled kernel."""
    target = GPUTarget("hip", card, 32) if "gfx" in card else GPUTarget("cuda", int(card[3:]), 32)
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: target,
        utils=SimpleNamespace(get_device_properties=lambda _: {"multiprocessor_count": 96}),
    )
    triton.runtime.driver.set_active(driver)
    compiled, run = [], triton.JITFunction.run

    def compile_only(kernel, *arguments, warmup, **options):
        compiled.append(run(kernel, *arguments, warmup=True, **options))

    triton.JITFunction.run = compile_only
    return compiled


def launch(tokens, dtype, bits, group, has_zeros, columns, kind, encoding="int"):
    stack = () if kind == "linear" else (EXPERTS,)
    x = torch.empty(tokens, columns, dtype=dtype)
    words, scales = torch.empty(*stack, ROWS, columns, dtype=dtype), None
    groups, sub_scales = triton.cdiv(columns, group), None
    if bits < 16:
        words = torch.empty(*stack, ROWS, columns * bits // 32, dtype=torch.int32)
        scale_dtype = {8: torch.uint8, 16: dtype, 32: torch.float32}[ENCODINGS[encoding].scale_bits]
        scales = torch.empty(*stack, ROWS, groups, dtype=scale_dtype)
    if blocks := BLOCK_ENCODINGS.get(encoding):
        scales = torch.empty(*stack, ROWS, 2 * groups if blocks.has_mins else groups, dtype=FP16)
        if size := columns // BLOCK * blocks.sub_scale_bytes:
            sub_scales = torch.empty(*stack, ROWS, size, dtype=torch.int8)
    row_scales = torch.empty(*stack, ROWS, 1) if ENCODINGS[encoding].row_scale_bits else None
    zeros = torch.empty_like(scales, dtype=torch.uint8) if has_zeros else None
    if kind == "linear":
        portable.linear(x, words, scales, zeros, bits, group, encoding, row_scales, sub_scales)
        return
    gather = torch.empty(EXPERTS, columns, dtype=torch.int32) if kind == "act-order" else None
    pairs, slots, block = portable.route(torch.zeros(tokens, CHOICES), EXPERTS)
    out = x.new_empty(tokens * CHOICES, ROWS)
    arguments = out, x, words, scales, zeros, gather, pairs, slots.int(), bits, group, block
    portable.experts(*arguments, encoding, row_scales, sub_scales)


def spills(assembly):
    if "amdgcn" in assembly:
        return sum(map(int, re.findall(r"\.[sv]gpr_spill_count:\s*(\d+)", assembly["amdgcn"])))
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(assembly["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def describe(kernel):
    text = kernel.asm.get("amdgcn") or kernel.asm["ptx"]
    found = re.search(r"v_wmma|wgmma|tcgen05\.mma|mma\.sync", text)
    return {
        "kernel": kernel.name,
        "matrix_instruction": found and found[0],
        "spills": spills(kernel.asm),
        "shared_bytes": kernel.metadata.shared,
    }


if __name__ == "__main__":
    card, extent = sys.argv[1:]
    compiled = stand_in_for(card)
    variants = {"some": SOME, "more": SOME + MORE, "floats": FLOATS, "all": ALL + FLOATS}
    variants |= {"some-blocks": SOME_BLOCKS, "blocks": BLOCKS, "plain-blocks": PLAIN_BLOCKS}
    if extent == "plain-blocks":
        triton_cards.card = lambda _: triton_cards.TritonTarget(triton_cards.TILES["bmg"], 96)
    for variant in variants[extent]:
        compiled.clear()
        launch(*variant)
        for kernel in compiled:
            print(json.dumps({"variant": str(variant), **describe(kernel)}), flush=True)
