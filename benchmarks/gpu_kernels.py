"""Times our Triton kernels and the lowering on a GPU: PYTHONPATH=src:tests python <this file>."""

import argparse
import itertools
import statistics
import time
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from anycard.checkpoint.encodings import BLOCK, BLOCK_ENCODINGS, E2M1
from anycard.checkpoint.weight_layout import WeightLayout
from anycard.plan import card_kernels, gemm
from anycard_engine.formats.stored_matrix import StoredMatrix
from anycard_engine.kernels import blocks, portable
from anycard_engine.lowering import rewrite
from support import packers

ROTATED_BYTES = 1 << 29  # Many times any card's cache, so every call reads from memory.
READ_WORDS = 4096
REPLAYS = 7
WHOLE_ROW = 1 << 20  # A group that is longer than any row.


class Layout(NamedTuple):
    bits: int = 4
    group: int = 128
    zeros: bool = False
    dtype: torch.dtype = torch.float16
    encoding: str = "int"

    def __str__(self):
        dtype = "fp16" if self.dtype == torch.float16 else "bf16"
        kind = f"{self.bits}-bit" if self.encoding == "int" else self.encoding
        group = "by row" if self.group == WHOLE_ROW else f"g{self.group}"
        return f"{kind} {group}{' zeros' * self.zeros} {dtype}"

    def bind(self, kernel, *arguments, weights, **options):
        """A call of `kernel`, with `weights` after `arguments`."""
        options |= {"bits": self.bits, "group": self.group, "encoding": self.encoding}
        options |= {"row_scales": weights.row_scales, "sub_scales": weights.sub_scales}
        return partial(kernel, *arguments, *weights[:3], **options)


# Llama 3's, as [rows, columns].
LAYERS = {
    "8B qkv": (6144, 4096),
    "8B o": (4096, 4096),
    "8B gate_up": (28672, 4096),
    "8B down": (4096, 14336),
    "70B qkv": (10240, 8192),
    "70B o": (8192, 8192),
    "70B gate_up": (57344, 8192),
    "70B down": (8192, 28672),
}
OTHER_LAYOUTS = [
    Layout(4, 128, True, torch.bfloat16),
    Layout(4, 32, True),
    Layout(4, 16),
    Layout(8, 128),
    Layout(8, 128, True, torch.bfloat16),
]
FLOAT_LAYOUTS = [
    Layout(bits, group, False, torch.bfloat16, encoding)
    for encoding, bits, group in [
        ("fp8", 8, 128),
        ("fp8", 8, WHOLE_ROW),
        ("mxfp8", 8, 32),
        ("nvfp4", 4, 16),
        ("mxfp4", 4, 32),
    ]
]
GGUF_LAYOUTS = [
    Layout(BLOCK_ENCODINGS[encoding].bits, 256, False, torch.bfloat16, encoding)
    for encoding in ("q4_k", "q6_k", "iq4_xs")
]
COMPARED_LAYERS = ["8B qkv", "8B gate_up", "8B down", "70B down"]
# One projection: experts, choices, rows, columns.
MIXTURES = {"Qwen3-30B-A3B up": (128, 8, 768, 2048), "Mixtral up": (8, 2, 14336, 4096)}
# The format, its layout, and the card planned for.
LOWERINGS = [
    ("gptq", packers.Layout(4), "sm_120"),
    ("gptq", packers.Layout(4, act_order=True), "sm_120"),
    ("gptq", packers.Layout(3), "sm_120"),
    ("gptq", packers.Layout(8), "bmg"),
    ("awq", packers.Layout(4, symmetric=False), "sm_120"),
    ("compressed-tensors", packers.Layout(4), "sm_120"),
]


def microseconds(calls):
    """A call's time in the median replay of a graph that makes them all, one after another."""
    calls[0]()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for call in calls:
            call()
    graph.replay()
    times = []
    for _ in range(REPLAYS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1000 / len(calls))
    return statistics.median(times)


