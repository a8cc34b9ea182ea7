"""Hollow MoE models that are larger than a consumer card, with few tensors so that tests are quick."""

from support import gguf_files, hollow, models

EXPERTS, LAYERS, HIDDEN, INNER = 32, 24, 2048, 8192
CONFIG = models.QWEN3_MOE | models.sizes(
    *(HIDDEN, INNER, LAYERS, 16, 4, 151936),
    head_dim=128,
    num_experts=EXPERTS,
    num_experts_per_tok=2,
    moe_intermediate_size=INNER,
    max_position_embeddings=131072,
)
# In GPTQ's format, a weight has 4 bits, and 128 of them share a 16-bit scale.
EXPERT_BYTES = 3 * HIDDEN * INNER * (4 + 16 / 128) / 8


def write(folder, format="gptq"):
    """About 20 GiB in 4 bits."""
    return hollow.write(folder, CONFIG, format)


def write_gguf(folder, *quants):
    """Each quant is a tag with the type of its tensors, as in ("Q4_K_M", "Q4_K")."""
    folder.mkdir()
    sizes = {"hidden": HIDDEN, "inner": INNER, "heads": 16, "kv_heads": 4, "head_size": 128}
    sizes |= {"layers": LAYERS, "experts": EXPERTS, "context": 131072}
    for tag, kind in quants:
        gguf_files.hollow(folder / f"moe-{tag}.gguf", "qwen3moe", kind, **sizes)
    return folder
