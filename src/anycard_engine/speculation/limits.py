"""Refuses the speculative decoding that the CPU's runner lacks, before any weights load."""

from typing import Any

from anycard.errors import AnycardError
from anycard.profile import cpu_drafting

# The GPU's classes whose work we do. Some models' MTP heads name another.
SPECULATORS = ("NgramGPUSpeculator", "MTPSpeculator", "EagleSpeculator")
USE_NGRAM = 'Use "method": "ngram", which needs no drafter.'
DROP_IT = "Leave out --speculative-config."


def refuse_unsupported(config: Any) -> None:
    """`config` is a `VllmConfig` that asks for drafting."""
    drafting = config.speculative_config
    method = drafting.custom_method or drafting.method
    if method not in cpu_drafting.METHODS:
        raise AnycardError(
            f"the CPU target does not draft with the method '{method}'",
            "Use ngram, mtp, eagle or eagle3.",
        )
    if str(drafting.speculator_config.speculator_class).rpartition(".")[2] not in SPECULATORS:
        raise AnycardError(f"the CPU target does not run this model's kind of {method}", USE_NGRAM)
    if config.model_config is None:
        return
    for kind, applies in _models(config.model_config).items():
        if applies:
            raise AnycardError(f"the CPU target does not draft for {kind}", DROP_IT)
    for option, is_set in _options(config).items():
        if is_set:
            raise AnycardError(
                f"the CPU target does not draft with {option}",
                "Leave out that option, or --speculative-config.",
            )


def _models(model: Any) -> dict[str, bool]:
    is_recurrent = model.is_hybrid or model.is_attention_free
    rolls_back = hasattr(model.hf_text_config, cpu_drafting.GATED_DELTA_NET_KEY)
    return {
        "a model that generates no text": model.runner_type != "generate",
        "an encoder-decoder model": model.is_encoder_decoder,
        "a model with latent attention (MLA)": model.use_mla,
        "recurrent layers other than gated delta nets": is_recurrent and not rolls_back,
    }


def _options(config: Any) -> dict[str, bool]:
    drafting, parallel = config.speculative_config, config.parallel_config
    draft_ranks = drafting.draft_parallel_config.tensor_parallel_size
    rejection = drafting.rejection_sample_method
    return {
        "--pipeline-parallel-size": parallel.pipeline_parallel_size > 1,
        "--data-parallel-size": parallel.data_parallel_size > 1,
        "--kv-transfer-config": config.kv_transfer_config is not None,
        "--kv-sharing-fast-prefill": config.cache_config.kv_sharing_fast_prefill,
        "--use-replayssm": config.cache_config.use_replayssm,
        "--watermark-config": config.watermark_config is not None,
        "--enable-trace-replay": config.model_config.enable_trace_replay,
        "--return-sampling-mask": config.model_config.return_sampling_mask,
        "draft_tensor_parallel_size": draft_ranks != parallel.tensor_parallel_size,
        "draft_lm_head_quantization": drafting.draft_lm_head_quantization is not None,
        "enable_adaptive_verification": drafting.enable_adaptive_verification,
        "prefill_context_kv_only": drafting.prefill_context_kv_only,
        f"rejection_sample_method '{rejection}'": rejection not in ("standard", "block"),
    }
