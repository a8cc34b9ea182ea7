"""The job that takes one checkpoint from prompts to tokens, under the stand-in for a card."""

import os
from unittest import mock

import torch

from runner import models
from runner.reference import Reference
from support import checkpoints, generating

# (prompt, answer) in tokens. The longest prompt is cut in two, and the answers end one by one.
LENGTHS = ((3, 5), (9, 3), (27, 3))
TOP_K = 3
SETTINGS = {
    "dtype": "float16",
    "enforce_eager": True,
    "max_model_len": 64,
    "max_num_batched_tokens": 32,
    "max_num_seqs": 4,
    "kv_cache_memory_bytes": 16 << 20,
    "use_tqdm_on_load": False,
    "disable_log_stats": False,
}


def start(folder, case, options):
    from vllm.model_executor.models import registry

    from runner import worker

    worker.install()
    if "backend" in options.get("compilation_config", ()):
        _allow_compiling()
    os.environ["VLLM_CACHE_ROOT"] = str(folder / "cache")
    os.environ["VLLM_HOST_IP"], os.environ["GLOO_SOCKET_IFNAME"] = "127.0.0.1", "lo"
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    # A process of its own would inspect the model with no stand-in.
    with mock.patch.object(registry, "_run_in_subprocess", lambda function: function()):
        return generating.engine(folder, case, worker_cls=worker.WORKER, **SETTINGS | options)


def _allow_compiling():
    """The CPU engine's environment switches torch.compile off. A GPU image leaves it on."""
    os.environ["TORCH_COMPILE_DISABLE"] = "0"
    torch.compiler.set_stance("default")
    torch._dynamo.config.disable = False


def ask(llm, examples, adapter=None, **sampling):
    from vllm import SamplingParams

    greedy = {"temperature": 0, "ignore_eos": True, "detokenize": False}
    settings = greedy | {"logprobs": 5, "prompt_logprobs": 1} | sampling
    return llm.generate(
        [{"prompt_token_ids": prompt} for prompt, _ in examples],
        [SamplingParams(max_tokens=len(answer), **settings) for _, answer in examples],
        lora_request=adapter,
        use_tqdm=False,
    )


def _sample_again(llm, reference, prompt):
    """As a chat does: at random, after a cached prefix. Prompt log-probabilities would skip that."""
    sampling = {"temperature": 2, "top_k": TOP_K, "top_p": 0.95, "seed": 0, "prompt_logprobs": None}
    (output,) = ask(llm, [(prompt, range(12))], **sampling)
    answer = output.outputs[0]
    steps = zip(answer.token_ids, answer.logprobs, strict=True)
    return {
        "cached": output.num_cached_tokens,
        "ranks": [reported[token].rank for token, reported in steps],
        "error": reference.error(output),
    }


def _chosen_logprobs(output):
    """Of each token of the prompt but the first, and of each token of the answer."""
    answer = output.outputs[0]
    tokens = [*output.prompt_token_ids[1:], *answer.token_ids]
    steps = zip(tokens, [*output.prompt_logprobs[1:], *answer.logprobs], strict=True)
    return [reported[token].logprob for token, reported in steps]


def drafts(llm):
    """How many tokens were drafted, and how many of them were accepted."""
    counts = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    return [counts.get(f"vllm:spec_decode_num_{kind}_tokens") for kind in ("draft", "accepted")]


def serve(folder, run):
    """What the engine answered and what it ran, beside what it should have answered."""
    from vllm.lora.request import LoRARequest

    config, stored, dense = models.generate(run.case)
    adapter = None
    if run.options.get("enable_lora"):
        dense = models.save_adapter(folder / "adapter", dense)
        adapter = LoRARequest("adapter", 1, str(folder / "adapter"))
    reference = Reference(folder / "plain", config, dense, run.tolerance)
    examples = [reference.example(*lengths) for lengths in LENGTHS]
    llm = start(checkpoints.save(folder / "model", config, stored), run.case, run.options)
    try:
        llm.collective_rpc("start_recording")
        outputs = ask(llm, examples, adapter)
        result = llm.collective_rpc("recorded")[-1] | {
            "tokens": [list(output.outputs[0].token_ids) for output in outputs],
            "right_tokens": [answer for _, answer in examples],
            "error": max(map(reference.error, outputs)),
            "logprobs": [_chosen_logprobs(output) for output in outputs],
            "drafts": drafts(llm),
        }
        if run.samples:
            result["sampled"] = _sample_again(llm, reference, examples[-1][0])
        if run.fault:
            llm.apply_model(run.fault)
            prompt, answer = examples[0]
            result["error_with_fault"] = reference.error(*ask(llm, [(prompt, answer[:2])]))
        return result
    finally:
        llm.llm_engine.engine_core.shutdown()
