"""anycard for Python programs. The commands of the same names call these functions.

    >>> from anycard import api
    >>> verdict = api.check("Qwen/Qwen3-32B-AWQ", "r9700", vllm_args="--max-model-len 32k")
    >>> verdict.ok, verdict.max_context, verdict.findings

No function prints or exits, and none needs torch or vLLM. Results are frozen dataclasses.
Input that cannot be used raises `AnycardError`, which has a `cause`, a `fix` and maybe a `code`.
"""

import io
import logging
import os
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from anycard.check import card_selection, quant_split, settings, verdict
from anycard.check.verdict import QuantFit, Verdict
from anycard.checkpoint import reader
from anycard.checkpoint.faults import Unreadable
from anycard.checkpoint.gguf.places import Source
from anycard.errors import AnycardError, suggest
from anycard.explain import explanation, reading
from anycard.explain.explanation import Explanation, LogFinding, LogLine
from anycard.findings import Finding
from anycard.hardware import catalog, listing
from anycard.hardware.listing import Cards, DetectedCard, KnownCard, UnservedFamily
from anycard.importing import results, text
from anycard.importing.results import Imported, PublicProfile
from anycard.pick import catalogue, ranking
from anycard.pick.candidates import Choice
from anycard.pick.ranking import Picks
from anycard.profile import flags
from anycard.profile import profiles as profile_files
from anycard.secrets import credentials, redaction
from anycard.serve.up import drafting

__all__ = [
    "AnycardError",
    "Cards",
    "Choice",
    "DetectedCard",
    "Explanation",
    "Finding",
    "Imported",
    "KnownCard",
    "LogFinding",
    "LogLine",
    "Picks",
    "PublicProfile",
    "QuantFit",
    "UnservedFamily",
    "Verdict",
    "cards",
    "check",
    "explain",
    "explain_file",
    "import_file",
    "import_launch",
    "pick",
    "profile",
    "profiles",
]

MAX_RAM_GIB = settings.MAX_RAM_GIB
MAX_RAM_GB_PER_S = 10000
_LOGGER = logging.getLogger("anycard")
_LOGGER.addHandler(logging.NullHandler())  # Without a handler, logging prints warnings.


def check(
    model: str | os.PathLike[str],
    cards: str | Sequence[str] = (),
    *,
    gpus: int | None = None,
    vllm_args: str | Sequence[str] | Mapping[str, object] = (),
    revision: str | None = None,
    ram_gib: float | None = None,
    ram_gb_per_s: float | None = None,
    on_note: Callable[[str], None] = _LOGGER.warning,
) -> Verdict:
    """Predict whether a model will load and fit, from its config and headers alone.

    Args:
        model: A hub name, a hub URL, a folder, a GGUF model (a file, "org/name-GGUF:Q4_K_M" or
            a name in Ollama), or a profile's name or file. A profile's HF_* and OLLAMA_MODELS
            variables are in `os.environ` for the length of the call.
        cards: Ids from `cards()`, or an architecture with its GiB, as in "sm_86:12". A single
            card stands for as many as the parallel sizes need. The default is this machine's
            GPUs, or else its CPU.
        gpus: The tensor-parallel size.
        vllm_args: Flags for `vllm serve`: one string, a list of words, or a mapping such as
            {"max_model_len": 32768}.
        revision: A branch, tag or commit on the hub.
        ram_gib: The host's memory. The default is this machine's.
        ram_gb_per_s: Its bandwidth, for the speed limit of a model with experts in RAM. The
            default is that of a desktop's two channels of DDR4.
        on_note: Receives remarks, such as that no GPU was found. By default they go to the
            logger "anycard".

    Returns:
        A verdict. If `ok` is false, `findings[0]` is the reason. For a GGUF repository with no
        tag, `quants` lists them all, and the verdict is about the best that fits.

    Raises:
        AnycardError: The arguments or the model's files cannot be read, or no image supports
            the card (code "missing-gpu-arch").
    """
    with _environment_restored(), _errors_without_secrets():
        credentials.load()
        stray, args = flags.parse(_words(vllm_args))
        if stray or "model" in args:
            raise AnycardError("vllm_args holds a model or a stray word", "Give only flags there.")
        flagged_revision = args.pop("revision", None)
        if flagged_revision and not revision:
            revision = str(flagged_revision)
        flags.set_tensor_parallel_size(args, gpus)
        _check_bandwidth(ram_gb_per_s)
        host_bytes = settings.ram_bytes(ram_gib)
        named = catalog.gpus_named([cards] if isinstance(cards, str) else cards)
        detected = [] if named else card_selection.detected(on_note)
        available = named or detected

        name = os.fspath(model)
        path = profile_files.unless_a_model(name)
        if path:
            available = available or [card_selection.smallest_in(profile_files.load(path, "cpu"))]
            loaded = profile_files.load(path, available[0].arch.target)
            os.environ.update(loaded.model_variables)
            name, revision, args = loaded.model, revision or loaded.revision, loaded.args | args
            if len(named) < 2:  # A profile runs as it is written, and vLLM's default is one rank.
                args.setdefault(flags.TENSOR_PARALLEL, "1")
        elif not available:
            available = [card_selection.cpu(on_note)]

        ranks = card_selection.for_each_rank(available, args, are_detected=bool(detected))
        judge = partial(
            verdict.judge,
            cards=ranks,
            args=args,
            as_written=bool(path),
            host_bytes=host_bytes,
            ram_gb_per_s=ram_gb_per_s,
        )
        try:
            found = _find(name, revision, on_note)
            if not isinstance(found, Source):
                return drafting.with_unused_mtp_noted(judge(found), args)
            if not found.is_choice:
                return judge(reader.of_quant(found, found.only()))
            if path and len(found.quants) > 1:
                on_note("`anycard serve` and compose need a tag after the profile's model")
            return quant_split.best(found, lambda one, given: judge(one, args=given), args).verdict
        except Unreadable as error:
            if error.code not in verdict.REFUSAL_CODES:
                raise
            return verdict.refusal(name, error)


