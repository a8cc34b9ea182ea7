"""Does an engine's imports ahead of its start, so that the processes forked from it share them."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

from anycard_engine.launch import workers

# vLLM imports these late in a start, or at the first request.
SERVER = (
    "vllm.entrypoints.cli.main",
    "vllm.entrypoints.cli.collect_env",
    "vllm.entrypoints.launchers.run_batch",
    "vllm.v1.engine.async_llm",
    "vllm.entrypoints.anthropic.api_router",
    "vllm.entrypoints.generate.structured_decisions.api_router",
    "vllm.entrypoints.openai.chat_completion.api_router",
    "vllm.entrypoints.openai.completion.api_router",
    "vllm.entrypoints.openai.responses.api_router",
    "vllm.entrypoints.scale_out.render.api_router",
    "vllm.entrypoints.scale_out.token_in_token_out.api_router",
)
CPU_WORKER = (
    "vllm.v1.worker.cpu.standalone_model_runner",
    "vllm.model_executor.models.transformers",
    "vllm.models.deepseek_v4",  # The list of quantization methods needs it, for any model.
    "transformers.modeling_layers",
)


def for_one_engine() -> None:
    """What every server imports in any case, in the order that lets it fork its workers."""
    with _without_collections():
        _import_core()


def for_many_engines() -> None:
    """Also what most servers import as they start, or at their first request."""
    with _without_collections():
        _import_core()
        from vllm.platforms import current_platform

        for name in SERVER:
            import_module(name)
        if current_platform.is_cpu():
            from anycard_engine.kernels import packed

            for name in CPU_WORKER:
                import_module(name)
            packed.library()


def _import_core() -> None:
    import_module("vllm.v1.engine.core")
    from vllm.platforms import current_platform
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    if current_platform.is_cpu():
        # It replaces some of vLLM's functions, so it comes as early as in a spawned EngineCore.
        import_module("vllm.v1.worker.cpu_worker")
        workers.allow_forks()
    import_module("vllm.entrypoints.cli.serve")


@contextmanager
def _without_collections() -> Iterator[None]:
    """Imports make a million objects that last. A collector that visited them would waste seconds,
    and would make each child copy the pages that they lie in.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
