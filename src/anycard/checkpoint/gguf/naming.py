"""Which GGUF model a name means. docs/how-to/serve-gguf.md gives the order of the meanings."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from anycard.checkpoint import hub, storage
from anycard.checkpoint.faults import Unreadable
from anycard.checkpoint.gguf import model, ollama, places, quants
from anycard.checkpoint.gguf.places import Source
from anycard.errors import AnycardError
from anycard.process import say

OLLAMA_PREFIX = re.compile(
    r"ollama://|(https?://)?(www\.)?(ollama\.com|registry\.ollama\.ai)/", re.IGNORECASE
)
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# The hub's oldest models have no owner in their names. It gives out no more such names.
OWNERLESS_ON_HUB = re.compile(
    r"(distil)?(gpt2|bert|roberta)(-.*)?|(albert|camembert|t5|transfo-xl|xlm|xlnet)-.*"
    r"|ctrl|openai-gpt"
)


@dataclass(frozen=True)
class _OnHub:
    repository: str
    tag: str | None
    revision: str | None


def fetch(source: Source, download_dir: str | None = None) -> Path:
    """The first file of the source's only quant. It says what of an Ollama model is left out."""
    quant = source.only()
    for finding in source.findings:
        say(f"{finding.severity}: {finding.message}. {finding.fix}")
    if source.folder:
        return source.folder / quant.files[0]
    from huggingface_hub import constants

    from anycard.checkpoint import download

    cache = Path(download_dir or constants.HF_HUB_CACHE).expanduser().absolute()
    files = download.plan(str(source.repository), source.revision, cache, only=quant.files)
    if files.missing_bytes:  # A model that we would refuse is not worth its download.
        model.read(source.storage, quant.files[0])
    download.fetch(files)
    return files.snapshot / quant.files[0]


def find(
    name: str,
    revision: str | None,
    cache_dir: str | None = None,
    on_note: Callable[[str], None] = say,
) -> Source | None:
    """None if `name` is not GGUF, or if only the hub could tell and it does not answer."""
    if source := evident(name, revision, cache_dir, on_note):
        return source
    try:
        place, revision = storage.locate(name, revision)
    except AnycardError:
        return None
    if isinstance(place, Path) or hub.cached_copy(place, revision, cache_dir):
        return None
    try:
        return places.of_storage(storage.Repository(place, revision), None, place, revision)
    except Unreadable as error:
        return in_place_of_hub(name, error, revision, cache_dir, on_note)


def evident(
    name: str,
    revision: str | None,
    cache_dir: str | None = None,
    on_note: Callable[[str], None] = say,
) -> Source | None:
    """The model, if the name or this machine's files show that it is GGUF."""
    found = _meaning(name, revision)
    if not isinstance(found, _OnHub):
        return found
    try:
        return places.on_hub(found.repository, found.tag, found.revision, cache_dir, on_note)
    except Unreadable as error:
        raise with_ollama_hint(name, error) from None


def is_evident(name: str) -> bool:
    """Whether `evident` would give a model or an error about one. It asks no network."""
    try:
        return _meaning(name, None) is not None
    except AnycardError:
        return True


def is_local(name: str) -> bool:
    """Whether `name` is a GGUF model that another machine could not get from the hub."""
    if storage.HUB_URL.match(name):
        return False
    try:
        return isinstance(_meaning(name, None), Source)
    except AnycardError:
        return True


def in_place_of_hub(
    name: str,
    error: Unreadable,
    revision: str | None,
    cache_dir: str | None = None,
    on_note: Callable[[str], None] = say,
) -> Source | None:
    """For a name with no tag that the hub did not give: an earlier download, or Ollama's model."""
    place, revision = storage.locate(name, revision)
    if error.code not in hub.CODES:
        return None
    if source := places.cached(str(place), None, revision, cache_dir):
        on_note(f"{error.cause}; using the copy downloaded before")
    elif not revision and "/" in name and (source := _in_ollama(name.strip())):
        on_note(f"{error.cause}; using {source.name}")
    return source


def with_ollama_hint(name: str, error: Unreadable) -> Unreadable:
    """The hub's error, and Ollama's too if the user may have meant a model of Ollama's."""
    in_ollama = ollama.parse(name.strip())
    if not in_ollama or OWNERLESS_ON_HUB.fullmatch(name) or not ollama.is_installed():
        return error
    if "/" in name and (in_ollama.host != ollama.HOST or not ollama.other_tags(in_ollama)):
        return error
    absent = ollama.absent(in_ollama)
    return Unreadable(error.code, f"{error.cause}, and {absent.cause}", absent.fix)


