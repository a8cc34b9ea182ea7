"""The part of the check that needs no card: a checkpoint's layers, and whether they are complete."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from anycard.check import completeness, contradictions, shapes
from anycard.check.layer_index import LayerIndex
from anycard.check.weights import WeightSizes
from anycard.checkpoint import disagreements, method, side_files
from anycard.checkpoint.config import Config
from anycard.checkpoint.faults import not_checked
from anycard.checkpoint.formats import registry
from anycard.checkpoint.formats.fp8 import USUAL_BLOCK
from anycard.checkpoint.method import FP8_AT_LOAD, Method
from anycard.checkpoint.module_layouts import ModuleLayouts
from anycard.checkpoint.patterns import SlowPattern
from anycard.checkpoint.reader import Checkpoint
from anycard.checkpoint.weight_layout import WeightLayout
from anycard.errors import AnycardError
from anycard.findings import Finding
from anycard.plan import model, names
from anycard.plan.model import Layer, Module

# The classes of transformers with these endings have an lm_head.
GENERATING = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel", "ChatModel")


@dataclass(frozen=True)
class Analysis:
    config: Config
    method: Method
    inventory: LayerIndex
    scales: WeightSizes  # Weighs the layers for any rank and card.
    findings: tuple[Finding, ...]
    checkpoint: Checkpoint | None = None


def of(
    subject: Checkpoint, config: Config, quantization: str | None, pools: bool = False
) -> Analysis:
    """`pools` says that the options ask for embeddings or scores, and not for text."""
    resolved = method.resolve(subject, config, quantization)
    layouts = ModuleLayouts(subject.headers, resolved.reader or (lambda _: None))
    findings = [resolved.finding] if resolved.finding else []
    findings += disagreements.findings(resolved.settings, config, subject.sidecars)
    try:
        layers = _layers(layouts, config, resolved)
    except (SlowPattern, RecursionError):
        raise
    except AnycardError as error:
        findings.append(Finding("bad-shard", error.cause, error.fix))
        layouts.claim = lambda _: None  # Its size can still be counted as it is stored.
        layers = model.layers(layouts)
    inventory = LayerIndex(layers, config)
    if not subject.headers:
        fix = "Use a release with config.json and model.safetensors; `anycard up` can try this one."
        findings.append(not_checked("its weights have no headers that we can read", fix))
    elif not (config.layers and config.hidden):
        findings.append(
            not_checked("config.json does not give the model's sizes by names that we know")
        )
    elif not findings:
        findings += _formats(subject, inventory, resolved)
        needs_head = not pools and _generates(subject, config)
        findings += completeness.findings(inventory, config, layouts.modules, needs_head, resolved)
        findings += contradictions.findings(inventory, config, resolved)
    findings += [*subject.faults, *subject.encoder.faults, *_warnings(subject, layouts)]
    sizes = WeightSizes(inventory, config)
    return Analysis(config, resolved, inventory, sizes, tuple(findings), subject)


def _generates(checkpoint: Checkpoint, config: Config) -> bool:
    """vLLM runs a model of sentence-transformers as an embedder, whatever its class."""
    classes = config.architectures
    has_head = not classes or any(name.endswith(GENERATING) for name in classes)
    return has_head and "modules.json" not in checkpoint.files


def _layers(layouts: ModuleLayouts, config: Config, resolved: Method) -> dict[str, Layer]:
    def columns(module: str) -> int:
        return shapes.expected(module, config, layouts.modules)[1]

    layers = model.layers(layouts, columns, sym_int4=registry.is_quantized_at_load(resolved.name))
    if config.text.get("attention_k_eq_v"):  # vLLM loads k_proj a second time, as v_proj.
        for name, layer in layers.items():
            if [part.leaf for part in layer.parts] == ["q_proj", "k_proj"]:
                layers[name] = Layer((*layer.parts, replace(layer.parts[1], leaf="v_proj")))
    if not (resolved.at_load and config.hidden):
        return layers
    for name, layer in layers.items():
        if names.TOWER.search(name) or not names.NUMBERED.match(name):
            continue
        is_stacked = name.endswith(".experts") and layer.parts
        if resolved.name in FP8_AT_LOAD:
            in_fp8 = partial(_fp8_layout, in_blocks=resolved.name == "fp8_per_block")
            stacked = is_stacked and model.rounded_experts(layer.parts[0], config.hidden, in_fp8)
            layers[name] = stacked or _rounded(name, layer, in_fp8)
        elif registry.is_quantized_at_load(resolved.name) and is_stacked:
            layers[name] = model.rounded_experts(layer.parts[0], config.hidden) or layer
    return layers


def _fp8_layout(rows: int, columns: int, in_blocks: bool) -> WeightLayout:
    """A matrix as vLLM's own quantization at load leaves it."""
    row_block, group = (USUAL_BLOCK, USUAL_BLOCK) if in_blocks else (0, columns)
    return WeightLayout(
        "fp8", rows, columns, 8, group, encoding="fp8", row_block=row_block, quantized_inputs=True
    )


