"""Our attention on a CPU, over a cache that vLLM's own backend has written."""

from types import SimpleNamespace

import pytest
import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl

from anycard_engine.kernels import packed
from anycard_engine.lowering import cpu_step


@pytest.fixture(autouse=True)
def in_vllm():
    torch.manual_seed(0)
    config = VllmConfig()
    config.model_config = SimpleNamespace(dtype=torch.bfloat16)
    with set_current_vllm_config(config):
        yield


class Cached:
    """Requests of the given lengths, in blocks that are shuffled. Unwritten slots hold NaN."""

    def __init__(self, lengths, heads=(8, 2), size=64, block=128, dtype=torch.bfloat16, **options):
        self.layer = Attention.__new__(Attention)
        torch.nn.Module.__init__(self.layer)
        settings = {"alibi_slopes": None, "sliding_window": None, "kv_cache_dtype": "auto"}
        backend = CPUAttentionBackendImpl(heads[0], size, 0.2, heads[1], **settings | options)
        vars(self.layer).update(impl=backend, isa="vec", _k_scale_float=1.0, _v_scale_float=1.0)
        cpu_step.use_our_kernels(self.layer, is_compiled=False)
        self.is_ours = "forward" in vars(backend)
        width = -(-max(lengths) // block)
        self.table = torch.randperm(len(lengths) * width).view(len(lengths), width).int()
        self.cache = torch.full((self.table.numel(), heads[1], block, 2 * size), torch.nan).to(
            dtype
        )
        self.requests = []
        for length, blocks in zip(lengths, self.table, strict=True):
            q, k, v = (torch.randn(length, n, size).to(dtype) for n in (*heads, heads[1]))
            positions = torch.arange(length)
            slots = blocks[positions // block].long() * block + positions % block
            backend.do_kv_cache_update(self.layer, k, v, self.cache, slots)
            self.requests.append((q, k, v))

    def attend(self, *parts):
        """Each part is a request's number, and the range of its tokens that are in this step."""
        query = torch.cat([self.requests[number][0][first:last] for number, first, last in parts])
        counts = torch.tensor([0, *(last - first for _, first, last in parts)])
        step = SimpleNamespace(
            causal=True,
            query_start_loc=counts.cumsum(0).int(),
            seq_lens=torch.tensor([last for *_, last in parts]).int(),
            block_table=self.table[[number for number, *_ in parts]],
        )
        output = torch.empty_like(query)
        return self.layer.impl.forward(
            self.layer, query, None, None, self.cache, step, output=output
        )

    def exact(self, number, first, last):
        q, k, v = (one.double().transpose(0, 1) for one in self.requests[number])
        back = torch.arange(first, last)[:, None] - torch.arange(k.shape[1])
        window = self.layer.impl.sliding_window
        is_seen = (back >= 0) & (back < (window if window > 0 else last))
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(q[:, first:last], k, v, is_seen, scale=0.2, enable_gqa=True).transpose(0, 1)


@pytest.mark.parametrize("path", packed.paths())
@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"heads": (3, 3), "size": 32, "block": 32, "dtype": torch.float16},
        {"heads": (14, 2), "size": 96, "block": 96},
        {"heads": (20, 1), "size": 256, "block": 640},
        {"heads": (4, 2), "sliding_window": 300},
        {"heads": (5, 1), "sliding_window": 1},
    ],
    ids=str,
)
def test_it_is_as_near_to_float64_as_the_type_allows(path, shape, monkeypatch):
    monkeypatch.setenv(packed.PATH_VARIABLE, path)
    cached = Cached([700, 1, 257, 45], **shape)
    for parts in (
        [(0, 699, 700)],
        [(1, 0, 1)],
        [(2, 256, 257), (0, 490, 700), (1, 0, 1), (3, 0, 45)],
    ):
        got, right = cached.attend(*parts), torch.cat([cached.exact(*part) for part in parts])
        torch.testing.assert_close(got.double(), right, rtol=torch.finfo(got.dtype).eps, atol=2e-5)


@pytest.mark.parametrize("window", [None, 300])
def test_a_token_depends_on_neither_its_batch_nor_the_threads(window):
    cached = Cached([800, 90], heads=(6, 2), sliding_window=window)
    whole, threads = cached.attend((1, 0, 90), (0, 0, 800))[90:], torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            for first, last in (799, 800), (255, 256), (256, 257), (509, 515), (554, 558):
                assert torch.equal(cached.attend((0, first, last)), whole[first:last])
    finally:
        torch.set_num_threads(threads)


def test_a_nan_reaches_the_tokens_that_see_it():
    cached = Cached([40])
    cached.cache[0, 0, 0, 30] = torch.nan  # The first dimension of the key at position 30.
    is_nan = cached.attend((0, 0, 40)).isnan().any(-1)
    assert is_nan[30:, :4].all()
    assert is_nan.sum() == 10 * 4


@pytest.mark.parametrize(
    "option",
    [
        {"logits_soft_cap": 30.0},
        {"alibi_slopes": [0.1] * 8},
        {"sinks": torch.zeros(8)},
        {"attn_type": "encoder_only"},
    ],
    ids=lambda option: next(iter(option)),
)
def test_other_kinds_of_attention_stay_with_vllm(option):
    assert Cached([4]).is_ours
    assert not Cached([4], **option).is_ours
