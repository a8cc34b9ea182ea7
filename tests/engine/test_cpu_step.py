"""The small operators of a CPU's step, against the code that they stand in for."""

import inspect

import pytest
import torch
from torch import nn
from transformers.models.cohere import modeling_cohere
from transformers.models.llama import modeling_llama
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm, RMSNormGated
from vllm.model_executor.layers.linear import UnquantizedLinearMethod

from anycard_engine.kernels import packed
from anycard_engine.lowering import cpu_step

pytestmark = pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str
)


@pytest.fixture(autouse=True)
def in_vllm():
    torch.manual_seed(0)
    packed.library()
    with set_current_vllm_config(VllmConfig()):
        yield


def swapped(layer):
    stock = layer._forward_method
    cpu_step.use_our_kernels(layer, is_compiled=False)
    return layer._forward_method != stock


def assert_rounded(got, right):
    """As near as the type allows to what float32 gives."""
    precision = max(torch.finfo(got.dtype).eps, 2e-6)
    torch.testing.assert_close(got.float(), right, rtol=precision, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize("shape", [(1, 2048), (3, 5, 77), (300, 512), (0, 64)])
@pytest.mark.parametrize("kind", [RMSNorm, GemmaRMSNorm])
def test_norms(dtype, shape, kind):
    layer, exact = kind(shape[-1], 1e-5).to(dtype), kind(shape[-1], 1e-5)
    exact.weight.data = layer.weight.data.normal_().float()
    assert swapped(layer)
    x, residual = torch.randn(*shape, 2).to(dtype).unbind(-1)
    x[:1, ..., 0] = torch.nan  # It must stay in its own row.
    assert_rounded(layer(x), exact.forward_native(x.float()))
    right = exact.forward_native(x.float(), residual.float())
    for got, wanted in zip(layer(x, residual), right, strict=True):
        assert_rounded(got, wanted)


def test_the_gated_norm(dtype):
    layer = RMSNormGated(77, 1e-6, norm_before_gate=True)
    layer.weight.data.normal_()
    assert swapped(layer)
    x, z = (torch.randn(3, 5, 77, 2) * 3).to(dtype).unbind(-1)
    assert_rounded(layer(x, z), layer.forward_native(x.float(), z.float()))


def routed(**options):
    layer = nn.Module()
    layer.router = CPURouter(top_k=4, global_num_experts=30, **options)
    stock = layer.router._compute_routing
    cpu_step.use_our_kernels(layer, is_compiled=False)
    return layer.router._compute_routing, stock


@pytest.mark.parametrize("renormalize", [True, False])
def test_routing(dtype, renormalize):
    ours, stock = routed(renormalize=renormalize)
    assert ours != stock
    logits = (torch.rand(700, 30).argsort() / 4 + torch.randint(-9, 9, (700, 1))).to(dtype)
    got, right = (
        torch.zeros(700, 30).scatter(1, ids.long(), weights)
        for weights, ids in (ours(None, logits, None), stock(None, logits.float(), None))
    )
    torch.testing.assert_close(got, right)
    logits[0, 17] = torch.nan
    assert ours(None, logits, None)[0].isnan().any(1).nonzero().tolist() == [[0]]


def test_other_routing_keeps_its_own_code(dtype):
    grouped = {"use_grouped_topk": True, "num_expert_group": 2, "topk_group": 1}
    for options in ({"scoring_func": "sigmoid"}, {"custom_routing_function": print}, grouped):
        ours, stock = routed(**options)
        assert ours == stock


def test_other_norms_keep_their_own_code(dtype):
    class Doubled(RMSNorm):
        def forward_native(self, x, residual=None):
            return 2 * super().forward_native(x)

    others = [Doubled(64, dtype=dtype), RMSNorm(64, var_hidden_size=32)]
    unusual = {"norm_before_gate": False}, {"group_size": 32}, {"activation": "sigmoid"}
    others += [RMSNormGated(64, **{"norm_before_gate": True} | own) for own in unusual]
    assert not any(map(swapped, others))
    wider = RMSNorm(64, dtype=torch.float64)
    assert swapped(wider)
    x = torch.randn(2, 64).to(dtype)
    assert torch.equal(wider(x), wider.forward_native(x))


@pytest.mark.parametrize("shape", [(1, 16384), (2, 3, 26), (200, 512), (0, 8)])
def test_swiglu(dtype, shape):
    layer = SiluAndMul()
    assert swapped(layer)
    x = (torch.randn(shape) * 8).to(dtype)
    x[..., :4] = torch.tensor([200, -200, 0, torch.nan])
    assert_rounded(layer(x), layer.forward_native(x.float()))


def test_the_rotary_embedding_of_transformers(dtype):
    theirs = modeling_llama.apply_rotary_pos_emb
    ours = cpu_step.rotary_like(theirs)
    fused = torch.randn(1, 90, 12, 64).to(dtype).transpose(1, 2)
    given = [fused[:, :8], fused[:, 8:10], *torch.randn(2, 1, 90, 64).to(dtype)]
    for got, right in zip(ours(*given), theirs(*(one.float() for one in given)), strict=True):
        assert got.transpose(1, 2).is_contiguous()
        assert_rounded(got, right)
    by_token = [given[0].transpose(1, 2), given[1].transpose(1, 2), *given[2:]]
    assert torch.equal(ours(*by_token, unsqueeze_dim=2)[0], theirs(*by_token, unsqueeze_dim=2)[0])
    assert (
        cpu_step.rotary_like(modeling_cohere.apply_rotary_pos_emb) is None
    )  # It pairs neighbours.


def test_only_the_layer_gets_our_rotary_embedding(dtype):
    config = modeling_llama.LlamaConfig(hidden_size=64, num_attention_heads=2)
    config._attn_implementation = "eager"
    layer, theirs = modeling_llama.LlamaAttention(config, 0), modeling_llama.apply_rotary_pos_emb
    layer.forward = inspect.unwrap(type(layer).forward).__get__(layer)  # As vLLM rewrites it.
    given = torch.randn(1, 5, 64).to(dtype), tuple(torch.rand(2, 1, 5, 32).to(dtype)), None
    with torch.no_grad():
        before = layer.to(dtype)(*given)[0]
        cpu_step.use_our_kernels(nn.ModuleList([layer]), is_compiled=False)
        torch.testing.assert_close(layer(*given)[0], before, atol=0.02, rtol=0)
    assert layer.forward.__func__.__globals__[cpu_step.ROTARY] is cpu_step.rotary_like(theirs)
    assert modeling_llama.apply_rotary_pos_emb is theirs


def plain_layer(weight):
    layer = nn.Module()
    layer.weight, layer.quant_method = nn.Parameter(weight), UnquantizedLinearMethod()
    layer.cpu_linear = nn.functional.linear
    return layer


def test_only_sixteen_bit_layers_that_are_left_to_torch_get_our_matmul(dtype):
    weight, x, bias = (torch.randn(shape).to(dtype) for shape in ((40, 64), (2, 5, 64), (40,)))
    left, odd, in_onednn = map(plain_layer, (weight, weight[:, :50].contiguous(), torch.empty(0)))
    cpu_step.replace_torchs_matmul(nn.Sequential(left, odd, in_onednn))
    assert odd.cpu_linear is in_onednn.cpu_linear is nn.functional.linear
    assert (left.cpu_linear is nn.functional.linear) == (dtype == torch.float32)
    right = nn.functional.linear(x.float(), weight.float(), bias.float())
    torch.testing.assert_close(
        left.cpu_linear(x, weight, bias).float(), right, rtol=0.01, atol=0.07
    )


def test_a_drafter_leaves_its_targets_layers_alone(dtype):
    own, borrowed = RMSNorm(64, dtype=dtype), RMSNorm(64, dtype=dtype)
    before = own._forward_method, borrowed._forward_method
    cpu_step.use_our_kernels(nn.Sequential(own, borrowed), is_compiled=False, borrowed={borrowed})
    assert own._forward_method != before[0]
    assert borrowed._forward_method == before[1]
