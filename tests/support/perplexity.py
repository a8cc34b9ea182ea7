"""Jobs that score English text with a real model at 4 bits: on our kernels, and dequantized."""

import math
import os
from pydoc_data.topics import topics

import torch
import transformers

from anycard_engine.kernels import packed

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOW = 512
GROUP = 128


def of(log_probabilities):
    return math.exp(-sum(log_probabilities) / len(log_probabilities))


def windows(model, count):
    """Spread evenly over the language reference that ships with Python."""
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokens = tokenizer(text, verbose=False).input_ids
    step = len(tokens) // count
    return [tokens[at * step : at * step + WINDOW] for at in range(count)]


def served(_folder, model, count, path=""):
    from vllm import LLM, SamplingParams

    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", packed.PATH_VARIABLE: path}
    sizes = {"max_model_len": 2 * WINDOW, "max_num_batched_tokens": WINDOW, "max_num_seqs": 1}
    llm = LLM(model, quantization="sym_int4", kv_cache_memory_bytes=256 << 20, **sizes)
    prompts = [{"prompt_token_ids": tokens} for tokens in windows(model, count)]
    asked = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
    return [
        scores[token].logprob
        for output in llm.generate(prompts, asked, use_tqdm=False)
        for token, scores in zip(
            output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True
        )
    ]


def dequantized(_folder, model, count):
    torch.set_grad_enabled(False)
    reference = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32")
    for layer in reference.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            for group in layer.weight.split(GROUP, 1):
                step = group.gather(1, group.abs().argmax(1, keepdim=True)) / -8
                group.copy_(((group / step + 8.5).trunc().clamp(max=15) - 8) * step)
    found = []
    for tokens in map(torch.tensor, windows(model, count)):
        scores = reference(tokens[None]).logits[0, :-1].log_softmax(-1)
        found += scores.gather(1, tokens[1:, None]).flatten().tolist()
    return found
