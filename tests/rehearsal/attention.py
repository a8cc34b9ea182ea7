"""vLLM's own choice of attention backends, under a stand-in that has the images' packages."""

import importlib.util
import json
import sys
from pathlib import Path
from unittest.mock import MagicMock, patch

import torch

from rehearsal import rehearse, stand_in
from support import models
from support.checkpoints import Case

HEADS = 16
REFUSALS = (ValueError, NotImplementedError)  # Any other error is a gap in the stand-in.


def use_real_selection():
    """Undoes the stand-in's fixed backends in this process, which must be a job's own fork."""
    from vllm.platforms import current_platform

    del type(current_platform).get_attn_backend_cls
    del type(current_platform).get_mla_prefill_backend_cls
    if current_platform.is_cuda():
        _install_for_nvidia()
    else:  # Only the CUDA images have vLLM's own FlashAttention.
        sys.modules["vllm.vllm_flash_attn.flash_attn_interface"] = None
    if current_platform.is_rocm():  # The base of the ROCm image has flash-attn.
        from vllm.v1.attention.backends import fa_utils

        fa_utils._ROCM_FLASH_ATTN_AVAILABLE = True


def _install_for_nvidia():
    """vLLM's wheel has all three versions of FlashAttention, and its own code says where each runs."""
    import vllm

    name = "vllm.vllm_flash_attn.flash_attn_interface"
    file = Path(vllm.__file__).parent / "vllm_flash_attn/flash_attn_interface.py"
    spec = importlib.util.spec_from_file_location(name, file)
    real = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(real)
    real.FA2_AVAILABLE = real.FA3_AVAILABLE = real.FA4_AVAILABLE = True
    for module in (name, "vllm.vllm_flash_attn"):
        sys.modules[module].is_fa_version_supported = real.is_fa_version_supported
        sys.modules[module].fa_version_unsupported_reason = real.fa_version_unsupported_reason
    for module in ("decode", "prefill", "mla"):
        stand_in.stub(f"flashinfer.{module}")
    stand_in.stub("tokenspeed_mla")
    from vllm.v1.attention.backends import flashinfer
    from vllm.v1.attention.ops import flashmla

    flashinfer._get_multi_ctas_kv_counter_buffer = MagicMock()  # It allocates on the card.
    flashmla._flashmla_C_AVAILABLE = flashmla._flashmla_extension_C_AVAILABLE = True
    importlib.import_module("vllm.model_executor.layers.attention.mla_attention")
    with patch.object(torch, "empty"):  # Its import allocates on the card too.
        importlib.import_module("vllm.v1.attention.backends.mla.cutlass_mla")


def configure(folder, config, **options):
    """The engine's config for a model of which no weights are read."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    options = {"dtype": "bfloat16", "load_format": "dummy"} | options
    return rehearse.configure(folder, Case("plain"), **options)


def caches_of_model(config):
    """Builds the model with no weights, and gives the dtypes of its layers' KV caches."""
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import kv_cache_dtype_str_to_dtype, set_default_torch_dtype

    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        model = initialize_model(config)
    named = {layer.kv_cache_dtype for layer in model.modules() if hasattr(layer, "attn_backend")}
    return {str(kv_cache_dtype_str_to_dtype(name, config.model_config)) for name in named}


class Selector:
    """Asks vLLM about an `anycard.check.attention_backends.Layer`."""

    def __init__(self, folder):
        use_real_selection()
        self._configs = {
            False: configure(folder / "plain", models.CONFIGS["llama"]),
            True: configure(folder / "mla", models.CONFIGS["mla"]),
        }

    def config_for(self, layer):
        """The engine's config, changed as the layer's options would change it."""
        from vllm.v1.attention.backends.registry import AttentionBackendEnum

        config = self._configs[layer.mla]
        is_named = layer.backend != "auto"
        config.attention_config.backend = AttentionBackendEnum[layer.backend] if is_named else None
        config.model_config.dtype = getattr(torch, layer.dtype)
        vars(config.model_config)["is_mm_prefix_lm"] = layer.images  # It is a cached property.
        config.cache_config.cache_dtype = _cache_dtype(layer)
        config.cache_config.block_size = layer.block or 16
        config.cache_config.user_specified_block_size = bool(layer.block)
        return config

    def choose(self, layer):
        """The backend's class, or None. The caller makes `config_for(layer)` the current config."""
        from vllm.v1.attention import selector

        config = self.config_for(layer)
        selector._cached_get_attn_backend.cache_clear()
        try:
            return selector.get_attn_backend(
                layer.head,
                config.model_config.dtype,
                config.cache_config.cache_dtype,
                use_mla=layer.mla,
                has_sink=layer.sinks,
                use_mm_prefix=layer.images,
                use_per_head_quant_scales=layer.head_scales,
                num_heads=HEADS if layer.mla else None,
                has_sliding_window=layer.window,
            )
        except ValueError:
            return None

    def builds(self, layer, backend=None):
        """Whether vLLM's layer can be built and called. Without `backend`, it chooses its own."""
        from vllm.config import set_current_vllm_config
        from vllm.utils.torch_utils import set_default_torch_dtype
        from vllm.v1.attention import selector

        config = self.config_for(layer)
        config.compilation_config.static_forward_context.clear()
        selector._cached_get_attn_backend.cache_clear()
        with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
            try:
                built = (_latent if layer.mla else _plain)(layer, config, backend)
            except REFUSALS:
                return False
        # The layers' `forward` methods assert these two, so the engine stops in its first step.
        lacks_flash_attention = getattr(built.impl, "vllm_flash_attn_version", 0) is None
        has_fp8_queries = getattr(built, "query_quant", None) is not None
        return not (lacks_flash_attention or (has_fp8_queries and layer.cache == "fp8_e5m2"))


def _cache_dtype(layer):
    if layer.cache != "explicit":
        return layer.cache
    return "auto" if layer.dtype == "float32" else layer.dtype


class _HeadScales:
    """A quantization config that says only that each head has a cache scale."""

    kv_cache_scheme = {"strategy": "attn_head"}  # noqa: RUF012
    online_quantization_config = None

    def get_kv_cache_dtype(self, prefix):
        return None

    def get_quant_method(self, layer, prefix):
        return None


def _plain(layer, config, backend):
    from vllm.model_executor.layers.attention import Attention

    return Attention(
        HEADS,
        layer.head,
        scale=1.0,
        num_kv_heads=4,
        cache_config=config.cache_config,
        quant_config=_HeadScales() if layer.head_scales else None,
        per_layer_sliding_window=128 if layer.window else None,
        prefix="model.layers.0.self_attn.attn",
        attn_backend=backend,
        **({"sinks": torch.zeros(HEADS)} if layer.sinks else {}),
    )


def _latent(layer, config, backend):
    from vllm.model_executor.layers.attention import MLAAttention
    from vllm.model_executor.layers.linear import ColumnParallelLinear

    rank = layer.head - 64
    with torch.device("meta"):
        return MLAAttention(
            HEADS,
            scale=1.0,
            qk_nope_head_dim=128,
            qk_rope_head_dim=64,
            v_head_dim=128,
            q_lora_rank=None,
            kv_lora_rank=rank,
            kv_b_proj=ColumnParallelLinear(rank, HEADS * 256, bias=False),
            cache_config=config.cache_config,
            prefix="model.layers.0.self_attn.attn",
            attn_backend=backend,
        )
