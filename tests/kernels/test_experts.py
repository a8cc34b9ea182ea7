"""A whole layer of experts on our Triton kernels, against plain torch in float64."""

from dataclasses import dataclass

import pytest
import torch
from torch.nn import functional

from anycard_engine.kernels import experts, portable, triton_cards
from anycard_engine.kernels.experts import Activation, Layer, Stack
from anycard_engine.kernels.triton_cards import TILES
from anycard_engine.kernels.triton_launch import Weights
from support.kernel_weights import FORMATS, BlockMatrix, FloatMatrix, random_weights

FP16, BF16 = torch.float16, torch.bfloat16
# Of each token's norm. There are up to five roundings, and the interpreter truncates to bfloat16.
TOLERANCE = {FP16: 2e-3, BF16: 3e-2}
EXPERTS, CHOICES, HIDDEN, INNER = 3, 3, 96, 64
GPT_OSS = Activation("silu", limit=0.7, alpha=1.702, beta=1.0)  # The limit is one that is reached.
FUNCTIONS = {
    "gelu": functional.gelu,
    "gelu_tanh": lambda gate: functional.gelu(gate, approximate="tanh"),
    "relu2": lambda gate: gate.relu().square(),
}


@dataclass(frozen=True)
class Kind:
    encoding: str = "int"
    bits: int = 4
    group: int = 32
    symmetric: bool = False
    act_order: bool = False
    padding: tuple[int, int] = (0, 0)


INT4, INT8, PLAIN = Kind(), Kind(bits=8, symmetric=True), Kind(bits=16)


@pytest.fixture(autouse=True)
def dirty_memory(monkeypatch):
    """A new buffer holds values that spoil any result that reads them before they are written."""
    torch.manual_seed(0)

    def new_empty(like, *shape, **options):
        made = like.new_zeros(*shape, **options)
        return made.fill_(torch.nan if made.is_floating_point() else 1)

    monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)


def random_matrices(kind, shape, dtype):
    """A stack as the kernels take it, and its weights."""
    if kind.encoding == "int":
        packed, plain = random_weights(shape, kind.bits, kind.group, kind.symmetric, dtype)
        return Weights(*packed, kind.bits, kind.group), plain.double()
    if kind.encoding in FORMATS:
        matrix = FloatMatrix.random(kind.encoding, shape)
        tensors, keywords = matrix.arguments("cpu")
        return Weights(*tensors, **keywords), matrix.weights
    matrix = BlockMatrix.random(kind.encoding, shape, kind.group)
    return Weights(**matrix.keywords("cpu")), matrix.weights


def random_role(kinds, rows, columns, dtype):
    """The experts take the kinds in turn. It returns their stacks, and each one's weights."""
    stacks, plain = [], torch.zeros(EXPERTS, rows, columns, dtype=torch.float64)
    for first, kind in enumerate(kinds):
        members = list(range(first, EXPERTS, len(kinds)))
        shape = len(members), rows, columns + sum(kind.padding)
        weights, values = random_matrices(kind, shape, dtype)
        values, gather = values.narrow(2, kind.padding[0], columns), None
        if kind.act_order:
            gather = torch.rand(len(members), columns).argsort().int()
            values = values.gather(2, gather.argsort()[:, None].expand_as(values))
        plain[members] = values
        places = [members.index(e) if e in members else -1 for e in range(EXPERTS + 1)]
        stacks.append(Stack(weights, torch.tensor(places).int(), gather, kind.padding))
    return stacks, plain


def moved(value, device):
    if isinstance(value, list):
        return [moved(item, device) for item in value]
    if isinstance(value, Layer | Stack | Weights):
        return type(value)(*(moved(item, device) for item in value))
    return value.to(device) if torch.is_tensor(value) else value


class Example:
    """A random layer. The router knows four experts, and with `mapped` one is on another rank."""

    def __init__(
        self, gate=(INT4,), up=(INT4,), down=(INT4,), activation=None, dtype=FP16, **options
    ):
        inner = options.get("inner", INNER)
        gate, self.gate = random_role(gate, inner, HIDDEN, dtype)
        up, self.up = random_role(up, inner, HIDDEN, dtype)
        down, self.down = random_role(down, HIDDEN, inner, dtype)
        self.dtype, self.layer = dtype, Layer(gate, up, down, activation or Activation())
        if options.get("mapped"):
            self.layer = self.layer._replace(expert_map=torch.tensor([2, -1, 0, 1]).int())
        if options.get("biased"):
            self.layer = self.layer._replace(
                gate_up_biases=torch.randn(EXPERTS, 2 * inner).to(dtype),
                down_biases=torch.randn(EXPERTS, HIDDEN).to(dtype),
            )

    def inputs(self, tokens):
        """Gate's outputs are near 1, where activations differ most."""
        x = torch.randn(tokens, HIDDEN) / self.gate.norm(dim=2).mean()
        known = EXPERTS if self.layer.expert_map is None else len(self.layer.expert_map)
        ids = torch.randint(-1, known, (tokens, CHOICES), dtype=torch.int32)
        ids[:1] = torch.tensor([2, -1, 0] if known == EXPERTS else [3, 1, 0])
        ids[1:2] = -1
        return x.to(self.dtype), torch.rand(tokens, CHOICES) + 0.1, ids

    def expert_output(self, expert, x):
        layer = self.layer
        function, limit, alpha, beta = layer.activation
        gate, up = x @ self.gate[expert].T, x @ self.up[expert].T
        if layer.gate_up_biases is not None:
            gate_bias, up_bias = layer.gate_up_biases[expert].chunk(2)
            gate, up = gate + gate_bias, up + up_bias
        if limit is not None:
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        hidden = (
            gate * (alpha * gate).sigmoid() if function == "silu" else FUNCTIONS[function](gate)
        )
        out = (hidden * (up + beta) if layer.up else hidden) @ self.down[expert].T
        return out if layer.down_biases is None else out + layer.down_biases[expert]

    def check(self, tokens, device):
        x, shares, ids = inputs = self.inputs(tokens)
        got = experts.forward(*moved([self.layer, *inputs], device)).cpu()
        if self.layer.expert_map is not None:
            ids = torch.where(ids < 0, -1, self.layer.expert_map[ids])
        right = sum(
            (shares * (ids == expert)).sum(1, keepdim=True) * self.expert_output(expert, x.double())
            for expert in range(EXPERTS)
        )
        assert (got.shape, got.dtype) == (x.shape, x.dtype)
        assert ((got - right).norm(dim=1) <= TOLERANCE[self.dtype] * right.norm(dim=1)).all()


