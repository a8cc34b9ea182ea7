"""The GGUF architectures that we serve, and the tensors that each has."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from anycard.checkpoint.gguf import configs
from anycard.checkpoint.gguf.metadata import Metadata
from anycard.checkpoint.gguf.rules import Rule, Rules, biases, where

TOP = {
    "token_embd.weight": Rule("model.embed_tokens.weight", "vocabulary hidden"),
    "output_norm.weight": Rule("model.norm.weight", "hidden"),
    "output.weight": Rule("lm_head.weight", "vocabulary hidden", needs="has_head"),
}
# Matrices that a converter may join by their rows, biases too.
MERGED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}


@dataclass(frozen=True)
class Architecture:
    model_type: str
    model_class: str
    configure: Callable[[Metadata, configs.Config], configs.Config]
    layer: tuple[Rules, ...]
    top: Rules = field(default_factory=lambda: TOP)
    merged: Mapping[str, tuple[str, ...]] = field(default_factory=lambda: MERGED)
    has_vision: bool = False
    stacks_plain_experts: bool = False  # vLLM takes unquantized experts only as gpt-oss has them.


def _norms(**names: str) -> dict[str, Rule]:
    return {f"{ours}.weight": Rule(f"{theirs}.weight", "hidden") for ours, theirs in names.items()}


def _mlp(parent: str, width: str, ending: str = "") -> dict[str, Rule]:
    return {
        f"ffn_gate{ending}.weight": Rule(f"{parent}.gate_proj.weight", f"{width} hidden"),
        f"ffn_up{ending}.weight": Rule(f"{parent}.up_proj.weight", f"{width} hidden"),
        f"ffn_down{ending}.weight": Rule(f"{parent}.down_proj.weight", f"hidden {width}"),
    }


def _experts(
    parent: str, gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj"
) -> dict[str, Rule]:
    return {
        "ffn_gate_exps.weight": Rule(f"{parent}.{{}}.{gate}.weight", "experts expert hidden"),
        "ffn_up_exps.weight": Rule(f"{parent}.{{}}.{up}.weight", "experts expert hidden"),
        "ffn_down_exps.weight": Rule(f"{parent}.{{}}.{down}.weight", "experts hidden expert"),
    }


def _router(module: str) -> dict[str, Rule]:
    return {"ffn_gate_inp.weight": Rule(f"{module}.weight", "experts hidden", is_widened=True)}


def _changed(rules: Rules, *names: str, **fields: object) -> dict[str, Rule]:
    changed = {name: rules[name]._replace(**fields) for name in names}  # type: ignore[arg-type]
    return {**rules, **changed}


def _folded(rules: Rules) -> dict[str, Rule]:
    """transformers adds 1 to these norms' weights as it runs. The converter has added it already."""
    norms = [name for name in rules if name.endswith("norm.weight")]
    return _changed(rules, *norms, change="subtract_one")


NORMS = _norms(attn_norm="input_layernorm", ffn_norm="post_attention_layernorm")
RENAMED_NORMS = _norms(attn_norm="input_layernorm", post_attention_norm="post_attention_layernorm")
MLP = _mlp("mlp", "mlp")
EXPERTS = _router("mlp.gate") | _experts("mlp.experts")
QKV = {
    "attn_q.weight": Rule("self_attn.q_proj.weight", "queries hidden"),
    "attn_k.weight": Rule("self_attn.k_proj.weight", "keys hidden"),
    "attn_v.weight": Rule("self_attn.v_proj.weight", "keys hidden"),
}
ATTENTION = QKV | {"attn_output.weight": Rule("self_attn.o_proj.weight", "hidden queries")}
NORMED_ATTENTION = ATTENTION | {
    "attn_q_norm.weight": Rule("self_attn.q_norm.weight", "head"),
    "attn_k_norm.weight": Rule("self_attn.k_norm.weight", "head"),
}
PAIRED_ATTENTION = _changed(ATTENTION, "attn_q.weight", "attn_k.weight", rows="pairs")

LLAMA = (
    NORMS,
    PAIRED_ATTENTION,
    where("has_attention_bias", biases(PAIRED_ATTENTION)),
    MLP,
    where("has_mlp_bias", biases(MLP)),
)
MIXTRAL = (
    NORMS,
    PAIRED_ATTENTION,
    _router("block_sparse_moe.gate"),
    _experts("block_sparse_moe.experts", gate="w1", up="w3", down="w2"),
)
QWEN3 = (NORMS, NORMED_ATTENTION, where("has_attention_bias", biases(ATTENTION)), MLP)

DELTA_NET = {
    "attn_qkv.weight": Rule(
        "linear_attn.in_proj_qkv.weight", "linear_qkv hidden", rows="values_after_keys"
    ),
    "attn_gate.weight": Rule("linear_attn.in_proj_z.weight", "linear_values hidden", rows="values"),
    "ssm_beta.weight": Rule(
        "linear_attn.in_proj_b.weight", "value_heads hidden", rows="value_heads", is_widened=True
    ),
    "ssm_alpha.weight": Rule(
        "linear_attn.in_proj_a.weight", "value_heads hidden", rows="value_heads", is_widened=True
    ),
    "ssm_conv1d.weight": Rule(
        "linear_attn.conv1d.weight", "linear_qkv convolution", rows="values_after_keys", new_axis=1
    ),
    "ssm_a": Rule("linear_attn.A_log", "value_heads", rows="value_heads", change="log_of_negative"),
    "ssm_dt.bias": Rule("linear_attn.dt_bias", "value_heads", rows="value_heads"),
    "ssm_norm.weight": Rule("linear_attn.norm.weight", "value_head"),
    "ssm_out.weight": Rule("linear_attn.out_proj.weight", "hidden linear_values", columns="values"),
}
GATED_ATTENTION = _changed(NORMED_ATTENTION, "attn_q.weight", shape="gated_queries hidden")
QWEN3_5 = (
    _folded(RENAMED_NORMS | where("has_attention", GATED_ATTENTION)),
    where("is_linear", DELTA_NET),
)
SHARED_EXPERT = _mlp("mlp.shared_expert", "shared_expert", "_shexp") | {
    "ffn_gate_inp_shexp.weight": Rule("mlp.shared_expert_gate.weight", "hidden", new_axis=0)
}

