"""What the user asked of `up`: a model or a profile, with vLLM's flags laid over it."""

import hashlib
import os
from collections.abc import Mapping
from contextlib import chdir
from dataclasses import dataclass, replace
from pathlib import Path

from anycard.errors import AnycardError
from anycard.hardware import catalog
from anycard.profile import profiles
from anycard.profile.options import Value
from anycard.profile.profiles import Profile
from anycard.secrets import credentials
from anycard.serve.up import mounts

# With these there is no plain HTTP on a port for `up` to wait on and test.
NOT_PLAIN_HTTP = ("uds", "headless", "grpc", "ssl-certfile", "ssl-keyfile")


@dataclass(frozen=True)
class Request:
    source: str
    flags: Mapping[str, Value]
    target: str | None = None  # An image's name.
    cards: tuple[catalog.Gpu, ...] = ()
    name: str | None = None
    native: bool = False
    dry_run: bool = False
    folder: Path | None = None  # Where relative paths start, if it was first made in another one.
    host_bytes: int | None = None  # --ram

    @property
    def file(self) -> Path | None:
        if not self.folder:
            return profiles.unless_a_model(self.source)
        with chdir(self.folder):
            file = profiles.unless_a_model(self.source)
        return file and self.folder / file

    def profile(self, platform: str) -> Profile:
        written = self._as_written(platform)
        return _anchored(written, self.folder) if self.folder else written

    def _as_written(self, platform: str) -> Profile:
        file = self.file
        base = profiles.load(file, platform) if file else Profile(self.source, None, {}, {})
        # A profile made from a container's command says 0.0.0.0, which would expose the host.
        args = {name: value for name, value in base.args.items() if name != "host"}
        args.update(self.flags)
        revision = args.pop("revision", base.revision)
        for option in NOT_PLAIN_HTTP:
            if args.get(option):
                raise AnycardError(
                    f"`up` waits for plain HTTP on a port, which --{option} rules out",
                    "Drop it and put a proxy in front, or use `docker compose up`.",
                )
        if args.get("nnodes", "1") != "1":
            raise AnycardError(
                "`up` starts one host", "On each, use `serve` or compose/nodes.yaml."
            )
        return replace(base, args=args, revision=str(revision) if revision else None)

    def digest(self, profile: Profile, platform: str) -> str:
        if self.folder:  # The same request has the same digest from any folder.
            profile = self._as_written(platform)
        asked = (
            profile.model,
            profile.revision,
            sorted(profile.args.items()),
            # The digest is stored, and a guessed key could be tried against it.
            sorted(item for item in profile.env.items() if item[0] != credentials.KEY),
        )
        keyed = bool(os.environ.get(credentials.KEY))
        return hashlib.sha256(repr((asked, platform, self.cards, keyed)).encode()).hexdigest()[:16]


def _anchored(profile: Profile, folder: Path) -> Profile:
    """The profile with its paths made absolute. Clients still ask for the name that was typed."""
    with chdir(folder):
        found = mounts.absolute(profile)
        untagged, colon, tag = found.model.rpartition(":")
        if untagged and os.path.isdir(untagged):  # noqa: PTH112 (Path raises on a long name)
            found = replace(found, model=f"{folder / untagged}{colon}{tag}")
    args = dict(found.args)
    if downloads := profile.text("download-dir"):
        args["download-dir"] = str(folder / Path(downloads).expanduser())
    if found.model != profile.model:
        args.setdefault("served-model-name", (profile.model.rstrip("/"),))
    return replace(found, args=args)
