"""Generates a quantized checkpoint, and the plain weights that it stands for."""

import json
import math
import re
from dataclasses import dataclass, field

import numpy as np
import torch
import transformers
from safetensors.torch import save_file

from support import float_packers, gguf_cases, packers, stacks
from support.models import CONFIGS
from support.packers import Layout

MIXTRAL_NAMES = {"mlp": "block_sparse_moe", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
PACKERS = packers.PACKERS | packers.W8A8_PACKERS
# transformers reads these models' plain experts only in stacks.
ONLY_STACKED = {"gpt_oss": "plain gpt-oss", "gemma4_text": "packed"}
SHARD_BYTES = 2 << 30
FLOAT_FORMATS = float_packers.FORMATS
DTYPE_NAMES = {torch.float16: "F16", torch.float32: "F32", torch.float8_e4m3fn: "F8_E4M3"}
DTYPE_NAMES |= {torch.int8: "I8", torch.uint8: "U8", torch.int32: "I32", torch.int64: "I64"}
QUANTIZABLE = re.compile(r"^(?!.*vis(ion|ual)).*layers\.\d+\..*(_proj|_mqa|_qkv|_z|\.w[123])$")
LOAD_TIME_EXCEPTIONS = re.compile("shared_expert")


@dataclass(frozen=True)
class Case:
    format: str  # A packer's name, "sym_int4", "plain", or one that `gguf_cases` knows.
    model: str = "dense"
    layout: Layout = field(default_factory=Layout)
    # (pattern, layout): the first that a module's name matches wins. None is 16 bits. With a format
    # of FLOAT_FORMATS, the name of another takes the place of a layout.
    overrides: tuple = ()
    head: bool = False
    tp: int = 1
    pp: int = 1
    expert_parallel: bool = False

    def layout_of(self, module):
        if gguf_cases.is_gguf(self):
            return None  # `gguf_cases.type_of` has its types.
        if self.format == "plain" or not (
            QUANTIZABLE.match(module) or (self.head and module == "lm_head")
        ):
            return None
        if self.format == "gpt-oss" and ".experts." not in module:
            return None
        usual = self.format if self.format in FLOAT_FORMATS else self.layout
        return next((found for rule, found in self.overrides if re.search(rule, module)), usual)

    def engine_options(self):
        return {
            "tensor_parallel_size": self.tp,
            "pipeline_parallel_size": self.pp,
            "enable_expert_parallel": self.expert_parallel,
            "quantization": "sym_int4" if self.format == "sym_int4" else None,
        }


def tensor_shapes(config):
    """As transformers builds the model, with experts one by one as quantizers save them."""
    built = transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
    with torch.device("meta"):
        model = getattr(transformers, config["architectures"][0])(built)
    shapes = {}
    for name, tensor in model.state_dict().items():
        parent, _, leaf = name.rpartition(".")
        if tensor.ndim == 3 and parent.endswith("experts"):
            parts = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
            is_gpt_oss = config["model_type"] == "gpt_oss"
            count, rows, columns = (tensor.mT if is_gpt_oss else tensor).shape
            for module in (f"{parent}.{e}.{part}" for e in range(count) for part in parts):
                shapes[f"{module}.weight"] = rows // len(parts), columns
                if is_gpt_oss:
                    shapes[f"{module}.bias"] = (rows // len(parts),)
        elif leaf.endswith("_proj_bias"):
            continue
        elif not (name == "lm_head.weight" and built.tie_word_embeddings):
            shapes[name] = tuple(tensor.shape)
    if config["model_type"] == "mixtral":  # Its files have older names than its modules.
        for new, old in MIXTRAL_NAMES.items():
            shapes = {name.replace(new, old): shape for name, shape in shapes.items()}
    return shapes


def quantization_config(case, layouts):
    """`layouts` has every linear module's, None where it is left in 16 bits."""
    base = case.layout
    unusual = {name: layout for name, layout in layouts.items() if layout != base}
    left = [name for name, layout in unusual.items() if layout is None]
    changed = {name: layout for name, layout in unusual.items() if layout}

    def settings(layout):
        return {"bits": layout.bits, "group_size": layout.group, "sym": layout.symmetric}

    if case.format.startswith("gptq"):
        dynamic = {
            f"{'+' if layout else '-'}:.*(?:{rule})": settings(layout) if layout else {}
            for rule, layout in case.overrides
        }
        return settings(base) | {
            "quant_method": "gptq",
            "desc_act": base.act_order,
            "checkpoint_format": case.format.replace("-", "_"),
            "lm_head": case.head,
            "dynamic": dynamic,
        }
    if case.format == "awq":
        return {
            "quant_method": "awq",
            "bits": base.bits,
            "group_size": base.group,
            "zero_point": True,
            "version": "gemm",
            "lm_head": case.head,
            "modules_to_not_convert": left,
        }
    if case.format.startswith("auto-round"):
        extra = {name: settings(layout) for name, layout in changed.items()}
        return settings(base) | {
            "quant_method": "auto-round",
            "data_type": "int",
            "packing_format": f"auto_round:auto_{'awq' if 'awq' in case.format else 'gptq'}",
            "extra_config": extra | {name: {"bits": 16, "data_type": "float"} for name in left},
        }
    if case.format in packers.W8A8_PACKERS:
        return _w8a8_config(left, is_static=case.format == "w8a8-static")
    targets = {layout: [] for layout in changed.values()} | {
        base: ["Linear"] + ["lm_head"] * case.head
    }
    for name, layout in changed.items():
        targets[layout].append(name)
    groups = {
        f"group_{index}": {"targets": names, "weights": _compressed_weights(layout)}
        for index, (layout, names) in enumerate(targets.items())
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": left,
    }


def _w8a8_config(ignored, is_static):
    int8 = {"num_bits": 8, "type": "int", "symmetric": True}
    weights, inputs = ("tensor", "tensor") if is_static else ("channel", "token")
    group = {
        "targets": ["Linear"],
        "weights": int8 | {"strategy": weights},
        "input_activations": int8 | {"strategy": inputs, "dynamic": not is_static},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ignored,
    }


def _compressed_weights(layout):
    grouping = {"strategy": "group", "group_size": layout.group}
    return {
        "num_bits": layout.bits,
        "type": "int",
        "symmetric": layout.symmetric,
        "actorder": "group" if layout.act_order else None,
        **({"strategy": "channel"} if layout.group == -1 else grouping),
    }


def _layouts(case, shapes):
    matrices = [name for name, shape in shapes.items() if len(shape) == 2 and "embed_" not in name]
    return {name[:-7]: case.layout_of(name[:-7]) for name in matrices if name.endswith(".weight")}


def _config(case, config, layouts):
    if case.format in FLOAT_FORMATS:
        return config | {"quantization_config": FLOAT_FORMATS[case.format].config(layouts)}
    if case.format not in PACKERS:
        return config
    return config | {"quantization_config": quantization_config(case, layouts)}


def generate(case, config=None, shapes=None, seed=0):
    """The config, the stored tensors and the plain float32 weights.

    `config` and `shapes` replace the model's own, for one that transformers cannot build.
    """
    rng = np.random.default_rng(seed)
    config = config or CONFIGS[case.model]
    shapes = shapes or tensor_shapes(config)
    layouts, stored, dense = _layouts(case, shapes), {}, {}
    for name, shape in shapes.items():
        module = name.removesuffix(".weight")
        layout = layouts.get(module)
        if gguf_cases.is_gguf(case) and (kind := gguf_cases.type_of(case, name)):
            is_only_looked_up = "embed_" in name and "lm_head.weight" in shapes
            spread = 1 if is_only_looked_up else shape[1] ** -0.5
            stored[name], dense[name] = gguf_cases.pack(kind, *shape, spread, rng)
            continue
        if layout in FLOAT_FORMATS:
            packed, dense[name] = FLOAT_FORMATS[layout].pack(*shape, rng)
            stored |= {f"{module}.{suffix}": tensor for suffix, tensor in packed.items()}
            continue
        if layout and case.format != "sym_int4":
            matrix = packers.Matrix.random(layout, *shape, rng)
            packed = PACKERS[case.format](matrix)
            stored |= {f"{module}.{suffix}": tensor for suffix, tensor in packed.items()}
            dense[name] = matrix.dense()
            continue
        spread = 1 if "embed_" in name else 0.2 if len(shape) < 2 else shape[1] ** -0.5
        values = rng.normal(1 if "norm" in name else 0, spread, shape)
        stored[name] = torch.tensor(values).bfloat16()
        rounded = layout and not LOAD_TIME_EXCEPTIONS.search(name)
        dense[name] = packers.sym_int4(stored[name]) if rounded else stored[name].float()
    return _config(case, config, layouts), _stacked(case, stored), dense


def _stacked(case, tensors):
    manner = case.format in FLOAT_FORMATS and FLOAT_FORMATS[case.format].stacks
    return stacks.stacked(tensors, manner) if manner else tensors


def save(folder, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    if any(isinstance(tensor, tuple) for tensor in tensors.values()):
        gguf_cases.save(folder, config, tensors)
        return folder
    (folder / "config.json").write_text(json.dumps({"dtype": "bfloat16"} | config))
    if config["model_type"] in ONLY_STACKED and not config.get("quantization_config"):
        tensors = stacks.stacked(tensors, ONLY_STACKED[config["model_type"]])
    contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(contiguous, folder / "model.safetensors", {"format": "pt"})
    return folder


def save_hollow(folder, case, config):
    """A checkpoint of any size as sparse files: real headers, no data. Returns its config and tensors."""
    shapes = tensor_shapes(config)
    layouts, tensors = _layouts(case, shapes), {}
    for name, shape in shapes.items():
        module = name.removesuffix(".weight")
        if (layout := layouts.get(module)) and case.format != "sym_int4":
            if layout in FLOAT_FORMATS:
                packed = float_packers.shapes(layout, *shape)
            else:
                packed = packers.shapes(case.format, layout, *shape)
            tensors |= {f"{module}.{suffix}": entry for suffix, entry in packed.items()}
        else:
            tensors[name] = torch.float16, shape
    if case.format in FLOAT_FORMATS and FLOAT_FORMATS[case.format].stacks:
        empty = {name: torch.empty(s, dtype=d, device="meta") for name, (d, s) in tensors.items()}
        tensors = {name: (t.dtype, tuple(t.shape)) for name, t in _stacked(case, empty).items()}
    folder.mkdir(parents=True, exist_ok=True)
    config = _config(case, config, layouts)
    (folder / "config.json").write_text(json.dumps(config))
    shards, end = [{}], 0
    for name, (dtype, shape) in tensors.items():
        if end > SHARD_BYTES:
            shards, end = [*shards, {}], 0
        start, end = end, end + dtype.itemsize * math.prod(shape)
        shards[-1][name] = {
            "dtype": DTYPE_NAMES[dtype],
            "shape": shape,
            "data_offsets": [start, end],
        }
    for number, header in enumerate(shards):
        text = json.dumps(header).encode()
        with (folder / f"model-{number}.safetensors").open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(
                8 + len(text) + max(entry["data_offsets"][1] for entry in header.values())
            )
    return config, tensors
