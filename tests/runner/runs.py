"""What goes through the GPU model runner, and which kernels must have run by the end."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from runner import faults
from support.cases import ASYMMETRIC, CT, GGUF
from support.checkpoints import Case

# Triton kernels, which really run.
ATTENTION = ("reshape_and_cache_kernel_flash", "kernel_unified_attention")
DELTA_NET = ("chunk_fwd_kernel_o", "fused_recurrent_gated_delta_rule_packed_decode_kernel")
OUR_EXPERTS = ("route_kernel", "matrix_kernel", "gate_up_kernel", "vector_kernel", "combine_kernel")
# The first of these is a Triton kernel. The rest are the vendors' operators, which references replace.
RDNA_HYBRID = ("_triton_w4a16_skinny_fmt_kernel", "wvSplitK_int4_g")
FLASH_ATTENTION = ("reshape_and_cache_flash", "flash_attn_varlen_func")
MARLIN, MARLIN_EXPERTS = "marlin_gemm", "moe_wna16_marlin_gemm"
RDNA3, RDNA3_EXPERTS = "gptq_gemm_rdna3", "moe_gptq_gemm_rdna3"
XPU, XPU_EXPERTS = "int4_gemm_w4a16", "XpuFusedMoe"

ON_TRITON = {"attention_backend": "TRITON_ATTN"}
AWQ, AWQ_MOE = Case("awq", layout=ASYMMETRIC), Case("awq", "moe", ASYMMETRIC)
GPTQ_MOE, HYBRID = Case("gptq", "moe"), Case(CT, "hybrid")


@dataclass(frozen=True)
class Run:
    card: str
    name: str
    case: Case
    kernels: set[str]
    options: dict = field(default_factory=dict)
    fault: Callable | None = None
    samples: bool = False
    tolerance: float = 0.02  # Nats, at worst. Float16 gives under 0.01.

    def __str__(self):
        return f"{self.card}: {self.name}"


RUNS = [
    Run("sm_86", "dense", AWQ, {MARLIN, *FLASH_ATTENTION}, fault=faults.wrong_scales_in_a_matrix),
    Run("sm_86", "moe", GPTQ_MOE, {MARLIN_EXPERTS, *ATTENTION}, ON_TRITON, faults.wrong_scales_in_an_expert),
    Run("sm_86", "hybrid", HYBRID, {MARLIN, *DELTA_NET}, fault=faults.forgotten_state),
    Run("gfx1100", "dense", AWQ, {*RDNA_HYBRID, *ATTENTION}),
    Run("gfx1100", "moe", AWQ_MOE, {RDNA3_EXPERTS}),
    Run("gfx1100", "hybrid", HYBRID, {RDNA3, *DELTA_NET, *ATTENTION}),
    Run("bmg", "dense", AWQ, {XPU, *FLASH_ATTENTION}),
    Run("bmg", "moe", AWQ_MOE, {*OUR_EXPERTS, *ATTENTION}, ON_TRITON),
    Run("bmg", "hybrid moe", Case(CT, "hybrid moe"), {XPU_EXPERTS, *DELTA_NET}),
]  # fmt: skip

MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}
COMPILED = {
    "enforce_eager": False,
    "compilation_config": {"backend": "eager", "cudagraph_mode": "NONE"},
}
# What users turn on beside a checkpoint. Each takes a start of its own, so they are not in `make test`.
FEATURES = [
    # Only whole blocks are cached, and the default block is longer than any prompt here.
    Run("sm_86", "sampling", AWQ, {MARLIN}, {"block_size": 16}, samples=True),
    Run("sm_86", "drafting", Case(CT, "hybrid with MTP"), {MARLIN}, MTP),
    Run("sm_86", "compiled", GPTQ_MOE, {MARLIN, MARLIN_EXPERTS}, COMPILED),
    Run("sm_86", "two ranks", Case("awq", "moe", ASYMMETRIC, tp=2), {MARLIN}),
    Run("sm_86", "LoRA", AWQ, {MARLIN}, {"enable_lora": True, "max_lora_rank": 8}),
    Run("sm_86", "MLA", Case("gptq", "mla"), {MARLIN, MARLIN_EXPERTS, "concat_and_cache_mla"}),
    Run("sm_86", "bfloat16", AWQ, {MARLIN, *ATTENTION}, ON_TRITON | {"dtype": "bfloat16"}, tolerance=0.08),
    Run("gfx1201", "sliding window", Case("gptq", "windowed"), {*RDNA_HYBRID, *ATTENTION}, ON_TRITON),
    Run("sm_86", "GGUF, compiled", GGUF["GGUF Q3_K, IQ4 and IQ2, experts"], {"matrix_kernel"}, COMPILED),
    Run("bmg", "GGUF", replace(GGUF["GGUF Q4_K_M, 2 ranks split a block"], tp=1), {"matrix_kernel"}),
    Run("gfx1201", "moe", AWQ_MOE, {*OUR_EXPERTS}),
    Run("gfx1201", "vLLM's experts", AWQ_MOE, {"fused_moe_kernel_gptq_awq"}, {"moe_backend": "triton"}),
    Run("gfx1201", "FP8 cache", AWQ, {*ATTENTION}, ON_TRITON | {"kv_cache_dtype": "fp8"}, tolerance=0.15),
]  # fmt: skip
