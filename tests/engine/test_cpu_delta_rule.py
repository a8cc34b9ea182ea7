"""Our prefill of a gated delta net, beside vLLM's own kernel and float64."""

import pytest
import torch
from torch.nn.functional import normalize
from vllm import _cpu_ops

from anycard_engine.kernels import packed

STARTS, SLOTS = [0, 150, 151, 190], [3, 0, 2]


def exact(query, key, value, gates, betas, states):
    group = value.shape[2] // key.shape[2]
    q, k = (normalize(x[0].double(), dim=-1).repeat_interleave(group, 1) for x in (query, key))
    out, states = value[0].double(), states.double()
    for first, last, slot in zip(STARTS, STARTS[1:], SLOTS, strict=False):
        for t in range(first, last):
            state = states[slot].mT.mul_(gates[0, t].exp()[:, None, None])
            change = (out[t] - (state @ k[t, ..., None])[..., 0]) * betas[0, t, :, None]
            state += change[..., None] * k[t, :, None]
            out[t] = (state @ q[t, ..., None])[..., 0] / q.shape[-1] ** 0.5
    return out[None], states


@pytest.mark.parametrize(("heads", "size"), [((2, 2), 128), ((2, 6), 64)])
def test_it_agrees_with_vllm_and_is_nearer_to_float64(heads, size, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setenv(packed.PATH_VARIABLE, "avx2")
    shape = 1, STARTS[-1], heads[1]
    inputs = [torch.randn(*shape[:2], n, size).bfloat16() for n in (heads[0], *heads)]
    inputs += [-torch.rand(shape) / 8, torch.rand(shape).bfloat16()]
    pool = torch.randn(4, heads[1] + 1, size, size)  # vLLM pads its slots too.
    starts, slots = torch.tensor(STARTS).int(), torch.tensor(SLOTS).int()

    def run(kernel):
        states = pool.clone()[:, :-1]
        return kernel(*inputs, states, True, starts, False, True, slots, 1e-5)[0], states

    ours = run(_cpu_ops.chunk_gated_delta_rule_cpu)
    theirs = run(torch.ops._C.chunk_gated_delta_rule_cpu)
    for got, other, right in zip(ours, theirs, exact(*inputs, pool[:, :-1]), strict=True):
        torch.testing.assert_close(got, other, atol=0.03, rtol=0.03)
        torch.testing.assert_close(got.double(), right, atol=1e-5, rtol=torch.finfo(got.dtype).eps)
