"""Every private name of vLLM's, or of its libraries', that the plugin uses.

An upgrade may move any of these without notice, and tests/engine/test_compat.py then fails.
Imports are inside the functions, since some of vLLM's modules load a vendor's libraries.
"""

import asyncio
import socket
from collections.abc import Callable, Coroutine, Mapping, MutableMapping
from typing import Any, NamedTuple


def model_loaders() -> dict[str, type]:
    """The loader class of each --load-format. Changing an entry changes what vLLM uses."""
    from vllm.model_executor import model_loader

    loaders: dict[str, type] = model_loader._LOAD_FORMAT_TO_MODEL_LOADER
    return loaders


def linear_kernels() -> list[Any]:
    """The classes of this platform's weight-only linear kernels, in vLLM's order of preference."""
    from vllm.model_executor.kernels import linear
    from vllm.platforms import current_platform

    return list(linear._POSSIBLE_KERNELS[current_platform._enum])


def local_expert_id(layer: Any, global_id: int) -> int:
    """-1 if the expert is on another rank."""
    return int(layer._map_global_expert_id_to_local_expert_id(global_id))


def set_expert_map(layer: Any, expert_map: Any) -> None:
    """Changes which experts the layer's kernel computes. `local_expert_id` is not affected."""
    layer._expert_map = expert_map


def chosen_forward(custom_op: Any) -> Callable[..., Any]:
    """The implementation that vLLM has chosen for one of its CustomOp layers."""
    forward: Callable[..., Any] = custom_op._forward_method
    return forward


def choose_forward(custom_op: Any, forward: Callable[..., Any]) -> None:
    custom_op._forward_method = forward


def choose_routing(router: Any, route: Callable[..., Any]) -> None:
    """`route` takes the hidden states and the logits first, and returns weights and experts' ids."""
    router._compute_routing = route


def is_building_a_draft() -> bool:
    """Whether the model under construction is a drafter, which may share its target's config."""
    from vllm.compilation import backends

    return bool(backends.model_tag != "backbone")


def cpu_delta_rule_step(**arguments: Any) -> Any:
    """The CPU's kernel that moves a gated delta net on by one token for each request."""
    from vllm import _cpu_ops

    return _cpu_ops.fused_sigmoid_gating_delta_rule_update_cpu(**arguments)


def assumed_rocm_architecture() -> str:
    """The architecture, such as gfx1100, for which vLLM chooses kernels in this process."""
    from vllm.platforms.rocm import _GCN_ARCH

    return str(_GCN_ARCH).partition(":")[0]


def api_server_count(vllm_config: Any) -> int:
    return int(vllm_config.parallel_config._api_process_count)


def route_path(scope: MutableMapping[str, Any]) -> str:
    """A request's path as the router sees it, which is without --root-path."""
    from starlette._utils import get_route_path

    return str(get_route_path(scope))


def torch_dtype(safetensors_name: str) -> Any:
    from safetensors.torch import _TYPES

    return _TYPES[safetensors_name]


def online_quantization_methods() -> list[str]:
    """The values of --quantization that vLLM lays over whatever method the checkpoint has."""
    from vllm.config import quantization

    return sorted(quantization._ONLINE_SHORTHANDS)


class ModelTables(NamedTuple):
    """vLLM's lists of models. The first six are keyed by architecture, the rest by model type."""

    every: Mapping[str, Any]
    text_generation: Mapping[str, Any]
    multimodal: Mapping[str, Any]
    embedding: Mapping[str, Any]
    in_transformers: Mapping[str, Any]
    removed: Mapping[str, str]
    config_classes: Mapping[str, Any]
    without_float16: Mapping[str, str]


def model_tables() -> ModelTables:
    from vllm.config import model
    from vllm.model_executor.models import registry
    from vllm.transformers_utils import config

    return ModelTables(
        every=registry._VLLM_MODELS,
        text_generation=registry._TEXT_GENERATION_MODELS,
        multimodal=registry._MULTIMODAL_MODELS,
        embedding=registry._EMBEDDING_MODELS,
        in_transformers=registry._TRANSFORMERS_SUPPORTED_MODELS,
        removed=registry._PREVIOUSLY_SUPPORTED_MODELS,
        config_classes=config._CONFIG_REGISTRY,
        without_float16=model._FLOAT16_NOT_SUPPORTED_MODELS,
    )


class LoaderHooks:
    """Mixed into vLLM's DefaultModelLoader, so that a subclass can choose the files to load."""

    def choose_files(self, folder: str, files: list[str], index: str | None) -> list[str]:
        """`index` is None unless `files` are simply all the safetensors files that it names."""
        raise NotImplementedError

    def _prepare_weights(
        self,
        model_name_or_path: str,
        subfolder: str | None,
        revision: str | None,
        fall_back_to_pt: bool,
        allow_patterns_overrides: list[str] | None,
    ) -> tuple[str, list[str], bool, str]:
        stock: Any = super()
        folder, files, is_safetensors, index = stock._prepare_weights(
            model_name_or_path, subfolder, revision, fall_back_to_pt, allow_patterns_overrides
        )
        is_usual = is_safetensors and not allow_patterns_overrides
        files = self.choose_files(folder, files, index if is_usual else None)
        return folder, files, is_safetensors, index


class ServerHooks:
    """Mixed into vLLM's NoSignalServer, so that a subclass can accept connections itself.

    Several API servers share one port, and each tells the others how many connections it has.
    """

    _connecting: int
    _publish_load: Callable[[], None]
    _least_loaded: Callable[[], bool]
    _track: Callable[[Coroutine[Any, Any, None]], None]

    async def accept_connections(self, listener: socket.socket) -> None:
        """Runs until the server stops."""
        raise NotImplementedError

    async def _accept(self, listener: socket.socket) -> None:
        await self.accept_connections(listener)

    async def wait_for_a_connection(self, listener: socket.socket) -> None:
        from vllm.entrypoints.launchers import launcher

        await launcher._readable(asyncio.get_running_loop(), listener)

    async def defer_to_peers(self) -> None:
        """As vLLM does, this leaves a server with fewer connections a moment to take the next."""
        from vllm.entrypoints.launchers import launcher

        self._publish_load()
        for _ in range(launcher._ACCEPT_DEFER_CHECKS):
            if self._least_loaded():
                return
            await asyncio.sleep(0.001)

    def start_opening(self, opening: Coroutine[Any, Any, None]) -> None:
        """Counts one more connection, and runs `opening` in a task that a stop cancels."""
        self._connecting += 1
        self._publish_load()
        self._track(opening)

    def finish_opening(self) -> None:
        self._connecting -= 1
        self._publish_load()
