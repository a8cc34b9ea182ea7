"""Our Triton kernels on GGUF's block encodings, against the torch reference."""

import os

import pytest
import torch
import triton

from anycard.checkpoint.encodings import BLOCK_ENCODINGS
from anycard_engine.kernels import portable, triton_cards
from anycard_engine.kernels.triton_cards import TILES
from support import inline_assembly
from support.kernel_weights import BlockMatrix as Matrix

FP16, BF16 = torch.float16, torch.bfloat16
INTERPRETED = triton.knobs.runtime.interpret
THOROUGH = os.environ.get("THOROUGH") == "1"
# The weights' rounding and the output's. The interpreter truncates to bfloat16.
TOLERANCE = {FP16: 6e-4, BF16: 6e-3, torch.float32: 2e-3}
# A card runs its own code, and the plain Triton that any card can. The interpreter runs them all.
VENDORS = ["plain", "nvidia", "radeon"] if INTERPRETED else ["plain", "own"]


def usually(*some):
    """A card has only minutes to compile its kernels, so it too takes only some."""
    return list(BLOCK_ENCODINGS) if THOROUGH else list(some)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def change_card(monkeypatch):
    own = triton_cards.card

    def change(vendor="own", tiles=None, **fields):
        def card(device):
            real = own(device)._replace(**fields)
            real = real._replace(tiles=TILES[tiles]) if tiles else real
            if vendor == "own":
                return real
            changed = real.tiles._replace(subnormals=vendor == "nvidia")
            return real._replace(tiles=changed, ptx=vendor == "nvidia", amdgcn=vendor == "radeon")

        monkeypatch.setattr(triton_cards, "card", card)

    inline_assembly.emulate(monkeypatch)
    return change


def is_close(got, right):
    return (got.double() - right).norm() <= TOLERANCE[got.dtype] * right.norm()


def check_linear(device, encoding, tokens, shape, group=256, dtype=FP16):
    matrix, x = Matrix.random(encoding, shape, group), torch.randn(tokens, shape[1]).to(dtype)
    assert is_close(matrix.linear(x, device), x.double() @ matrix.weights.T)


def on_each_vendor(*some):
    """Every encoding on the first vendor's path, and some of them on the others."""
    first, *others = VENDORS if INTERPRETED else reversed(VENDORS)
    cases = [(vendor, encoding) for vendor in others for encoding in usually(*some)]
    return [*((first, encoding) for encoding in BLOCK_ENCODINGS), *cases]


@pytest.mark.parametrize(("vendor", "encoding"), on_each_vendor("q4_k", "q6_k", "iq4_xs", "iq2"))
def test_one_token(device, change_card, vendor, encoding):
    """The last group is short, and an odd count of blocks leaves the rows unaligned."""
    change_card(vendor)
    check_linear(device, encoding, 1, (13, 416))


@pytest.mark.parametrize(("vendor", "encoding"), on_each_vendor("q4_k", "q6_k", "iq4_xs"))
def test_each_weight_is_rounded_once(device, change_card, vendor, encoding):
    """Each token picks one column. A row's scale is a power of two, as in a file."""
    change_card(vendor)
    matrix = Matrix.random(encoding, (200, 64), group=32)
    if matrix.row_scales is not None:
        matrix.row_scales.fill_(2)
    if matrix.sub_scales is not None and BLOCK_ENCODINGS[encoding].table:
        matrix.sub_scales >>= 2  # Files have 6 bits. More are exact only with a fused multiply-add.
    # Scales of like size keep each weight exact in float32, and normal in float16.
    matrix.scales = ((torch.rand(matrix.scales.shape) + 1) / 256).half() * matrix.scales.sign()
    got = matrix.linear(torch.eye(64, dtype=FP16), device).T
    assert torch.equal(got, matrix.weights.half())


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize(
    ("part", "index", "bit"), [("words", 0, 9), ("words", -1, 30), ("sub_scales", -1, 2)]
)
def test_one_wrong_bit_is_caught(device, part, index, bit, tokens):
    """It is in the low plane, the high plane or a sub-min."""
    matrix, x = Matrix.random("q5_k", (2, 64)), (torch.rand(tokens, 64) + 1).half()
    right = x.double() @ matrix.weights.T
    assert is_close(matrix.linear(x, device), right)
    getattr(matrix, part)[:, index] ^= 1 << bit
    assert not is_close(matrix.linear(x, device), right)


