"""Removes models from the hub's cache. Ollama's store and the user's own folders are only read."""

import logging
import os
import shlex
from collections.abc import Collection, Sequence
from pathlib import Path

from huggingface_hub import DeleteCacheStrategy

from anycard.checkpoint import hub_cache, library
from anycard.checkpoint.gguf import ollama, places, quants
from anycard.checkpoint.hub_cache import CachedRepository
from anycard.disk import stored
from anycard.disk.stored import StoredModel
from anycard.errors import AnycardError, suggest
from anycard.profile import profiles


def named(name: str, models: Sequence[StoredModel], *, all_quants: bool) -> list[StoredModel]:
    """The models that `name` stands for, if it is clear and they are ours to remove."""
    found = _matching(name, models)
    repositories = {model.repository for model in found}
    if len(found) > 1 and (len(repositories) > 1 or None in repositories):
        raise AnycardError(f"'{name}' could be {_listed(found)}", "Name one of them in full.")
    [repository] = repositories
    if repository is None:
        in_ollama = found[0].name.removeprefix(ollama.SCHEME)
        raise AnycardError(
            f"{in_ollama} is in Ollama's store, which anycard only reads",
            f"Run `ollama rm {in_ollama}`.",
        )
    if all_quants:
        found = [model for model in models if model.repository == repository]
    elif len(found) > 1:
        fix = "Name one of them, or add --all to remove them all."
        raise AnycardError(f"'{name}' could be {_listed(found)}", fix)
    for model in found:
        _require_removable(model, repository)
    return found


def remove(model: StoredModel) -> int:
    """Returns the bytes freed, which leave out the files that another model shares."""
    repository = model.repository
    assert repository
    kept = stored.links_in(repository).keys() - model.files
    others = [one for one in stored.in_repository(repository) if one.name != model.name]
    if others or any(map(_holds_weights, kept)):
        blobs = {stored.blob_of(link) for link in model.files} | model.unfinished
        blobs -= {stored.blob_of(link) for link in kept}
        return _delete(
            repository,
            links=model.files,
            blobs={blob for blob in blobs if blob.parent == repository.folder / "blobs"},
        )
    return _delete(repository, links=kept | model.files, blobs=model.unfinished, whole=True)


def _matching(name: str, models: Sequence[StoredModel]) -> list[StoredModel]:
    # What `list` does not show by default is removed only by its full name.
    visible = [one for one in models if one.state != "other" or one.name.lower() == name.lower()]
    if not name.startswith(("/", ".", "~")) and (found := library.matching(name, visible)):
        return found
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path raises on an unknown ~user)
    if file := profiles.unless_a_model(name):
        model = profiles.load(file, "cpu").model
        raise AnycardError(
            f"'{name}' is a profile", f"To remove its model, run `anycard rm {shlex.quote(model)}`."
        )
    if name and os.path.lexists(path):
        for one in models:
            if one.repository and path.resolve().is_relative_to(one.repository.folder.resolve()):
                fix = f"Name the model, as in `anycard rm {shlex.quote(one.name)}`."
                raise AnycardError(f"{name} is a path in the hub's cache", fix)
        raise _users_own(path, "anycard removes only what it can download again, and not")
    fix = suggest(name, [one.name for one in visible], "`anycard list` shows what is.")
    raise AnycardError(f"no model called '{name}' is on this machine", fix)


def _users_own(path: Path, cause: str) -> AnycardError:
    return AnycardError(f"{cause} your own {path}", "If you no longer want it, delete it yourself.")


def _listed(models: Sequence[StoredModel]) -> str:
    return " or ".join(model.name for model in models)


def _holds_weights(file: Path) -> bool:
    """A vision projector is of no use without a quant, so it goes with the last one."""
    is_weights = quants.has_suffix(file.name) or file.name.endswith(places.OTHER_WEIGHTS)
    return is_weights and not quants.PROJECTOR_OR_VOCABULARY.search(file.name)


def _require_removable(model: StoredModel, repository: CachedRepository) -> None:
    """The user may have moved a folder to a place of their own, and left a link to it."""
    blobs = repository.folder / "blobs"
    inside = {parent for file in model.files for parent in file.parents}
    folders = {one for one in inside if one.is_relative_to(repository.folder)}
    for folder in sorted({repository.folder, blobs, *folders}):
        if folder.is_symlink():
            raise _users_own(folder.resolve(), f"{model.name} is behind a link to")
        if folder.exists() and not os.access(folder, os.W_OK):
            raise AnycardError(
                f"you may not write to {folder}, so nothing was removed",
                "A container may have made it as another user: take it over with `sudo chown -R`.",
            )


def _delete(
    repository: CachedRepository,
    *,
    links: Collection[Path],
    blobs: Collection[Path],
    whole: bool = False,
) -> int:
    """The hub's library deletes, since it knows which blobs other repositories share."""
    files = {*links, *blobs}
    sizes = {real: stored.size_of([real]) for real in map(Path, map(os.path.realpath, files))}
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    DeleteCacheStrategy(
        expected_freed_size=0,
        files=frozenset(() if whole else links),
        blobs=frozenset(() if whole else blobs),
        repos=frozenset([repository.folder] if whole else ()),
        refs=frozenset(),
        snapshots=frozenset(),
        cache_dir=hub_cache.root(),
    ).execute()
    repository.forget_pending(blobs)
    if left := next(filter(os.path.lexists, [repository.folder] if whole else blobs), None):
        raise AnycardError(f"cannot remove all of {left}", "Check its permissions.")
    return sum(size for file, size in sizes.items() if not file.exists())
