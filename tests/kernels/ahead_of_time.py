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
from anycard_engine.kernels import experts, portable, triton_cards
from anycard_engine.kernels.triton_launch import Weights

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
# Whole layers. Each model's experts, choices, hidden size, intermediate size and activation.
MODELS = {
    "Qwen3-30B-A3B": (128, 8, 2048, 768, experts.Activation()),
    "Mixtral": (8, 2, 4096, 14336, experts.Activation()),
    "Gemma 4": (128, 8, 2816, 704, experts.Activation("gelu_tanh")),
    "gpt-oss": (32, 4, 2880, 2880, experts.Activation("silu", 7.0, 1.702, 1.0)),
}
# The model, tokens, dtype, bits, group, zero points, the encoding, and whether it has every option:
# act-order, biases, padding and expert parallelism.
SOME_LAYERS = [
    ("Qwen3-30B-A3B", 1, FP16, 4, 128, True, "int", False),
    ("Qwen3-30B-A3B", 16, FP16, 4, 128, True, "int", False),
    ("Gemma 4", 1, BF16, 4, 32, False, "int", True),
]
LAYERS = [
    (model, tokens, dtype, bits, group, zeros, encoding, model == "gpt-oss")
    for (model, dtype), tokens, (bits, group, zeros, encoding) in itertools.product(
        zip(MODELS, (FP16, BF16, BF16, BF16), strict=True),
        (1, 4, 2048),
        [
            (4, 128, True, "int"),
            (4, 32, False, "int"),
            (8, 32, False, "int"),
            (8, 128, False, "fp8"),
            (4, 16, False, "nvfp4"),
            (4, 32, False, "mxfp4"),
            *((BLOCK_ENCODINGS[name].bits, 64, False, name) for name in ("q4_k", "q6_k", "iq4_xs")),
        ],
    )
    if tokens == 1 or (model, encoding) == ("Qwen3-30B-A3B", "int")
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


def empty_weights(shape, dtype, bits, group, has_zeros, encoding):
    *rows, columns = shape
    words, scales = torch.empty(shape, dtype=dtype), None
    groups, sub_scales = triton.cdiv(columns, group), None
    if bits < 16:
        words = torch.empty(*rows, columns * bits // 32, dtype=torch.int32)
        scale_dtype = {8: torch.uint8, 16: dtype, 32: torch.float32}[ENCODINGS[encoding].scale_bits]
        scales = torch.empty(*rows, groups, dtype=scale_dtype)
    if blocks := BLOCK_ENCODINGS.get(encoding):
        scales = torch.empty(*rows, 2 * groups if blocks.has_mins else groups, dtype=FP16)
        if size := columns // BLOCK * blocks.sub_scale_bytes:
            sub_scales = torch.empty(*rows, size, dtype=torch.int8)
    row_scales = torch.empty(*rows, 1) if ENCODINGS[encoding].row_scale_bits else None
    zeros = torch.empty_like(scales, dtype=torch.uint8) if has_zeros else None
    return Weights(words, scales, zeros, bits, group, encoding, row_scales, sub_scales)


def launch(tokens, dtype, bits, group, has_zeros, columns, kind, encoding="int"):
    stack = () if kind == "linear" else (EXPERTS,)
    x = torch.empty(tokens, columns, dtype=dtype)
    weights = empty_weights((*stack, ROWS, columns), dtype, bits, group, has_zeros, encoding)
    if kind == "linear":
        portable.linear(x, *weights)
        return
    gather = torch.empty(EXPERTS, columns, dtype=torch.int32) if kind == "act-order" else None
    pairs, slots, block = portable.route(torch.zeros(tokens, CHOICES, dtype=torch.int32), EXPERTS)
    out = x.new_empty(tokens * CHOICES, ROWS)
    routed = {"gather": gather, "pairs": pairs, "block_slots": slots.int(), "block": block}
    portable.experts(out, x, **weights._asdict(), **routed)


def launch_layer(model, tokens, dtype, bits, group, has_zeros, encoding, has_options):
    count, choices, hidden, inner, activation = MODELS[model]
    layout, places = (dtype, bits, group, has_zeros, encoding), torch.empty(count + 1).int()
    gather = torch.empty(count, hidden, dtype=torch.int32) if has_options else None
    padding = (group, 0) if has_options else (0, 0)
    gate = experts.Stack(empty_weights((count, inner, hidden), *layout), places, gather)
    down = empty_weights((count, hidden, inner + sum(padding)), *layout)
    layer = experts.Layer([gate], [gate], [experts.Stack(down, places, None, padding)], activation)
    x = torch.empty(tokens, hidden, dtype=dtype)
    if has_options:
        layer = layer._replace(expert_map=places, gate_up_biases=x, down_biases=x)
    shares = torch.empty(tokens, choices)
    experts.forward(layer, x, shares, shares.int())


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
    registers = re.search(r"\.vgpr_count:\s*(\d+)", text)  # Only Radeon's listing has it.
    return {
        "kernel": kernel.name,
        "registers": registers and int(registers[1]),
        "matrix_instruction": found and found[0],
        "spills": spills(kernel.asm),
        "shared_bytes": kernel.metadata.shared,
    }


if __name__ == "__main__":
    card, extent = sys.argv[1:]
    compiled = stand_in_for(card)
    variants = {"some": SOME, "more": SOME + MORE, "floats": FLOATS, "all": ALL + FLOATS}
    variants |= {"some-blocks": SOME_BLOCKS, "blocks": BLOCKS, "plain-blocks": PLAIN_BLOCKS}
    variants |= {"some-layers": SOME_LAYERS, "layers": LAYERS}
    if extent == "plain-blocks":
        triton_cards.card = lambda _: triton_cards.TritonTarget(triton_cards.TILES["bmg"], 96)
    for variant in variants[extent]:
        compiled.clear()
        (launch_layer if extent.endswith("layers") else launch)(*variant)
        for kernel in compiled:
            print(json.dumps({"variant": str(variant), **describe(kernel)}), flush=True)
