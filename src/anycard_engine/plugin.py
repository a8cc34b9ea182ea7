"""The entry point that vLLM calls in each of its processes."""

from functools import cache


@cache
def register() -> None:
    from vllm import envs
    from vllm.model_executor.layers.quantization import register_quantization_config
    from vllm.platforms import current_platform

    from anycard_engine import compat
    from anycard_engine.lowering import gguf_config, loader, quant_configs, rewrite, sym_int4

    # Otherwise vLLM warns that it does not know this variable.
    envs.environment_variables["VLLM_OFFLOAD_WEIGHTS_BEFORE_QUANT"] = rewrite.works_on_host
    register_quantization_config(sym_int4.SymInt4Config.get_name())(sym_int4.SymInt4Config)
    configs = quant_configs.BY_NAME | {gguf_config.Gguf.method: gguf_config.Gguf}
    for name, config in configs.items():
        register_quantization_config(name)(config)
        # An empty list allows every method. Arc's lacks those that stock has no kernel for there.
        if (allowed := current_platform.supported_quantization) and name not in allowed:
            allowed.append(name)
    # register_model_loader would log a warning for each format, in each process.
    loaders = compat.model_loaders()
    for load_format, stock in loaders.items():
        if stock in loader.AuditedLoader.__bases__:
            loaders[load_format] = loader.AuditedLoader
