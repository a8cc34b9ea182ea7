"""Finds a model in Ollama's store, which is only read.

A store keeps each file as blobs/sha256-DIGEST, and for each name a manifest that lists those files
as layers, at TREE/HOST/NAMESPACE/MODEL/TAG.
"""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from anycard.checkpoint import documents
from anycard.checkpoint.faults import Unreadable
from anycard.checkpoint.storage import Folder
from anycard.errors import suggest
from anycard.findings import Finding

SCHEME = "ollama://"
VARIABLE = "OLLAMA_MODELS"
SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")
TREES = ("manifests-v2", "manifests")  # Ollama reads the first, and then the older one.
HOST, NAMESPACE, TAG = "registry.ollama.ai", "library", "latest"
SAME_HOSTS = {"ollama.com": HOST, "huggingface.co": "hf.co"}
NAME = re.compile(
    r"(?:(?:(?P<host>\w[\w.:-]*)/)?(?P<namespace>\w[\w-]*)/)?(?P<model>\w[\w.-]*)"
    r"(?::(?P<tag>\w[\w.-]*))?",
    re.ASCII,
)
DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
LAYER = "application/vnd.ollama.image."
# Of the builds in a manifest list, the one for llama.cpp is nearest to its converter's files.
RUNNERS = ("llamacpp", "ollama")
MAX_MANIFEST_BYTES = 4 << 20
# The layers that Ollama applies to each request, and we do not.
UNAPPLIED = {
    "template": "template",
    "prompt": "template",
    "system": "system prompt",
    "messages": "messages",
    "params": "parameters",
}


class Name(NamedTuple):
    host: str
    namespace: str
    model: str
    tag: str

    def __str__(self) -> str:
        """As `ollama list` shows it."""
        if self.host != HOST:
            return f"{self.host}/{self.namespace}/{self.model}:{self.tag}"
        owner = "" if self.namespace == NAMESPACE else f"{self.namespace}/"
        return f"{owner}{self.model}:{self.tag}"


@dataclass(frozen=True)
class Model:
    name: Name
    file: Path
    findings: tuple[Finding, ...]


def parse(text: str) -> Name | None:
    if not (found := NAME.fullmatch(text)):
        return None
    host = (found["host"] or HOST).lower()
    host = SAME_HOSTS.get(host, host)
    return Name(host, found["namespace"] or NAMESPACE, found["model"], found["tag"] or TAG)


def stores() -> list[Path]:
    if given := os.environ.get(VARIABLE, "").strip().strip("\"'"):
        return [Path(os.path.expanduser(given)).absolute()]  # noqa: PTH111 (Path may raise)
    return [Path(os.path.expanduser("~/.ollama/models")), SERVICE_STORE]  # noqa: PTH111


def is_installed() -> bool:
    return any(os.path.isdir(store) or _is_closed(store) for store in stores())  # noqa: PTH112


def find(name: Name) -> Model | None:
    """Ollama ignores letter case in names."""
    for known, store, manifest in _manifests():
        if str(known).lower() == str(name).lower():
            return _model(known, store, manifest)
    return None


def models() -> Iterator[Model]:
    """Every model that `find` would give. Those that it would refuse are left out."""
    seen = set()
    for name, store, manifest in _manifests():
        if str(name).lower() not in seen:
            seen.add(str(name).lower())
            with suppress(Unreadable):
                yield _model(name, store, manifest)


def other_tags(name: Name) -> list[str]:
    wanted = str(name._replace(tag="")).lower()
    names = dict.fromkeys(str(known) for known, _, _ in _manifests())
    return [known for known in names if known.lower().startswith(wanted)]


def absent(name: Name) -> Unreadable:
    """The error for a name that `find` does not find."""
    fix = f"Run `ollama pull {name}`, or set {VARIABLE} to the folder that holds its models."
    if others := other_tags(name):
        fix = f"Name one that it has ({', '.join(others)}), or run `ollama pull {name}`."
    elif closed := next(filter(_is_closed, stores()), None):
        fix = f"You may not read {closed}: join the group that owns it, usually `ollama`."
    else:
        fix = suggest(str(name), (str(known) for known, _, _ in _manifests()), fix)
    places = " or ".join(map(str, stores()))
    return Unreadable("model-not-found", f"Ollama has no model {name} in {places}", fix)


