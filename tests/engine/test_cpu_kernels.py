"""Our CPU kernels, on each instruction set in turn, against dequantized weights in float64."""

import pytest
import torch

from anycard.errors import AnycardError
from anycard_engine.kernels import packed
from support.cpu_kernels import DTYPES, PATHS, matrix, use_path, whole_numbers, worst_error

LAYOUTS = [(4, True), (4, False), (8, True), (8, False)]
path = pytest.fixture(use_path, params=PATHS, name="path")


@pytest.mark.parametrize(("bits", "symmetric"), [*LAYOUTS, (16, True)])
def test_the_arithmetic_is_exact_for_every_size_of_tile(path, bits, symmetric):
    weights, plain = matrix(96, 320, bits, symmetric, torch.float32, group=128)
    for tokens in [*range(1, 15), 25, 100]:
        x = whole_numbers(tokens, 320, torch.float32)
        assert worst_error(packed.Linear([weights])(x), x.double() @ plain.T) < 2e-6, tokens


@pytest.mark.parametrize(("bits", "symmetric"), LAYOUTS)
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_codes_and_inputs_do_not_saturate(path, bits, symmetric, sign):
    x = torch.full((2, 256), 3.0 * sign)
    for code in (0, (1 << bits) - 1):
        weights, plain = matrix(32, 256, bits, symmetric, torch.float32, group=256, code=code)
        assert worst_error(packed.Linear([weights])(x), x.double() @ plain.T) < 2e-6


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("bits", "symmetric"), LAYOUTS)
@pytest.mark.parametrize(
    ("tokens", "rows", "inputs", "options"),
    [
        (1, 64, 256, {"group": 128}),
        (16, 67, 203, {"group": 64, "lead": 40}),
        (5, 35, 100, {"lead": 8, "ordered": True}),
        (2, 200, 1000, {"group": 1024}),
        (300, 48, 8192, {"group": 128}),  # Several passes.
    ],
)
def test_linear(path, dtype, bits, symmetric, tokens, rows, inputs, options):
    weights, plain = matrix(rows, inputs, bits, symmetric, dtype, **options)
    x = torch.randn(tokens, inputs).to(dtype)
    assert worst_error(packed.Linear([weights])(x), x.double() @ plain.T) < 0.012


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_plain_weights_are_rounded_only_at_the_output(path, dtype):
    weights, plain = matrix(1001, 576, 16, True, dtype)
    x = torch.randn(7, 576).to(dtype)
    right = x.double() @ plain.T
    floor = worst_error(right.to(dtype), right)
    assert worst_error(packed.Linear([weights])(x), right) < 1.01 * floor + 1e-6


def test_unlike_matrices_lie_side_by_side(path):
    layouts = [(40, 4, False), (33, 4, False), (24, 8, False), (7, 16, False), (64, 4, True)]
    parts = [matrix(n, 8192, bits, True, torch.half, ordered=o) for n, bits, o in layouts]
    x = torch.randn(2, 100, 2 * 8192).half()[..., ::2]
    got = packed.Linear([weights for weights, _ in parts])(x)
    for part, (_, plain) in zip(got.split([n for n, *_ in layouts], -1), parts, strict=True):
        assert worst_error(part, x.double() @ plain.T) < 0.012


def test_an_outlier_coarsens_only_its_own_block(path):
    weights, plain = matrix(64, 2048, 4, True, torch.float32, group=128)
    x = torch.randn(4, 2048)
    x[:, :32] = 0
    clean = x.double() @ plain.T
    x[:, 0] = 1024
    got = packed.Linear([weights])(x).double() - 1024 * plain[:, 0]
    assert worst_error(got, clean) < 0.012


def test_a_token_depends_on_neither_its_batch_nor_the_threads(path):
    layer = packed.Linear([matrix(128, 512, 4, False, torch.bfloat16)[0]])
    x = torch.randn(29, 512).bfloat16()
    x[3], x[4, 100], x[5, 7] = 0, torch.nan, torch.inf
    together, threads = layer(x), torch.get_num_threads()
    torch.set_num_threads(5)
    try:
        alone = torch.cat([layer(token) for token in x.split(1)])
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(together, alone, rtol=0, atol=0, equal_nan=True)
    assert not together[3].any() and not together[4:6].isfinite().any()
    assert layer(x[:0]).shape == (0, 128)


@pytest.mark.parametrize("tokens", [1, 9, 90])
@pytest.mark.parametrize("per_pair", [False, True])
def test_experts_each_keep_their_own_layout(path, tokens, per_pair):
    layouts = [(4, True, False), (8, False, False), (4, False, True), (16, True, False)]
    experts = [
        [matrix(40, 96, bits, symmetric, torch.half, ordered=ordered) for _ in range(2)]
        for bits, symmetric, ordered in layouts
    ]
    ids = torch.randint(-1, 4, (tokens, 3), dtype=torch.int32)  # As an expert map gives them.
    x = torch.randn(tokens * (3 if per_pair else 1), 96).half()
    got = packed.Experts([[weights for weights, _ in expert] for expert in experts])(x, ids)
    for pair, expert in enumerate(ids.flatten().tolist()):
        if expert < 0:
            assert not got[pair].any()
        else:
            plain = torch.cat([weight for _, weight in experts[expert]])
            assert (
                worst_error(got[pair], plain @ x[pair if per_pair else pair // 3].double()) < 0.012
            )


def test_inputs_that_do_not_fit_are_refused():
    weights = matrix(32, 64, 4, True, torch.half)[0]
    with pytest.raises(RuntimeError, match="takes 64 inputs, not 32"):
        packed.Linear([weights])(torch.zeros(1, 32).half())
    with pytest.raises(TypeError, match="float16"):
        packed.Linear([weights])(torch.zeros(1, 64))
    with pytest.raises(RuntimeError, match="no expert 1"):
        packed.Experts([[weights]])(torch.zeros(1, 64).half(), torch.tensor([[1]]))


def test_a_path_is_named_as_users_type_it(monkeypatch):
    monkeypatch.setenv(packed.PATH_VARIABLE, " AVX2 ")
    assert packed.chosen_path() == "avx2"
    monkeypatch.setenv(packed.PATH_VARIABLE, "neon")
    with pytest.raises(AnycardError, match=r"no path called 'neon'.*avx2"):
        packed.chosen_path()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_mixture_is_the_weighted_sum_of_its_experts(path, dtype):
    shapes = (96, 64), (96, 64), (64, 96)
    experts = [[matrix(*shape, 4, False, dtype) for shape in shapes] for _ in range(5)]
    gate_up = packed.Experts([[gate[0], up[0]] for gate, up, _ in experts])
    down = packed.Experts([[down[0]] for _, _, down in experts])
    x, weights, ids = (
        torch.randn(40, 64).to(dtype),
        torch.rand(40, 3),
        torch.randint(-1, 5, (40, 3)),
    )
    right = torch.zeros(40, 64, dtype=torch.float64)
    for token, place in (ids >= 0).nonzero().tolist():
        gate, up, out = (weight for _, weight in experts[ids[token, place]])
        hidden = torch.nn.functional.silu(gate @ x[token].double()) * (up @ x[token].double())
        right[token] += weights[token, place] * (out @ hidden)
    assert worst_error(packed.mixture(gate_up, down, x, weights, ids.int()), right) < 0.05
