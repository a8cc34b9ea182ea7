"""A matrix of a GGUF file, in ggml's own blocks. Each of ggml's quantized types is a format."""

import math
from typing import Any

from anycard.checkpoint.encodings import BLOCK, EncodingName
from anycard.checkpoint.formats.base import LoweredFormat
from anycard.checkpoint.formats.module import (
    DAMAGED,
    QuantizedModule,
    Shapes,
    Tensors,
    matrix_shape,
)
from anycard.checkpoint.formats.settings import Config, QuantConfig, QuantMethod, QuantSettings
from anycard.checkpoint.gguf.types import TYPES, GgmlType
from anycard.checkpoint.weight_layout import WeightLayout
from anycard.errors import AnycardError

NAME = "gguf"
# If a module has this tensor, its columns are equal runs, and it gives each run's place in the file.
COLUMN_RUNS = "column_runs"
# Each type's encoding and nominal bits. The first three are what other formats hold too, so tuned
# kernels take them. The rest have float mins, scales in two levels, or tables.
CODES: dict[str, tuple[EncodingName, int]] = {
    "Q4_0": ("int", 4),
    "Q8_0": ("int", 8),
    "MXFP4": ("mxfp4", 4),
    "Q4_1": ("q4_1", 4),
    "Q5_0": ("q5_0", 5),
    "Q5_1": ("q5_1", 5),
    "Q2_K": ("q2_k", 2),
    "Q3_K": ("q3_k", 3),
    "Q4_K": ("q4_k", 4),
    "Q5_K": ("q5_k", 5),
    "Q6_K": ("q6_k", 6),
    "IQ4_NL": ("iq4_nl", 4),
    "IQ4_XS": ("iq4_xs", 4),
    "IQ1_S": ("iq1", 1),
    "IQ1_M": ("iq1", 1),
    "IQ2_XXS": ("iq2", 2),
    "IQ2_XS": ("iq2", 2),
    "IQ2_S": ("iq2", 2),
    "IQ3_XXS": ("iq3_xxs", 3),
    "IQ3_S": ("iq3_s", 3),
}


class Ggml(LoweredFormat):
    kind: GgmlType

    @property
    def title(self) -> str:
        return self.kind.name

    def holds(self, tensors: Tensors, settings: QuantSettings) -> bool:
        return settings.method == NAME and self.codes in tensors

    def is_matrix(self, tensors: Tensors, settings: QuantSettings | None) -> bool:
        return bool(settings and self.holds(tensors, settings))

    def columns(self, tensors: Tensors, settings: QuantSettings | None) -> int | None:
        shape = matrix_shape(tensors, self.codes)
        return shape[1] // self.kind.block_bytes * self.kind.block if shape else None

    def layout(self, module: QuantizedModule) -> WeightLayout:
        module.require_matrix(self.codes, ("U8",))
        module.allow_only({self.codes, COLUMN_RUNS})
        rows, columns = module.tensors[self.codes].shape[0], self.columns(module.tensors, None)
        if columns != module.columns:
            cause = f"{module.name} has {columns} inputs, and its layer needs {module.columns}"
            raise AnycardError(cause, DAMAGED)
        runs = module.tensors[COLUMN_RUNS].shape[0] if COLUMN_RUNS in module.tensors else 1
        if not runs or columns % (runs * BLOCK):
            raise AnycardError(f"{module.name} cannot be cut into {runs} runs of blocks", DAMAGED)
        return self.layout_of(rows, columns, frozenset(module.tensors), columns // runs)

    def layout_of(
        self, rows: int, columns: int, tensors: frozenset[str], run: int = 0
    ) -> WeightLayout:
        """Reordering runs of `run` columns may cut a super-block, whose scale is then repeated."""
        encoding, bits = CODES[self.kind.name]
        group = math.gcd(self.kind.block, run)
        return WeightLayout(
            self.name, rows, columns, bits, group, tensors=tensors, encoding=encoding
        )

    def shapes(self, layout: WeightLayout, rows: int) -> Shapes:
        return {self.codes: (rows, self.kind.row_bytes(layout.columns))}

    def bits_per_weight(self, layout: WeightLayout) -> float:
        return 8 * self.kind.block_bytes / self.kind.block

    def describe(self, layout: WeightLayout) -> str:
        return f"gguf {self.kind.name}"


def _format(kind: GgmlType) -> Ggml:
    fields: dict[str, Any] = {
        "kind": kind,
        "name": f"gguf-{kind.name.lower()}",
        "codes": kind.suffix,
    }
    made: Ggml = type(kind.name, (Ggml,), fields | {"suffixes": frozenset({kind.suffix})})()
    return made


def is_gguf(layout: WeightLayout) -> bool:
    return layout.packing.startswith(NAME)


def of_encoding(encoding: str) -> Ggml:
    """The first format in that encoding. Only the codebooks have several."""
    return next(FORMATS[name] for name, (own, _) in CODES.items() if own == encoding)


def read_config(config: Config) -> QuantConfig:
    settings = QuantSettings(method=NAME, packings=())
    return lambda _: settings


FORMATS = {name: _format(TYPES[name]) for name in CODES}
METHOD = QuantMethod(NAME, vllm_names=(NAME,), read=read_config)
