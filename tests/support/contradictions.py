"""Tiny checkpoints whose config or options say something else than their tensors do."""

import json
import os
import re
import zlib
from dataclasses import dataclass, field
from unittest import mock

import torch

from rehearsal import rehearse
from support import checkpoints, foresight, models, stacks
from support.checkpoints import Case

_TEXT = models.TINY | {"head_dim": 64}
_TOWER = {"hidden_size": 128, "intermediate_size": 256, "patch_size": 16}
_LAYERS = {"num_hidden_layers": 2, "num_attention_heads": 2}
_HYBRID = _TEXT | {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 32,
    "linear_value_head_dim": 16,
}
_HYBRID |= {"layer_types": ["linear_attention", "full_attention"]}
_HYBRID |= {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
_HYBRID |= {"shared_expert_intermediate_size": 128}
_MROPE = {"rope_type": "default", "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]}
_TIED = {"tie_word_embeddings": True}


def _model(model_type, architecture, **more):
    return {"model_type": model_type, "architectures": [architecture], **more}


CONFIGS = models.CONFIGS | {
    "qwen3": _model("qwen3", "Qwen3ForCausalLM", **_TEXT),
    "qwen3_next": _model("qwen3_next", "Qwen3NextForCausalLM", **_HYBRID),
    "qwen3_5": _model(
        "qwen3_5_moe",
        "Qwen3_5MoeForConditionalGeneration",
        tie_word_embeddings=False,
        text_config=_HYBRID | {"rope_parameters": _MROPE},
        vision_config=_TOWER
        | {"depth": 2, "num_heads": 2, "out_hidden_size": 256, "deepstack_visual_indexes": []},
    ),
    "gemma4": _model(
        "gemma4",
        "Gemma4ForConditionalGeneration",
        **_TIED,
        text_config=models.CONFIGS["gemma4_moe"] | _TIED | {"moe_intermediate_size": 128},
        vision_config=_TOWER | _LAYERS | {"num_key_value_heads": 2, "position_embedding_size": 64},
        audio_config={"hidden_size": 128, "output_proj_dims": 128} | _LAYERS,
    ),
    "gemma3": _model(
        "gemma3",
        "Gemma3ForConditionalGeneration",
        **_TIED,
        mm_tokens_per_image=4,
        text_config=_TEXT | _TIED,
        vision_config=_TOWER | _LAYERS | {"image_size": 64, "vision_use_head": False},
    ),
    "mistral3": _model(
        "mistral3",
        "Mistral3ForConditionalGeneration",
        tie_word_embeddings=False,
        text_config=_TEXT | {"model_type": "mistral"},
        vision_config=_TOWER
        | _LAYERS
        | {"model_type": "pixtral", "image_size": 64, "head_dim": 64},
    ),
}
DECODER = checkpoints.QUANTIZABLE.pattern
EVERYTHING, NOTHING = "", "^$"


@dataclass(frozen=True)
class _Selection(Case):
    """A case in which exactly the modules that `pattern` finds are quantized."""

    pattern: str = DECODER

    def layout_of(self, module):
        if self.format == "plain" or not re.search(self.pattern, module):
            return None
        return self.format if self.format in checkpoints.FLOAT_FORMATS else self.layout


@dataclass(frozen=True)
class Contradiction:
    model: str
    format: str = "plain"
    packed: str = DECODER  # It finds the modules whose tensors are quantized.
    claimed: str | None = None  # And this one those that the config says are, if it differs.
    stacked: bool = False  # Its experts are in 16 bits, and stacked as transformers saves them.
    without: str = NOTHING  # It finds the tensors that are left out.
    made: dict = field(default_factory=dict)  # Laid over the config before the tensors are made.
    said: dict = field(default_factory=dict)  # Laid over it afterwards.
    settings: dict = field(default_factory=dict)  # Laid over its quantization_config.
    options: dict = field(default_factory=dict)

    def write(self, folder):
        config = CONFIGS[self.model] | self.made
        packed = f"^(?!.*\\.experts\\.)(?=.*(?:{self.packed}))" if self.stacked else self.packed
        case = _Selection(self.format, self.model, pattern=packed)
        with mock.patch.dict(checkpoints.CONFIGS, {self.model: config}):
            _, tensors, _ = checkpoints.generate(case)
        if self.stacked:
            tensors = stacks.stacked(tensors, "packed")
        if self.format != "plain":
            claimed = packed if self.claimed is None else self.claimed
            config["quantization_config"] = self._lists(config, claimed) | self.settings
        if self.model == "gemma3":  # Its files have older names than its modules.
            tensors = {_as_gemma3_saves(name): one for name, one in tensors.items()}
        kept = {name: one for name, one in tensors.items() if not re.search(self.without, name)}
        return checkpoints.save(folder, config | self.said, kept)

    def _lists(self, config, claimed):
        shapes = checkpoints.tensor_shapes(config) | {"lm_head.weight": (1, 1)}
        case = _Selection(self.format, pattern=claimed)
        layouts = checkpoints._layouts(case, shapes)
        left = tuple((f"{re.escape(name)}$", None) for name, one in layouts.items() if not one)
        case = Case(self.format, overrides=left, head=bool(layouts["lm_head"]))
        return checkpoints._config(case, {}, layouts)["quantization_config"]


def _as_gemma3_saves(name):
    name = name.replace("model.vision_tower.", "vision_tower.vision_model.")
    return name.replace("model.language_model.", "language_model.model.").removeprefix("model.")


def try_out(folder, card, contradiction):
    """A job: what `check` says, and what the engine does with and without asking `check` first."""
    case, options = Case("plain"), {"dtype": "bfloat16", **contradiction.options}
    typed = {name: json.dumps(v) if isinstance(v, dict) else v for name, v in options.items()}
    verdict = foresight.judge(contradiction.write(folder), case, card, **typed)
    found = {"answer": verdict.answer, "needs": dict(verdict.needs), "findings": verdict.findings}
    try:
        rehearse.configure(folder, case, **options)
    except Exception as error:
        found["refusal"] = f"{type(error).__name__}: {error}"
    os.environ["ANYCARD_CHECKPOINT_CHECK"] = "0"
    try:
        found["weights"] = _checksums(rehearse.load(folder, case, **options)[0])
    except Exception as error:
        found["stop"] = f"{type(error).__name__}: {error}"
    return found


def _checksums(model):
    """Of every weight that the model holds. A KV cache's scales and unused shapes are none."""
    return {
        name: zlib.crc32(tensor.contiguous().flatten().view(torch.uint8).numpy())
        for name, tensor in model.state_dict().items()
        if not (tensor.is_meta or re.search(r"\._?(q|k|v|prob)_(scale|zero_point)$|_shape$", name))
    }
