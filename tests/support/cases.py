"""The checkpoints that we test: named ones, a pairwise cover, and seeded random ones."""

import itertools
import random
from dataclasses import replace

from support.checkpoints import Case
from support.packers import W8A8_LAYOUT, Layout

CARDS = ("bmg", "gfx1100", "gfx1201", "sm_86", "sm_100", "sm_120", "cpu")
CT = "compressed-tensors"
ASYMMETRIC, EIGHT = Layout(symmetric=False), Layout(bits=8)

# The rows of the table in docs/reference/formats.md.
NAMED = {
    "GPTQ 4-bit": Case("gptq"),
    "GPTQ 4-bit, 2 ranks split a group": Case("gptq", tp=2),
    "GPTQ v2 asymmetric, quantized head": Case("gptq-v2", layout=ASYMMETRIC, head=True),
    "GPTQ act-order, 2 ranks": Case("gptq", layout=Layout(act_order=True), tp=2),
    "GPTQ 3-bit, 2 pipeline stages": Case("gptq", layout=Layout(bits=3), pp=2),
    "GPTQ 8-bit": Case("gptq", layout=EIGHT),
    "GPTQ, groups of 16": Case("gptq", layout=Layout(group=16)),
    "GPTQ, v in 8 bits and up in 16": Case("gptq", overrides=(("v_proj", EIGHT), ("up_proj", None))),
    "GPTQ experts, 8 bits in one layer": Case("gptq", "moe", overrides=((r"layers\.1\.", EIGHT),)),
    "GPTQ experts, channel-wise": Case("gptq", "moe", Layout(group=-1)),
    "GPTQ experts, act-order, 2 ranks": Case("gptq", "moe", Layout(act_order=True), tp=2),
    "AWQ": Case("awq", layout=ASYMMETRIC),
    "AWQ experts": Case("awq", "moe", ASYMMETRIC),
    "AWQ experts, expert parallel": Case("awq", "moe", ASYMMETRIC, tp=2, expert_parallel=True),
    "compressed-tensors 4-bit experts": Case(CT, "moe"),
    "compressed-tensors, one expert in 8 bits": Case(CT, "moe", overrides=((r"experts\.0\.", EIGHT),)),
    "AutoRound MLA, down in 8 bits": Case("auto-round", "mla", overrides=(("down_proj", EIGHT),)),
    "AutoRound as AWQ": Case("auto-round-awq", layout=ASYMMETRIC),
    "sym_int4, 2 ranks": Case("sym_int4", tp=2),
    "sym_int4 experts": Case("sym_int4", "moe"),
}  # fmt: skip

W8A8 = {
    "experts": Case("w8a8", "moe", W8A8_LAYOUT),
    "static experts, 2 ranks": Case("w8a8-static", "moe", W8A8_LAYOUT, tp=2),
    "biases, up in 16 bits, 2 ranks": Case("w8a8", "dense", W8A8_LAYOUT, (("up_proj", None),), tp=2),
}  # fmt: skip

# More rows of that table.
FLOATS = {
    "FP8 by tensor": Case("fp8-tensor"),
    "FP8 by channel, experts": Case("ct-fp8", "moe"),
    "FP8 by block, experts": Case("fp8-block", "moe"),
    "FP8 by block, 2 ranks split a block": Case("fp8-block", tp=2),
    "FP8, weights only": Case("ct-fp8-a16"),
    "MXFP8": Case("ct-mxfp8"),
    "NVFP4 W4A4, modelopt experts": Case("modelopt-nvfp4", "moe"),
    "NVFP4 W4A16": Case("ct-nvfp4-a16"),
    "modelopt, FP8 attention, NVFP4 MLP and head": Case(
        "modelopt-nvfp4-a16", overrides=(("self_attn", "modelopt-fp8"),), head=True
    ),
    "MXFP4 W4A16, experts": Case("ct-mxfp4-a16", "moe"),
    "MXFP4 W4A4, Quark": Case("quark-mxfp4"),
    "MXFP4, gpt-oss": Case("gpt-oss", "gpt_oss"),
    "W4A8": Case("ct-w4a8"),
    "Quark INT4": Case("quark-int4"),
    "4-bit experts, stacked": Case("ct-stacked", "moe"),
}  # fmt: skip

