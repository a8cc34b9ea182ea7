"""What --host-experts asks of a card besides its weights, and what the engine refuses with it."""

from collections.abc import Iterator, Sequence

from anycard.check import draft_options, speed
from anycard.check.settings import Settings, whole
from anycard.check.weights import RankWeights
from anycard.checkpoint.config import Config
from anycard.findings import Finding
from anycard.plan import host_experts
from anycard.plan.model_plan import ModelPlan, StockFormat

FLAG = f"--{host_experts.OPTION}"
DROP_IT = f"Drop {FLAG}."


def staging_bytes(weights: RankWeights, config: Config, settings: Settings) -> int:
    """The card's buffers, through which a long step streams the host's experts."""
    routed = config.number(*speed.ROUTED_KEYS)
    if not host_experts.streams_from(
        settings.streamed_from, config.experts, routed, settings.batch_tokens
    ):
        return 0
    layers = (ModelPlan(tuple(planned)).host_bytes for _, planned in weights.groups)
    return host_experts.STAGING_BUFFERS * max(layers, default=0)


def has_lowered_experts(ranks: Sequence[RankWeights]) -> bool:
    return any(layer.experts_kernel for rank in ranks for layer in rank.distinct_layers())


def findings(
    ranks: Sequence[RankWeights], config: Config, settings: Settings, target: str
) -> Iterator[Finding]:
    if not settings.host_experts:
        return
    if target == "cpu":
        message = f"{FLAG} moves experts from a GPU to RAM, and on a CPU they are in RAM"
        yield Finding("bad-option", message, "Drop it, or name a GPU with --card.")
        return
    if not any(rank.host_bytes for rank in ranks):
        yield _nothing_to_move(ranks, config)
    if settings.is_on("enable-lora"):
        message = f"LoRA cannot run on a model with {FLAG}"
        yield Finding("bad-option", message, "Drop one, or merge the adapter into the model.")
    if (drafting := draft_options.read(settings.args)) and drafting.is_adaptive:
        message = f"{FLAG} does not work with adaptive verification, which needs full graphs"
        yield Finding("bad-option", message, f"Drop '{draft_options.ADAPTIVE}'.")
    for option in ("data-parallel-size", "prefill-context-parallel-size"):
        if (whole(settings.args, option) or 1) > 1:
            message = f"{FLAG} does not work with --{option}"
            yield Finding("bad-option", message, "Spread the model over the cards with --gpus.")


def _nothing_to_move(ranks: Sequence[RankWeights], config: Config) -> Finding:
    if not config.experts:
        return Finding("bad-option", f"{FLAG} needs a model with experts", DROP_IT)
    layouts = (layer.layout for rank in ranks for layer in rank.distinct_layers())
    if has_lowered_experts(ranks) or any(isinstance(one, StockFormat) for one in layouts):
        message = f"{FLAG} needs experts that the CPU's kernel takes, and it takes none of these"
        return Finding("bad-option", message, "Drop it, or use another release of the model.")
    message = f"{FLAG} needs quantized experts, and these are not quantized"
    return Finding(
        "bad-option", message, "Add --quantization sym_int4, or use a quantized release."
    )