def pick(
    cards: str | Sequence[str] = (),
    *,
    gpus: int | None = None,
    use: str | None = None,
    ram_gib: float | None = None,
    on_note: Callable[[str], None] = _LOGGER.warning,
) -> Picks:
    """Choose models for some cards from the shipped catalogue, with no network.

    Args:
        cards: As for `check`. The default is this machine's GPUs of the largest kind, or its CPU.
        gpus: How many cards to split a model over.
        use: "chat", "coding" or "vision". The default is the best few for each.
        ram_gib: The host's memory. The default is this machine's.
        on_note: Receives remarks, such as that no GPU was found.

    Returns:
        The cards and the `choices`, the best first. There are none if nothing fits.

    Raises:
        AnycardError: The arguments cannot be used, or no image supports the card.
    """
    with _errors_without_secrets():
        if use is not None and use not in catalogue.USES:
            fix = suggest(use, catalogue.USES, f"Use one of: {', '.join(catalogue.USES)}.")
            raise AnycardError(f"there is no use '{use}'", fix)
        host_bytes = settings.ram_bytes(ram_gib)
        named = catalog.gpus_named([cards] if isinstance(cards, str) else cards)
        chosen = card_selection.to_share_a_model(named, gpus, on_note)
        return ranking.pick(chosen, use, host_bytes, name_cards=bool(named))


def explain(log: str, *, with_report: bool = False) -> Explanation:
    """Find the cause of a failure in the text of any vLLM log, or of a part of one.

    `with_report` also writes a bug report in Markdown, into the result's `report`.

    Raises:
        AnycardError: The text is empty or binary.
    """
    return explanation.of(reading.blocks_of_text(log), with_report=with_report)


def explain_file(path: str | os.PathLike[str], *, with_report: bool = False) -> Explanation:
    """Like `explain`, for a file of up to 1 GiB, or for standard input if `path` is "-"."""
    with _errors_without_secrets():
        return explanation.of(reading.blocks_of_file(os.fspath(path)), with_report=with_report)


def import_launch(
    launch: str,
    *,
    folder: str | os.PathLike[str] = ".",
    pick: int | str | None = None,
    model: str | None = None,
) -> Imported:
    """Turn the text of a launch command, a script or a compose file into a profile.

    Nothing in it is run, and its secrets are left out.

    Args:
        launch: The text, as in "vllm serve org/name --max-model-len 8k".
        folder: Where the files that it names, such as an env file, are looked for.
        pick: The number (from 1) or the name of the launch to take, if there are several.
        model: A model to use in place of the launch's own.

    Raises:
        AnycardError: The text holds no launch, or holds several and `pick` names none.
    """
    source = text.read(io.BytesIO(launch.encode(errors="surrogatepass")), text.UNNAMED)
    return _import(source, text.UNNAMED, Path(folder), pick, model)


