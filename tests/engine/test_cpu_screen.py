"""The screened head's bounds hold on every path, and its true rows have the whole head's bits."""

import pytest
import torch
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p

from anycard_engine.decoding import top_k
from anycard_engine.kernels import packed
from support import cpu_kernels
from support.cpu_kernels import DTYPES, PATHS


@pytest.fixture(params=PATHS)
def path(request, monkeypatch):
    return cpu_kernels.use_path(request, monkeypatch)


def screen(weight, x, keep, vocabulary=None):
    head = packed.Matrix.plain(weight)
    bounds, exact = packed.ScreenedHead(head)(x, vocabulary or len(weight), keep)
    whole, rows = packed.Linear([head])(x), exact[: len(weight)]
    assert torch.equal(bounds[:, rows], whole[:, rows])
    assert (bounds >= whole).all()
    return bounds, exact


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("tokens", "keep"), [(1, 1), (5, 20)])
def test_few_rows_are_computed_and_they_lead(path, dtype, tokens, keep):
    weight = (torch.randn(5003, 352) * torch.rand(5003, 1)).to(dtype)
    x = torch.randn(tokens, 352).to(dtype)
    x[:, 7] *= 10  # Real hidden states have a few large values.
    bounds, exact = screen(weight, x, keep)
    assert keep <= exact.sum() < 10 * keep * tokens
    assert packed.exact_rows_lead(bounds, exact, [keep] * tokens)
    assert not packed.exact_rows_lead(bounds, exact, [keep] * (tokens - 1) + [int(exact.sum()) + 1])


def test_the_bound_holds_when_every_rounding_of_the_weights_errs_one_way(path):
    weight = torch.randint(-100, 100, (256, 256)) + 0.49
    weight[:, 0], weight[0] = 127, 127
    x = torch.ones(1, 256)
    x[:, ::32] = 127 / 64  # Then an input needs no rounding.
    assert screen(weight, x, keep=1)[1].sum() == 1


def test_the_bound_holds_when_every_rounding_of_the_inputs_errs_one_way(path):
    weight = torch.ones(64, 256)
    weight[0] = 2
    x = torch.full((1, 256), 0.49)
    x[:, ::32] = 127
    assert screen(weight, x, keep=1)[1].sum() == 1


def test_rows_that_pad_the_vocabulary_do_not_crowd_out_real_ones(path):
    weight = torch.cat([-torch.rand(1000, 64), torch.zeros(24, 64)])
    bounds, exact = screen(weight, torch.rand(1, 64), keep=3, vocabulary=1000)
    assert packed.exact_rows_lead(bounds[:, :1000], exact, [3])


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_reaches_the_logits(path, bad):
    weight, x = torch.randn(300, 64), torch.randn(2, 64)
    weight[200, 3] = bad
    for given in (x, x.index_fill(1, torch.tensor([9]), bad)):
        head = packed.Matrix.plain(weight)
        bounds, exact = packed.ScreenedHead(head)(given, 300, 1)
        whole = packed.Linear([head])(given)
        assert exact[:300][~whole.isfinite().all(0)].all()
        torch.testing.assert_close(bounds[:, exact[:300]], whole[:, exact[:300]], equal_nan=True)


@pytest.mark.parametrize(
    ("scores", "needed", "leads"),
    [
        ([3, 2, 1], 2, True),
        ([3, 1, 1], 2, False),  # A tie might go to the row that is only a bound.
        ([1, 1, 3], 1, False),
        ([3, -torch.inf, -torch.inf], 2, True),
        ([-torch.inf] * 3, 1, False),
        ([3, 2, torch.nan], 1, False),
    ],
)
def test_what_counts_as_leading(scores, needed, leads):
    packed.library()
    scores, exact = torch.tensor([scores], dtype=torch.float32), torch.tensor([True, True, False])
    assert packed.exact_rows_lead(scores, exact, [needed]) == leads


@pytest.mark.parametrize("has_p", [True, False])
def test_top_k_and_top_p_keep_what_vllms_do(has_p):
    torch.manual_seed(0)
    logits = torch.randn(240, 1003) * 3
    logits[::7, 5:] = -torch.inf  # Fewer tokens are allowed than top-k would keep.
    k = torch.tensor([1, 2, 20, 500, 1002, 1003], dtype=torch.int32).repeat(40)
    p = torch.tensor([1e-6, 0.3, 0.8, 0.95, 1.0]).repeat(48) if has_p else None
    right = apply_top_k_top_p(logits.clone(), k.clone(), p)
    assert torch.equal(top_k.apply_top_k_top_p(logits, k, p), right)


def test_top_k_keeps_ties_and_top_p_drops_the_last_of_them():
    logits, k = torch.tensor([[1.0, 1, 0, 1, 1]] * 2), torch.tensor([2, 2])
    kept = top_k.apply_top_k_top_p(logits, k, torch.tensor([1.0, 0.7])).isfinite().int()
    assert kept.tolist() == [[1, 1, 0, 1, 1], [1, 1, 0, 1, 0]]