def copies(size):
    return max(2, ROTATED_BYTES // size)


def random_words(*shape):
    return torch.randint(-(1 << 31), 1 << 31, shape, dtype=torch.int32)


def random_weights(layout, *shape):
    groups = (*shape[:-1], triton.cdiv(shape[-1], layout.group))
    words = random_words(*shape[:-1], shape[-1] * layout.bits // 32)
    if layout.encoding in BLOCK_ENCODINGS:
        return random_blocks(BLOCK_ENCODINGS[layout.encoding], words, groups, shape[-1])
    if layout.encoding != "int":
        return random_floats(layout.encoding, words, groups)
    scales = torch.randn(groups, dtype=layout.dtype) / (64 << layout.bits)
    zeros = torch.randint(1 << layout.bits, groups, dtype=torch.uint8) if layout.zeros else None
    return rewrite.Buffers(words, scales, zeros)


def random_floats(encoding, words, groups):
    if encoding.endswith("fp8"):
        words &= ~0x01010101  # No NaN is left, since that has every bit of the mantissa.
    if encoding == "fp8":
        return rewrite.Buffers(words, (torch.rand(groups) + 1) * 1e-4, None)
    scales = torch.randint(115, 120, groups, dtype=torch.uint8)
    row_scales = (torch.rand(*groups[:-1], 1) + 1) * 1e-5 if encoding == "nvfp4" else None
    return rewrite.Buffers(words, scales, None, row_scales)


def random_blocks(kind, words, groups, columns):
    scales = torch.randn(*groups, 2 if kind.has_mins else 1, dtype=torch.float16) / 4096
    shape = (*groups[:-1], columns // BLOCK * kind.sub_scale_bytes)
    sub_scales = torch.randint(32, shape, dtype=torch.int8)
    return rewrite.Buffers(words, scales.flatten(-2), None, None, sub_scales)


def size_of(weights):
    return sum(part.nbytes for part in weights if part is not None)


def e4m3(codes):
    """On the host, so that the card needs no FP8."""
    return codes.byte().cpu().view(torch.float8_e4m3fn).double().to(codes.device)


def plain_weights(weights, layout):
    words, scales, zeros, row_scales, sub_scales = weights
    if kind := BLOCK_ENCODINGS.get(layout.encoding):
        return blocks.dequantize(words, scales, sub_scales, kind, layout.group).double()
    codes = (words[..., None] >> torch.arange(0, 32, layout.bits)) % (1 << layout.bits)
    codes = codes.view(*scales.shape, -1)
    if layout.encoding == "int":
        values = codes - (1 << (layout.bits - 1) if zeros is None else zeros[..., None])
    elif layout.bits == 8:
        values = e4m3(codes)
    else:
        values = torch.tensor([*E2M1, *(-value for value in E2M1)])[codes]
    if layout.encoding == "nvfp4":
        scales = e4m3(scales) * row_scales
    elif layout.encoding.startswith("mx"):
        scales = 2 ** (scales.double() - 127)
    return (values * scales[..., None].double()).flatten(1)


def check(got, x, weights, layout):
    """A time counts only if the result is right. The last rows stand for the rest."""
    right = x.double() @ plain_weights(weights.at(slice(-64, None)), layout).T
    if not (got[..., -64:] - right).norm() <= 0.01 * right.norm():
        raise SystemExit(f"wrong result for {layout}")


@triton.jit
def read_kernel(words, out, BLOCK: tl.constexpr):
    block = tl.load(words + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))
    tl.store(out + tl.program_id(0), tl.xor_sum(block, 0))


def time_to_read(size):
    """A kernel that only reads that many bytes."""
    count = size // 4 // READ_WORDS
    out = torch.empty(count, dtype=torch.int32)
    buffers = random_words(copies(size), count * READ_WORDS)
    return microseconds([partial(read_kernel[(count,)], one, out, READ_WORDS) for one in buffers])


def time_linear(tokens, shape, layout):
    """Microseconds, and the bytes of the weights."""
    x, first = torch.randn(tokens, shape[1], dtype=layout.dtype), random_weights(layout, *shape)
    check(layout.bind(portable.linear, x, weights=first)(), x, first, layout)
    count = copies(size_of(first)) if tokens <= 64 else 2
    rotated = [random_weights(layout, *shape) for _ in range(count)]
    calls = [layout.bind(portable.linear, x, weights=weights) for weights in rotated]
    return microseconds(calls), size_of(first)


def time_matmul(tokens, shape, dtype):
    x = torch.randn(tokens, shape[1], dtype=dtype)
    rotated = torch.randn(copies(2 * shape[0] * shape[1]), *shape, dtype=dtype) / 64
    return microseconds([partial(torch.nn.functional.linear, x, weights) for weights in rotated])


def time_experts(tokens, mixture, layout):
    """Microseconds for the product and for routing, and the bytes of the chosen experts."""
    experts, choices, *shape = mixture
    x = torch.randn(tokens, shape[1], dtype=layout.dtype)
    ids = torch.rand(tokens, experts).topk(choices).indices
    pairs, owners, block = portable.route(ids, experts)
    slots = torch.where(owners < experts, owners, -1).int()
    out = x.new_empty(ids.numel(), shape[0])
    size = size_of(random_weights(layout, *shape)) * len(ids.unique())
    rotated = [random_weights(layout, experts, *shape) for _ in range(min(copies(size), 32))]
    routed = {"gather": None, "pairs": pairs, "block_slots": slots, "block": block}
    calls = [layout.bind(portable.experts, out, x, weights=one, **routed) for one in rotated]
    took = microseconds(calls)
    check(out[-1], x[-1], rotated[-1].at(int(ids[-1, -1])), layout)
    return took, microseconds([partial(portable.route, ids, experts)] * 8), size


def time_lowering(name, layout, card, shape=(4096, 4096)):
    """Milliseconds from a checkpoint's tensors on the host, and the rewrites made."""
    with torch.device("cpu"):
        matrix = packers.Matrix.random(layout, *shape, np.random.default_rng(0))
        tensors = {key: part.contiguous() for key, part in packers.PACKERS[name](matrix).items()}
        rows = torch.arange(shape[0])
    stored = WeightLayout(
        *(name.removesuffix("-tensors"), *shape, layout.bits, layout.group, layout.symmetric),
        *(layout.act_order, "field" if name == "gptq" else "none"),
    )
    shard = gemm.Shard(shape[0], 0, shape[1])
    plan = next(gemm.candidates(stored, shard, card_kernels.card(card).linear, slack=0.1))
    buffers, times = rewrite.Buffers.allocate(plan, torch.float16), []
    for _ in range(REPLAYS):
        started = time.perf_counter()
        rewrite.write(buffers, StoredMatrix(name, stored, tensors), plan, rows)
        torch.cuda.synchronize()
        times.append((time.perf_counter() - started) * 1000)
    return stored, ", ".join(plan.rewrites(stored)) or "none", statistics.median(times)


def row(*cells):
    print("|", " | ".join(f"{c:.1f}" if isinstance(c, float) else str(c) for c in cells), "|")


def heading(*cells):
    print()
    row(*cells)
    print("|---" * len(cells) + "|")


def compare(layouts, limit):
    """Each layout's share of bandwidth, over that of integers in g128: of 8 bits, or else of 4."""
    timers = {name: partial(time_linear, shape=LAYERS[name]) for name in COMPARED_LAYERS}
    timers |= {name: partial(time_experts, mixture=mixture) for name, mixture in MIXTURES.items()}

    @cache
    def share(name, tokens, layout):
        took, *_, size = timers[name](tokens, layout=layout)
        return size / took / 1000 / limit

    heading("Layer", "Layout", "1 token", "Over integers", "16 tokens", "Over integers")
    for name, layout in itertools.product(timers, layouts):
        integers, cells = Layout(8 if layout.bits == 8 else 4, dtype=layout.dtype), []
        for tokens in (1, 16):
            ours = share(name, tokens, layout)
            cells += [f"{ours:.0%}", f"{ours / share(name, tokens, integers):.2f}"]
        row(name, layout, *cells)


def compare_prefill(layouts):
    heading("Layer", "Layout", "2048 tokens", "4-bit g128", "16-bit")
    for name, layout in itertools.product(("8B gate_up", "8B down"), layouts):
        shape, integers = LAYERS[name], Layout(dtype=layout.dtype)
        times = (time_linear(2048, shape, one)[0] for one in (layout, integers))
        row(name, layout, *times, time_matmul(2048, shape, layout.dtype))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    extent = parser.add_mutually_exclusive_group(required=True)
    extent.add_argument("--rated", type=float, help="the maker's GB/s; prints every table")
    extent.add_argument("--floats", action="store_true", help="only FP8 and FP4 beside integers")
    extent.add_argument("--gguf", action="store_true", help="only GGUF's types beside integers")
    options = parser.parse_args()
    rated = options.rated
    torch.manual_seed(0)
    torch.set_default_device("cuda")
    limit = (1 << 31) / time_to_read(1 << 31) / 1000
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
    print(f"Reading 2 GiB: {limit:.0f} GB/s. Times are in microseconds.")
    if not options.gguf:
        compare(FLOAT_LAYOUTS, limit)
    if not options.floats:
        compare(GGUF_LAYOUTS, limit)
        compare_prefill(GGUF_LAYOUTS)
    if rated is None:
        return

    cases = [(name, Layout()) for name in LAYERS]
    cases += [("8B gate_up", layout) for layout in OTHER_LAYOUTS]
    heading("Layer", "Layout", "1 token", "GB/s", "Of measured", "Of rated", "Read alone", "16-bit")
    for name, layout in cases:
        took, size = time_linear(1, LAYERS[name], layout)
        speed = size / took / 1000
        shares = round(speed), f"{speed / limit:.0%}", f"{speed / rated:.0%}"
        others = time_to_read(size), time_matmul(1, LAYERS[name], layout.dtype)
        row(name, layout, took, *shares, *others)

    batches = (16, 64, 2048)
    heading("Layer", "Layout", *(f"{tokens} tokens (16-bit)" for tokens in batches))
    for name, layout in cases:
        ours = (time_linear(tokens, LAYERS[name], layout)[0] for tokens in batches)
        plain = (time_matmul(tokens, LAYERS[name], layout.dtype) for tokens in batches)
        row(name, layout, *map("{:.1f} ({:.1f})".format, ours, plain))

    heading("Experts", "Tokens", "Product", "Of measured", "TFLOP/s", "Routing")
    for name, mixture in MIXTURES.items():
        for tokens in (1, 16, 2048):
            took, routing, size = time_experts(tokens, mixture, Layout())
            rate = 2 * tokens * np.prod(mixture[1:]) / took / 1e6
            row(name, tokens, took, f"{size / took / 1000 / limit:.0%}", round(rate), routing)

    heading("Checkpoint, 4096 x 4096", "Rewrites", "Milliseconds")
    for lowering in LOWERINGS:
        row(*time_lowering(*lowering))


if __name__ == "__main__":
    main()