@pytest.mark.parametrize("encoding", usually("q6_k"))
@pytest.mark.parametrize(
    ("tokens", "rows", "columns", "group", "dtype"),
    [
        (1, 1, 32, 256, FP16),
        (1, 9, 512, 256, BF16),
        (1, 7, 1344, 96, torch.float32),
        (16, 1, 32, 32, FP16),
        (3, 20, 512, 256, BF16),
        (5, 3, 608, 160, torch.float32),
        (70, 67, 320, 128, BF16),
    ],
)
def test_shapes_and_types(device, encoding, tokens, rows, columns, group, dtype):
    check_linear(device, encoding, tokens, (rows, columns), group, dtype)


@pytest.mark.parametrize("encoding", usually("q5_k"))
@pytest.mark.parametrize(
    ("vendor", "tiles", "tokens"),
    [("radeon", "gfx1100", 16), ("nvidia", "sm_120", 70), ("plain", "bmg", 1)],
)
def test_a_cards_tiles_and_splits(device, change_card, encoding, vendor, tiles, tokens):
    """The card is so wide that the columns are split, and they do not divide among the splits."""
    change_card(vendor if INTERPRETED else "own", tiles, units=64)
    check_linear(device, encoding, tokens, (11, 1056), group=64)


@pytest.mark.parametrize("vendor", VENDORS)
@pytest.mark.parametrize("encoding", usually("q2_k", "q5_0"))
def test_one_token_with_a_mean_and_outliers(device, change_card, encoding, vendor):
    """Offsets are taken off whole sums, which must not cancel the result's digits."""
    change_card(vendor)
    matrix, x = Matrix.random(encoding, (16, 1024)), torch.rand(1, 1024) + 3
    x[0, ::200] = 100
    assert is_close(matrix.linear(x.half(), device), x.half().double() @ matrix.weights.T)


@pytest.mark.parametrize("encoding", usually("q5_k", "iq2"))
@pytest.mark.parametrize(("tokens", "block"), [(1, 1), (9, 16), (40, 64)])
def test_experts(device, encoding, tokens, block):
    """Experts 0 and 2 are in this stack, 1 is in another, and -1 is on another rank."""
    stack, x = Matrix.random(encoding, (2, 43, 96), group=64), torch.randn(tokens, 96).bfloat16()
    ids, slots = torch.randint(-1, 3, (tokens, 4)), torch.tensor([0, -1, 1, -1])
    ids[0] = torch.tensor([2, -1, 1, 0])
    routing, out = portable.route(ids.to(device), 3), x.new_zeros(ids.numel(), 43, device=device)
    assert routing.block == block
    routed = {"pairs": routing.pairs, "block_slots": slots.to(device)[routing.block_experts]}
    portable.experts(
        out, x.to(device), gather=None, block=block, **routed, **stack.keywords(device)
    )
    right, weights = torch.zeros(out.shape, dtype=torch.float64), stack.weights
    for pair, slot in enumerate(slots[ids.flatten()].tolist()):
        if slot >= 0:
            right[pair] = weights[slot] @ x[pair // 4].double()
    assert is_close(out.cpu(), right)


@pytest.mark.parametrize("encoding", usually("q4_k"))
def test_batch_invariance(device, change_card, monkeypatch, encoding):
    change_card(units=64)
    matrix, x = Matrix.random(encoding, (16, 96)), torch.randn(70, 96)  # Float32 hides nothing.
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    first, *others = (matrix.linear(x[:count], device)[0] for count in (1, 5, 70))
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("encoding", [name for name, one in BLOCK_ENCODINGS.items() if one.table])
def test_a_table_is_as_the_look_up_assumes(encoding):
    table = BLOCK_ENCODINGS[encoding].table
    assert list(table) == sorted(table)
    assert max(table[7] - table[0], table[15] - table[7]) < 128
