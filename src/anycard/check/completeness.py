"""Whether the tensors are the ones that the config asks for."""

from collections.abc import Iterator

from anycard.check import contradictions, shapes
from anycard.check.layer_index import Block, Entry, LayerIndex
from anycard.checkpoint.config import Config
from anycard.checkpoint.faults import not_checked
from anycard.checkpoint.formats import ggml, registry
from anycard.checkpoint.method import Method
from anycard.checkpoint.module_layouts import DAMAGED
from anycard.findings import Finding
from anycard.plan import names
from anycard.plan.model import Module

WRONG_CONFIG = "Check that config.json belongs to these weights."
NO_HEAD = "the checkpoint has no lm_head, and config.json does not tie it to the embedding"
UNTIED = "Set tie_word_embeddings to true if the base model does; otherwise download it again."
# A block that has the first module of one of these groups needs the rest of the group.
COMPANIONS = (
    ("kv_a_proj_with_mqa", "kv_b_proj", "o_proj"),
    ("kv_b_proj", "kv_a_proj_with_mqa"),
    ("q_a_proj", "q_b_proj"),
    ("q_b_proj", "q_a_proj"),
    ("k_proj", "q_proj", "v_proj"),
    ("v_proj", "q_proj", "k_proj"),
    ("gate_proj", "up_proj", "down_proj"),
    ("up_proj", "down_proj"),
    ("gate_up_proj", "down_proj"),
)
FAMILIAR_COMPANIONS = (("q_proj", "o_proj"), ("qkv_proj", "o_proj"), ("up_proj", "gate_proj"))
# Some layers of these models use another layer's keys and values, or use their keys as values.
SHARING_KEYS = ("gemma4_text", "gemma3n_text")
HIDDEN_NORMS = ("input_layernorm", "post_attention_layernorm")
SMALL_BYTES = 1 << 16  # An unknown module this small cannot change the answer.


def findings(
    inventory: LayerIndex,
    config: Config,
    modules: shapes.Modules,
    needs_head: bool = True,
    method: Method | None = None,
) -> Iterator[Finding]:
    """The first fault of each kind. In an unfamiliar architecture, most count as "not checked"."""
    if not inventory.blocks:
        yield not_checked("the tensors' names show no decoder layers that we know")
        return
    if absent := next(_absent_layers(inventory, config), None):
        yield Finding("bad-shard", absent, DAMAGED)  # No kind of model may lack a whole layer.
    elif surplus := _surplus_layer(inventory, config):
        yield _fault(surplus, DAMAGED, config)
    if missing := next(_missing(inventory, config, needs_head), None):
        yield _fault(missing, UNTIED if missing == NO_HEAD else DAMAGED, config)
    if misshapen := next(_wrong_shapes(inventory, config, modules), None):
        yield _fault(misshapen, WRONG_CONFIG, config)
    if unknown := next(_unknown_modules(inventory, config, method or Method()), None):
        yield not_checked(f"we do not know how vLLM loads {unknown}")


def _fault(message: str, fix: str, config: Config) -> Finding:
    if config.text_type in shapes.FAMILIAR:
        return Finding("bad-shard", message, fix)
    return not_checked(f"{message}, which may be right for a {config.text_type} model", fix)


def _absent_layers(inventory: LayerIndex, config: Config) -> Iterator[str]:
    said = f"config.json gives {config.layers} layers"
    for number in range(config.layers):
        if number not in inventory.blocks:
            yield f"the checkpoint has no layer {inventory.stem}.{number}, and {said}"


def _surplus_layer(inventory: LayerIndex, config: Config) -> str | None:
    last = max(inventory.blocks)
    if last < config.layers:
        return None
    return f"nothing takes {inventory.stem}.{last}: config.json gives {config.layers} layers"


def _missing(inventory: LayerIndex, config: Config, needs_head: bool) -> Iterator[str]:
    if not inventory.top(*names.EMBEDDINGS):
        yield "the checkpoint has no embed_tokens"
    if needs_head and not inventory.tied and not inventory.top(*names.HEADS):
        yield NO_HEAD
    has_norms = any(HIDDEN_NORMS[0] in blocks for blocks in inventory.blocks.values())
    if has_norms and not any(e.place == "top" and "norm" in e.leaf for e in inventory.entries):
        yield "the checkpoint has no final norm"
    optional = ("k_proj", "v_proj", "k_norm") if config.text_type in SHARING_KEYS else ()
    for number, path in _missing_from_blocks(inventory, config):
        if not path.endswith(optional):
            yield f"the checkpoint has no {inventory.stem}.{number}.{path}"
    for entry in inventory.entries:
        if entry.place != "draft":
            yield from _incomplete(entry)


