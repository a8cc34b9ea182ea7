"""Reads what `check` judges: a checkpoint's configs and headers. Its code is never run."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from anycard.checkpoint import documents, encoder, hub, shards, side_files
from anycard.checkpoint.encoder import Encoder
from anycard.checkpoint.faults import Unreadable
from anycard.checkpoint.gguf import model, naming, places, quants, tokenizer
from anycard.checkpoint.gguf.places import Source
from anycard.checkpoint.gguf.quants import Quant
from anycard.checkpoint.headers import Headers
from anycard.checkpoint.storage import Folder, Repository, Storage, locate
from anycard.errors import AnycardError
from anycard.findings import Finding
from anycard.process import say

OTHER_WEIGHTS = (".bin", ".pt", ".pth")
# Quantization configs that are stored apart from config.json.
# vLLM reads the first by itself, and the next two when --quantization asks for their format.
# The last is AutoRound's copy, which is only compared.
SIDECARS = (
    "hf_quant_config.json",
    "quantize_config.json",
    "quant_config.json",
    "quantization_config.json",
)


@dataclass(frozen=True)
class Checkpoint:
    name: str  # A hub id, a folder, or the name of one GGUF quant.
    config: Mapping[str, Any]
    headers: Headers  # Empty unless the weights are safetensors or GGUF files.
    files: Mapping[str, int | None] = field(default_factory=dict)  # Sizes, where they are known.
    shards: tuple[str, ...] = ()
    revision: str | None = None
    folder: Path | None = None  # Where it was read, unless that was the hub.
    chat_template: str | None = None
    sidecars: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    warnings: tuple[Finding, ...] = ()
    faults: tuple[Finding, ...] = ()  # Damage to the tokenizer and the other side files.
    stale: tuple[str, ...] = ()  # Old or duplicate weight files, which must not be loaded.
    encoder: Encoder = field(default_factory=Encoder)
    is_gguf: bool = False  # Then `shards` are its parts, and they hold the tokenizer too.
    repository: str | None = None  # Of a GGUF quant: its hub id, without the tag.
    parameters: int = 0  # Of a GGUF quant: the number of its weights.

    @property
    def download_bytes(self) -> int:
        return sum(self.files.get(shard) or 0 for shard in self.shards)


def load(
    name: str, revision: str | None = None, on_note: Callable[[str], None] = say
) -> Checkpoint:
    """`name` is a hub id, a hub URL, a folder, or any name of one GGUF quant."""
    found = find(name, revision, on_note)
    return of_quant(found, found.only()) if isinstance(found, Source) else found


def find(
    name: str, revision: str | None = None, on_note: Callable[[str], None] = say
) -> Checkpoint | Source:
    """As `load`, but of a GGUF model it reads no header yet, since there may be many quants."""
    if source := naming.evident(name, revision, on_note=on_note):
        return source
    place, pinned = locate(name, revision)
    if isinstance(place, Path):
        return _read(str(place), None, Folder(place))
    try:
        storage = Repository(place, pinned)
        return places.of_storage(storage, None, place, pinned) or _read(place, pinned, storage)
    except Unreadable as error:
        if error.code not in hub.CODES:
            raise
        if (cached := hub.cached_copy(place, pinned)) is None:
            if source := naming.in_place_of_hub(name, error, revision, on_note=on_note):
                return source
            raise naming.with_ollama_hint(name, error) from None
        try:
            checkpoint = _read(place, pinned, Folder(cached))
        except AnycardError:
            raise error from None
        on_note(f"{error.cause}; using the copy downloaded before")
        return checkpoint


def of_quant(source: Source, quant: Quant) -> Checkpoint:
    found = model.read(source.storage, quant.files[0])
    metadata = found.header.metadata
    findings = [*source.findings, *found.warnings, *tokenizer.findings(metadata)]
    return Checkpoint(
        name=source.name_of(quant),
        config=found.config,
        headers=found.headers,
        files={file: source.storage.files[file] for file in quant.files},
        shards=quant.files,
        revision=source.revision,
        folder=source.folder,
        chat_template=tokenizer.chat_template(metadata),
        warnings=tuple(one for one in findings if one.severity != "error"),
        faults=tuple(one for one in findings if one.severity == "error"),
        is_gguf=True,
        repository=source.repository,
        parameters=sum(math.prod(tensor.shape) for tensor in found.header.tensors.values()),
    )


def _read(name: str, revision: str | None, storage: Storage) -> Checkpoint:
    files = storage.files
    config_file = next((file for file in hub.CONFIG_FILES if file in files), None)
    has_weights = any(
        file.endswith((".safetensors", *OTHER_WEIGHTS)) and not file.startswith(".")
        for file in files
    )
    if not has_weights and (unusable := next(filter(quants.has_suffix, files), None)):
        cause = f"{name} holds no language model, only other GGUF files such as {unusable}"
        raise Unreadable("bad-shard", cause, "Name the model's own file or repository.")
    if config_file is None:
        is_adapter = "adapter_config.json" in files
        raise Unreadable(
            "bad-config",
            f"{name} is a LoRA adapter" if is_adapter else f"{name} holds no config.json",
            "Check its base model." if is_adapter else "Name the folder or repository of a model.",
        )
    text = documents.read(storage, config_file)
    config = documents.parse_object(storage, config_file, text)
    found = shards.find(storage) if config_file == "config.json" else shards.Shards((), {}, ())
    if not found.files and not has_weights:
        raise Unreadable("bad-shard", f"{name} holds no safetensors files", shards.FINISH)
    return Checkpoint(
        name=name,
        config=config,
        headers=found.headers,
        files=files,
        shards=found.files,
        revision=revision,
        folder=storage.root if isinstance(storage, Folder) else None,
        chat_template=_chat_template(storage),
        sidecars={file: documents.read_object(storage, file) for file in SIDECARS if file in files},
        warnings=(*found.warnings(), *_encoding_warnings(storage, text)),
        faults=tuple(side_files.faults(storage)),
        stale=found.stale,
        encoder=encoder.read(storage, config),
    )


def _encoding_warnings(storage: Storage, config: bytes) -> tuple[Finding, ...]:
    """A byte order mark only matters on the hub. In a folder, the engine strips it."""
    if not (storage.is_remote and config.startswith(documents.BYTE_ORDER_MARKS)):
        return ()
    message = "config.json starts with a byte order mark, which vLLM cannot read from the hub"
    fix = "Use `anycard up`, or download the model and serve its folder."
    return (Finding("bad-config", message, fix, "warning"),)


def _chat_template(storage: Storage) -> str | None:
    """A damaged file counts as an absent one here; `side_files` reports it."""
    try:
        if "chat_template.jinja" in storage.files:
            return documents.read(storage, "chat_template.jinja").decode("utf-8-sig", "replace")
        for name in ("tokenizer_config.json", "chat_template.json"):
            if name not in storage.files:
                continue
            template = documents.read_object(storage, name).get("chat_template")
            if isinstance(template, list):  # Several, by name.
                template = "\n".join(
                    str(t.get("template")) for t in template if isinstance(t, dict)
                )
            if template and isinstance(template, str):
                return template
    except Unreadable as error:
        if error.code in hub.CODES:
            raise
    return None
