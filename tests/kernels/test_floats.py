"""Our Triton kernels on FP8 and FP4 weights, against the formats' definitions in float64."""

import pytest
import torch
import triton
import triton.language as tl

from anycard_engine.kernels import portable, triton_cards
from anycard_engine.kernels.triton_cards import TILES
from anycard_engine.kernels.triton_floats import decode
from support.kernel_weights import CODES, FORMATS
from support.kernel_weights import FloatMatrix as Matrix

HALVES = [torch.float16, torch.bfloat16]
# The weights' rounding and the output's. The interpreter truncates to bfloat16.
TOLERANCE = {torch.float16: 6e-4, torch.bfloat16: 6e-3, torch.float32: 2e-3}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def change_card(monkeypatch):
    own = triton_cards.card

    def change(tiles=None, units=None, **fields):
        def card(device):
            real = own(device)
            changed = (tiles or real.tiles)._replace(**fields)
            return real._replace(tiles=changed, units=units or real.units)

        monkeypatch.setattr(triton_cards, "card", card)

    return change


@pytest.fixture(params=[False, True], ids=["normal", "subnormal"])
def either_decoding(request, change_card):
    change_card(subnormals=request.param)


def assert_close(got, right):
    assert (got.double() - right).norm() <= TOLERANCE[got.dtype] * right.norm()


def every_code(bits):
    """Eight columns, with each code at each place in a word, beside differing neighbors."""
    return torch.stack([torch.tensor(CODES[bits]).roll(37 * place) for place in range(8)], 1)


@pytest.mark.usefixtures("either_decoding")
@pytest.mark.parametrize("path", ["vector", "matrix"])
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("encoding", FORMATS)
def test_every_code_is_exact(device, encoding, dtype, path):
    bits, group = FORMATS[encoding]
    codes = every_code(bits)
    scales = torch.full((len(codes), 1), {"fp8": 0.5, "nvfp4": 0x3D}.get(encoding, 126))
    row_scales = torch.full((len(codes), 1), 0.25) if encoding == "nvfp4" else None
    matrix = Matrix(encoding, group, codes, scales, row_scales)
    assert torch.equal(matrix.read_back(path, dtype, device).double(), matrix.weights)


@pytest.mark.usefixtures("either_decoding")
@pytest.mark.parametrize("path", ["vector", "matrix"])
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("encoding", ["mxfp8", "nvfp4", "mxfp4"])
def test_every_scale_byte_is_exact(device, encoding, dtype, path):
    """Float16 holds neither 2^-26 nor 2^17, but it holds some weights that have those scales."""
    bits, group = FORMATS[encoding]
    some = [0, 1, 0x87, 8, 0x3B, 0xC5, 0x78, 0xFE] if bits == 8 else [0, 1, 10, 3, 12, 5, 14, 7]
    scales = torch.tensor(CODES[8] if encoding == "nvfp4" else range(255))[:, None]
    codes = torch.tensor(some).repeat(len(scales), 1)
    row_scales = torch.ones(len(scales), 1) if encoding == "nvfp4" else None
    sizes = Matrix(encoding, group, codes, scales, row_scales).weights.abs()
    kind = torch.finfo(dtype)
    codes[(sizes > kind.max) | (sizes < kind.tiny)] = 0
    if encoding != "nvfp4":
        codes[0] = 0  # A scale byte of 0 comes only with weights of 0.
    matrix = Matrix(encoding, group, codes, scales, row_scales)
    assert torch.equal(matrix.read_back(path, dtype, device).double(), matrix.weights)


@triton.jit
def decode_kernel(out, BITS: tl.constexpr, SUBNORMALS: tl.constexpr):
    byte = tl.arange(0, 256)
    tl.store(out + byte, decode(byte, BITS, SUBNORMALS, False)[0])


@pytest.mark.parametrize("subnormals", [False, True])
@pytest.mark.parametrize("bits", [4, 8])
def test_codes_become_subnormal_floats_only_where_the_card_allows(device, bits, subnormals):
    out = torch.empty(256, dtype=torch.float16, device=device)
    decode_kernel[(1,)](out, bits, subnormals)
    assert (out[out != 0].abs() < torch.finfo(out.dtype).tiny).any() == subnormals


