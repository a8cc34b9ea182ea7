"""What vLLM refuses however much memory there is, and what we cannot predict."""

from collections.abc import Iterator, Sequence

from anycard.check import kv_cache
from anycard.check.layer_index import Entry, LayerIndex
from anycard.check.settings import Settings
from anycard.checkpoint import pinned
from anycard.checkpoint.config import Config
from anycard.checkpoint.faults import not_checked
from anycard.checkpoint.method import USE_ANOTHER, Method
from anycard.checkpoint.weight_layout import round_up
from anycard.findings import Finding
from anycard.hardware import catalog
from anycard.plan import names

MLA_MODELS = ("deepseek_v2", "deepseek_v3", "kimi_k2", "glm4_moe_lite")
HEAD_COUNTS = ("linear_num_key_heads", "linear_num_value_heads", "mamba_num_heads", "mamba_n_heads")
FEWER_RANKS = "Use another tensor-parallel size."
# Options that change what is loaded or where, in ways that we do not count.
UNCOUNTED = (
    "enable-eplb quantization-config num-gpu-blocks-override "
    "hf-config-path kv-cache-dtype-skip-layers offload-group-size disable-sliding-window"
)
# The same, unless the option has one of these values.
UNCOUNTED_UNLESS: dict[str, tuple[object, ...]] = {
    "decode-context-parallel-size": ("1",),
    "prefill-context-parallel-size": ("1",),
    "load-format": ("auto", "hf", "safetensors", "mistral", "gguf"),
    "model-impl": ("auto", "vllm"),
    "runner": ("auto", "generate"),
    "convert": ("auto", "none"),
    "moe-backend": ("auto",),
    "linear-backend": ("auto",),
    "cpu-offload-params": ((names.OFFLOADED_TABLES,),),
}


def of_model(config: Config, settings: Settings) -> Iterator[Finding]:
    known, removed = pinned.table("architectures"), pinned.table("removed_architectures")
    name = next((name for name in config.architectures if name in known), None)
    gone = next((name for name in config.architectures if name in removed), None)
    if name is None and gone:
        message = f"vLLM dropped {gone} after version {removed[gone]}"
        yield Finding("unsupported-architecture", message, "Use a newer model.")
    elif name is None:
        yield not_checked(
            f"vLLM does not list the architecture {(*config.architectures, '(none)')[0]}"
        )
    elif not known[name]["generates"] or config.is_encoder_decoder:
        yield not_checked(f"{name} is no decoder that generates text, and we judge only those")
    elif settings.stages > 1 and known[name]["pipeline"] is None:
        yield not_checked(f"whether {name} can be split into pipeline stages")
    elif settings.stages > 1 and not known[name]["pipeline"]:
        yield Finding("tp-vs-heads", f"vLLM cannot split {name} into stages", "Use --gpus instead.")
    if config.model_type not in pinned.table("model_types"):
        if not config.whole.get("auto_map"):
            yield not_checked(f"transformers does not know the model type '{config.model_type}'")
        elif not settings.is_on("trust-remote-code"):
            yield Finding(
                "remote-code",
                "the engine needs the checkpoint's own Python code to read its config",
                "Read that code, then add --trust-remote-code.",
                "warning",
            )
    if settings.text("dtype") in ("half", "float16") and (
        config.model_type in pinned.table("limits")["no_float16"]
    ):
        message = f"{config.model_type} overflows in float16, so vLLM refuses it"
        yield Finding("dtype-unsupported", message, "Use --dtype bfloat16.")
    for option in (*UNCOUNTED.split(), *UNCOUNTED_UNLESS):
        value = settings.args.get(option)
        if value and value not in UNCOUNTED_UNLESS.get(option, ()):
            yield not_checked(
                f"what --{option} changes", "Check again without it, and leave it room."
            )


def too_long(config: Config, length: int, fits: int) -> Finding:
    """For a --max-model-len above the model's limit. `fits` is the longest that fits in memory."""
    message = f"--max-model-len is {length:,}, and the model ends at {config.longest:,} tokens"
    fix = f"Set --max-model-len {fits}."
    if config.encoder.sentence_length:
        message += ", by the max_seq_length of its sentence-transformers config"
    elif config.yarn_length > config.longest:
        message += ": vLLM does not multiply max_position_embeddings by YaRN's factor"
        setting = f'"max_position_embeddings": {config.yarn_length}'
        if config.text is not config.whole:
            setting += " (inside text_config)"
        fix = f"Add {setting} to --hf-overrides, or set --max-model-len {fits}."
        if length > config.yarn_length:
            fix += f" Past {config.yarn_length:,} tokens, raise YaRN's factor with it."
    return Finding("context-too-long", message, fix)