def alike(kind, **options):
    return {"gate": [kind], "up": [kind], "down": [kind], **options}


ORDERED = Kind(act_order=True)
LAYERS = {
    "4 bits": {},
    "8 bits, bfloat16": alike(INT8, dtype=BF16),
    "16-bit down": {"down": [PLAIN]},
    "groups that split words": alike(Kind(group=12)),
    "expert parallel": {"mapped": True},
    "gpt-oss": alike(Kind("mxfp4"), activation=GPT_OSS, biased=True, mapped=True, dtype=BF16),
    "biases": {"activation": GPT_OSS, "biased": True},
    "act-order": {"gate": [ORDERED], "up": [ORDERED], "mapped": True},
    "padded down": {"down": [Kind(padding=(40, 5))], "inner": 43},
    "padded gate and up": alike(Kind(padding=(0, 8))),
    "gate and up differ": {"gate": [ORDERED], "up": [INT8]},
    "experts differ": {
        "gate": [INT4, PLAIN],
        "up": [ORDERED, INT8],
        "down": [Kind(padding=(8, 0)), INT8],
        "mapped": True,
    },
    "no up": {"up": [], "activation": Activation("relu2")},
    "GELU": {"activation": Activation("gelu")},
    "GELU by tanh": {"activation": Activation("gelu_tanh")},
    "FP8": alike(Kind("fp8")),
    "NVFP4": alike(Kind("nvfp4")),
    "Q4_K and a padded Q6_K": alike(Kind("q4_k"), down=[Kind("q6_k", padding=(32, 0))], dtype=BF16),
    "IQ2": alike(Kind("iq2"), dtype=BF16),
}


@pytest.mark.parametrize("tokens", [1, 4], ids=["unsorted", "sorted"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer(device, name, tokens):
    Example(**LAYERS[name]).check(tokens, device)


@pytest.mark.parametrize("tokens", [0, 40])
def test_no_tokens_and_many(device, tokens):
    Example(mapped=True).check(tokens, device)


@pytest.mark.parametrize("name", ["biases", "act-order"])
def test_several_tokens_skip_the_sort(device, monkeypatch, name):
    """As they do in a layer with many experts."""
    monkeypatch.setattr(portable, "is_worth_sorting", lambda *_: False)
    Example(**LAYERS[name]).check(3, device)


def test_a_radeons_tiles(device, monkeypatch):
    """Each pair takes several programs, and the last has fewer rows than its tile."""
    card = triton_cards.card(torch.empty(0, device=device).device)
    monkeypatch.setattr(triton_cards, "card", lambda _: card._replace(tiles=TILES["gfx1201"]))
    Example(down=[Kind(padding=(3, 2))], inner=19, biased=True).check(1, device)


def test_batch_invariance(device, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    example = Example()
    layer, *inputs = moved([example.layer, *example.inputs(4)], device)
    alone = experts.forward(layer, *(tensor[:1] for tensor in inputs))
    assert torch.equal(alone[0], experts.forward(layer, *inputs)[0])


@pytest.mark.parametrize(
    ("count", "known", "lowest"), [(9, 7, -1), (64, 1, 0), (2500, 5, -1), (1100, 5, 4), (40, 0, -1)]
)
def test_sorting_lists_each_pair_once_under_its_expert(device, count, known, lowest):
    """The ids are from `lowest` to below `known`, so some experts have all pairs or none."""
    ids = torch.randint(lowest, known, (count, 1))
    pairs, owners, block = portable.sort_pairs(ids.to(device), 7)
    pairs, owners = pairs.cpu().view(-1, block), owners.cpu()
    assert set(owners.tolist()) <= set(range(8))
    for expert in range(7):
        own = (ids[:, 0] == expert).nonzero()[:, 0].tolist()
        assert pairs[owners == expert].flatten().tolist() == own + [count] * (-len(own) % block)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA graphs need a GPU")
@pytest.mark.parametrize("tokens", [1, 40])
def test_a_graph_replays_the_same_bits_on_new_routes(tokens):
    """Capture fails on any host sync."""
    example = Example(mapped=True)
    layer, x, shares, ids = moved([example.layer, *example.inputs(tokens)], "cuda")
    experts.forward(layer, x, shares, ids)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = experts.forward(layer, x, shares, ids)
    for _ in range(20):
        ids.random_(-1, 4)
        graph.replay()
        assert torch.equal(replayed, experts.forward(layer, x, shares, ids))
