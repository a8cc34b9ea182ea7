"""The values of `tokenizer.ggml.pre` that we know, from configs/pre_tokenizers.yaml."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

import yaml

from anycard.resources import CONFIGS

PART = re.compile(r"<(\w+)>")


@dataclass(frozen=True)
class PreTokenizer:
    splits: tuple[str, ...] = ()
    ignore_merges: bool = False
    add_bos: bool = False


@cache
def by_name() -> Mapping[str, PreTokenizer]:
    table = yaml.safe_load((CONFIGS / "pre_tokenizers.yaml").read_bytes())

    def whole(pattern: str) -> str:
        return PART.sub(lambda found: table["parts"][found[1]], pattern).replace("\n", "")

    known: dict[str, PreTokenizer] = {}
    for row in table["pre_tokenizers"]:
        names, splits = row.pop("names"), row.pop("splits")
        known |= dict.fromkeys(names, PreTokenizer(tuple(map(whole, splits)), **row))
    return known
