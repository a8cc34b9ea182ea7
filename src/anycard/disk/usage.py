"""Who is using which model: the servers that we started, routers, and any other process."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import httpx2

from anycard import http_client
from anycard.checkpoint import hub_cache, library
from anycard.checkpoint.gguf import naming
from anycard.disk import processes
from anycard.disk.processes import Process
from anycard.disk.stored import StoredModel
from anycard.errors import AnycardError
from anycard.profile import profiles
from anycard.secrets import credentials
from anycard.serve.servers import native, records, running

OUR_PROGRAMS = ("anycard", "anycard_engine")
# The commands that load or download the model that they name. A client only sends its name.
LOADING_COMMANDS = ("serve", "up", "pull", "run-batch")
# A model's name may stand inside an option's value, as in --speculative-config '{"model": …}'.
INNER_WORD = re.compile(r"""[^\s"'=,{}\[\]]+""")
# Where the hub's library looks for its cache, in order, and the path from there.
CACHE_VARIABLES = {
    "HF_HUB_CACHE": "",
    "HUGGINGFACE_HUB_CACHE": "",
    "HF_HOME": "hub",
    "XDG_CACHE_HOME": "huggingface/hub",
    "HOME": ".cache/huggingface/hub",
}
ROUTER_TIMEOUT_S = 5


@dataclass(frozen=True)
class User:
    name: str
    fix: str  # How to make it let go of a model.
    models: Sequence[str] = ()  # As `up` takes them: names, and the paths of files and folders.
    files: frozenset[str] = frozenset()  # Real paths.
    is_unknown: bool = False  # It is a router that does not say which models it has loaded.

    def uses(self, model: StoredModel) -> bool:
        real = set(map(str, model.real_files))
        return bool(real & self.files) or any(_means(text, model, real) for text in self.models)


def users() -> list[User]:
    """Servers come first, since their names say more than those of their processes."""
    try:
        servers = running.look()
    except AnycardError:  # The processes of running containers still show.
        servers = list(native.existing())
    live = [*records.claims(), *(one.record for one in servers if one.status() != "stopped")]
    found = []
    for record in live:
        user = User(record.name, f"Run `anycard down {record.name}` first.", [record.model])
        found.append(_router(user, running.url(record)) if record.is_router else user)
    for process in processes.others():
        found.append(User(str(process), "Stop it first.", _named_by(process), process.files))
    return found


def _means(text: str, model: StoredModel, real_files: set[str]) -> bool:
    if not text.startswith("/"):
        return bool(library.matching(text, [model]))
    path = Path(os.path.realpath(text))
    if str(path) in real_files:
        return True
    if model.repository is None or not path.is_relative_to(model.repository.folder.resolve()):
        return False
    return any(file.parent.resolve().is_relative_to(path) for file in model.files)


def _router(user: User, url: str) -> User:
    """The router as a user of the models that it has loaded, and not of all that it offers."""
    key = os.environ.get(credentials.KEY)
    try:
        with http_client.direct(key, ROUTER_TIMEOUT_S) as http:
            rows = http.get(f"{url}/router/status").raise_for_status().json()["models"]
        loaded = [row for row in rows if row["state"] != "unloaded"]
        models = [text for row in loaded for text in (row["name"], _on_host(row.get("path")))]
    except httpx2.ConnectError:  # It is still starting, so it has loaded nothing.
        models = []
    except (httpx2.HTTPError, ValueError, LookupError, TypeError, AttributeError):
        fix = f"Set {credentials.KEY} to its key, or stop it."
        return replace(user, fix=fix, models=(), is_unknown=True)
    fix = "Wait until that router unloads it, or stop the router."
    return replace(user, fix=fix, models=[text for text in models if text])


def _on_host(path: str | None) -> str | None:
    """A router in a container has the hub's cache at another path."""
    _, prefix, rest = (path or "").partition(f"/{hub_cache.PREFIX}")
    return f"{hub_cache.root()}{prefix}{rest}" if prefix and not Path(str(path)).exists() else path


def _commands(process: Process) -> Iterator[tuple[str, str]]:
    """Each word's file name and the word after it, such as ("vllm", "serve")."""
    return ((Path(program).name, command) for program, command in pairwise(process.words))


def _named_by(process: Process) -> list[str]:
    """The models on a server's command line. vLLM closes the files once it has read them."""
    is_server = any(
        (program in (*OUR_PROGRAMS, "vllm") and command in LOADING_COMMANDS)
        or (program == "-m" and command.startswith("vllm.entrypoints."))
        for program, command in _commands(process)
    )
    if not is_server:
        return []
    words = [*process.words, *_in_profile(process)]
    texts = {text for word in words for text in (word, *INNER_WORD.findall(word))}
    paths = [os.path.join(process.folder or "/", text) for text in texts]  # noqa: PTH118
    names = filter(_may_be_a_name, texts)
    return [*paths, *(names if _shares_our_cache(process) else ())]


def _may_be_a_name(text: str) -> bool:
    return "/" in text or ":" in text or bool(naming.OWNERLESS_ON_HUB.fullmatch(text))


def _in_profile(process: Process) -> list[str]:
    """The arguments that `anycard serve PROFILE` stands for. It may still be building its engine."""
    if ("anycard", "serve") not in _commands(process):
        return []
    given = process.words[process.words.index("serve") + 1 :]
    default = (process.environment or {}).get("PROFILE") or profiles.DEFAULT
    for name in given if any(map(_may_be_a_name, given)) else [*given, default]:
        with suppress(AnycardError, OSError):
            beside = Path(process.folder or "/", name)
            is_a_file = beside.suffix.lower() in profiles.SUFFIXES and beside.is_file()
            if file := beside if is_a_file else profiles.unless_a_model(name):
                return profiles.load(file, "cpu").serve_arguments()
    return []


def _shares_our_cache(process: Process) -> bool:
    """True unless we can see that the hub's names lead it to another cache."""
    environment = process.environment or {}
    places = [after for before, after in pairwise(process.words) if before == "--download-dir"]
    places += [
        f"{environment[name]}/{rest}"
        for name, rest in CACHE_VARIABLES.items()
        if environment.get(name)
    ]
    if not places or not places[0].startswith("/"):
        return True
    try:  # By way of its own root folder, since it may be in a container.
        return hub_cache.root().samefile(f"/proc/{process.pid}/root{places[0]}")
    except FileNotFoundError:
        return False
    except OSError:
        return True
