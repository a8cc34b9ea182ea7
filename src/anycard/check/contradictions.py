"""Where the config, or vLLM's code for the model, builds other layers than the tensors fill.

Lists such as `ignore` are not among these, since the engine builds each layer as its tensors are.
"""

from collections.abc import Iterator, Mapping, Sequence

from anycard.check.layer_index import LayerIndex
from anycard.checkpoint.config import Config
from anycard.checkpoint.method import Method
from anycard.findings import Finding
from anycard.plan.model import Module

QKV = ("q_proj", "k_proj", "v_proj")
_ATTENTION = dict.fromkeys((*QKV, "o_proj"), ("attention_bias",))
# For each model, the keys of its config that vLLM reads to give a matrix a bias.
BIAS_KEYS: Mapping[str, Mapping[str, Sequence[str]]] = {
    "llama": {
        **dict.fromkeys(QKV, ("qkv_bias", "attention_bias", "bias")),
        "o_proj": ("attention_bias", "bias"),
        **dict.fromkeys(("gate_proj", "up_proj", "down_proj"), ("mlp_bias",)),
    },
    **dict.fromkeys(("gemma2", "gemma3_text", "gemma4_text"), _ATTENTION),
    **dict.fromkeys(("qwen3", "qwen3_moe", "glm4_moe"), dict.fromkeys(QKV, ("attention_bias",))),
}
# The tools that write these add a bias of zeros to layers that have none, and the engine drops it.
ADD_ZERO_BIASES = ("auto_gptq", "auto_awq", "inc")
# vLLM builds these routers in 16 bits, whatever the config says.
_QWEN = ("gate", "shared_expert_gate")
PLAIN_ROUTERS = {
    **dict.fromkeys(("qwen3_next", "qwen3_5_moe_text"), _QWEN),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3", "kimi_k2", "mixtral"), ("gate",)),
    **dict.fromkeys(("glm4_moe", "glm4_moe_lite"), ("gate",)),
}


def findings(inventory: LayerIndex, config: Config, method: Method) -> Iterator[Finding]:
    """The first of each kind."""
    modules = [
        named
        for entry in inventory.entries
        if entry.place == "decoder"
        for named in entry.modules()
    ]
    for judge in (_of_bias, _of_router):
        found = (judge(name, module, config, method) for name, module in modules)
        if finding := next(filter(None, found), None):
            yield finding


def takes_quantized_router(leaf: str, config: Config, method: Method) -> bool:
    if leaf == "gate" and PLAIN_ROUTERS.get(config.text_type) == _QWEN:
        return method.name == "inc"  # vLLM makes an exception for AutoRound.
    return (config.text_type, leaf) == ("qwen3_moe", "gate")


def _of_bias(name: str, module: Module, config: Config, method: Method) -> Finding | None:
    keys = BIAS_KEYS.get(config.text_type, {}).get(module.leaf)
    if not (keys and module.stored) or ".experts." in name:
        return None
    if config.text_type == "llama" and config.architectures != ["LlamaForCausalLM"]:
        return None  # Other classes share the model type, and have their own rules.
    if keys[0] == "qkv_bias":  # It overrules the other two, if it is there.
        keys = keys[:1] if keys[0] in config.text else keys[1:]
    asking = next((key for key in keys if config.text.get(key)), None)
    has_bias = "bias" in module.tensors
    if asking and not has_bias:
        message = f"config.json sets {asking}, and the checkpoint has no {name}.bias"
        return Finding("config-mismatch", message, _mend(asking, "false", config))
    if has_bias and not asking and method.name not in ADD_ZERO_BIASES:
        message = f"the checkpoint has {name}.bias, and config.json does not set {keys[0]}"
        return Finding("config-mismatch", message, _mend(keys[0], "true", config))
    return None


def _mend(key: str, value: str, config: Config) -> str:
    place = "config.json" if config.text is config.whole else "config.json's text_config"
    return f"If these are the right weights, set {key} to {value} in {place}."


def _of_router(name: str, module: Module, config: Config, method: Method) -> Finding | None:
    is_plain_in_vllm = module.leaf in PLAIN_ROUTERS.get(config.text_type, ())
    if not (is_plain_in_vllm and module.is_quantized):
        return None
    if takes_quantized_router(module.leaf, config, method):
        return None
    message = f"{name} is quantized, and vLLM loads this model's routers only in 16 bits"
    fix = "Use a release that leaves them out, or quantize it again and ignore them."
    return Finding("config-mismatch", message, fix)
