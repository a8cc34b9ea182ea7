"""A checkpoint's tensors, rewritten on the device and run by our kernel, give its own weights."""

import numpy as np
import pytest
import torch

from anycard.checkpoint.formats import ggml
from anycard.checkpoint.weight_layout import WeightLayout
from anycard.plan import card_kernels, gemm
from anycard_engine.formats.stored_matrix import StoredMatrix
from anycard_engine.kernels import portable
from anycard_engine.lowering import rewrite
from anycard_engine.verify import blocks
from support.packers import PACKERS, Layout, Matrix

ROWS, COLUMNS = 96, 768
PACKINGS = {"gptq": "gptq", "awq": "awq", "compressed-tensors": "compressed"}
WHOLE, THIRD_RANK_OF_FOUR, SECOND_RANK_OF_EIGHT = (0, COLUMNS), (384, 576), (96, 192)

# The format, its layout, a rank's columns, the card planned for, and a rewrite that this takes.
CASES = [
    ("gptq", Layout(2, 64, False), WHOLE, "sm_120", "widen to 4 bits"),
    ("gptq", Layout(3, 128, True), WHOLE, "sm_120", "widen to 4 bits"),
    ("gptq", Layout(3, 32, False, True), THIRD_RANK_OF_FOUR, "bmg", "sort columns"),
    ("gptq", Layout(4, 128, True), WHOLE, "gfx1100", None),
    ("gptq", Layout(4, 16, False), WHOLE, "sm_120", None),
    ("gptq", Layout(4, 128, False, True), WHOLE, "sm_120", "sort columns"),
    ("gptq", Layout(4, 128, True), SECOND_RANK_OF_EIGHT, "bmg", "refine to g32"),
    ("gptq", Layout(4, 100, False), SECOND_RANK_OF_EIGHT, "bmg", "pad"),
    ("gptq", Layout(8, 128, True), WHOLE, "gfx1201", "split nibbles"),
    ("gptq", Layout(8, 64, False, True), THIRD_RANK_OF_FOUR, "bmg", "split nibbles"),
    ("gptq", Layout(8, -1, True), WHOLE, "sm_120", "pad"),
    ("awq", Layout(4, 128, False), WHOLE, "gfx1201", None),
    ("awq", Layout(4, 128, False), THIRD_RANK_OF_FOUR, "gfx1201", "refine to g64"),
    ("awq", Layout(8, 32, False), WHOLE, "bmg", "split nibbles"),
    ("compressed-tensors", Layout(2, 32, True), WHOLE, "gfx1100", "widen to 4 bits"),
    ("compressed-tensors", Layout(4, 32, False, True), WHOLE, "bmg", "sort columns"),
    ("compressed-tensors", Layout(4, -1, True), THIRD_RANK_OF_FOUR, "bmg", None),
    ("compressed-tensors", Layout(8, 16, False), WHOLE, "sm_120", None),
]


@pytest.mark.parametrize("arrival", ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
@pytest.mark.parametrize(("name", "layout", "columns", "card", "step"), CASES)
def test_lowered_weights(device, arrival, name, layout, columns, card, step):
    matrix = Matrix.random(layout, ROWS, COLUMNS, np.random.default_rng(0))
    stored = WeightLayout(
        *(PACKINGS[name], ROWS, COLUMNS, layout.bits),
        *(COLUMNS if layout.group == -1 else layout.group, layout.symmetric, layout.act_order),
        zero_offset="field" if name == "gptq" else "none",
    )
    arrived = {suffix: tensor.to(arrival) for suffix, tensor in PACKERS[name](matrix).items()}
    source = StoredMatrix("m", stored, arrived)
    plan = next(
        gemm.candidates(stored, gemm.Shard(ROWS, *columns), card_kernels.card(card).linear, 0.25)
    )
    assert step in (plan.rewrites(stored) or [None])
    with torch.device(device):  # As vLLM loads a model.
        buffers = rewrite.Buffers.allocate(plan, torch.float16)
        rewrite.write(buffers, source, plan, torch.arange(ROWS, device="cpu"))

    own = np.argsort(matrix.groups, kind="stable")[slice(*columns)]
    for tokens in (1, 16):
        x = torch.randn(tokens, COLUMNS, generator=torch.Generator().manual_seed(0)).half()
        inputs = x[:, rewrite.input_columns(source, plan)].to(device)
        got = portable.linear(inputs, *buffers[:3], plan.bits, plan.group)[:, :ROWS].cpu()
        right = x[:, own].double() @ matrix.dense()[:, own].double().T
        assert (got - right).norm() <= 1e-3 * right.norm()


# The last share cuts a block at each end.
@pytest.mark.parametrize(
    ("name", "columns"), [("Q4_K", WHOLE), ("Q6_K", THIRD_RANK_OF_FOUR), ("IQ2_XS", (208, 416))]
)
def test_lowered_gguf_blocks(device, name, columns):
    torch.manual_seed(0)
    stored = ggml.FORMATS[name].layout_of(ROWS, COLUMNS, frozenset())
    source, dense = blocks.matrix(stored)
    plan = next(
        gemm.candidates(stored, gemm.Shard(ROWS, *columns), card_kernels.card("bmg").linear, 0.25)
    )
    assert plan.kernel == "PortableTriton"
    with torch.device(device):
        buffers = rewrite.Buffers.allocate(plan, torch.float16)
        rewrite.write(buffers, source, plan, torch.arange(ROWS, device="cpu"))

    for tokens in (1, 16):
        x = torch.randn(tokens, columns[1] - columns[0]).half()
        inputs = torch.nn.functional.pad(x, plan.padding).to(device)
        got = portable.linear(
            inputs, *buffers[:3], plan.bits, plan.group, plan.encoding, *buffers[3:]
        )
        right = x.double() @ dense[:, slice(*columns)].double().T
        assert (got[:, :ROWS].cpu() - right).norm() <= 1e-3 * right.norm()