def of_cache(
    inventory: LayerIndex, config: Config, settings: Settings, target: str
) -> Iterator[Finding]:
    blocks = [block for layer in inventory.blocks.values() for block in layer.values()]
    if config.text.get("index_topk") or config.text.get("compress_ratios"):
        yield not_checked("sparse attention needs kernels and caches of its own")
    elif config.latent and config.text_type not in MLA_MODELS:
        yield not_checked(f"how vLLM caches the latent attention of {config.text_type}")
    elif any(b.is_recurrent and kv_cache.state_bytes(b, config, settings) is None for b in blocks):
        yield not_checked(f"the size of {config.text_type}'s recurrent state")
    elif blocks and not any(block.is_attention or block.is_recurrent for block in blocks):
        yield not_checked(f"the size of {config.text_type}'s KV cache")
    if (dtype := settings.text("kv-cache-dtype")) not in kv_cache.COUNTED_DTYPES:
        yield not_checked(f"the size of a {dtype} KV cache", "Check again with auto or fp8.")
    sizes = pinned.table("limits")["cpu_head_sizes"]
    has_heads = not config.latent and any(block.is_attention for block in blocks)
    if has_heads and not (config.heads or config.number("head_dim")):
        yield not_checked("config.json does not give the number of heads by a name that we know")
        return
    if has_heads and target == "cpu" and config.head_size not in sizes:
        message = f"the CPU has no attention kernel for heads of size {config.head_size}"
        yield Finding("wrong-kernel-for-card", message, "Use a GPU, or another model.")
    elif has_heads and config.head_size < min(sizes):
        yield not_checked(f"whether an attention kernel takes heads of size {config.head_size}")


def of_cards(cards: Sequence[catalog.Gpu], method: Method, settings: Settings) -> Iterator[Finding]:
    target = cards[0].arch.target
    if other := next((card for card in cards if card.arch.target != target), None):
        message = f"one engine cannot span {cards[0].name} and {other.name}"
        yield Finding("wrong-platform-build", message, "Use cards of one vendor.")
    methods = pinned.table("quantization_methods")
    is_stocks = method.reader is None or method.leaves_floats
    if is_stocks and method.name in methods["cuda"] and method.name not in methods[target]:
        message = f"vLLM has no {method.name} kernel for {cards[0].name}"
        yield Finding("wrong-kernel-for-card", message, USE_ANOTHER)
    if method.name and settings.float_bytes == 4:
        message = f"{method.name} runs in 16 bits, and --dtype is {settings.text('dtype')}"
        yield Finding("dtype-unsupported", message, "Drop --dtype.")
    if method.name == "mxfp4" and settings.text("dtype") in ("half", "float16"):
        yield Finding("dtype-unsupported", "mxfp4 runs only in bfloat16", "Drop --dtype.")


def of_split(inventory: LayerIndex, config: Config, settings: Settings) -> Iterator[Finding]:
    ranks = settings.tensor_ranks
    is_parallel = settings.is_on("enable-expert-parallel")
    if is_parallel and not config.experts:
        message = "--enable-expert-parallel needs a model with experts"
        yield Finding("tp-vs-heads", message, "Drop it.")
    if is_parallel and 0 < config.experts < ranks:
        yield not_checked(f"{ranks} ranks for {config.experts} experts", FEWER_RANKS)
    if settings.replicas > 1 and config.experts:
        yield not_checked(
            "how --data-parallel-size spreads the experts", "Check again with --gpus."
        )
    if settings.stages > config.layers > 0:
        message = f"{config.layers} layers cannot fill {settings.stages} pipeline stages"
        yield Finding("tp-vs-heads", message, "Use fewer stages.")
    counts = {"attention heads": config.heads} | {key: config.number(key) for key in HEAD_COUNTS}
    for heads in {config.attention(layer)[0] for layer in range(config.layers)}:
        if not config.latent and heads and ranks % heads:  # More ranks than heads hold copies.
            counts["KV heads"] = heads if heads % ranks else counts.get("KV heads", 0)
    counts["rows of the padded vocabulary"] = round_up(config.vocabulary, names.VOCABULARY_STEP)
    for what, count in counts.items():
        if count % ranks:
            yield Finding("tp-vs-heads", f"{ranks} ranks do not divide {count} {what}", FEWER_RANKS)
            return
    if ranks > 1:
        entries = (e for e in inventory.entries if e.place == "decoder")
        split = (e for e in entries if not (is_parallel and e.leaf == "experts"))
        faults = (fault for entry in split for fault in _uneven(entry, ranks))
        if fault := next(faults, None):
            yield fault


def _uneven(entry: Entry, ranks: int) -> Iterator[Finding]:
    for name, module in entry.modules():
        axis, matrix = names.axis(name), module.stored
        if matrix is None or axis not in ("rows", "columns"):
            continue
        size = matrix.rows if axis == "rows" else matrix.columns
        if size % ranks:
            message = f"{ranks} ranks do not divide the {size} {axis} of {name}"
            yield Finding("tp-vs-heads", message, FEWER_RANKS)
