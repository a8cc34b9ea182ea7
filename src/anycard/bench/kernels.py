"""`anycard bench --kernels`: finds a model's shapes in its headers, and has the engine time them."""

import json
import os
from collections.abc import Iterator
from typing import Any

from anycard.build import installed
from anycard.build.images import inside, manifest, recipe
from anycard.check import analysis, settings
from anycard.check.speed import ROUTED_KEYS
from anycard.checkpoint import reader
from anycard.checkpoint.config import Config
from anycard.errors import AnycardError
from anycard.plan import card_kernels, kernel_timings, model
from anycard.plan.kernel_timings import Shape
from anycard.profile import profiles
from anycard.serve.up.invocation import container_caches

FORMAT = 1
AUTOTUNE = ("-m", "anycard_engine.autotune")
DEFAULT_TOP_K = 2  # Experts per token, if the config does not state it under a key that we know.


def time(name: str, ranks: int | None, named_target: str | None) -> dict[str, Any]:
    """`name` is a model or a profile."""
    target, image = inside.target(named_target), manifest.read()
    platform = image.platform if image else recipe.PLATFORMS[target or "cpu"]
    asked = json.dumps(question(name, ranks, platform))
    if target:
        found = inside.report(target, ["python", *AUTOTUNE], asked)
        # `up` gives its containers another cache than compose's volume.
        file = kernel_timings.file_of(container_caches(target) / ".cache/vllm", found["card_id"])
        kernel_timings.add(file, {timed["shape"]: timed["winner"] for timed in found["shapes"]})
    else:
        engine = installed.current()
        command, env = [str(engine.python), *AUTOTUNE], engine.environment(os.environ)
        found = inside.printed_json(command, env, asked, "the engine")
    return {"format": FORMAT, "model": name, **found}


def question(name: str, ranks: int | None, platform: str) -> dict[str, Any]:
    """What the engine is asked to time: the layers' shapes, the dtype and the experts per token."""
    revision, args = None, {}
    if path := profiles.unless_a_model(name):
        profile = profiles.load(path, platform)
        os.environ.update(profile.model_variables)
        name, revision, args = profile.model, profile.revision, dict(profile.args)
    found = reader.load(name, revision)
    config, method = Config(found.config), args.get("quantization")
    analyzed = analysis.of(found, config, str(method) if method else None)
    if fault := next((f for f in analyzed.findings if f.severity == "error"), None):
        raise AnycardError(fault.message, fault.fix)
    ranks = ranks or settings.whole(args, "tensor-parallel-size") or 1
    if ranks > settings.MAX_RANKS:
        raise AnycardError(f"{ranks} cards are too many", f"The limit is {settings.MAX_RANKS}.")
    shapes = dict.fromkeys(_shapes(analyzed, ranks, args.get("enable-expert-parallel") is True))
    if not shapes:
        raise AnycardError(
            f"{name} has no integer-quantized layer, so there is no kernel to choose",
            "Name a GPTQ, AWQ, compressed-tensors or AutoRound model, or a sym_int4 profile.",
        )
    return {
        "shapes": [shape.as_json() for shape in shapes],
        "dtype": config.dtype(str(args.get("dtype", "auto"))),
        "chosen": config.number(*ROUTED_KEYS) or DEFAULT_TOP_K,
    }


def _shapes(analyzed: analysis.Analysis, ranks: int, expert_parallel: bool) -> Iterator[Shape]:
    """The first rank's. They are the same on any card."""
    card = card_kernels.card("cpu")
    for entry in analyzed.inventory.entries:
        if entry.place == "draft" or not model.is_lowered(entry.layer):
            continue
        kv_heads = analyzed.config.attention(entry.number or 0)[0]
        rank = model.Rank(0, ranks, kv_heads, expert_parallel)
        if not entry.layer.experts:
            runs = model.linear_plan(entry.name, entry.layer, card, rank).runs
            timed = (run for run in runs if run.stored.quantized and not run.stored.is_float)
            yield from (Shape.of(run.stored, run.gemm.shard) for run in timed)
        elif matrices := model.expert_matrices(entry.layer, rank):
            yield from filter(None, [Shape.of_experts(matrices, 1 if expert_parallel else ranks)])


def summary(found: dict[str, Any]) -> str:
    labels = [f"{count} tokens" if count > 1 else f"{count} token" for count in found["tokens"]]
    heads = "".join(f"{label:>14}" for label in labels)
    lines = [f"{found['card']['card']}, microseconds for a call", f"{'':26}{heads}"]
    for timed in found["shapes"]:
        lines.append(timed["shape"])
        for kernel, times in timed["microseconds"].items():
            mark = "  winner" if kernel == timed["winner"] else ""
            lines.append(f"  {kernel:24}{''.join(f'{taken:14,.1f}' for taken in times)}{mark}")
    changed = sum(timed["winner"] != timed["default"] for timed in found["shapes"])
    if found["faulty"]:
        lines.append(f"Left out as faulty: {', '.join(found['faulty'])}. See `anycard verify`.")
    lines.append(f"{changed} of {len(found['shapes'])} shapes change kernel at the next start.")
    return "\n".join(lines)
