"""Builds and loads a checkpoint on each rank, then runs every quantized layer against plain weights."""

import contextlib
import logging
import re
import zlib
from collections import Counter, defaultdict
from unittest import mock

import torch

from rehearsal import (
    meta_card,
    reference_experts,
    reference_floats,
    reference_kernels,
    split_layers,
    stand_in,
)
from support import checkpoints

TOLERANCE = 0.01  # Of the output's norm. Float16 gives under 0.003, and one wrong group far more.
# As a multiple of a rank's share of the checkpoint. The rest is indices.
MOST_SENT = 1.25
FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
}


def dtype_of(case):
    """FP8, FP4 and GGUF checkpoints run in bfloat16, and some of their kernels take no other."""
    return "bfloat16" if re.search("fp[48]|gpt-oss|gguf", case.format) else "float16"


def configure(folder, case, rank=0, stage=0, **options):
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.models import registry

    stand_in.join(case, rank, stage)
    settings = {"dtype": dtype_of(case), "max_model_len": 128, "enforce_eager": True}
    settings |= {"skip_tokenizer_init": True, "distributed_executor_backend": "mp"}
    settings |= {"use_tqdm_on_load": False, **case.engine_options(), **options}
    with mock.patch.object(registry, "_run_in_subprocess", lambda function: function()):
        return EngineArgs(model=str(folder), **settings).create_engine_config()


def load(folder, case, rank=0, stage=0, hollow=None, **options):
    """The real engine's model for one rank. `hollow` tensors load on the meta device."""
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model

    config = configure(folder, case, rank, stage, **options)
    with set_current_vllm_config(config):
        if hollow is None:
            with reference_kernels.dispatchers():  # MLA runs a layer while it loads.
                model = get_model(vllm_config=config)
        else:
            config.device_config.device = torch.device("meta")
            with hollow_files(hollow):
                model = get_model(vllm_config=config)
        split_layers.connect(model, config)
    return model, config


@contextlib.contextmanager
def hollow_files(hollow):
    """Inside this, a model's files hold these tensors, on the meta device."""
    from vllm.model_executor.model_loader import default_loader

    tensors = (
        (name, torch.empty(shape, dtype=dtype, device="meta"))
        for name, (dtype, shape) in sorted(hollow.items())
    )
    files = mock.patch.object(default_loader, "safetensors_weights_iterator", return_value=tensors)
    with files, _meta_reads_as_zeros(), reference_kernels.dispatchers():
        yield


def cache_groups(engine):
    """The caches of the layers that have been built, and the groups that vLLM pools them in."""
    from vllm.config import set_current_vllm_config
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends.utils import resolve_kv_cache_layout
    from vllm.v1.core import kv_cache_planning as planning
    from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs

    with set_current_vllm_config(engine):
        current_platform.update_block_size_for_backend(engine)
        layers = get_kv_cache_layer_configs(engine)
        if size := planning.resolve_mamba_block_size(engine, [layers]):
            engine.cache_config.mamba_block_size = size
            layers = get_kv_cache_layer_configs(engine)
        resolve_kv_cache_layout(engine, [["LBNHC"]], list(layers.values()))
        return layers, planning.get_global_kv_cache_groups(engine, [layers])


def request_bytes(engine):
    """The cache that vLLM wants for one longest request, for the layers that have been built."""
    from vllm.config import set_current_vllm_config
    from vllm.v1.core import kv_cache_planning as planning

    _, groups = cache_groups(engine)
    with set_current_vllm_config(engine):
        builder = planning.DefaultKVCacheConfigBuilder()
        return planning._max_memory_usage_bytes_from_groups(builder, engine, groups)


def load_onto(card, config):
    """The model of `config`, from real files onto the meta device, which `card` watches."""
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model

    config.device_config.device = meta_card.META
    with (
        set_current_vllm_config(config),
        reference_kernels.dispatchers(),
        meta_card.as_the_platforms_device(),
        card,
    ):
        return get_model(vllm_config=config)


@contextlib.contextmanager
def _meta_reads_as_zeros():
    """vLLM looks at a few values while it repacks, and meta tensors have none."""

    def reading(name):
        real = getattr(torch.Tensor, name)
        return lambda t: real(torch.zeros_like(t, device="cpu") if t.is_meta else t)

    readers = {name: reading(name) for name in ("cpu", "item", "__bool__", "__float__")}
    copy = torch.Tensor.copy_

    def copy_(target, source, **options):  # Some norms are built on the platform's own device.
        is_meta = getattr(source, "is_meta", False)
        return copy(target.to("meta") if is_meta else target, source, **options)

    with (
        mock.patch.multiple(torch.Tensor, copy_=copy_, **readers),
        mock.patch.object(torch, "allclose", return_value=True),
    ):
        yield


