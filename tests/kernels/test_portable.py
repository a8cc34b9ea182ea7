"""Our Triton kernels against plain torch."""

import pytest
import torch

from anycard_engine.kernels import portable, tiles, triton_cards
from anycard_engine.kernels.triton_cards import TILES
from support.kernel_weights import random_weights

# A few roundings of the type.
TOLERANCE = {torch.float16: 1e-3, torch.bfloat16: 1e-2, torch.float32: 2e-3}
HALVES = [torch.float16, torch.bfloat16]
# One of each that differs. The interpreter's are far too large to compile.
CARDS = sorted({repr(TILES[name]): name for name in TILES if name != "interpreter"}.values())


@pytest.fixture(autouse=True)
def on_the_device(device):
    torch.manual_seed(0)
    with torch.device(device):
        yield


@pytest.fixture
def use_tiles(monkeypatch):
    """On a card so wide that small matrices are split."""
    own = triton_cards.card

    def use(name):
        changes = {"tiles": TILES[name], "units": 64}
        monkeypatch.setattr(triton_cards, "card", lambda device: own(device)._replace(**changes))

    return use


def assert_close(got, right):
    assert (got.float() - right).norm() <= TOLERANCE[got.dtype] * right.norm()


def check_linear(tokens, rows, columns, bits, group, symmetric, dtype, kernel=portable.linear):
    packed, plain = random_weights((rows, columns), bits, group, symmetric, dtype)
    x = torch.randn(tokens, columns).to(dtype)
    assert_close(kernel(x, *packed, bits, group), x.float() @ plain.T)


@pytest.mark.parametrize("kernel", [portable.linear, tiles.linear], ids=["triton", "tiles"])
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("bits", "symmetric"), [(4, True), (4, False), (8, True), (8, False)])
@pytest.mark.parametrize(
    ("tokens", "rows", "columns", "group"),
    [
        (0, 8, 64, 32),
        (1, 64, 256, 128),
        (1, 13, 200, 48),
        (1, 9, 2096, 16),
        (1, 5, 136, 136),
        (1, 7, 104, 25),
        (3, 20, 512, 16),
        (5, 3, 8, 8),
        (17, 130, 136, 136),
        (70, 67, 200, 48),
        (130, 9, 328, 100),
    ],
)
def test_linear(kernel, dtype, bits, symmetric, tokens, rows, columns, group):
    check_linear(tokens, rows, columns, bits, group, symmetric, dtype, kernel)


@pytest.mark.parametrize("tokens", [1, 20])
def test_float32_activations(tokens):
    check_linear(tokens, 10, 256, 4, 32, False, torch.float32)


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("tokens", [1, 16, 30, 64, 150])
def test_each_cards_tiles(use_tiles, card, tokens):
    """The columns do not divide among the splits, nor the rows among the tiles."""
    use_tiles(card)
    check_linear(tokens, 11, 1160, 4, 64, False, torch.float16)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("card", ["gfx1100", "sm_120"], ids=["lifted", "subnormal"])
def test_one_token_with_a_mean_and_outliers(use_tiles, dtype, bits, card):
    """Offsets are taken off whole sums, which must not cancel the result's digits."""
    use_tiles(card)
    packed, plain = random_weights((8, 4096), bits, 128, False, dtype)
    x = torch.rand(1, 4096) + 3
    x[0, ::500] = 1000
    x = x.to(dtype)
    assert_close(portable.linear(x, *packed, bits, 128), x.float() @ plain.T)


def test_a_tokens_overflow_stays_in_its_row():
    packed, plain = random_weights((8, 200), 4, 32, True, torch.float16)
    x = torch.randn(2, 200).half()
    x[1] = torch.nan
    assert_close(portable.linear(x, *packed, 4, 32)[0], plain @ x[0].float())


@pytest.mark.parametrize(("bits", "group"), [(4, 32), (4, 12), (8, 32), (16, 96)])
@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("input_per_pair", [False, True])
@pytest.mark.parametrize(("tokens", "block"), [(1, 1), (9, 16), (90, 64)])
def test_experts(bits, group, ordered, input_per_pair, tokens, block):
    """Experts 0 and 2 are in this stack, 1 is in another, and -1 is on another rank."""
    packed, plain = random_weights((2, 43, 96), bits, group, False, torch.float16)
    x = torch.randn(tokens * 4 if input_per_pair else tokens, 120 if ordered else 96).half()
    ids = torch.randint(-1, 3, (tokens, 4))
    ids[0] = torch.tensor([2, -1, 1, 0])
    order = torch.rand(2, 120).argsort()[:, :96].int().contiguous() if ordered else None
    slots = torch.tensor([0, -1, 1, -1])
    routing, wider = portable.route(ids, 3), x.new_zeros(ids.numel(), 100)
    assert routing.block == block
    blocks = slots[routing.block_experts]
    portable.experts(wider[:, 43:86], x, *packed, order, routing.pairs, blocks, bits, group, block)
    right = torch.zeros(wider.shape)
    for pair, slot in enumerate(slots[ids.flatten()].tolist()):
        if slot >= 0:
            inputs = x[pair if input_per_pair else pair // 4].float()
            right[pair, 43:86] = plain[slot] @ (inputs[order[slot]] if ordered else inputs)
    assert_close(wider, right)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA graphs need a GPU")
@pytest.mark.parametrize("tokens", [1, 16, 300])
def test_a_graph_replays_the_same_bits_on_new_inputs(tokens):
    """Capture fails on any host sync. The matrix is narrow, so that its columns are split."""
    packed, _ = random_weights((8, 256, 8192), 4, 128, False, torch.float16)
    x, ids = torch.randn(tokens, 8192).half(), torch.randint(8, (tokens, 2))
    slots = torch.tensor([*range(8), -1])

    def step():
        routing, out = portable.route(ids, 8), x.new_zeros(ids.numel(), 256)
        blocks = slots[routing.block_experts]
        portable.experts(out, x, *packed, None, routing.pairs, blocks, 4, 128, routing.block)
        return torch.cat([out, portable.linear(x, *(part[0] for part in packed), 4, 128)])

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = step()
    for _ in range(20):
        x.normal_()
        ids.random_(-1, 8)
        graph.replay()
        assert torch.equal(replayed, step())
