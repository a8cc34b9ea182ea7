"""Which attention layers vLLM refuses on each family of cards, as `make generate` has recorded."""

import json
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from anycard.resources import CONFIGS

FILE = CONFIGS / "attention.json"
FP8_CACHES = ("fp8", "fp8_e4m3", "fp8_e5m2")
# "explicit" is a cache of float16 or bfloat16 that the user has named, as the model's dtype is.
CACHES = ("auto", "explicit", *FP8_CACHES)
# The values of --attention-backend that were tried. The others need packages or models of their own.
BACKENDS = (
    "auto",
    "FLASH_ATTN",
    "FLASHINFER",
    "TRITON_ATTN",
    "FLEX_ATTENTION",
    "ROCM_ATTN",
    "TRITON_MLA",
)
# Kernels ask for a multiple of one of these, so each stands for its odd multiples. 0 is no option.
BLOCKS = (0, 8, 16, 32, 64)


class Layer(NamedTuple):
    """All that vLLM's choice of a backend depends on."""

    head: int  # The head size. With MLA, it is the latent's with the rotary part.
    mla: bool = False
    backend: str = "auto"
    dtype: str = "bfloat16"
    cache: str = "auto"
    block: int = 0
    window: bool = False
    sinks: bool = False
    images: bool = False  # An image's tokens attend to each other both ways.
    head_scales: bool = False  # The checkpoint has a cache scale for each head.


@cache
def _families() -> Any:
    return json.loads(FILE.read_bytes())


def is_recorded(family: str, layer: Layer) -> bool:
    has_head = _tried_head(family, layer) is not None
    return has_head and layer.backend in BACKENDS and layer.cache in CACHES


def refusal(family: str, layer: Layer) -> str | None:
    """The backend that vLLM chooses and then cannot build, "" if it finds none, or else None."""
    block = max(size for size in BLOCKS if not size or layer.block % size == 0)
    tried = layer._asdict() | {
        "head": _tried_head(family, layer),
        "block": layer.block and (block or BLOCKS[1]),
    }
    for row in _families()[family]["refused"]:
        if all(tried[name] in values for name, values in row["when"].items()):
            return str(row["by"])
    return None


def forced_backend(family: str, model_type: str) -> str:
    """What vLLM takes for a model whose layers differ in head size, if the user names none."""
    return str(_families()[family]["forced"].get(model_type, "auto"))


def prefills_latent(family: str, sizes: Sequence[int]) -> bool:
    """Whether MLA has a kernel for this qk_nope_head_dim, qk_rope_head_dim and v_head_dim."""
    taken = _families()[family]["latent_heads"]
    return taken is None or list(sizes) in taken


def _tried_head(family: str, layer: Layer) -> int | None:
    """The size that was tried in the place of all those that the backends treat alike."""
    alike = _families()[family]["mla_heads" if layer.mla else "heads"]
    return next((int(sizes[0]) for sizes in alike if layer.head in sizes), None)