def import_file(
    path: str | os.PathLike[str], *, pick: int | str | None = None, model: str | None = None
) -> Imported:
    """Like `import_launch`, for a file, or for standard input if `path` is "-"."""
    name = os.fspath(path)
    with _errors_without_secrets():
        source = text.read_file(name)
    return _import(source, text.UNNAMED if name == "-" else name, Path(name).parent, pick, model)


def profile(name: str | os.PathLike[str], target: str | None = None) -> PublicProfile:
    """Read and validate a profile, by its name or its file. Its secrets are left out.

    `target` ("cpu", "xpu", "rocm" or "cuda") chooses which of its per-target settings apply.
    The default is the target that the profile names, or else "cpu".
    """
    with _errors_without_secrets():
        path = profile_files.find(os.fspath(name))
        target = _checked_target(target) or profile_files.load(path, "cpu").target
        return results.public(profile_files.load(path, target or "cpu"), target)


def profiles(target: str | None = None) -> dict[str, PublicProfile]:
    """The shipped profiles and those in $ANYCARD_PROFILES, by name. `target` filters them."""
    with _errors_without_secrets():
        target = _checked_target(target)
        return {
            name: profile(path, target)
            for name, path in profile_files.available().items()
            if target is None or target in profile_files.targets_of(path)
        }


def cards(root: str | os.PathLike[str] = "/") -> Cards:
    """The cards that anycard supports, those that it does not, and those in this machine.

    `root` is the folder that holds the machine's /sys and /proc.
    """
    return listing.cards(Path(root))


def _find(
    name: str, revision: str | None, on_note: Callable[[str], None]
) -> reader.Checkpoint | Source:
    try:
        return reader.find(name, revision, on_note)
    except Unreadable as error:
        release = catalogue.in_place_of_hub(name, revision, error)
        if not release:
            is_listed = not revision and catalogue.named(name)
            if error.code in ("model-not-found", "gated-repo") and is_listed:
                on_note("with HF_HUB_OFFLINE=1, this release is judged from the catalogue's shapes")
            raise
        on_note(f"{error.cause}; using the catalogue's shapes")
        return release.checkpoint()


def _import(
    source: str, name: str, folder: Path, pick: int | str | None, model: str | None
) -> Imported:
    # Imported here because it needs tree-sitter, which the images lack.
    from anycard.importing.profile import import_text

    return import_text(source, name, folder, pick=None if pick is None else str(pick), model=model)


def _words(vllm_args: str | Sequence[str] | Mapping[str, object]) -> list[str]:
    if isinstance(vllm_args, Mapping):
        return flags.as_words(vllm_args)
    if not isinstance(vllm_args, str):
        return [str(word) for word in vllm_args]
    try:
        return shlex.split(vllm_args)
    except ValueError as error:
        raise AnycardError(f"cannot split vllm_args: {error}", "Pass a list of words.") from None


def _check_bandwidth(gb_per_s: float | None) -> None:
    if gb_per_s is not None and not 1 <= gb_per_s <= MAX_RAM_GB_PER_S:
        raise AnycardError(
            f"--ram-bandwidth is in GB/s, from 1 to {MAX_RAM_GB_PER_S}, and cannot be {gb_per_s:g}",
            "Give channels x MT/s x 0.008, as in 96 for two channels of DDR5-6000.",
        )


def _checked_target(target: str | None) -> str | None:
    if target is None:
        return None
    if target.lower() not in profile_files.TARGETS:
        choices = ", ".join(profile_files.TARGETS)
        raise AnycardError(f"there is no target '{target}'", f"Use one of: {choices}.")
    return target.lower()


@contextmanager
def _errors_without_secrets() -> Iterator[None]:
    """An error may quote its input, and a program is likely to log the error."""
    try:
        yield
    except AnycardError as error:
        error.cause, error.fix = map(redaction.without_secrets, (error.cause, error.fix))
        error.args = (error.cause, error.fix)
        raise


@contextmanager
def _environment_restored() -> Iterator[None]:
    """The hub's library takes its settings from variables, which must not outlast the call."""
    before, prefixes = dict(os.environ), (*profile_files.MODEL_VARIABLES, credentials.KEY)
    try:
        yield
    finally:
        for name, value in dict(os.environ).items():
            if name.startswith(prefixes) and before.get(name) != value:
                if name in before:
                    os.environ[name] = before[name]
                else:
                    del os.environ[name]