def _missing_from_blocks(inventory: LayerIndex, config: Config) -> Iterator[tuple[int, str]]:
    """A decoder layer's number, and the path inside it of a module that it lacks."""
    is_familiar = config.text_type in shapes.FAMILIAR
    groups = COMPANIONS + FAMILIAR_COMPANIONS if is_familiar else COMPANIONS
    # In other models a bias is not required, even if some layers have one: GPTQ tools add zeros.
    has_biases = bool(config.text.get("attention_bias")) or config.text_type.startswith("qwen2")
    # For whole layers ("") and for each block: every set of names seen, and its first layer.
    seen: dict[str, dict[frozenset[str], int]] = {}
    for number, blocks in inventory.blocks.items():
        seen.setdefault("", {}).setdefault(frozenset(blocks), number)
        for name, block in blocks.items():
            seen.setdefault(f".{name}", {}).setdefault(_paths(block, has_biases), number)
            for path, module in block.modules.items():
                wanted = [leaf for group in groups if group[0] == module.leaf for leaf in group]
                siblings = (path.removesuffix(module.leaf) + leaf for leaf in wanted)
                yield from ((number, other) for other in siblings if other not in block.modules)
            needs_router = is_familiar and name == "mlp" and block.find("experts")
            if needs_router and not block.find(*names.ROUTERS):
                yield number, "mlp.gate"
        if is_familiar and not any(
            b.find("q_proj", "q_b_proj", "qkv_proj") or b.is_recurrent for b in blocks.values()
        ):
            yield number, "self_attn.q_proj"
        if is_familiar and not any(
            b.find("up_proj", "gate_up_proj", "experts") for b in blocks.values()
        ):
            yield number, "mlp.up_proj"
    # Layers may differ, but one whose modules are a strict subset of another's is incomplete.
    for variants in seen.values():
        fullest = sorted(variants, key=len, reverse=True)[:8]
        for paths, number in variants.items():
            for fuller in fullest:
                yield from ((number, path) for path in sorted(fuller - paths) if paths < fuller)


def _paths(block: Block, has_biases: bool) -> frozenset[str]:
    biased = (path for path, module in block.modules.items() if "bias" in module.tensors)
    needed = [f"{path}.bias" for path in biased if path.endswith(("q_proj", "k_proj", "v_proj"))]
    return frozenset([*block.modules, *needed] if has_biases else block.modules)


def _incomplete(entry: Entry) -> Iterator[str]:
    experts = entry.layer.experts
    leaves = {module.leaf for expert in set(experts) for module in expert}
    if leaves:
        leaves |= {"w2"} if "w1" in leaves else {"up_proj", "down_proj"}
    for expert in dict.fromkeys(experts):
        for leaf in sorted(leaves - {module.leaf for module in expert}):
            yield f"the checkpoint has no {entry.name}.{experts.index(expert)}.{leaf}"
    for name, module in entry.modules():
        if registry.lacks_codes(module.tensors):
            yield f"the checkpoint has no weights for {name}"


def _wrong_shapes(inventory: LayerIndex, config: Config, modules: shapes.Modules) -> Iterator[str]:
    for entry in inventory.entries:
        if entry.place not in ("decoder", "top"):
            continue
        if (count := _experts_in(entry)) and count != config.experts:
            yield f"{entry.name} holds {count} experts, and config.json gives {config.experts}"
        for name, module in entry.modules():
            if module.leaf in HIDDEN_NORMS and "weight" in module.tensors:
                got, wanted = module.tensors["weight"].shape, [config.hidden]
            elif matrix := module.stored:
                got = (matrix.rows, matrix.columns)
                sizes = zip(shapes.expected(name, config, modules), got, strict=True)
                wanted = [size if size and own else own for size, own in sizes]
            else:
                continue
            if list(got) != wanted:
                yield f"{name} has the shape {list(got)}, and config.json makes it {wanted}"


def _experts_in(entry: Entry) -> int:
    if entry.leaf == "experts" and entry.layer.parts:
        return max((*tensor.shape, 0)[0] for tensor in entry.layer.parts[0].tensors.values())
    return len(entry.layer.experts)


def _unknown_modules(inventory: LayerIndex, config: Config, method: Method) -> Iterator[str]:
    is_familiar = config.text_type in shapes.FAMILIAR
    for entry in inventory.entries:
        if entry.place in ("draft", "tower"):
            continue
        for name, module in entry.modules():
            is_gguf = module.stored and ggml.is_gguf(module.stored)
            if module.is_quantized and module.leaf in names.EMBEDDINGS and not is_gguf:
                yield f"{name}, a quantized embedding"
            elif module.is_quantized and module.leaf in names.ROUTERS:
                if not contradictions.takes_quantized_router(module.leaf, config, method):
                    yield f"{name}, a quantized router"
            elif (names.axis(name) is None and _is_unknown(module, is_familiar)) or (
                entry.place == "top" and names.NUMBERED.match(name)
            ):
                yield name


def _is_unknown(module: Module, is_familiar: bool) -> bool:
    if "conv" in module.leaf or "norm" in module.leaf:
        return False
    if is_familiar and (module.stored or "weight" in module.tensors):
        return True
    matrices = [t for suffix, t in module.tensors.items() if len(t.shape) > 1 and suffix != "A_log"]
    return sum(tensor.bytes for tensor in matrices) > SMALL_BYTES