def _rounded(name: str, layer: Layer, layout_of: Callable[[int, int], WeightLayout]) -> Layer:
    def rounded(module: Module) -> Module:
        stored = module.stored
        if not stored or module.leaf in names.ROUTERS or not names.axis(f"{name}.{module.leaf}"):
            return module
        return replace(module, stored=layout_of(stored.rows, stored.columns))

    made = {expert: tuple(map(rounded, expert)) for expert in set(layer.experts)}
    return Layer(tuple(map(rounded, layer.parts)), tuple(made[one] for one in layer.experts))


def _formats(checkpoint: Checkpoint, inventory: LayerIndex, resolved: Method) -> Iterator[Finding]:
    """Whether the tensors that we leave to vLLM are quantized as it will expect."""
    entries = [entry for entry in inventory.entries if entry.place != "draft"]
    unread = next((name for e in entries for name, module in e.modules() if module.is_unread), None)
    if unread and not resolved.settings:
        message = f"{unread} is quantized, and config.json has no quantization_config"
        fix = "Restore the checkpoint's own config.json."
        if checkpoint.sidecars.keys() & {"quantize_config.json", "quant_config.json"}:
            fix = "Add --quantization gptq or awq, which makes vLLM read the separate config."
        yield Finding("unknown-quantization", message, fix)
    elif unread and resolved.leaves_floats:
        yield not_checked(f"vLLM has code of its own for this model's weights, such as {unread}")
    for entry in entries:
        if len({module.is_unread for _, module in entry.modules()}) > 1:
            code = "mixed-bit-layers" if entry.layer.experts else "fused-layer-mismatch"
            message = f"the parts of {entry.name} differ in format, and vLLM runs them as one"
            yield Finding(code, message, method.USE_ANOTHER)
            return


def _warnings(checkpoint: Checkpoint, layouts: ModuleLayouts) -> Iterator[Finding]:
    yield from checkpoint.warnings
    for difference, modules in layouts.disagreements.items():
        message = f"the tensors of {modules[0]} and its like have {difference} as the config says"
        yield Finding("mixed-bit-layers", message, "None is needed: shapes settle it.", "warning")
    has_vocabulary = any(files[0] in checkpoint.files for files in side_files.VOCABULARIES)
    if not (has_vocabulary or checkpoint.is_gguf):
        fix = "Add the tokenizer's files, or name the base model with --tokenizer."
        yield Finding("tokenizer-missing", "the checkpoint has no tokenizer", fix, "warning")
    if not checkpoint.chat_template and "tekken.json" not in checkpoint.files:
        message = "the checkpoint has no chat template, so chat requests will fail"
        fix = "Use its instruct release, give --chat-template, or call /v1/completions."
        yield Finding("chat-template-missing", message, fix, "warning")
