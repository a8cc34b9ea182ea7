"""Replay and the screened head change nothing that the CPU's engine returns."""

import os
import random
from functools import cache

import pytest
from runner import models as runner_models

from support import checkpoints, generating, jobs
from support.cases import CT
from support.checkpoints import Case

CASES = {
    "llama": Case("gptq", "llama"),
    "moe": Case("gptq", "moe"),
    "hybrid": Case(CT, "hybrid with MTP"),
    "gpt-oss, with a sliding window": Case("gpt-oss", "gpt_oss"),
}
if os.environ.get("THOROUGH") == "1":
    CASES |= {name: Case(CT, name) for name in ("tied", "phi3", "qwen2_moe", "gemma4_moe")}
    CASES |= {"16 bits": Case("plain", "moe"), "fp8": Case("ct-fp8", "moe")}
DRAWN = {"temperature": 1.5, "seed": 7, "top_k": 5}
SAMPLINGS = {
    "greedy": {},
    "top-k": DRAWN,
    "top-k, top-p and min-p": DRAWN | {"top_k": 20, "top_p": 0.8, "min_p": 0.05},
    "penalties": DRAWN | {"presence_penalty": 1.5, "repetition_penalty": 1.3},
    "a bias that lifts an unlikely token": DRAWN | {"logit_bias": {77: 30.0}},
    "few allowed tokens": {"allowed_token_ids": [11, 12, 13]},
    "no top-k": DRAWN | {"top_k": 0},
    "logprobs": {"logprobs": 3},
}


def generate(llm, lengths, **settings):
    from vllm import SamplingParams

    prompts = [random.Random(length).choices(range(2, 500), k=length) for length in lengths]
    # Requests end one by one, so the batch shrinks and its rows move.
    usual = {"temperature": 0, "ignore_eos": True, "detokenize": False} | settings
    params = [SamplingParams(max_tokens=12 + 6 * at, **usual) for at in range(len(prompts))]
    llm.reset_prefix_cache()
    outputs = llm.generate([{"prompt_token_ids": p} for p in prompts], params, use_tqdm=False)
    return [
        (
            list(one.token_ids),
            [{t: p.logprob for t, p in top.items()} for top in one.logprobs or []],
        )
        for one in (output.outputs[0] for output in outputs)
    ]


def with_and_without(folder, name):
    from anycard_engine.decoding import screen

    screen.SMALLEST_HEAD = 0
    config, stored, _ = runner_models.generate(CASES[name])
    model = checkpoints.save(folder / "model", config, stored)
    options = {"max_model_len": 512, "hf_overrides": {"max_position_embeddings": 512}}
    llm = generating.engine(model, CASES[name], max_num_seqs=8, **options)
    runner = llm.llm_engine.model_executor.driver_worker.model_runner

    def both(part, *arguments, **settings):
        quick, kept = generate(llm, *arguments, **settings), getattr(runner, part)
        setattr(runner, part, None)
        plain = generate(llm, *arguments, **settings)
        setattr(runner, part, kept)
        return quick, plain

    # Two of the answers cross into a new block of the KV cache.
    block = min(llm.llm_engine.vllm_config.cache_config.block_size, 384)
    found = {"replay": both("replayer", [block - 8, 5, block - 16], logprobs=3)}
    found["replays"] = runner.replayer.replays
    found["one token"] = both("replayer", [1], logprobs=3)
    for sampling, settings in SAMPLINGS.items() if name == "llama" else ():
        runner.screen.hits = runner.screen.misses = 0
        found[sampling] = (
            *both("screen", [9, 30], **settings),
            runner.screen.hits,
            runner.screen.misses,
        )
    llm.llm_engine.engine_core.shutdown()
    return found


@cache
def results():
    return dict(zip(CASES, jobs.run([(with_and_without, (name,)) for name in CASES]), strict=True))


def result(name):
    assert "failed" not in results()[name], results()[name]["traceback"]
    return results()[name]


@pytest.mark.parametrize("name", CASES)
def test_replay_changes_no_bit(name):
    replayed, plain = result(name)["replay"]
    assert replayed == plain
    if name == "gemma4_moe":  # Its router reads a tensor's values, so it must not be replayed.
        assert result(name)["replays"] == 0
    else:  # Of 23 decoding steps in three sizes, the first two of each size are recorded.
        assert result(name)["replays"] >= 15


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_the_screen_changes_no_token(sampling):
    screened, plain, hits, misses = result("llama")[sampling]
    assert screened == plain
    if sampling in ("no top-k", "logprobs"):
        assert hits == misses == 0
    elif sampling.startswith(("a bias", "few")):
        assert misses > 0
    else:
        assert hits > 10


@pytest.mark.parametrize("name", CASES)
def test_a_prompt_may_be_one_token(name):
    quick, plain = result(name)["one token"]
    assert len(quick[0][0]) == 12
    assert quick == plain
