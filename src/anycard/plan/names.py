"""What a module's name tells us: where it sits in the model, and how vLLM fuses and shards it."""

import re
from typing import Literal

from anycard.plan.experts import Role
from anycard.plan.linear import USUAL_FUSIONS

# How tensor parallelism shards a module. "rows" are out features (vLLM's column-parallel layers)
# and "columns" are in features (its row-parallel layers). "whole" is replicated. "heads" is by rows
# too, but if there are more ranks than KV heads, some ranks hold copies.
Axis = Literal["rows", "heads", "columns", "vocabulary", "experts", "whole"]

# sym_int4 leaves these in 16 bits. They are small, and they suffer most from quantization.
LEFT_ALONE = re.compile(
    r"vis(ion|ual)|audio|projector|merger|shared_(expert|mlp)|router|conv1d"
    r"|(^|\.)(gate|lm_head|score|classifier|vpm|vit|mlp1|resampler)(\.|$)"
)
TOWER = re.compile(r"vis(ion|ual)|audio|projector|merger|(^|\.)(vpm|vit|mlp1|resampler)(\.|$)")
DRAFT = re.compile(r"(^|\.)mtp(_layers)?(\.|$)")  # Loaded only for speculative decoding.
NUMBERED = re.compile(r"(.*?(?:^|\.)(?:layers?|h|blocks))\.([0-9]{1,9})(?:\.|$)")
EXPERT = re.compile(r"(.*\.experts)\.([0-9]{1,9})\.(\w+)")
ROLES: dict[str, Role] = {
    "gate_proj": "gate",
    "up_proj": "up",
    "down_proj": "down",
    "w1": "gate",
    "w3": "up",
    "w2": "down",
}
# For each part of a fused layer: that layer's name, and the part's position in it.
FUSED_INTO = {
    part: (fused, place)
    for fused, spellings in USUAL_FUSIONS.items()
    for parts in spellings
    for place, part in enumerate(parts)
}
EMBEDDINGS = ("embed_tokens", "embeddings", "wte", "word_embeddings", "tok_embeddings", "embed_in")
TABLES = (*EMBEDDINGS, "embed_tokens_per_layer")  # Every matrix whose rows are looked up by token.
# In --cpu-offload-params this stands for all of those, whatever the model calls them.
OFFLOADED_TABLES = "embed_tokens"
HEADS = ("lm_head", "embed_out", "output", "output_layer")
FUSED_QKV = ("qkv_proj", "query_key_value", "c_attn", "W_pack", "wqkv", "Wqkv")
ROUTERS = ("gate", "router", "shared_expert_gate")
_LEAVES: dict[Axis, str] = {
    "rows": "q_proj q_b_proj kv_b_proj gate_proj up_proj gate_up_proj w1 w3 fc1 c_fc dense_h_to_4h "
    "in_proj in_proj_qkv in_proj_z in_proj_qkvz in_proj_ba in_proj_a in_proj_b dt_proj qkv "
    f"linear_fc1 linear_1 input_linear f_b_proj g_b_proj b_proj {' '.join(FUSED_QKV)}",
    "heads": "k_proj v_proj",
    "columns": "o_proj down_proj out_proj w2 wo fc2 c_proj dense dense_4h_to_h x_proj linear_fc2 "
    "linear_2 output_linear",
    "vocabulary": " ".join((*TABLES, *HEADS)),
    "experts": "experts",
    "whole": "q_a_proj kv_a_proj_with_mqa f_a_proj g_a_proj wpe embed_positions per_layer_input_gate "
    f"per_layer_projection per_layer_model_projection fc1_latent_proj fc2_latent_proj {' '.join(ROUTERS)}",
}
AXES = {leaf: axis for axis, leaves in _LEAVES.items() for leaf in leaves.split()}
VOCABULARY_STEP = 64  # vLLM pads the rows of the embedding and the head to a multiple of this.


def axis(module: str) -> Axis | None:
    """How ranks divide `module`; None for a name that we do not know."""
    parent, _, leaf = module.rpartition(".")
    if parent.endswith("router"):
        return "whole"
    if leaf == "proj" and parent.endswith("attn"):
        return "columns"
    return AXES.get(leaf)
