"""The cards and architectures in `configs/cards.yaml`."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import yaml

from anycard.errors import AnycardError, suggest
from anycard.hardware import unserved
from anycard.resources import CONFIGS

# Words that makers and drivers add to a name, and that are ignored when names are compared.
FILLER = re.compile(
    r"\((r|tm)\)|\b(nvidia|geforce|tesla|amd|radeon|intel|gpu|graphics|generation|edition"
    r"|sxm\d?|hbm\de?)\b"
)
SERIES = re.compile(r"^(rtx|rx|arcpro|arc)")  # Optional, since people write "4090" or "b580".
SIZED = re.compile(
    r"(?P<card>.+?)[\s:=@/_(-]+(?P<size>\d+(\.\d+)?)[\s_-]*(?P<unit>[gm])?(?(unit)(i?b)?)\)?"
)
CAPABILITY = re.compile(r"(?:sm|compute|cc)[\s_-]?(\d{1,2})[._]?(\d)[af]?|(\d{1,2})\.(\d)[af]?")
MEMORY_GIB = (1, 1024)  # Outside this range, the size was probably given in another unit.


@dataclass(frozen=True)
class Architecture:
    name: str  # Such as sm_86, gfx1100 or bmg-g21.
    target: str  # The platform: cpu, xpu, rocm or cuda.
    kernels: str  # Which entry of configs/kernels.yaml lists its kernels.
    images: Sequence[str]  # The images that are built for it.


@dataclass(frozen=True)
class Gpu:
    """A model of card, such as the RTX 3090. `detect.Detected` is an actual card in a machine."""

    id: str
    name: str
    arch: Architecture
    memory: float | None = None  # GiB. A CPU has the machine's.
    bandwidth: float | None = None  # GB/s.
    pci: Sequence[str] = ()  # Its PCI ids, as vendor:device.
    revision: int | None = None  # The PCI revision, if another card has the same id and memory.
    ecc: bool = False  # Whether error correction takes a part of `memory`.

    @property
    def model(self) -> str:
        """The id without its memory size, which a card's 8 and 16 GB versions share."""
        return re.sub(r"-\d+gb$", "", self.id)


@cache
def _table() -> Any:
    return yaml.safe_load((CONFIGS / "cards.yaml").read_bytes())


@cache
def architectures() -> Mapping[str, Architecture]:
    return {name: Architecture(name, **row) for name, row in _table()["architectures"].items()}


@cache
def gpus() -> Mapping[str, Gpu]:
    return {
        name: Gpu(name, **row | {"arch": architectures()[row["arch"]]})
        for name, row in _table()["cards"].items()
    }


def gpu_named(name: str) -> Gpu:
    """The card that `name` means: an id, a maker's name, or an architecture with a memory size."""
    text = name.strip().lower()
    if known := _by_name().get(_normalized(text)):
        return known
    if arch := _architecture(text):
        raise AnycardError(
            f"'{name}' is an architecture, and cards of it differ in memory",
            f"Add the memory in GiB, as in {arch.name}:16, or name a card from `anycard cards`.",
        )
    _refuse_if_unserved(text)
    if sized := SIZED.fullmatch(text):
        gib = float(sized["size"]) / (1024 if sized["unit"] == "m" else 1)
        if arch := _architecture(sized["card"]):
            return _of_architecture(arch, gib, name)
        if sizes := sizes_of(sized["card"]):
            return _of_size(sizes, gib)
        _refuse_if_unserved(sized["card"])
    unlisted = "`anycard cards` lists them; give any other as architecture:GiB, as in sm_86:12."
    fix = suggest(text, gpus(), "")
    raise AnycardError(f"there is no card '{name}'", f"{fix} {unlisted}".lstrip())


def gpus_named(names: Iterable[str]) -> list[Gpu]:
    """Each of `names` is one card, or several with commas between them."""
    return [gpu_named(name) for listed in names for name in listed.split(",")]


def names_of(cards: Iterable[Gpu]) -> str:
    """Such as "2 x GeForce RTX 3090 + GeForce RTX 4090"."""
    runs = itertools.groupby(card.name for card in cards)
    return " + ".join(f"{len(list(same))} x {name}".removeprefix("1 x ") for name, same in runs)


def sizes_of(name: str) -> list[Gpu]:
    """Every size of the listed card called `name`, the smallest first."""
    known = _by_name().get(_normalized(name))
    return [p for p in gpus().values() if known and p.memory and p.model == known.model]


def architecture_of(name: str) -> Architecture:
    """`name` is an architecture, or a card."""
    return _architecture(name.strip().lower()) or gpu_named(name).arch


@cache
def _by_name() -> Mapping[str, Gpu]:
    found: dict[str, Gpu] = {}
    for known in gpus().values():  # The smaller of two sizes is first, and keeps the bare name.
        names = (known.id, known.model, known.name, re.sub(r" \d+GB$", "", known.name))
        for name in map(_normalized, names):
            for spelling in (name, SERIES.sub("", name), name.replace("arcpro", "arc")):
                found.setdefault(spelling, known)
                if known.memory and not spelling.endswith("gb"):
                    found.setdefault(f"{spelling}{known.memory:g}gb", known)
    return found


def _chip(text: str) -> str:
    """A compute capability such as 8.6 or sm86 becomes sm_86."""
    capability = CAPABILITY.fullmatch(text)
    return "sm_" + "".join(filter(None, capability.groups())) if capability else text


def _architecture(text: str) -> Architecture | None:
    wanted = _normalized(_chip(text))
    gpus = (arch for arch in architectures().values() if arch.target != "cpu")
    return next((arch for arch in gpus if _normalized(arch.name) == wanted), None)


def _of_architecture(arch: Architecture, gib: float, typed: str) -> Gpu:
    least, most = MEMORY_GIB
    if not least <= gib <= most:
        raise AnycardError(
            f"the memory in '{typed}' is not between {least} and {most} GiB",
            f"Give one card's memory in GiB, as in {arch.name}:16.",
        )
    return Gpu(f"{arch.name}:{gib:g}", f"{arch.name} card of {gib:g} GiB", arch, gib)


def _of_size(sizes: Sequence[Gpu], gib: float) -> Gpu:
    for known in sizes:
        if known.memory == gib:
            return known
    made = " or ".join(f"{known.memory:g}" for known in sizes)
    raise AnycardError(
        f"the {sizes[0].model} has {made} GiB, not {gib:g}",
        f"For a card with another size, give its architecture: {sizes[0].arch.name}:{gib:g}.",
    )


def _refuse_if_unserved(text: str) -> None:
    chip = _chip(text)
    if family := unserved.of_device(chip) or unserved.of_name(_normalized(text)):
        found = unserved.finding(chip, family)
        raise unserved.UnservedCard(found.message, found.fix)


def _normalized(name: str) -> str:
    words = re.sub(r"[\s_-]+", " ", name.lower())
    return FILLER.sub("", words).replace(" ", "")