# And its last rows. As in llama.cpp, a matrix of 384 or 352 columns cannot be a K-quant.
GGUF = {
    "GGUF Q4_K_M, 2 ranks split a block": Case(
        "gguf Q4_K", overrides=(("v_proj|lm_head", "Q6_K"), ("down_proj", "Q5_0")), tp=2
    ),
    "GGUF Q4_0 and Q8_0, experts": Case("gguf Q4_0", "moe", overrides=(("attn|lm_head", "Q8_0"),)),
    "GGUF Q3_K, IQ4 and IQ2, experts": Case(
        "gguf Q3_K", "moe", overrides=(("down", "IQ4_NL"), ("attn", "IQ4_XS"), ("up", "IQ2_XS"))
    ),
    "GGUF MXFP4 and Q8_0, gpt-oss": Case("gguf Q8_0", "gpt_oss", overrides=(("experts", "MXFP4"),)),
}  # fmt: skip

MIXTURES = {
    "none": None,
    "layer": r"layers\.1\.",
    "fused part": r"(k_proj|kv_a_proj_with_mqa|mlp\.up_proj)",
    "fused part in 16 bits": r"(v_proj|q_a_proj|mlp\.gate_proj)",
    "w2": "down_proj",
    "expert": r"experts\.[12]\.",
    "expert in 16 bits": r"experts\.3\.",
}
PARALLEL = {
    "one": {},
    "tp2": {"tp": 2},
    "tp4": {"tp": 4},
    "ep": {"tp": 2, "expert_parallel": True},
    "pp": {"pp": 2},
}
AXES = {
    "card": CARDS,
    "format": ("gptq", "gptq-v2", "awq", CT, "auto-round", "auto-round-awq", "sym_int4"),
    "model": ("dense", "moe", "mla"),
    "bits": (2, 3, 4, 8),
    "symmetric": (True, False),
    "group": (16, 32, 48, 64, 128, -1),
    "act_order": (False, True),
    "head": (False, True),
    "mixture": tuple(MIXTURES),
    "parallel": tuple(PARALLEL),
}


def exists(point):
    """Whether the format and the model can express these choices."""
    name, has_experts = point["format"], point["model"] != "dense"
    if not has_experts and ("expert" in point["mixture"] or point["parallel"] == "ep"):
        return False
    if point["act_order"] and (point["group"] == -1 or not name.startswith(("gptq", CT))):
        return False
    if name == "sym_int4":
        fixed = {"bits": 4, "symmetric": True, "group": 128, "head": False, "mixture": "none"}
        return fixed.items() <= point.items()
    if name == "awq" and point["symmetric"]:
        return False
    return "awq" not in name or point["bits"] in (4, 8)


def to_case(point):
    layout = Layout(point["bits"], point["group"], point["symmetric"], point["act_order"])
    other = replace(layout, bits=4 if layout.bits == 8 else 8)
    if point["mixture"] == "layer":
        other = replace(other, group=32 if layout.group != 32 else 128)
    rule = MIXTURES[point["mixture"]]
    overrides = ((rule, None if "16" in point["mixture"] else other),) if rule else ()
    options = PARALLEL[point["parallel"]]
    return Case(point["format"], point["model"], layout, overrides, point["head"], **options)


def _all_points():
    points = (dict(zip(AXES, values, strict=True)) for values in itertools.product(*AXES.values()))
    return list(filter(exists, points))


def _pairs(point):
    return set(itertools.combinations(point.items(), 2))


def generated(random_count):
    """(card, case): every pair of values that can occur together, then random points."""
    rng, points = random.Random(0), _all_points()
    rng.shuffle(points)
    holders = {}  # Some points that hold each pair.
    for point in points:
        for pair in itertools.combinations(point.items(), 2):
            if len(found := holders.setdefault(pair, [])) < 60:
                found.append(point)
    uncovered, chosen = set(holders), []
    for pair in sorted(holders, key=lambda pair: len(holders[pair])):
        if pair in uncovered:
            chosen.append(max(holders[pair], key=lambda point: len(_pairs(point) & uncovered)))
            uncovered -= _pairs(chosen[-1])
    return [(point["card"], to_case(point)) for point in chosen + points[:random_count]]


# Checkpoints at full size: the five publicly reported failures, then two more with towers.
FULL_SIZE = {
    "DeepSeek-R1-Distill-Qwen-14B": Case("sym_int4", tp=4),
    "DeepSeek-R1-Distill-Qwen-32B": Case("sym_int4", tp=4),
    "Qwen3-235B-A22B": Case("gptq", overrides=((r"layers\.[0-2]\.", EIGHT),), tp=8),
    "Qwen3-Coder-30B-A3B": Case(CT, layout=Layout(bits=8, group=32), tp=2),
    "DeepSeek-V3.1": Case("auto-round", overrides=((r"^(?!.*\.experts\.)", EIGHT),), tp=4),
    "Mistral-Small-3.1-24B": Case(CT),
    "Qwen3.5-27B": Case("gptq", tp=2),
    "Gemma-4-31B": Case("awq", layout=ASYMMETRIC, tp=2),
}