def quantized_layers(model):
    from vllm.model_executor.layers.fused_moe import RoutedExperts
    from vllm.model_executor.layers.linear import LinearBase
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

    return {
        name.removesuffix(".routed_experts"): layer
        for name, layer in model.named_modules()
        if isinstance(layer, LinearBase | RoutedExperts | VocabParallelEmbedding)
        and "Unquantized" not in type(layer.quant_method).__name__
    }


def plans_of(layer):
    """Empty for a layer that is left to vLLM."""
    method = layer.quant_method
    if not hasattr(method, "layer_plans"):
        return []
    # Stock vLLM is rehearsed too, and there our packages are not installed.
    from anycard.plan import layer_plans
    from anycard_engine.lowering import kernel_choice

    return method.layer_plans("", layer_plans.device_of(kernel_choice.card()))


def kernels_of(layer):
    method = layer.quant_method
    if planned := plans_of(layer):
        from anycard.plan import table

        return set(map(table.kernel_text, planned)) - {"matmul", "lookup"}
    if hasattr(layer, "w2_weight") or hasattr(layer, "w2_qweight"):
        return {reference_experts.kernel_of(layer)}
    holders = [method, getattr(layer, "scheme", None)]
    for _ in range(2):  # Stock's methods wrap one another.
        holders += [
            inner for holder in holders for inner in getattr(holder, "__dict__", {}).values()
        ]
    names = [type(holder).__name__ for holder in holders]
    name = next((name for name in names if name.endswith("Kernel")), names[0])
    return {re.sub("(ScaledMM)?(Linear)?(Kernel|Method)$", "", name)}


def resident_bytes(layer):
    tensors = [*layer.parameters(), *layer.buffers()]
    sizes = {t.untyped_storage()._cdata: t.numel() * t.element_size() for t in tensors}
    bias = getattr(layer, "bias", None)
    return sum(sizes.values()) - (0 if bias is None else bias.numel() * bias.element_size())


def held_by(model):
    """What `check` must foresee of a rank: the bytes of all its tensors, and each layer's plan."""
    tensors = [*model.parameters(), *model.buffers()]
    tensors += [t for m in model.modules() for t in vars(m).values() if torch.is_tensor(t)]
    storages = {t.untyped_storage()._cdata: t.untyped_storage().nbytes() for t in tensors}
    plans = Counter()
    for layer in quantized_layers(model).values():
        if planned := plans_of(layer):
            from anycard.plan import table

            for row in table.rows(planned):
                plans[row.layout, row.rewrites, row.kernel] += row.bytes
    hidden = sum(map(_bytes_in_onednn, model.modules()))
    on_host = split_layers.held_by(model.modules())
    return {"bytes": sum(storages.values()) + hidden, "plans": dict(plans), **on_host}


def _bytes_in_onednn(layer):
    """Where the CPU has the dtype, vLLM hands a 16-bit matrix to oneDNN and drops the tensor."""
    if not hasattr(layer, "cpu_linear") or layer.weight.numel():
        return 0
    columns = getattr(layer, "input_size_per_partition", layer.input_size)
    return columns * sum(layer.output_partition_sizes) * layer.weight.element_size()


def _inputs(name, columns, dtype):
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return torch.randn(6, columns, generator=generator).to(dtype)


