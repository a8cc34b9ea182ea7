"""Writes configs/attention.json from what vLLM does under each stand-in: `make generate`."""

import json
from itertools import product

from anycard.check import attention_backends as table
from anycard.check.attention_backends import Layer
from rehearsal import attention, stand_in
from support import jobs, models

FAMILIES = ("bmg", *stand_in.CAPABILITIES)
HEAD_SIZES = range(8, 641, 4)
LATENT_SIZES = range(96, 1089, 32)
# vLLM's rules for combinations name these sizes, so each is tried on its own.
NAMED_SIZES = (64, 128, 192, 256, 512, 576)
YES_OR_NO = (False, True)
OPTIONS = {
    "backend": table.BACKENDS,
    "dtype": ("bfloat16", "float16", "float32"),
    "cache": table.CACHES,
    "block": table.BLOCKS,
}
TRAITS = ("window", "sinks", "images", "head_scales")


def axes(mla, heads):
    """The values that are tried for each field of `Layer`. MLA models have none of the traits."""
    traits = dict.fromkeys(TRAITS, (False,) if mla else YES_OR_NO)
    return {"head": tuple(heads), "mla": (mla,), **OPTIONS, **traits}


def record(folder):
    """A job: the table's entry for this process's stand-in."""
    from vllm.config import set_current_vllm_config

    selector = attention.Selector(folder)
    found = {"forced": _forced(folder), "refused": []}
    for mla, key in ((False, "heads"), (True, "mla_heads")):
        with set_current_vllm_config(selector.config_for(Layer(128, mla))):
            found[key] = _alike(mla)
            tried = axes(mla, (sizes[0] for sizes in found[key]))
            found["refused"] += _rows(_refusals(selector, tried), tried)
    return found | {"latent_heads": _latent_heads()}


def _forced(folder):
    config = models.KINDS["gemma4"]
    backend = attention.configure(folder / "gemma4", config).attention_config.backend
    return {config["model_type"]: backend.name} if backend else {}


def _alike(mla):
    """The head sizes, in groups that no backend tells apart."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    names = [*table.BACKENDS[1:], "TRITON_FLASH_ATTN", "TRITON_FLASHINFER", "FLASHINFER_MLA"]
    backends = []
    for name in names:
        try:
            backends.append(AttentionBackendEnum[name].get_class())
        except ImportError:  # It is another vendor's.
            continue
    groups = {}
    for size in LATENT_SIZES if mla else HEAD_SIZES:
        takers = tuple(one.supports_head_size(size) for one in backends if one.is_mla() == mla)
        groups.setdefault((takers, size in NAMED_SIZES and size), []).append(size)
    return list(groups.values())


def _refusals(selector, tried):
    """For each layer that vLLM refuses, the backend that it had chosen, or "" for none."""
    refused, builds = {}, {}
    for values in product(*tried.values()):
        layer = Layer(**dict(zip(tried, values, strict=True)))
        if layer.head_scales and layer.cache == "auto":  # As vLLM's layer does before it chooses.
            backend = selector.choose(layer._replace(cache="fp8"))
        else:
            backend = selector.choose(layer)
        if backend is None:
            refused[values] = ""
            continue
        key = backend, layer._replace(backend="auto", block=0, images=False)
        if key not in builds:
            builds[key] = selector.builds(layer, backend)
        if not builds[key]:
            refused[values] = backend.get_name()
    return refused


def _rows(refused, tried):
    """Covers the refused layers with rows, each of which is every combination of some values."""
    rows, covered = [], set()
    for point, backend in refused.items():
        if point in covered:
            continue
        box = [[value] for value in point]
        for axis, values in reversed(list(enumerate(tried.values()))):
            box[axis] = [
                value
                for value in values
                if all(
                    refused.get(other) == backend
                    for other in product(*box[:axis], [value], *box[axis + 1 :])
                )
            ]
        covered.update(product(*box))
        when = {
            name: values
            for name, values in zip(tried, box, strict=True)
            if name == "mla" or len(values) < len(tried[name])
        }
        rows.append({"by": backend, "when": when})
    return rows


def _latent_heads():
    """None if the platform takes any."""
    import torch
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends.mla.prefill import selector

    found, tried = [], list(product(range(16, 513, 16), range(0, 129, 16), range(16, 513, 16)))
    for rest, rope, value in tried:
        sizes = selector.MLADimensions(
            qk_nope_head_dim=rest, qk_rope_head_dim=rope, v_head_dim=value
        )
        config = selector.MLAPrefillSelectorConfig(torch.bfloat16, sizes)
        try:
            current_platform.get_mla_prefill_backend_cls(config)
        except ValueError:
            continue
        found.append([rest, rope, value])
    return found if len(found) < len(tried) else None


def recorded(family):
    # With a variable of its own the job's server is not kept, and eight would take 5 GB.
    (found,) = jobs.run([(record, ())], family, VLLM_LOGGING_LEVEL="CRITICAL")
    assert "failed" not in found, found["traceback"]
    return found


def write():
    """One row a line keeps an upgrade's diff readable."""
    blocks = []
    for family in FAMILIES:
        found = recorded(family)
        rows = ",\n".join(f"    {json.dumps(row)}" for row in found.pop("refused"))
        facts = "".join(f'  "{key}": {json.dumps(value)},\n' for key, value in found.items())
        blocks.append(f'"{family}": {{\n{facts}  "refused": [\n{rows}\n  ]\n}}')
    table.FILE.write_text("{\n" + ",\n".join(blocks) + "\n}\n", encoding="utf-8")