@pytest.mark.parametrize("tokens", [1, 2])
@pytest.mark.parametrize(("encoding", "group"), [("fp8", 32), ("fp8", 64), ("nvfp4", 16)])
def test_a_float32_scale_below_float16s_range_keeps_its_digits(device, encoding, group, tokens):
    if encoding == "fp8":
        codes, scales = torch.randint(0x70, 0x7F, (8, 64)), torch.rand(8, 64 // group) + 1
        matrix = Matrix(encoding, group, codes, scales * (3e-7 if group < 64 else 1e-9))
    else:
        codes, scales = torch.randint(8, (8, 64)), torch.randint(96, 127, (8, 4))
        matrix = Matrix(encoding, group, codes, scales, (torch.rand(8, 1) + 1) * 1e-10)
    x = (1000 * torch.rand(tokens, 64)).half()
    assert_close(matrix.linear(x, device), x.double() @ matrix.weights.T)


@pytest.mark.parametrize(("encoding", "group"), [("fp8", 32), ("fp8", 64), ("nvfp4", 16)])
@pytest.mark.parametrize("tokens", [1, 2])
def test_a_float32_scale_is_not_rounded_to_bfloat16(device, encoding, group, tokens):
    """The scale alone would round to 1. A weight of 1.875 times it is past half of a step."""
    scale = 1 + 0.99 * 2**-8
    if encoding == "fp8":
        codes, scales = torch.full((1, 64), 0x3F), torch.full((1, 64 // group), scale)
        matrix = Matrix(encoding, group, codes, scales)
    else:
        codes, scales = torch.full((1, 64), 2), torch.full((1, 4), 0x3F)
        matrix = Matrix(encoding, group, codes, scales, torch.tensor([[scale]]))
    x = torch.zeros(tokens, 64, dtype=torch.bfloat16)
    x[:, :2] = torch.tensor([1, 2**-11])  # With the second, the sum needs no rounding up.
    assert (matrix.linear(x, device) == 1.875 + 2**-7).all()


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
@pytest.mark.parametrize("encoding", FORMATS)
@pytest.mark.parametrize(
    ("tokens", "rows", "columns"), [(1, 13, 200), (1, 9, 4160), (3, 20, 512), (70, 67, 328)]
)
def test_linear(device, encoding, dtype, tokens, rows, columns):
    matrix, x = Matrix.random(encoding, (rows, columns)), torch.randn(tokens, columns).to(dtype)
    assert_close(matrix.linear(x, device), x.double() @ matrix.weights.T)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("tokens", [1, 17])
@pytest.mark.parametrize("group", [2, 25, 48, 128, 328])
def test_fp8_in_any_group(device, group, tokens, dtype):
    matrix, x = Matrix.random("fp8", (11, 328), group), torch.randn(tokens, 328).to(dtype)
    assert_close(matrix.linear(x, device), x.double() @ matrix.weights.T)


@pytest.mark.parametrize(("card", "tokens"), [("gfx1100", 16), ("sm_120", 150), ("bmg", 1)])
@pytest.mark.parametrize(
    ("encoding", "group"), [("fp8", 128), ("fp8", 600), ("mxfp8", 32), ("nvfp4", 16), ("mxfp4", 32)]
)
def test_a_cards_tiles_and_splits(device, change_card, encoding, group, card, tokens):
    """The card is so wide that the columns are split, and they do not divide among the splits."""
    change_card(TILES[card], units=64)
    matrix, x = Matrix.random(encoding, (11, 600), group), torch.randn(tokens, 600).half()
    assert_close(matrix.linear(x, device), x.double() @ matrix.weights.T)


@pytest.mark.parametrize(
    ("tokens", "block", "columns"), [(1, 1, 96), (1, 1, 104), (9, 16, 104), (40, 64, 96)]
)
@pytest.mark.parametrize(
    ("encoding", "group"), [("fp8", 32), ("fp8", 104), ("mxfp8", 32), ("nvfp4", 16), ("mxfp4", 32)]
)
def test_experts(device, encoding, group, tokens, block, columns):
    """Experts 0 and 2 are in this stack, 1 is in another, and -1 is on another rank."""
    stack = Matrix.random(encoding, (2, 43, columns), group)
    x = torch.randn(tokens, columns).bfloat16()
    ids, slots = torch.randint(-1, 3, (tokens, 4)), torch.tensor([0, -1, 1, -1])
    ids[0] = torch.tensor([2, -1, 1, 0])
    routing, out = portable.route(ids.to(device), 3), x.new_zeros(ids.numel(), 43, device=device)
    assert routing.block == block
    tensors, keywords = stack.arguments(device)
    blocks = slots.to(device)[routing.block_experts]
    portable.experts(
        out, x.to(device), *tensors, None, routing.pairs, blocks, block=block, **keywords
    )
    right = torch.zeros(out.shape, dtype=torch.float64)
    for pair, slot in enumerate(slots[ids.flatten()].tolist()):
        if slot >= 0:
            right[pair] = stack.weights[slot] @ x[pair // 4].double()
    assert_close(out.cpu(), right)


@pytest.mark.parametrize("encoding", FORMATS)
def test_batch_invariance(device, change_card, monkeypatch, encoding):
    change_card(TILES["default"], units=64)
    matrix, x = Matrix.random(encoding, (16, 256)), torch.randn(70, 256)  # Float32 hides nothing.
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    first, *others = (matrix.linear(x[:count], device)[0] for count in (1, 5, 70))
    assert all(torch.equal(first, other) for other in others)
