"""Where a model can run under the router, with which settings, and in how much memory.

The settings are those that `up` would choose, but for the KV cache. A server takes all that its
cards have left for it, and here a model takes only enough for a few requests, so that others fit.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations, islice

from anycard.check import memory, purpose, settings, verdict
from anycard.check.memory import GIB, Memory
from anycard.check.offload import SYSTEM_RESERVE
from anycard.check.search import WANTED_CONTEXT
from anycard.check.verdict import Verdict
from anycard.checkpoint import reader
from anycard.checkpoint.reader import Checkpoint
from anycard.errors import AnycardError
from anycard.findings import Finding
from anycard.hardware import collectives
from anycard.plan import host_experts
from anycard.profile.profiles import Profile
from anycard.secrets import credentials
from anycard.serve import devices
from anycard.serve.router.machine import Machine
from anycard.serve.router.offer import Model
from anycard.serve.supervisor import ending
from anycard.serve.up import drafting, parsers, sizing, tasks
from anycard.serve.up.sizing import CACHE, CONTEXT, Args, Sized

ROUTED = "ANYCARD_ROUTED"  # Set for the router's engines, which then have these two routes.
SLEEP_ROUTE, WAKE_ROUTE = "/anycard/sleep", "/anycard/wake"
# What a sleeping engine keeps on each card. This is an estimate, as the three parts are.
ASLEEP_BYTES = memory.CONTEXT + memory.WORKSPACES + memory.GRAPHS
CACHED_REQUESTS = 2  # Of full length. Many more short ones fit in the same cache.
SMALLEST_CACHE = GIB // 2  # A model with a short context would otherwise batch few requests.
MOST_PLACES = 64
SHARE, REQUESTS = devices.SHARE_OPTIONS[0], "max-num-seqs"
# The variables that no engine gets. Its socket is private and its model is on disk, so it needs no
# secret, and the router chooses its cards. The last two would let it load adapters or call workers.
WITHHELD = (
    *credentials.NAMES,
    *map(credentials.file_variable, credentials.NAMES),
    *(name for names in devices.MASKS.values() for name in names),
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING",
    "VLLM_SERVER_DEV_MODE",
)
# Only a profile may set this. From the shell, it would override the cache in every model's plan.
NOT_INHERITED = (*WITHHELD, "VLLM_CPU_KVCACHE_SPACE")


@dataclass(frozen=True)
class Layout:
    devices: tuple[int, ...]  # Places in the machine's list.
    bytes: int  # On each of them.
    profile: Profile  # With every choice, and the variables that select the cards.
    context: int = 0  # As predicted. The engine has the last word.
    weights_bytes: int = 0  # On all devices together, which is what sleep moves to the host.
    can_sleep: bool = False
    host_bytes: int = 0  # The RAM that it holds while it runs, if it keeps experts there.


@dataclass(frozen=True)
class Plan:
    layouts: Sequence[Layout]
    findings: Sequence[Finding] = ()
    tasks: Sequence[str] = ()  # As the smoke test names them. Empty for a pooling model.
    template: str = ""
    model_type: str = ""
    parameters: int = 0  # Known only for GGUF.
    quantization: str = ""
    longest: int = 0  # The model's own limit on the context.


def plan(model: Model, machine: Machine, *, is_alone: bool = False) -> Plan:
    """Raises `check`'s reason if the model cannot run here. It reads only the model's own files.

    A model that `is_alone` in its router has no reason to leave room for others.
    """
    profile = model.profile
    found = reader.load(profile.model, profile.revision)
    config = verdict.config_of(found, profile.args)
    args = dict(profile.args)
    if machine.context and CONTEXT not in args:
        args[CONTEXT] = str(min(machine.context, config.longest))
    warnings: list[Finding] = []
    if purpose.of(config, args) == "text":
        args |= parsers.flags(config.model_type, found.chat_template or "", args)
        warnings += parsers.warnings(tasks.template(found, args), args)
    profile = replace(profile, args=args)

    judge = partial(verdict.judge, found, host_bytes=machine.host_bytes)
    if machine.platform == "cpu":
        sized, layouts = _on_cpu(judge, profile, model.size_bytes)
    else:
        sized, layouts = _on_cards(judge, profile, machine, is_alone)
    if not sized.may_run:
        reason = sized.verdict.findings[0]
        raise AnycardError(reason.message, reason.fix, reason.code)
    chosen = layouts[0].profile.args
    return Plan(
        layouts=layouts,
        findings=[*(one for one in sized.verdict.findings if one.severity == "warning"), *warnings],
        tasks=tasks.promised(found, chosen),
        template=tasks.template(found, chosen),
        model_type=config.model_type,
        parameters=found.parameters,
        quantization=_quantization(found, profile),
        longest=config.longest,
    )


def _quantization(found: Checkpoint, profile: Profile) -> str:
    stored = found.config.get("quantization_config")
    method = stored.get("quant_method") if isinstance(stored, Mapping) else None
    return profile.text("quantization") or str(method or "")


def _on_cpu(judge: sizing.Judge, profile: Profile, size_bytes: int) -> tuple[Sized, list[Layout]]:
    is_set = bool(sizing.CPU_CACHE_SETTINGS & {*profile.args, *profile.env})
    size = partial(sizing.on_cpu, judge, cache_is_set=is_set)
    sized, _ = drafting.with_mtp(size, profile.args)
    taken = sum(map(_taken, sized.verdict.memory))
    if not sized.verdict.weights_bytes_per_gpu:  # `check` does not know this format.
        taken += size_bytes
    chosen = replace(profile, args=profile.args | sized.added)
    return sized, [Layout((0,), taken, chosen, sized.verdict.context)]


def _on_cards(
    judge: sizing.Judge, profile: Profile, machine: Machine, is_alone: bool
) -> tuple[Sized, list[Layout]]:
    """Each kind of card is judged apart, since its kernels and its memory differ."""
    needed = sizing.ranks(profile.args)
    everything = list(range(len(machine.devices)))
    if needed > len(everything):
        cause = f"the parallel sizes take {needed} cards, and the router has {len(everything)}"
        raise AnycardError(cause, "Lower them in the profile.")

    def size_on(places: Sequence[int]) -> Sized:
        cards = [machine.devices[place].product for place in places]
        size = partial(sizing.on_cards, judge, cards, use_all=False)
        return drafting.with_mtp(size, profile.args)[0]

    kinds: dict[tuple[str, int], list[int]] = {}
    for place, device in enumerate(machine.devices):
        kinds.setdefault((device.product.id, round(device.product.memory or 0)), []).append(place)
    tried = [(size_on(places), places) for places in kinds.values() if len(places) >= needed]
    running = [(sized, places) for sized, places in tried if sized.may_run]
    # It may still fit over cards of several kinds, which is also faster than a split.
    if all(host_experts.OPTION in sized.added for sized, _ in running):
        sized = tried[0][0] if len(kinds) == 1 else size_on(everything)
        if not (sized.may_run or running):
            return sized, []
        if sized.may_run and not (running and host_experts.OPTION in sized.added):
            running = [(sized, everything[: sized.count])]

    def rank(sized: Sized) -> tuple[int, ...]:
        context = min(sized.verdict.max_context, WANTED_CONTEXT)
        moved = sized.verdict.host_bytes if host_experts.OPTION in sized.added else 0
        return not moved, context, -moved, -len(sized.verdict.concessions), -sized.count

    best = max((sized for sized, _ in running), key=rank)
    layouts = [
        layout
        for sized, places in running
        if rank(sized) == rank(best)
        for layout in _layouts(judge, profile, sized, places, machine, is_alone)
    ]
    return best, layouts


def _layouts(
    judge: sizing.Judge,
    profile: Profile,
    whole: Sized,
    places: Sequence[int],
    machine: Machine,
    is_alone: bool,
) -> Iterator[Layout]:
    args = profile.args | whole.added
    spent, context = whole.verdict.memory, whole.verdict.context
    is_set = bool({CACHE, *devices.SHARE_OPTIONS} & profile.args.keys())
    modest = None if is_alone or is_set else _modest(judge, profile.args, whole)
    if modest:
        args, spent, context = args | modest.added, modest.verdict.memory, modest.verdict.context
    taken, total = max(map(_taken, spent)), min(one.total for one in spent)
    if CACHE not in args:  # vLLM then fills its share of the card, whatever the model's size.
        taken = min(int(devices.share(profile) * total) + memory.CONTEXT, total)
    elif not args.keys() & set(devices.SHARE_OPTIONS):
        # vLLM refuses to start unless this share is free, even when it is given the cache's size.
        args[SHARE] = f"{max(math.floor(100 * (taken - ASLEEP_BYTES) / total), 1) / 100:g}"
    # Sleep changes the allocator, which a model that fills its card may not survive.
    can_sleep = machine.may_sleep and not is_alone and whole.count == 1
    can_sleep &= taken + ASLEEP_BYTES <= total and args.get("enable-sleep-mode") is not False
    # Asleep, a split model would hold the whole of its weights in RAM.
    can_sleep &= not whole.verdict.is_split
    # With vLLM's default of 0, a stop would kill the worker before it could release its card.
    args["shutdown-timeout"] = str(ending.GRACE_S // 2)
    for chosen in islice(combinations(places, whole.count), MOST_PLACES):
        env = collectives.environment(machine.platform, whole.count, machine.env | profile.env)
        yield Layout(
            devices=chosen,
            bytes=taken,
            profile=replace(profile, args=args, env=profile.env | env | machine.mask(chosen)),
            context=context,
            weights_bytes=sum(one.weights for one in spent),
            can_sleep=can_sleep,
            host_bytes=max(whole.verdict.ram_for_split - SYSTEM_RESERVE, 0),
        )


def _modest(judge: sizing.Judge, args: Args, whole: Sized) -> Sized | None:
    """With a small cache, or None if the model would leave no room for another anyway."""
    if whole.verdict.concessions or not whole.verdict.weights_bytes_per_gpu:
        return None
    cards = [one.card for one in whole.verdict.memory]
    context = settings.whole(args, CONTEXT) or min(whole.verdict.max_context, WANTED_CONTEXT)
    added = {**whole.added, CONTEXT: str(context)}
    # A hybrid needs a state block for each request, so a smaller cache means fewer requests.
    added.pop(REQUESTS, None)
    request = judge(cards, {**args, **added}).kv_bytes_per_request_per_gpu
    added[CACHE] = str(max(CACHED_REQUESTS * request, SMALLEST_CACHE))
    first = judge(cards, {**args, **added})
    sized = sizing.completed(judge, cards, args, Sized(whole.count, added, first))
    return sized if sized.may_run and _leaves_room(sized.verdict) else None


def _leaves_room(judged: Verdict) -> bool:
    is_whole = all(one.kind == "requests" for one in judged.concessions)
    return is_whole and all(_taken(one) + ASLEEP_BYTES <= one.total for one in judged.memory)


def _taken(spent: Memory) -> int:
    return spent.weights + spent.activations + spent.overhead + spent.kv_cache