def served_as(typed: str, exact: str) -> tuple[str, ...]:
    """The names that clients may ask for: the one that the user wrote, and a hub quant's own."""
    typed = typed.strip().rstrip("/")
    if not HUB_ID.fullmatch(exact.partition(":")[0]) or ":" not in exact:
        return (typed,)
    return (exact,) if "://" in typed else tuple(dict.fromkeys((typed, exact)))


def short(name: str) -> str:
    """The model's own name and its tag, with no folder, owner or suffix."""
    name = re.split(r"[?#]", name)[0] if "://" in name else name
    return quants.stem(name.strip().rstrip("/").removesuffix(f":{ollama.TAG}"))


def _meaning(name: str, revision: str | None) -> Source | _OnHub | None:
    name = name.strip()
    if prefix := OLLAMA_PREFIX.match(name):
        return _from_ollama(name[prefix.end() :])
    if storage.HUB_URL.match(name):
        return _from_url(name, revision)
    if not name or "://" in name or "\0" in name:
        return None
    path = _expanded(name)
    if os.path.isdir(path):  # noqa: PTH112 (Path raises on a long name)
        return places.of_folder(storage.snapshot(path, revision), None)
    if os.path.exists(path):  # noqa: PTH110
        return places.of_file(path) if places.is_gguf(path) else None
    base, tag = _without_tag(name)
    if tag and os.path.isdir(_expanded(base)):  # noqa: PTH112
        return places.of_folder(storage.snapshot(_expanded(base), revision), tag)
    if tag and places.is_gguf(_expanded(base)):
        raise AnycardError(f"{base} is one quant, so it takes no tag", f"Drop ':{tag}'.")
    if tag and (source := _in_ollama(name)):
        return source
    if tag and HUB_ID.fullmatch(base):
        return _OnHub(base, None if tag.lower() == ollama.TAG else tag, revision)
    if quants.has_suffix(name):
        return _file_on_hub(name, path, revision)
    if not (in_ollama := ollama.parse(name)):
        return None
    if tag:
        raise ollama.absent(in_ollama)
    if HUB_ID.fullmatch(name) or OWNERLESS_ON_HUB.fullmatch(name):
        return None
    return _from_ollama(name) if ollama.other_tags(in_ollama) else None


def _from_url(url: str, revision: str | None) -> Source | _OnHub | None:
    address = re.split(r"[?#]", url)[0].rstrip("/")
    start, slash, last = address.rpartition("/")
    last, _, tag = last.partition(":")
    if tag and not revision and (source := _in_ollama(address.rpartition("://")[2])):
        return source
    if not (tag or quants.has_suffix(last)):
        return None
    repository, revision, file = storage.parse_url(start + slash + last, revision)
    return _OnHub(repository, file or (None if tag.lower() == ollama.TAG else tag), revision)


def _file_on_hub(name: str, path: Path, revision: str | None) -> _OnHub | None:
    """A .gguf that is not on this machine is org/name/FILE, a repository's own name, or a mistake."""
    owner, *rest = name.split("/")
    repository = "/".join((owner, *rest[:1]))
    if not HUB_ID.fullmatch(repository) or os.path.exists(owner):  # noqa: PTH110
        how = "a link to a file that is gone" if os.path.islink(path) else "not there"  # noqa: PTH114
        raise Unreadable(
            "model-not-found",
            f"the GGUF file {name} is {how}",
            "Check the path, or name a quant on the hub, as in org/name-GGUF:Q4_K_M.",
        )
    return _OnHub(repository, "/".join(rest[1:]), revision) if rest[1:] else None


def _in_ollama(text: str) -> Source | None:
    name = ollama.parse(text)
    if not (found := name and ollama.find(name)):
        return None
    alias = f"{ollama.SCHEME}{found.name}"
    return replace(places.of_file(found.file), alias=alias, findings=found.findings)


def _from_ollama(text: str) -> Source:
    if not (name := ollama.parse(text.rstrip("/"))):
        cause = f"'{text}' is not a name that Ollama gives a model"
        raise AnycardError(cause, "Write it as `ollama list` shows it, such as qwen3:8b.")
    if not (source := _in_ollama(str(name))):
        raise ollama.absent(name)
    return source


def _without_tag(name: str) -> tuple[str, str]:
    base, _, tag = name.rpartition(":")
    return (base, tag.strip()) if base else (name, "")


def _expanded(name: str) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path raises on an unknown ~user)
