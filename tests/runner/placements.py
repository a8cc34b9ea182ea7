"""The job that serves one checkpoint with some of its experts in the host's RAM."""

import logging
from dataclasses import dataclass, replace
from unittest import mock

from runner import engine, faults, runs
from runner.runs import Run
from support.cases import ASYMMETRIC, CT, GGUF
from support.checkpoints import Case

STREAMS_FROM = 16  # So the first step, of 32 tokens, is streamed. The next, of 9, is the CPU's.
GRAPHS = {
    "enforce_eager": False,
    # Decoding has three requests, and then one. A graph of four pads the three.
    "compilation_config": {"prefill_cudagraph_capture_token_sizes": [1, 4]},
    "kernel_config": {"enable_jit_warmup": False},
}


@dataclass(frozen=True, eq=False)
class Placement:
    run: Run
    on_host: int
    graphs: bool = False
    fault: str = ""  # A function of `support.stale_buffers`.
    has_trial: bool = True

    def __str__(self):
        marks = ["graphs"] * self.graphs + [self.fault] * bool(self.fault)
        marks += [] if self.has_trial else ["no trial"]
        return ", ".join([str(self.run), f"{self.on_host} on the host", *marks])


# Nats, at worst. The CPU rounds its inputs to 8 bits, which gives up to 0.03.
TOLERANCE = 0.05


def _run(card, name, case, kernels=(), options=None):
    return Run(card, name, case, set(kernels), options or {}, tolerance=TOLERANCE)


HYBRID = Case(CT, "hybrid moe")  # Qwen3.6's architecture, with its shared expert.
FORMATS = [
    _run("sm_86", "integers", HYBRID, [runs.MARLIN_EXPERTS]),
    _run("gfx1201", "NVFP4", Case("modelopt-nvfp4", "moe"), runs.OUR_EXPERTS),
    _run("bmg", "GGUF", GGUF["GGUF Q3_K, IQ4 and IQ2, experts"], ["vector_kernel"]),
]
NONE, SOME, ALL = 0, 3, 4
PLACEMENTS = {
    (run.name, on_host): Placement(run, on_host, graphs=on_host == SOME)
    for run in FORMATS
    for on_host in (NONE, SOME, ALL)
}
_PLAIN = _run("sm_86", "moe", runs.GPTQ_MOE)
STALE = [Placement(_PLAIN, 2, True, fault) for fault in ("stale_answer", "stale_request")]
UNTRIED = replace(STALE[0], has_trial=False)
WRONG_SCALES = Placement(replace(_PLAIN, fault=faults.wrong_scales_on_the_host), 2)

_TWO_RANKS = _run("sm_86", "two ranks", Case("awq", "moe", ASYMMETRIC, tp=2))
# The CPU's rotary operator takes no table in float32.
_GPT_OSS = {
    "dtype": "bfloat16",
    "kernel_config": {"ir_op_priority": {"rotary_embedding": ["native"]}},
}
# Each takes a start of its own, so they are not in `make test`.
FEATURES = [
    Placement(_run("bmg", "hybrid", HYBRID, [runs.XPU_EXPERTS]), 2, graphs=True),
    Placement(_run("gfx1100", "moe", runs.AWQ_MOE, [runs.RDNA3_EXPERTS]), 2, graphs=True),
    Placement(
        _run("gfx1101", "moe", runs.AWQ_MOE, ["fused_moe_kernel_gptq_awq"], runs.ON_TRITON), 2
    ),
    Placement(_run("gfx1201", "gpt-oss", Case("gpt-oss", "gpt_oss"), (), _GPT_OSS), 2),
    Placement(_run("sm_86", "MLA", Case("gptq", "mla"), [runs.MARLIN_EXPERTS]), 2),
    Placement(_run("sm_86", "drafting", Case(CT, "hybrid moe with MTP"), (), runs.MTP), 2),
    Placement(_TWO_RANKS, 2, graphs=True),
    Placement(_TWO_RANKS, 2, graphs=True, fault="stale_answer_on_the_first_rank"),
]


def serve(folder, placement):
    from anycard_engine.lowering.experts.host import trials
    from support import stale_buffers

    options = (GRAPHS if placement.graphs else {}) | placement.run.options
    options |= {"host_experts": placement.on_host, "stream_experts_from": STREAMS_FROM}
    if placement.fault:
        getattr(stale_buffers, placement.fault)()
    if not placement.has_trial:
        trials.run = lambda *_: None
    # A start configures logging afresh, which would drop a handler of ours.
    with mock.patch.object(logging.getLogger("vllm.anycard"), "warning") as warn:
        result = engine.serve(folder, replace(placement.run, options=options))
    return result | {"warnings": [call.args[0] % call.args[1:] for call in warn.call_args_list]}