GEMMA_NORMS = RENAMED_NORMS | _norms(
    ffn_norm="pre_feedforward_layernorm", post_ffw_norm="post_feedforward_layernorm"
)
# Gemma 4's checkpoints keep the keys and values even of the layers that use another layer's.
SHARING_ATTENTION = _changed(
    _changed(NORMED_ATTENTION, "attn_v.weight", needs="has_values", is_spare=True),
    *("attn_k.weight", "attn_k_norm.weight"),
    needs="has_keys",
    is_spare=True,
)
GEMMA4_EXPERTS = {
    **_router("router.proj"),
    "ffn_gate_inp.scale": Rule("router.scale", "hidden"),
    "ffn_down_exps.scale": Rule("router.per_expert_scale", "experts"),
    **_experts("experts"),
    **_norms(
        pre_ffw_norm_2="pre_feedforward_layernorm_2",
        post_ffw_norm_1="post_feedforward_layernorm_1",
        post_ffw_norm_2="post_feedforward_layernorm_2",
    ),
}
LAYER_INPUT = {
    "inp_gate.weight": Rule("per_layer_input_gate.weight", "layer_input hidden"),
    "proj.weight": Rule("per_layer_projection.weight", "hidden layer_input"),
    **_norms(post_norm="post_per_layer_input_norm"),
}
LAYER_INPUTS = {
    "per_layer_token_embd.weight": Rule(
        "model.embed_tokens_per_layer.weight", "vocabulary layer_inputs"
    ),
    "per_layer_model_proj.weight": Rule(
        "model.per_layer_model_projection.weight", "layer_inputs hidden"
    ),
    "per_layer_proj_norm.weight": Rule("model.per_layer_projection_norm.weight", "layer_input"),
}
GEMMA4 = (
    GEMMA_NORMS,
    SHARING_ATTENTION,
    MLP,
    where("experts", GEMMA4_EXPERTS),
    where("layer_input", LAYER_INPUT),
    {"layer_output_scale.weight": Rule("layer_scalar", "one", if_absent=1.0)},
)

BIASED = ATTENTION | _router("mlp.router") | _experts("mlp.experts")
GPT_OSS = (
    RENAMED_NORMS,
    BIASED,
    biases(BIASED),
    {"attn_sinks.weight": Rule("self_attn.sinks", "heads")},
)

# By general.architecture.
ARCHITECTURES = {
    "llama": Architecture("llama", "LlamaForCausalLM", configs.llama, LLAMA),
    "mistral3": Architecture(
        "mistral", "MistralForCausalLM", configs.mistral3, LLAMA, has_vision=True
    ),
    "granite": Architecture("granite", "GraniteForCausalLM", configs.granite, LLAMA),
    "smollm3": Architecture(
        "smollm3", "SmolLM3ForCausalLM", configs.smollm3, (NORMS, PAIRED_ATTENTION, MLP)
    ),
    "qwen2": Architecture(
        "qwen2", "Qwen2ForCausalLM", configs.nothing, (NORMS, ATTENTION, biases(QKV), MLP)
    ),
    "qwen3": Architecture("qwen3", "Qwen3ForCausalLM", configs.qwen3, QWEN3),
    "qwen3moe": Architecture(
        "qwen3_moe", "Qwen3MoeForCausalLM", configs.qwen3_moe, (NORMS, NORMED_ATTENTION, EXPERTS)
    ),
    "qwen35": Architecture(
        "qwen3_5_text",
        "Qwen3_5ForCausalLM",
        configs.qwen3_5,
        (*QWEN3_5, MLP),
        top=_folded(TOP),
        has_vision=True,
    ),
    "qwen35moe": Architecture(
        "qwen3_5_moe_text",
        "Qwen3_5MoeForCausalLM",
        configs.qwen3_5_moe,
        (*QWEN3_5, EXPERTS, SHARED_EXPERT),
        top=_folded(TOP),
        has_vision=True,
    ),
    "gemma3": Architecture(
        "gemma3_text",
        "Gemma3ForCausalLM",
        configs.gemma3,
        (_folded(GEMMA_NORMS | NORMED_ATTENTION), MLP),
        top=_folded(TOP),
        has_vision=True,
    ),
    "gemma4": Architecture(
        "gemma4_text",
        "Gemma4ForCausalLM",
        configs.gemma4,
        GEMMA4,
        top=TOP | where("layer_input", LAYER_INPUTS),
        has_vision=True,
    ),
    # Early files of Ollama's have gate and up in one tensor, but with their rows in turns.
    "gpt-oss": Architecture(
        "gpt_oss",
        "GptOssForCausalLM",
        configs.gpt_oss,
        GPT_OSS,
        merged={"attn_qkv": MERGED["attn_qkv"]},
        stacks_plain_experts=True,
    ),
}
# What an architecture is instead, if the file has experts.
WITH_EXPERTS = {"llama": Architecture("mixtral", "MixtralForCausalLM", configs.mixtral, MIXTRAL)}
