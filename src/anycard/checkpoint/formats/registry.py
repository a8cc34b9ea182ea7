"""The formats and quantization methods that we know, and the questions asked of all of them."""

from anycard.checkpoint import weight_layout
from anycard.checkpoint.formats import (
    auto_round,
    awq,
    compressed,
    compressed_tensors,
    fp8,
    ggml,
    gptq,
    int8,
    modelopt,
    mxfp4,
    nvfp4,
    plain,
    quark,
    sym_int4,
)
from anycard.checkpoint.formats.base import LoweredFormat
from anycard.checkpoint.formats.module import FLOATS, OTHER_TENSORS, Tensors, first_of
from anycard.checkpoint.formats.settings import Config, QuantMethod
from anycard.checkpoint.headers import Tensor

# A module is in the first of these that recognises it. `Compressed` claims every packed module
# that it is asked about, so a new format goes before it.
FORMATS: tuple[LoweredFormat, ...] = (
    awq.Awq(),
    gptq.Gptq(),
    int8.Int8(),
    quark.QuarkInt4(),
    quark.QuarkUint4(),
    fp8.MxFp8(),
    fp8.Fp8(),
    nvfp4.NvFp4(),
    mxfp4.MxFp4(),
    *ggml.FORMATS.values(),
    compressed.Compressed(),
    plain.Plain(),
    sym_int4.SymInt4(),
)
LOWERED = {format.name: format for format in FORMATS}
weight_layout.FORMATS.update(LOWERED)

METHODS: dict[str, QuantMethod] = {
    method.name: method
    for method in (
        gptq.METHOD,
        awq.METHOD,
        auto_round.METHOD,
        fp8.METHOD,
        mxfp4.METHOD,
        modelopt.METHOD,
        quark.METHOD,
        ggml.METHOD,
        compressed_tensors.method(tuple(LOWERED.values())),
    )
}

# Experts that are stacked in one tensor are known by their down projection.
STACKED_CODES = ("down_proj", "down_proj_blocks", "down_proj_packed")
CODE_SUFFIXES = tuple(dict.fromkeys(["weight", *STACKED_CODES, *(f.codes for f in FORMATS)]))
SCALE_SUFFIXES = frozenset(suffix for format in FORMATS for suffix in format.scales)
QUANTIZED_SUFFIXES = frozenset(suffix for format in LOWERED.values() for suffix in format.suffixes)
GROUP_INDEXES = tuple(dict.fromkeys(f.group_index for f in LOWERED.values() if f.group_index))


def method_of(config: Config) -> QuantMethod | None:
    """None if we leave every checkpoint of that `quant_method` to vLLM."""
    if modelopt.wrote(config):
        return modelopt.METHOD
    name = str(config.get("quant_method", "")).lower().replace("_", "-")
    return METHODS.get(name.removeprefix("gpt-oss-"))  # vLLM renames gpt-oss's as it reads it.


def quantized_codes(tensors: Tensors) -> Tensor | None:
    """The module's weights, if they are a matrix or a stack in fewer than 16 bits."""
    codes = tensors.get(first_of(tensors, CODE_SUFFIXES))
    return codes if codes and codes.dtype not in FLOATS and len(codes.shape) > 1 else None


def lacks_codes(tensors: Tensors) -> bool:
    """Whether the module has scales, but not the weights that they belong to."""
    suffixes = tensors.keys() - OTHER_TENSORS
    if not suffixes or suffixes.intersection(CODE_SUFFIXES):
        return False
    return all(suffix.startswith(("weight_", "input_")) for suffix in suffixes)


def rows_of(tensors: Tensors) -> int | None:
    """The module's outputs, as far as its headers show."""
    counts = (format.rows(tensors) for format in LOWERED.values())
    return next(filter(None, counts), None)


def columns_come_from_config(tensors: Tensors) -> bool:
    return any(f.columns_from_config and f.codes in tensors for f in LOWERED.values())


def unread_suffixes(config: Config) -> set[str]:
    """The tensors of a checkpoint with this quantization config that decoding never reads."""
    return {suffix for format in LOWERED.values() for suffix in format.unread_suffixes(config)}


def is_quantized_at_load(name: str | None) -> bool:
    """Whether `name`, a value of --quantization, is a format that we round 16-bit weights to."""
    return name in LOWERED and LOWERED[name].quantizes_at_load