def _linear(name, layer, dense):
    """This rank's output, the right one, and whether the ranks' outputs add up to it."""
    from vllm.distributed import get_tp_group

    name = name.replace(".attn.", ".self_attn.")  # gpt-oss has its own names in vLLM.
    if hasattr(layer.quant_method, "is_head"):
        return _embedding(layer, dense["model.embed_tokens.weight"])
    x = get_tp_group().whole = _inputs(name, layer.input_size, layer.params_dtype)
    ranks = layer.input_size // getattr(layer, "input_size_per_partition", layer.input_size)
    own_x = x.chunk(ranks, 1)[layer.tp_rank % ranks].contiguous()
    got = layer.quant_method.apply(layer, own_x, layer.bias if ranks == 1 else None)
    parent, dot, leaf = name.rpartition(".")
    modules = [f"{parent}{dot}{part}" for part in FUSED.get(leaf, (leaf,))]
    parts = [dense[f"{module}.weight"] for module in modules]
    if layer.bias is not None and ranks == 1:  # It is one more column, whose input is 1.
        parts = [torch.column_stack([dense[f"{m}.weight"], dense[f"{m}.bias"]]) for m in modules]
        x = torch.nn.functional.pad(x, (0, 1), value=1)
    own = []
    for part, rows in zip(
        parts, getattr(layer, "output_partition_sizes", [len(parts[0])]), strict=True
    ):
        if leaf == "lm_head":
            part = torch.nn.functional.pad(part, (0, 0, 0, rows * layer.tp_size - len(part)))
        copies = rows * layer.tp_size // len(part)  # Ranks that hold the same rows.
        own.append(part[layer.tp_rank // copies * rows :][:rows])
    return got.float(), x.float() @ torch.cat(own).T, ranks > 1


def _embedding(layer, table):
    shard = layer.shard_indices
    own = table[shard.org_vocab_start_index : shard.org_vocab_end_index]
    return layer.quant_method.embedding(layer, torch.arange(len(own))).float(), own, False


def _experts(name, layer, dense):
    count, hidden = layer.global_num_experts, layer.moe_config.hidden_dim_unpadded
    x = _inputs(name, hidden, layer.params_dtype)
    ids = torch.tensor(
        [[token % count, (token + 1 + token // count) % count] for token in range(6)]
    )
    weights = torch.tensor([[0.7, 0.3]]).repeat(6, 1)
    if split_layers.is_split(layer):
        got = split_layers.outputs(layer, x, weights, ids)
    elif reference_experts.kernel_of(layer):
        got = reference_experts.output(layer, x, weights, ids)
    else:
        got = layer.forward_modular(x, weights, ids.int())

    def times(module, inputs):
        return inputs.float() @ dense[f"{module}.weight"].T + dense.get(f"{module}.bias", 0)

    right = torch.zeros(x.shape)
    for expert in range(count):
        roles = ("gate", "up") if layer.activation.is_gated else ("up", "up")
        gate, up = (times(f"{name}.{expert}.{role}_proj", x) for role in roles)
        inner = reference_experts.activate(layer.activation.value, gate, up)
        share = (weights * (ids == expert)).sum(1, keepdim=True)
        right += share * times(f"{name}.{expert}.down_proj", inner)
    return got.float(), right.repeat(len(got) // len(right), 1), True


def rehearse(folder, case, **options):
    """What happened, as plain data: the kernels, the worst layer's error, the bytes and the log."""
    from vllm.config import set_current_vllm_config

    config, stored, dense = checkpoints.generate(case)
    checkpoints.save(folder, config, stored)
    outputs, sums, kernels, size = {}, defaultdict(int), defaultdict(set), Counter()
    ranks, warnings = [], []
    for stage, rank in ((s, r) for s in range(case.pp) for r in range(case.tp)):
        # Each load configures logging afresh, which would drop a handler of ours.
        logged = mock.patch.object(logging.getLogger("vllm.anycard"), "warning")
        with counted_writes(size), logged as warn:
            model, engine_config = load(folder, case, rank, stage, **options)
        warnings += [call.args[0] for call in warn.call_args_list]
        ranks.append(held_by(model))
        for name, layer in quantized_layers(model).items():
            is_experts = name.endswith("experts")
            kernels["experts" if is_experts else "linear"] |= kernels_of(layer)
            _weigh(layer, size)
            with (
                set_current_vllm_config(engine_config),
                reference_kernels.dispatchers(),
                torch.inference_mode(),
            ):
                got, right, adds_up = (_experts if is_experts else _linear)(name, layer, dense)
            key = name if adds_up else f"{name} on rank {rank}"
            sums[key] = sums[key] + got
            outputs[key] = right
    errors = {
        key: ((sums[key] - right).norm() / right.norm().clamp(min=1e-6)).nan_to_num(9).item()
        for key, right in outputs.items()
    }
    worst = max(errors, key=errors.get)
    kernels = {kind: sorted(names) for kind, names in kernels.items()}
    found = {"kernels": kernels, "error": errors[worst], "worst": worst, "ranks": ranks, **size}
    return found | {
        "warnings": warnings,
        "errors": errors,
        "rounded": reference_floats.rounded_bits,
    }


def rehearse_on_a_card(folder, case):
    """A rehearsal, and then what the last rank's load sends to a card that is not the host."""
    return rehearse(folder, case) | transfers(folder, case)


def transfers(folder, case):
    """The bytes that the last rank sends to its card, and the most that it may."""
    card = meta_card.MetaCard()
    model = load_onto(card, configure(folder, case, case.tp - 1, case.pp - 1))
    layers = quantized_layers(model).values()
    plain = (".weight", "bias")
    own = (one for name, one in model.named_parameters() if name.endswith(plain))
    lowered = {id(one) for layer in layers for one in layer.parameters() if one.ndim > 1}
    share = sum(param.nbytes for param in own if id(param) not in lowered)
    for layer in layers:
        for planned in plans_of(layer):
            size = planned.stored_bytes
            if planned.has_rewrite("quantize"):  # The card rounds whole groups of 16-bit weights.
                size *= 6 if planned.has_rewrite("pad", "refine") else 4
            if planned.layout.packing == "int8":  # W4A8 stores a byte for each code.
                size *= 8 // planned.layout.bits
            if planned.layout.act_order:  # A rank's sorted columns lie in all of the words.
                size *= case.tp
            share += size
    return {"sent_bytes": card.sent_bytes, "most_sent_bytes": MOST_SENT * share}


def tolerance(card, case=None):
    """Our CPU kernel rounds its inputs to 8 bits, twice in an expert. Bfloat16 has as few."""
    is_coarse = card == "cpu" or (case and dtype_of(case) == "bfloat16")
    return 0.02 if is_coarse else TOLERANCE


def slow_kernels(result):
    """Those that a rehearsal's log calls slow fallbacks."""
    parts = (warning.partition(" is a slow fallback: ") for warning in result["warnings"])
    return {kernel for kernel, found, _ in parts if found}


@contextlib.contextmanager
def writing_each_kind_once():
    """On the meta device only shapes matter, and tens of thousands of experts share theirs."""
    from anycard_engine.lowering import rewrite
    from anycard_engine.lowering.experts.host.pool import HostExperts

    def once(real):
        seen = set()

        def write(*arguments):
            source, gemm, rows = arguments[-3:]
            kind = (gemm, source.stored, len(rows), *(t.shape for t in source.tensors.values()))
            if kind not in seen:
                seen.add(kind)
                real(*arguments)

        return write

    with (
        mock.patch.object(rewrite, "write", once(rewrite.write)),
        mock.patch.object(HostExperts, "write_matrix", once(HostExperts.write_matrix)),
    ):
        yield


def rehearse_hollow(folder, case, config):
    """The last rank of a model at full size, loaded on the meta device."""
    tensors, size = checkpoints.save_hollow(folder, case, config)[1], Counter()
    with writing_each_kind_once(), counted_writes(size):
        model, _ = load(folder, case, rank=case.tp - 1, hollow=tensors)
    kernels, layers = defaultdict(set), quantized_layers(model)
    for name, layer in layers.items():
        kernels["experts" if name.endswith("experts") else "linear"] |= kernels_of(layer)
        _weigh(layer, size)
    kernels = {kind: sorted(names) for kind, names in kernels.items()}
    found = {"kernels": kernels, "layers": list(layers), "ranks": [held_by(model)], **size}
    return found | {"compile_keys": _compile_keys(model)}


def _compile_keys(model):
    """What the cache key of each module that vLLM compiles holds of our plan."""
    from vllm.compilation.wrapper import TorchCompileWithNoGuardsWrapper as Compiled

    compiled = [module for module in model.modules() if isinstance(module, Compiled)]
    factors = [module.vllm_config.compile_factors() for module in compiled]
    return {factor.get("additional", {}).get("anycard_plan") for factor in factors}


def _weigh(layer, size):
    if hasattr(layer, "local_num_experts"):
        inner = layer.moe_config.intermediate_size // layer.moe_config.tp_size
        is_split = split_layers.is_split(layer)
        experts = len(layer.quant_method.local) if is_split else layer.local_num_experts
        matrices = experts * (3 if layer.activation.is_gated else 2)
        size["weights"] += matrices * layer.moe_config.hidden_dim_unpadded * inner
    else:
        size["weights"] += getattr(layer, "input_size_per_partition", layer.input_size) * sum(
            layer.output_partition_sizes
        )
    # An act-order index is the checkpoint's g_idx, which each rank holds whole.
    size["allowed_bytes"] += sum(b.nbytes for n, b in layer.named_buffers() if "gather" in n)
    size["resident_bytes"] += resident_bytes(layer)
    for planned in plans_of(layer):
        from anycard.plan import card_kernels, table

        size["planned_bytes"] += planned.bytes
        widened = planned.has_rewrite("widen")
        # Stock pads a layer for these too. tests/host/test_planner.py limits how much we do.
        kernel = table.kernel_text(planned)
        pads = card_kernels.named(kernel).pads or kernel == "HummingExperts"
        padded = planned.has_rewrite("pad") and pads
        size["allowed_bytes"] += planned.bytes if widened or padded else planned.stored_bytes


def counted_writes(size):
    """Counts the weights that a load writes, padding aside."""
    try:
        from anycard_engine.lowering import rewrite
    except ImportError:  # The baseline has no plugin.
        return contextlib.nullcontext()
    real = rewrite.write

    def write(target, source, gemm, rows):
        size["written_weights"] += min(len(rows), gemm.shard.rows) * gemm.shard.columns
        real(target, source, gemm, rows)

    return mock.patch.object(rewrite, "write", write)
