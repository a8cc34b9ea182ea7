"""Downloads the files that vLLM will read into the Hugging Face cache, and no other weights.

huggingface_hub discards a file if its download is interrupted. So that large files can resume, we
fetch them into the cache's blobs folder ourselves, where the library then finds and links them.
"""

import fcntl
import glob
import hashlib
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from pathlib import Path, PurePosixPath

import httpx2
import huggingface_hub as hf
from huggingface_hub import constants, errors, file_download
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    disable_progress_bars,
)
from rich import progress
from rich.console import Console

from anycard.checkpoint import hub, hub_cache, shards
from anycard.checkpoint.headers import INDEX_FILE
from anycard.checkpoint.storage import Folder
from anycard.errors import AnycardError
from anycard.hardware import space
from anycard.hardware.detect import GIB
from anycard.process import say

STREAMS = 8
# Configs, tokenizers, templates and a model's own code.
SMALL = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".py", ".spm", ".vocab", ".yaml")


@dataclass(frozen=True)
class File:
    name: str
    size: int
    blob: Path
    resumable: bool

    @property
    def partial(self) -> Path:
        return self.blob.with_name(f"{self.blob.name}.anycard.incomplete")

    def have(self) -> int:
        """The bytes that have been downloaded."""
        try:
            return self.partial.stat().st_size
        except FileNotFoundError:
            return self.size if self.blob.exists() else 0


@dataclass(frozen=True)
class Download:
    model: str
    revision: str | None
    commit: str
    cache: Path
    files: Sequence[File]

    @property
    def snapshot(self) -> Path:
        return _repo_folder(self.model, self.cache) / "snapshots" / self.commit

    @property
    def missing_bytes(self) -> int:
        return sum(max(file.size - file.have(), 0) for file in self.files)

    def require_room(self) -> None:
        needed, free = self.missing_bytes, space.free_bytes(self.cache)
        if needed > free:
            raise AnycardError(
                f"{self.model} needs {space.size(needed)} more, and {self.cache} has "
                f"{space.size(free)} free",
                "Free some (`hf cache ls`), or set HF_HOME to a larger disk.",
            )


def _repo_folder(model: str, cache: Path) -> Path:
    return cache / file_download.repo_folder_name(repo_id=model, repo_type="model")


def plan(
    model: str,
    revision: str | None,
    cache: Path,
    *,
    mistral: bool = False,
    only: Sequence[str] = (),
) -> Download:
    """`only` names the files of one GGUF quant, which needs no others."""
    repo_folder = _repo_folder(model, cache)
    disable_progress_bars()
    with _failures(model):
        commit = hf.model_info(model, revision=revision, timeout=hub.TIMEOUT_S).sha or ""
        tree = hf.list_repo_tree(model, revision=commit, recursive=True)
        listed = {entry.path: entry for entry in tree if isinstance(entry, hf.RepoFile)}
        indexed: set[str] = set()
        if INDEX_FILE in listed and not (mistral or only):
            index = Path(hf.hf_hub_download(model, INDEX_FILE, revision=commit, cache_dir=cache))
            indexed = shards.indexed_files(Folder(index.parent))
    if not listed:
        raise AnycardError(f"the hub lists no files for {model}", "Check HF_ENDPOINT.")
    if absent := [name for name in only if name not in listed]:
        raise AnycardError(f"{model}/{absent[0]} is missing", "Use another quant of this model.")
    files = []
    for name in only or wanted(list(listed), indexed, mistral=mistral):
        entry = listed[name]
        digest = entry.lfs.sha256 if entry.lfs else entry.blob_id
        if not re.fullmatch(r"[0-9a-f]+", str(digest)) or not isinstance(entry.size, int):
            raise AnycardError(
                f"the hub gives no size or checksum for {name}", "Check HF_ENDPOINT."
            )
        # On a disk without symlinks, the snapshot holds the file itself.
        linked = repo_folder / "snapshots" / commit / name
        blob = linked if linked.exists() else repo_folder / "blobs" / digest
        plain_http = bool(entry.lfs) and entry.size <= constants.MAX_HTTP_DOWNLOAD_SIZE
        files.append(File(name, entry.size, blob, plain_http))
    return Download(model, revision, commit, cache, files)


