"""The tensors and the quantization config that each producer makes of a model's 16-bit matrices."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from anycard.checkpoint.headers import Headers, Tensor
from anycard.checkpoint.weight_layout import ceil_div

# No producer here quantizes the towers, the head, the routers, or a delta net's narrow gates.
NEVER = (
    "vis(ion|ual)|audio",
    "lm_head",
    r"\.gate$|router|shared_expert_gate|mtp\.fc",
    "_[ab]$|_ba$",
)
NOT_LINEAR = re.compile("embed_tokens|pos_embed")
STACK = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)")
FP8_BLOCK = 128
MXFP4_BLOCK = 32
FORMAT_NAMES = {
    "fp8-block": "FP8",
    "fp8-channel": "FP8",
    "w4a16": "INT4",
    "gptq": "INT4",
    "auto-round": "INT4",
    "mxfp4": "MXFP4",
}


@dataclass(frozen=True)
class Recipe:
    method: str  # A key of FORMAT_NAMES.
    group: int = 0
    but: Sequence[str] = ()  # Patterns of the modules that stay in 16 bits, besides NEVER.
    in_8_bits: Sequence[str] = ()

    @property
    def left_alone(self) -> tuple[str, ...]:
        return (*NEVER, *self.but)

    def bits(self, module: str) -> int:
        if any(re.search(pattern, module) for pattern in self.left_alone):
            return 16
        return 8 if any(re.search(pattern, module) for pattern in self.in_8_bits) else 4


def pack(plain: Headers, recipe: Recipe) -> tuple[dict[str, Any], Headers]:
    """The quantization config, and the tensors."""
    if recipe.method == "mxfp4":
        kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
        return {"quant_method": "mxfp4", "modules_to_not_convert": kept}, _mxfp4_experts(plain)
    tensors: Headers = {}
    left = []
    for name, tensor in _unstacked(plain).items():
        module = name.removesuffix(".weight")
        is_linear = module != name and len(tensor.shape) == 2 and not NOT_LINEAR.search(name)
        if is_linear and (bits := recipe.bits(module)) < 16:
            parts = _matrix(recipe, bits, *tensor.shape)
            tensors |= {f"{module}.{suffix}": part for suffix, part in parts.items()}
        else:
            tensors[name] = tensor
            if is_linear:
                left.append(module)
    return _config(recipe, left), tensors


def _unstacked(plain: Headers) -> Headers:
    """transformers keeps a layer's experts in two tensors, and producers save them one by one."""
    tensors: Headers = {}
    for name, tensor in plain.items():
        if not (stack := STACK.fullmatch(name)):
            tensors[name] = tensor
            continue
        experts, rows, columns = tensor.shape
        leaves = ("gate_proj", "up_proj") if stack[2] == "gate_up_proj" else (stack[2],)
        matrix = Tensor(tensor.dtype, (rows // len(leaves), columns))
        for expert in range(experts):
            tensors |= {f"{stack[1]}.{expert}.{leaf}.weight": matrix for leaf in leaves}
    return tensors


def _mxfp4_experts(plain: Headers) -> Headers:
    tensors: Headers = {}
    for name, tensor in plain.items():
        if STACK.fullmatch(name):
            experts, columns, rows = tensor.shape
            blocks = (experts, rows, columns // MXFP4_BLOCK)
            tensors[f"{name}_blocks"] = Tensor("U8", (*blocks, MXFP4_BLOCK // 2))
            tensors[f"{name}_scales"] = Tensor("U8", blocks)
        else:
            tensors[name] = tensor
    return tensors


def _matrix(recipe: Recipe, bits: int, rows: int, columns: int) -> Headers:
    fp8 = Tensor("F8_E4M3", (rows, columns))
    if recipe.method == "fp8-block":
        blocks = (ceil_div(rows, FP8_BLOCK), ceil_div(columns, FP8_BLOCK))
        return {"weight": fp8, "weight_scale_inv": Tensor("BF16", blocks)}
    if recipe.method == "fp8-channel":
        return {"weight": fp8, "weight_scale": Tensor("BF16", (rows, 1))}
    groups, in_word = ceil_div(columns, recipe.group), 32 // bits
    if recipe.method == "w4a16":
        return {
            "weight_packed": Tensor("I32", (rows, columns // in_word)),
            "weight_scale": Tensor("BF16", (rows, groups)),
            "weight_shape": Tensor("I64", (2,)),
        }
    parts = {
        "qweight": Tensor("I32", (columns // in_word, rows)),
        "qzeros": Tensor("I32", (groups, rows // in_word)),
        "scales": Tensor("F16", (groups, rows)),
    }
    if recipe.method == "gptq":
        parts["g_idx"] = Tensor("I32", (columns,))
    return parts


def _config(recipe: Recipe, left: Sequence[str]) -> dict[str, Any]:
    """Real configs list each module that they leave alone. Patterns say the same in less room."""
    alone = f".*({'|'.join(recipe.left_alone)}).*"
    symmetric = {"bits": 4, "group_size": recipe.group, "sym": True}
    if recipe.method == "fp8-block":
        return {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [FP8_BLOCK, FP8_BLOCK],
            "modules_to_not_convert": sorted(left),
        }
    if recipe.method == "gptq":
        dynamic: Mapping[str, object] = {f"-:{alone}": {}}
        return {"quant_method": "gptq", **symmetric, "desc_act": False, "dynamic": dynamic}
    if recipe.method == "auto-round":
        extra = {alone: {"bits": 16, "data_type": "fp"}}
        if recipe.in_8_bits:
            extra[f".*({'|'.join(recipe.in_8_bits)}).*"] = {"bits": 8}
        packing = {"packing_format": "auto_round:auto_gptq", "data_type": "int"}
        return {"quant_method": "auto-round", **symmetric, **packing, "extra_config": extra}
    if recipe.method == "w4a16":
        packed, inputs = "pack-quantized", None
        weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": recipe.group}
    else:
        packed = "float-quantized"
        weights = {"num_bits": 8, "type": "float", "strategy": "channel"}
        inputs = weights | {"strategy": "token", "dynamic": True}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": packed,
        "config_groups": {"group_0": group},
        "ignore": [f"re:{alone}"],
    }
