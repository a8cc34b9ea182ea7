"""vLLM's loader, extended to refuse a model whose weights are missing, unexpected or damaged."""

import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from vllm.config import CompilationMode
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from anycard.checkpoint import headers, shards, storage
from anycard.checkpoint.formats.gptq import Gptq
from anycard.checkpoint.module_layouts import DAMAGED
from anycard.errors import AnycardError
from anycard.plan import fallbacks, layer_plans, table
from anycard.plan.model_plan import ModelPlan
from anycard_engine import compat, refusal
from anycard_engine.checkpoint import gguf_folder, gguf_weights, values
from anycard_engine.kernels import vllm_settings
from anycard_engine.launch import spare
from anycard_engine.lowering import (
    autotuned,
    compile_key,
    cpu_step,
    drafter,
    host_embedding,
    kernel_choice,
    kernel_registry,
)
from anycard_engine.lowering.experts.host import settings as host_settings
from anycard_engine.lowering.experts.host import split
from anycard_engine.lowering.experts.stacked import StackedExperts
from anycard_engine.lowering.linear_kernels.cpu_packed import CPUPacked
from anycard_engine.lowering.weight_loaders import Lowered, refuse_missing
from anycard_engine.selftest import results

logger = init_logger("vllm.anycard")
# How models' own loaders fail on a tensor that they do not know, or one of the wrong shape.
LOAD_ERRORS = (ValueError, LookupError, AttributeError, AssertionError, RuntimeError)
# Drivers report through RuntimeError too, each in its own words.
DEVICE_ERROR = re.compile(
    r"out.of.(\w+.)?(memory|resources)|allocate|bad_alloc|(CUDA|HIP|XPU) (driver )?error"
    r"|(cuda|hip)Error|BLAS_STATUS_|(UR|ZE)_RESULT_|PI_ERROR_|level.zero|Native API failed",
    re.IGNORECASE,
)


def lowered_layers(model: nn.Module) -> dict[str, Any]:
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(vars(module).get("quant_method"), Lowered)
    }


def plan_of(model: nn.Module) -> ModelPlan:
    """The plan that this rank's lowered layers follow."""
    device = layer_plans.device_of(kernel_choice.card())
    planned = []
    for name, layer in lowered_layers(model).items():
        planned += layer.quant_method.layer_plans(name.removesuffix(".routed_experts"), device)
    return ModelPlan(tuple(planned))


