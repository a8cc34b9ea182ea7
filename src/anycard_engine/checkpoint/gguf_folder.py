"""A folder that shows vLLM a GGUF file as a transformers checkpoint.

It is in vLLM's cache, and holds the config, the tokenizer's files and links to the file's parts.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

from vllm import envs

from anycard import cache
from anycard.checkpoint.gguf import model
from anycard.checkpoint.gguf.model import GgufModel
from anycard.checkpoint.storage import Folder
from anycard.errors import AnycardError

# It marks the folder as ours, and holds the name of the first part.
FIRST_PART_FILE = "anycard-gguf.txt"


def make(folder: Path, found: GgufModel, side_files: Mapping[str, str]) -> Path:
    """`folder` has the parts. Other parts or other texts get another folder."""
    parts = [(folder / name).absolute() for name in found.header.files]
    texts = {**side_files, "config.json": json.dumps(found.config, indent=2)}
    texts[FIRST_PART_FILE] = parts[0].name

    def fill(staging: Path) -> None:
        for name, text in texts.items():
            (staging / name).write_text(text, encoding="utf-8", errors="surrogateescape")
        for part in parts:
            (staging / part.name).symlink_to(part)

    try:
        versions = [(str(part), part.stat().st_size, part.stat().st_mtime_ns) for part in parts]
        digest = hashlib.sha256(json.dumps([versions, texts]).encode()).hexdigest()[:16]
        return cache.ensure(Path(envs.VLLM_CACHE_ROOT, "anycard-folders", f"gguf-{digest}"), fill)
    except OSError as error:
        raise AnycardError(
            f"cannot prepare {parts[0]} for loading: {error.filename}: {error.strerror}",
            "Check its permissions, or set VLLM_CACHE_ROOT to a folder that can be written.",
        ) from None


def is_ours(folder: str) -> bool:
    return os.path.isfile(Path(folder, FIRST_PART_FILE))  # noqa: PTH113 (Path raises on a long name)


@lru_cache(maxsize=1)
def read(folder: str) -> GgufModel:
    """The model behind a folder from `make`."""
    first = Path(folder, FIRST_PART_FILE).read_text(encoding="utf-8", errors="surrogateescape")
    return model.read(Folder(Path(folder)), first)
