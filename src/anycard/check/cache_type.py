"""The KV cache's dtype, and those that vLLM refuses whichever GPU backend it would choose."""

from collections.abc import Iterator

from anycard.check import footprint
from anycard.check.kv_cache import ONE_BYTE
from anycard.check.needs import Need
from anycard.check.settings import Settings
from anycard.checkpoint.config import Config
from anycard.checkpoint.faults import not_checked
from anycard.checkpoint.formats import compressed_tensors, modelopt
from anycard.checkpoint.method import Method
from anycard.findings import Finding

OPTION, CODE = "kv-cache-dtype", "dtype-unsupported"
SIXTEEN_BITS = ("float16", "bfloat16")
# vLLM's configs for these give every attention layer scales, which an E5M2 cache cannot have.
ALWAYS_SCALED = ("fp8", "quark", modelopt.NAME, "modelopt_fp4", "modelopt_mxfp8")


def of(config: Config, method: Method, settings: Settings) -> str:
    """--kv-cache-dtype, or where that is auto, what vLLM takes from the checkpoint's config."""
    given, scheme = settings.text(OPTION), method.cache_scheme
    if given != "auto" or not scheme:
        return given
    if method.name == compressed_tensors.NAME:
        return "auto" if config.latent else "fp8"  # vLLM's MLA layer does not look at the scheme.
    if isinstance(scheme, dict) and scheme.get("type") == "float":
        if scheme.get("num_bits") == 4:
            return "nvfp4"
        is_static_fp8 = scheme.get("num_bits") == 8 and scheme.get("dynamic") is False
        return "fp8_e4m3" if is_static_fp8 else "auto"
    return {"fp8": "fp8_e4m3", "nvfp4": "nvfp4"}.get(str(scheme).lower(), "auto")


def has_head_scales(method: Method) -> bool:
    scheme = method.cache_scheme if method.name == compressed_tensors.NAME else None
    return isinstance(scheme, dict) and scheme.get("strategy") == "attn_head"


def findings(config: Config, method: Method, settings: Settings, target: str) -> Iterator[Finding]:
    dtype, cache = config.dtype(settings.text("dtype")), of(config, method, settings)
    is_scaled = method.cache_scheme or (method.name in ALWAYS_SCALED and not method.at_load)
    if not _is_readable(method):
        message = "vLLM takes only a symmetric FP8 kv_cache_scheme, by tensor or by head"
        yield Finding(CODE, message, "Use a release with such a scheme, or with none.")
    elif cache in SIXTEEN_BITS and cache != dtype:
        message = f"vLLM takes no {cache} KV cache for a model that runs in {dtype}"
        yield Finding(CODE, message, f"Use --{OPTION} {_unquantized(dtype)}.")
    elif cache == "fp8_e5m2" and is_scaled:
        message = "vLLM takes no fp8_e5m2 KV cache with this checkpoint"
        yield Finding(CODE, message, f"Drop --{OPTION}.")
    elif cache == "nvfp4" and settings.text(OPTION) == "auto":
        what = "the NVFP4 KV cache that the checkpoint's config asks for"
        yield not_checked(what, f"Check again with --{OPTION} {_unquantized(dtype)}.")
    elif cache in ONE_BYTE and target == "cpu" and config.latent:
        yield refused_fp8("the CPU's MLA kernel takes no FP8 KV cache", dtype, settings)
    elif cache in ONE_BYTE and target == "cpu" and not footprint.has_avx512():
        yield refused_fp8("without AVX-512, this CPU takes no FP8 KV cache", dtype, settings)


def refused_fp8(message: str, dtype: str, settings: Settings) -> Finding:
    """An FP8 cache that only the checkpoint asks for is ours to overrule, which loses nothing."""
    if settings.text(OPTION) != "auto":
        return Finding(CODE, message, f"Use --{OPTION} {_unquantized(dtype)}.")
    message += ", and the checkpoint's config asks for one"
    return Need(CODE, message, f"Set --{OPTION} {dtype}.", options={OPTION: dtype})


def _unquantized(dtype: str) -> str:
    return dtype if dtype in SIXTEEN_BITS else "auto"


def _is_readable(method: Method) -> bool:
    scheme = method.cache_scheme
    if method.name != compressed_tensors.NAME or not scheme:
        return True
    return (
        isinstance(scheme, dict)
        and (scheme.get("type"), scheme.get("num_bits")) == ("float", 8)
        and scheme.get("strategy") in ("tensor", "attn_head")
        and bool(scheme.get("symmetric"))
    )
