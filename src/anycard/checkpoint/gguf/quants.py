"""The quants in a folder or a repository, told apart by their files' names, and their tags."""

import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from anycard.checkpoint.faults import Unreadable
from anycard.checkpoint.gguf import header

SUFFIX = ".gguf"
# UD- marks Unsloth's dynamic mixes, and i1- a quant that was made with an importance matrix.
LABEL = re.compile(
    r"(?<![A-Z0-9])(?P<maker>UD-|I1-)?"
    r"(?P<type>(?:[IT]?Q|MXFP|NVFP|BF|FP?)(?P<bits>(?<=Q)\d|(?<=FP)4|16|32)(?:_[A-Z0-9]{1,3})*)"
    r"(?![A-Z0-9])",
    re.IGNORECASE,
)
PROJECTOR_OR_VOCABULARY = re.compile(r"mmproj|ggml-vocab-", re.IGNORECASE)
# Whole models have these words in their names too, so they mark a file only beside others.
DRAFT_OR_ADAPTER = re.compile(
    r"(?<![a-z0-9])(mtp|dflash|dspark|eagle3|draft|lora)(?![a-z0-9])", re.IGNORECASE
)
# Some uploaders cut a large file at any byte, which is not llama.cpp's way to split it.
PIECE = re.compile(r"(?P<whole>.+\.gguf)(?P<mark>\.part(?=\d+of\d+)|-split-)\w+", re.IGNORECASE)
MOST_SHOWN = 40


@dataclass(frozen=True)
class Quant:
    tag: str  # Its label, such as Q4_K_M, or its file if the label does not single it out.
    files: tuple[str, ...]  # Every part, whether it is there or not.
    bytes: int
    is_whole: bool = True

    @property
    def label(self) -> str:
        """The tag as its own name has it, or "" if it has none."""
        found = _label(self.files[0])
        return found[0].upper() if found else ""

    @property
    def type(self) -> str:
        """The label without its maker's mark."""
        found = _label(self.files[0])
        return _usual_spelling(found["type"]) if found else ""

    @property
    def bits(self) -> int | None:
        found = _label(self.files[0])
        return int(found["bits"]) if found else None

    @property
    def model(self) -> str:
        """What the quants of one model have in common in their names."""
        rest = LABEL.sub("", stem(self.files[0])).lower()
        return re.sub(r"imat(rix)?|[\W_]", "", rest)


def stem(file: str) -> str:
    """The file's name without its folder, its part number and .gguf."""
    name = PurePosixPath(file).name
    if part := header.PART.fullmatch(name):
        return part[1]
    return name[: -len(SUFFIX)] if has_suffix(name) else name


def has_suffix(name: str) -> bool:
    return name.lower().endswith(SUFFIX)


def of_file(file: str, sizes: Mapping[str, int | None]) -> Quant:
    """The quant that `file` is, or is a part of."""
    parts = tuple(header.part_names(file))
    size = sum(sizes.get(part) or 0 for part in parts)
    return Quant(parts[0], parts, size, is_whole=all(part in sizes for part in parts))


def among(sizes: Mapping[str, int | None]) -> list[Quant]:
    """The quants among these files, smallest first."""
    firsts: dict[tuple[str, ...], str] = {}
    for file in filter(_may_be_a_model, sorted(sizes)):
        part = header.PART.fullmatch(file)
        firsts.setdefault((part[1], part[3]) if part else (file,), file)
    found = [of_file(file, sizes) for file in firsts.values()]
    extras = {one: len(DRAFT_OR_ADAPTER.findall(one.files[0])) for one in found}
    fewest = min(extras.values(), default=0)
    found = [one for one in found if extras[one] == fewest]
    # Some repositories hold a quant twice: in one file, and split.
    single = {(one.model, one.label) for one in found if len(one.files) == 1}
    found = [one for one in found if len(one.files) == 1 or (one.model, one.label) not in single]
    labels = [one.label for one in found]
    named = [
        replace(one, tag=label) if label and labels.count(label) == 1 else one
        for one, label in zip(found, labels, strict=True)
    ]
    return sorted(named, key=lambda one: (one.bytes, one.tag))


def tagged(sizes: Mapping[str, int | None], tag: str, place: str) -> Quant:
    """The quant that `tag` names, in any letter case: by its label, or by its file."""
    quants, matches = among(sizes), _matching(sizes, tag)
    if len(matches) == 1:
        return matches[0]
    if matches:
        cause = f"'{tag}' names {len(matches)} quants of {place}"
        raise Unreadable("model-not-found", cause, f"Use one of these tags: {tags(matches)}.")
    pieces = [found for found in map(PIECE.fullmatch, sizes) if found]
    for found in pieces:
        if tag == found[0] or _matching({found["whole"]: None}, tag):
            refuse_piece(found[0], place)
    if not quants:
        for found in pieces:
            refuse_piece(found[0], place)
        cause = f"{place} holds no GGUF model, so it has no quant '{tag}'"
        fix = "Drop the tag, or name the model's GGUF release."
        raise Unreadable("model-not-found", cause, fix)
    cause = f"{place} has no quant '{tag}'"
    raise Unreadable("model-not-found", cause, f"Use one of these tags: {tags(quants)}.")


def refuse_piece(file: str, place: str) -> None:
    """Raises if `file` is one of the pieces that must be joined to give a GGUF file."""
    if found := PIECE.fullmatch(file):
        whole = found["whole"]
        command = f"cat {shlex.quote(whole + found['mark'])}* > {shlex.quote(whole)}"
        raise Unreadable(
            "bad-shard",
            f"{place} has {whole} in pieces, which must be joined",
            f"Download them all, run `{command}`, and name that file.",
        )


def tags(quants: Collection[Quant]) -> str:
    shown = [one.tag for one in quants][:MOST_SHOWN]
    more = f" and {len(quants) - len(shown)} more" if len(quants) > len(shown) else ""
    return ", ".join(shown) + more


def _matching(sizes: Mapping[str, int | None], tag: str) -> list[Quant]:
    quants, wanted = among(sizes), _usual_spelling(tag)
    return (
        [one for one in quants if _usual_spelling(one.label) == wanted]
        or _by_file(sizes, tag, quants)
        or [one for one in quants if one.type == wanted]
    )


def _by_file(sizes: Mapping[str, int | None], tag: str, quants: Sequence[Quant]) -> list[Quant]:
    """Any GGUF file can be named this way, even one that we do not list as a quant."""
    files = list(filter(has_suffix, sizes))
    named = [tag] if tag in files else [file for file in files if tag.lower() in _spellings(file)]
    listed = {one.files: one for one in quants}
    found = dict.fromkeys(of_file(file, sizes) for file in named)
    return [listed.get(one.files, one) for one in found]


def _spellings(file: str) -> set[str]:
    return {text.lower() for text in (file, PurePosixPath(file).name, stem(file))}


def _may_be_a_model(file: str) -> bool:
    is_hidden = any(part.startswith(".") for part in file.split("/"))
    if is_hidden or not has_suffix(file) or PROJECTOR_OR_VOCABULARY.search(file):
        return False
    # A quant that was made with an importance matrix may say so in its name.
    return "imatrix" not in stem(file).lower() or bool(LABEL.search(stem(file)))


def _label(file: str) -> re.Match[str] | None:
    """The last one in the name, since a model's own name may hold one. Else its folder's."""
    found = [*LABEL.finditer(PurePosixPath(file).parent.name), *LABEL.finditer(stem(file))]
    return found[-1] if found else None


def _usual_spelling(tag: str) -> str:
    return re.sub(r"^FP(?=16|32)", "F", tag.upper())