def wanted(names: Sequence[str], indexed: set[str], *, mistral: bool = False) -> list[str]:
    """Of a repository's files, one copy of the weights and all the small files."""
    tensors = shards.candidates(names)
    consolidated = [name for name in tensors if name.startswith(shards.MISTRAL_PREFIX)]
    others = shards.by_name(names, indexed)
    if indexed:  # Take a draft model or a projector beside the shards, but no stale shards.
        beside = (name for name in tensors if not name.startswith(("model", shards.MISTRAL_PREFIX)))
        others += [name for name in beside if not shards.LEFTOVER.match(name)]
    pickled = [name for name in names if re.fullmatch(r"pytorch_model[^/]*\.bin", name)]
    weights = set((consolidated if mistral else others) or consolidated or pickled)
    # An embedder's projection has its own folder. If it is missing, vLLM silently skips it.
    for folder in {name.partition("/")[0] for name in names if re.match(r"\d+_Dense/", name)}:
        choices = (f"{folder}/model.safetensors", f"{folder}/pytorch_model.bin")
        weights.update([name for name in choices if name in names][:1])
    return [
        name
        for name in names
        if name in weights
        or PurePosixPath(name).suffix in SMALL
        or name.startswith("tokenizer.model")
    ]


def fetch(download: Download) -> None:
    download.require_room()
    if any(not file.resumable and file.size - file.have() > GIB for file in download.files):
        say("one file is too large for plain HTTP: its download starts over after a break")
    large = {f.blob: f for f in download.files if f.resumable and not f.blob.exists()}
    with _failures(download.model):
        repository = hub_cache.CachedRepository(_repo_folder(download.model, download.cache))
        if large:
            repository.note_pending({f.name: f.blob for f in download.files if f.resumable})
            _fetch_all(download, list(large.values()))
        patterns = [glob.escape(file.name) for file in download.files]
        for revision in (download.commit, download.revision):  # The second moves the branch's ref.
            hf.snapshot_download(
                download.model, revision=revision, cache_dir=download.cache, allow_patterns=patterns
            )
        repository.forget_pending(file.blob for file in download.files)


def _fetch_all(download: Download, files: Sequence[File]) -> None:
    total, before = sum(file.size for file in files), sum(file.have() for file in files)
    resumed = f", of which {space.size(before)} is here already" if before else ""
    say(f"downloading {space.size(total)} of {download.model}{resumed}")
    columns = (
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    is_terminal = sys.stderr.isatty()
    bar = progress.Progress(*columns, console=Console(stderr=True), disable=not is_terminal)
    # These threads are daemons, so Ctrl-C does not wait for them.
    with bar, ThreadPool(STREAMS) as pool:
        task, tenths = bar.add_task("", total=total, completed=before), 10 * before // total
        result = pool.map_async(lambda file: _resume(download, file), files, chunksize=1)
        while not result.ready():
            result.wait(0.2)
            done = sum(file.have() for file in files)
            bar.update(task, completed=done)
            if not is_terminal and 10 * done // total > tenths:
                tenths = 10 * done // total
                say(f"downloaded {10 * tenths}%")
        result.get()


def _resume(download: Download, file: File) -> None:
    file.partial.parent.mkdir(parents=True, exist_ok=True)
    with file.partial.open("a+b", buffering=0) as partial:
        fcntl.flock(partial, fcntl.LOCK_EX)  # Another `up` may be fetching the same file.
        if file.blob.exists():
            file.partial.unlink(missing_ok=True)
            return
        if (have := partial.seek(0, 2)) < file.size:
            file_download.http_get(
                hf.hf_hub_url(download.model, file.name, revision=download.commit),
                partial,
                resume_size=have,
                headers=build_hf_headers(),
                expected_size=file.size,
            )
        partial.seek(0)
        if hashlib.file_digest(partial, "sha256").hexdigest() != file.blob.name:
            file.partial.unlink()
            raise AnycardError(f"{file.name} arrived damaged", "Run this again to fetch it anew.")
        file.partial.rename(file.blob)


@contextmanager
def _failures(model: str) -> Iterator[None]:
    again = "Run this again: it goes on from where it stopped."
    try:
        yield
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError, httpx2.HTTPError) as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403):
            again = "Accept the model's terms, and set HF_TOKEN to your token."
        elif status == 429:
            again = f"Wait, or set HF_TOKEN for a higher rate limit. {again}"
        cause = f"the download of {model} broke off ({status or type(error).__name__})"
        raise AnycardError(cause, again) from None
    except OSError as error:
        raise AnycardError(
            f"cannot store {model}: {error.strerror or 'a file came with the wrong size'}",
            f"Mend the cache's folder, or set HF_HOME to another. {again}",
        ) from None
    except hub.failures() as error:
        raise hub.error_for(error, model, None) from None
