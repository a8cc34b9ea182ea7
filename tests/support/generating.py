"""Jobs that run the real engine on CPU, and judge it by transformers on the plain weights."""

import os

import torch
import transformers

from support import checkpoints, nats

PROMPTS = [[(7 * step + 13 * row) % 300 + 2 for step in range(20 + 9 * row)] for row in range(3)]


def engine(folder, case, **options):
    from vllm import LLM

    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    settings = {
        "max_model_len": 128,
        "kv_cache_memory_bytes": 64 << 20,
        "skip_tokenizer_init": True,
    }
    return LLM(str(folder), **settings | case.engine_options() | options)


def error(llm, reference_folder, **request):
    """How far the prompts' and the generated tokens' log-probabilities are from the reference."""
    from vllm import SamplingParams

    sampling = SamplingParams(
        temperature=0,
        max_tokens=6,
        ignore_eos=True,
        logprobs=0,
        prompt_logprobs=0,
        detokenize=False,
    )
    prompts = [{"prompt_token_ids": prompt} for prompt in PROMPTS]
    outputs = llm.generate(prompts, sampling, use_tqdm=False, **request)
    reference = transformers.AutoModelForCausalLM.from_pretrained(reference_folder, dtype="float32")
    prefill, decode = [], []
    for output in outputs:
        tokens = output.prompt_token_ids + list(output.outputs[0].token_ids)
        with torch.no_grad():
            right = reference(torch.tensor([tokens])).logits[0].log_softmax(-1)
        got = output.prompt_logprobs[1:] + list(output.outputs[0].logprobs)
        gaps = [abs(got[i][t].logprob - right[i, t].item()) for i, t in enumerate(tokens[1:])]
        prefill, decode = prefill + gaps[:-5], decode + gaps[-5:]
    has_experts = any("experts" in name for name, _ in reference.named_parameters())
    return nats.Error.of(prefill, decode, has_experts=has_experts)


def save_plain(folder, config, dense):
    plain = {name: value for name, value in config.items() if name != "quantization_config"}
    return checkpoints.save(folder, plain, dense)


def write(folder, case):
    """The checkpoint's folder, and the folder of its plain twin."""
    config, stored, dense = checkpoints.generate(case)
    model = checkpoints.save(folder / "model", config, stored)
    return model, save_plain(folder / "plain", config, dense)


def serve(folder, case, options=None):
    model, plain = write(folder, case)
    llm = engine(model, case, **options or {})
    try:
        found = error(llm, plain)
        return {"error": found.quartile, "nats": found}
    finally:
        llm.llm_engine.engine_core.shutdown()