def _is_closed(store: Path) -> bool:
    try:
        next(store.iterdir(), None)
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def _manifests() -> Iterator[tuple[Name, Path, Path]]:
    """Each name, its store and its manifest, in the order in which they count."""
    for store in stores():
        for tree in TREES:
            try:
                paths = sorted((store / tree).glob("*/*/*/*"))
            except OSError:
                continue
            for path in filter(os.path.isfile, paths):
                if name := parse("{}/{}/{}:{}".format(*path.parts[-4:])):
                    yield name, store, path


def _model(name: Name, store: Path, manifest: Path) -> Model:
    try:
        layers = _layers(name, store, _read(name, manifest))
        kinds = [str(layer["mediaType"]).partition(";")[0].removeprefix(LAYER) for layer in layers]
        blobs = [
            _blob(store, layer["digest"])
            for layer, kind in zip(layers, kinds, strict=True)
            if kind == "model"
        ]
    except (LookupError, TypeError, AttributeError):
        cause = f"{manifest} is not a manifest as Ollama writes them"
        raise Unreadable("bad-config", cause, _pull_again(name)) from None
    if "adapter" in kinds:
        raise Unreadable(
            "unsupported-architecture",
            f"Ollama's {name} has a LoRA adapter, which this engine cannot apply to a GGUF file",
            "Merge the two with llama.cpp's llama-export-lora, and name the merged file.",
        )
    if len(blobs) != 1:
        how = f"is split into {len(blobs)} blobs" if blobs else "has no weights in GGUF"
        fix = "Name another tag of it, or its GGUF release on the hub, as org/name-GGUF:Q4_K_M."
        raise Unreadable("unknown-quantization", f"Ollama's {name} {how}", fix)
    if not os.path.isfile(blobs[0]):  # noqa: PTH113 (Path raises if we may not look)
        cause = f"cannot find {blobs[0]}, the weights of Ollama's {name}"
        raise Unreadable("bad-shard", cause, _pull_again(name))
    return Model(name, blobs[0], tuple(_findings(name, kinds)))


def _layers(name: Name, store: Path, manifest: Mapping[str, Any]) -> list[Any]:
    """A manifest list has a build for each of Ollama's runners. Not all need have been pulled."""
    if not manifest.get("manifests"):
        return list(manifest["layers"] or ())  # A model in Ollama's cloud has null.
    for runner in RUNNERS:
        for build in manifest["manifests"]:
            if str(build.get("runner")).lower() != runner:
                continue
            if build.get("layers"):
                return list(build["layers"])
            if os.path.isfile(blob := _blob(store, build["digest"])):  # noqa: PTH113
                layers = list(_read(name, blob)["layers"])
                if all(os.path.isfile(_blob(store, one["digest"])) for one in layers):  # noqa: PTH113
                    return layers
    return []


def _read(name: Name, file: Path) -> dict[str, Any]:
    try:
        return documents.read_object(Folder(file.parent), file.name, MAX_MANIFEST_BYTES)
    except Unreadable as error:
        fix = _pull_again(name) if error.code == "bad-config" else error.fix
        raise Unreadable(error.code, error.cause, fix) from None


def _blob(store: Path, digest: str) -> Path:
    if not (found := DIGEST.fullmatch(digest)):
        raise LookupError(digest)
    return store / "blobs" / f"sha256-{found[1]}"


def _pull_again(name: Name) -> str:
    return f"Run `ollama pull {name}` again."


def _findings(name: Name, kinds: list[str]) -> Iterator[Finding]:
    if "projector" in kinds:
        message = f"Ollama's {name} has a vision projector, which is not loaded: it serves text"
        yield Finding("ollama-layers", message, "For images, use its safetensors release.", "note")
    if unapplied := list(dict.fromkeys(UNAPPLIED[kind] for kind in kinds if kind in UNAPPLIED)):
        changes_answers = "system" in kinds or "messages" in kinds
        yield Finding(
            "ollama-layers",
            f"the Modelfile of {name} is not applied ({', '.join(unapplied)}): "
            "the chat template and the stop tokens are the GGUF file's own",
            f"Send what you need of `ollama show --modelfile {name}` with each request.",
            "warning" if changes_answers else "note",
        )