class AuditedLoader(compat.LoaderHooks, DefaultModelLoader):  # type: ignore[misc]
    _checkpoint_layers: Any = None  # A `CheckpointLayers`, if the quantization config is ours.
    _tensor: str | None = None  # The name of the tensor being loaded, for an error's message.
    _drafter: drafter.Drafter | None = None
    _inspection: values.Inspection | None = None
    _files: tuple[str, ...] = ()

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        with refusal.reported(), self._naming_a_layer_without_a_kernel():
            draft = self._drafter = drafter.of(vllm_config, model_config, prefix)
            if not draft:
                host_settings.require_quantized_experts(vllm_config)
            vllm_config = draft.vllm_config if draft else vllm_config
            self._checkpoint_layers = getattr(vllm_config.quant_config, "checkpoint_layers", None)
            with draft.being_built() if draft else nullcontext():
                model = super().load_model(vllm_config, model_config, prefix)
            is_eager = vllm_config.compilation_config.mode == CompilationMode.NONE
            if is_eager and CPUPacked.__name__ not in results.faulty_kernels:
                cpu_step.replace_torchs_matmul(model)
        spare.discard()  # The self-test is over, and may not have needed it.
        if not draft:  # A drafter borrows the target's table.
            host_embedding.offload(model)
        described = None
        if lowered_layers(model):
            plan = plan_of(model)
            self._report(plan)
            for warning in vllm_settings.warnings(plan.layers, vllm_config):
                logger.warning_once(warning)
            is_compiled = vllm_config.compilation_config.mode != CompilationMode.NONE
            settings = kernel_registry.prepare_model(model, plan, is_compiled)
            described = f"{plan.to_json()} {settings}"
        compile_key.add(vllm_config, model, described, is_draft=bool(draft))
        return model

    @contextmanager
    def _naming_a_layer_without_a_kernel(self) -> Iterator[None]:
        """vLLM chooses a kernel as it builds a layer, and its error does not say which layer."""
        try:
            yield
        except ValueError as error:
            layer = self._checkpoint_layers and self._checkpoint_layers.last_left_to_stock
            if not (layer and str(error).startswith("Failed to find a kernel")):
                raise
            raise AnycardError(
                f"the checkpoint has no weights for {layer} that anycard reads, and vLLM has no "
                "kernel for that layer on this card",
                "Run `anycard check` on it: it may be damaged, or in another format.",
            ) from error

    def _report(self, plan: ModelPlan) -> None:
        text = table.render(table.rows(plan.layers))
        whose = " of the drafter" if self._drafter else ""
        logger.info_once("Quantized layers%s on this rank:\n%s", whose, text)
        # A fallback needs no warning if the autotuner has found it to be the fastest.
        untimed = [
            layer
            for layer in plan.layers
            if not layer.timed and layer.kernel not in autotuned.timed_experts
        ]
        for warning in fallbacks.layer_warnings(
            untimed, kernel_choice.card(), results.faulty_kernels
        ):
            logger.warning_once(warning, scope="process")  # Ranks may hold different layers.
        if not self._checkpoint_layers:
            return
        # A difference reads like "8 bits, not 4".
        for difference, modules in self._checkpoint_layers.checkpoint.disagreements.items():
            logger.warning_once(
                "The tensors of %d matrices, such as %s, have %s as the config says. "
                "Their shapes settle it.",
                len(set(modules)),
                modules[0],
                difference,
            )

    def choose_files(self, folder: str, files: list[str], index: str | None) -> list[str]:
        """Narrows the files that vLLM found to those that `check` reads, without stale copies."""
        # A single file has no stale copy. `index` is None if the model asked for files by name.
        if index == headers.INDEX_FILE and len(files) > 1:
            chosen = shards.find(storage.Folder(Path(folder))).files
            files = [str(Path(folder, name)) for name in chosen] or files
        self._files += tuple(files)
        return files

    def _file_of(self, tensor: str) -> str:
        """The name of the file that holds `tensor`, for a message."""
        for file in self._files:
            if file.endswith(".safetensors") and tensor in headers.read_shard(Path(file)):
                return Path(file).name
        return Path(self._files[0]).name if len(self._files) == 1 else "the checkpoint"

    def get_all_weights(self, model_config: Any, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
        """Yields the tensors that the model should take, and inspects their values on the way."""
        surplus = self._checkpoint_layers.surplus_biases if self._checkpoint_layers else ()
        # The tensors of a quantized head go unused if the head is tied to the embedding.
        tied = {name for layer in model.modules() for name in vars(layer).get("tied_tensors", ())}
        layers = lowered_layers(model).values()
        ours = {name for layer in layers for name in layer.quant_method.matrix_names()}
        # vLLM's layers take no g_idx, so stock drops every g_idx. Lowered layers need theirs, so
        # our configs turn that off, and here we drop those of the layers that are left to vLLM.
        drops_group_indexes = bool(ours or self._checkpoint_layers)
        stacks = self._checkpoint_layers.checkpoint.stacked if self._checkpoint_layers else {}
        stacked = StackedExperts(stacks, layers)
        is_gguf = gguf_folder.is_ours(model_config.model)
        for name, tensor in self._stored_tensors(model_config, model):
            self._tensor = name
            matrix, _, suffix = name.rpartition(".")
            is_stocks_group_index = suffix == Gptq.group_index and matrix not in ours
            if name in tied or (is_stocks_group_index and drops_group_indexes):
                continue
            if self._drafter and self._drafter.skips(name):
                continue
            if self._inspection:
                self._inspection.look_at(name, tensor)
                if stacked.takes(name):
                    stacked.load(name, tensor)
                    continue
                if is_gguf and stacked.takes_matrix(name):
                    stacked.load_matrix(name, tensor)
                    continue
            if name not in surplus:
                yield name, tensor
            elif not tensor.is_meta and tensor.any():
                raise AnycardError(
                    f"nothing takes {name}: the config gives that layer no bias",
                    "Check that config.json belongs to these weights.",
                )
        self._tensor = None

    def _stored_tensors(self, model_config: Any, model: nn.Module) -> Iterator[tuple[str, Tensor]]:
        folder = model_config.model
        if not gguf_folder.is_ours(folder):
            yield from super().get_all_weights(model_config, model)
            return
        found = gguf_folder.read(folder)
        self._files = found.header.files
        self.counter_before_loading_weights = time.perf_counter()  # vLLM logs the time since.
        # gpt-oss's loader gives its embedding's own name only to a tensor that is called `weight`.
        renamed = {
            layer.quant_method.matrix_names()[0]: name
            for name, layer in lowered_layers(model).items()
            if name.endswith(".embedding")
        }
        for name, tensor in gguf_weights.tensors(Path(folder), found):
            module, dot, suffix = name.rpartition(".")
            # vLLM logs a warning for each tensor that it narrows, and GGUF has many in float32.
            # Qwen3.5's own checkpoints keep these two in float32.
            keeps_dtype = name.endswith(("A_log", "linear_attn.norm.weight"))
            narrows = tensor.is_floating_point() and not keeps_dtype
            cast = tensor.to(model_config.dtype) if narrows else tensor
            yield renamed.get(module, module) + dot + suffix, cast

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        layers = lowered_layers(model)
        is_partial = bool(self._drafter and not self._drafter.is_whole_model)
        is_audited = bool(layers) and not is_partial
        # Fill these with NaN first: any NaN that is left marks a part that nothing wrote.
        marked = dict(_sixteen_bit_parameters(model)) if is_audited else {}
        if self._drafter and self._drafter.fills_every_linear_layer:
            # A drafter with a hole only slows the server, so nobody would notice. Only its linear
            # layers are checked, since it may be given its target's embedding and head later.
            marked = {
                name: param
                for name, param in _sixteen_bit_parameters(model)
                if isinstance(model.get_submodule(name.rpartition(".")[0]), LinearBase)
            }
        for param in marked.values():
            param.data.fill_(torch.nan)
        if layers:
            self.enable_weights_track = is_audited  # vLLM then calls `track_weights_loading`.
        is_quantized = getattr(model_config.hf_config, "quantization_config", None)
        inspection = self._inspection = values.Inspection(
            self._file_of,
            experts=model_config.get_num_experts() or 0,
            rounds_at_load=bool(model_config.quantization and not is_quantized),
        )
        try:
            super().load_weights(model, model_config)
        except SafetensorError as error:
            raise AnycardError(f"a shard is damaged: {error}", "Download it again.") from error
        except LOAD_ERRORS as error:
            if _is_device_error(error) or self._tensor is None:
                raise  # No fault of the checkpoint's.
            logger.debug("The load failed.", exc_info=True)
            reason = str(error).partition(" The available parameters")[0][:300]
            cause = f"nothing takes the tensor {self._tensor} ({type(error).__name__}: {reason})"
            raise AnycardError(cause, DAMAGED) from error
        finally:
            self._inspection = None
        _refuse_unfilled(layers)
        on_host = (layer.quant_method.host.layer for layer in split.layers_of(model))
        held = nn.ModuleList([model, *on_host])
        all_finite = inspection.finish(held, lambda: self.get_all_weights(model_config, model))
        if not all_finite:  # `finish` found no fault in the files, so look for our own NaN.
            refuse_missing([name for name, param in marked.items() if param.isnan().any()])

    def track_weights_loading(
        self, model: nn.Module, loaded_weights: set[str] | None, quantized: bool = False
    ) -> None:
        """Runs vLLM's check that each parameter was loaded, which covers norms and routers too."""
        layers = lowered_layers(model)
        if loaded_weights is None or not layers:
            super().track_weights_loading(model, loaded_weights, quantized)
            return
        _refuse_unfilled(layers)
        # The lowered layers have just passed our own check, so vLLM may count them as loaded.
        for name, layer in layers.items():
            loaded_weights.update(inner for inner, _ in layer.named_parameters(name))
        # Quantized layers that we left to vLLM must at least have been given something.
        reached = {name.rpartition(".")[0] for name in loaded_weights}
        refuse_missing(
            [
                name
                for name, module in model.named_modules()
                if isinstance(module, LinearBase | RoutedExperts)
                and not isinstance(module.quant_method, UnquantizedLinearMethod)
                and not {name, name.removesuffix(".routed_experts")} & reached
            ]
        )
        try:
            super().track_weights_loading(model, loaded_weights)
        except ValueError as error:
            raise AnycardError(str(error)[:400], DAMAGED) from error


def _is_device_error(error: Exception) -> bool:
    if isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError):
        return True
    return isinstance(error, RuntimeError) and bool(DEVICE_ERROR.search(str(error)))


def _sixteen_bit_parameters(model: nn.Module) -> Iterable[tuple[str, nn.Parameter]]:
    """Weights and biases that vLLM fills piece by piece, and does not check."""
    for name, module in model.named_modules():
        method = vars(module).get("quant_method")
        is_plain = isinstance(method, UnquantizedLinearMethod | UnquantizedEmbeddingMethod)
        if is_plain or (isinstance(module, LinearBase) and isinstance(method, Lowered)):
            for inner, param in module.named_parameters(name, recurse=False):
                is_loaded = inner.endswith((".weight", ".bias"))
                if is_loaded and param.numel() and param.is_floating_point() and not param.is_meta:
                    yield inner, param


def _refuse_unfilled(layers: dict[str, Any]) -> None:
    refuse_missing([name for layer in layers.values() for name in layer.quant_method.missing()])
