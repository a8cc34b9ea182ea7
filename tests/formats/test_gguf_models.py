"""Each GGUF architecture, from llama.cpp's converter: against its original, and against llama.cpp."""

import os

import pytest
import torch
import transformers
from runner import engine
from safetensors.torch import load_file

from anycard.checkpoint.gguf import model
from anycard.checkpoint.storage import Folder
from anycard_engine.checkpoint import gguf_weights
from rehearsal import rehearse
from support import generating, gguf_models, jobs, llama_cpp, nats
from support.checkpoints import Case
from support.gguf_models import MODELS

IS_THOROUGH = os.environ.get("THOROUGH") == "1"
CASE = Case("plain")
FUSED = ("--fuse-qkv", "--fuse-gate-up-exps")
# A model, and the converter's options.
CONVERTED = {name: (name,) for name in MODELS} | {
    "llama with biases, fused": ("llama with biases", "--fuse-qkv"),
    "qwen35moe, fused": ("qwen35moe", *FUSED),
    "gemma4 with shared keys, fused": ("gemma4 with layer inputs and shared keys", "--fuse-qkv"),
    "gpt-oss, fused": ("gpt-oss", "--fuse-qkv"),
}
# A model, its type if that is not the usual one, and the engine's options.
SERVED = {name: (name, None, {}) for name in MODELS} | {
    "qwen35 on two ranks": ("qwen35", None, {"tensor_parallel_size": 2}),
    "gpt-oss on two ranks": ("gpt-oss", None, {"tensor_parallel_size": 2}),
    "qwen3moe in two stages": ("qwen3moe", None, {"pipeline_parallel_size": 2}),
    "qwen35moe in F16": ("qwen35moe", "F16", {}),
    "mixtral in BF16": ("mixtral", "BF16", {}),
    "gemma4 with experts in F16": ("gemma4 with experts", "F16", {}),
    "gpt-oss in F16": ("gpt-oss", "F16", {}),
}
# Between them these have each kind of reordering, embedding and experts.
ALWAYS_SERVED = ("llama", "qwen35moe", "gemma4 with layer inputs and shared keys", "gpt-oss")


def unstacked(tensors, wanted):
    """transformers saves some models' experts in two stacks, and we give a matrix for each."""
    for name, tensor in tensors.items():
        name = name.replace("model.language_model.", "model.")
        stack, _, leaf = name.rpartition(".")
        if name in wanted or leaf not in ("gate_up_proj", "down_proj"):
            yield name, tensor
            continue
        leaves = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
        for expert, matrices in enumerate(tensor):
            for own, matrix in zip(leaves, matrices.chunk(len(leaves)), strict=True):
                yield f"{stack}.{expert}.{own}.weight", matrix


def restore(folder, name, *options):
    original = gguf_models.original(folder / "original", name)
    file = gguf_models.convert(folder / "original", folder / "model.gguf", *options)
    found = model.read(Folder(folder), file.name)
    ours = dict(gguf_weights.tensors(folder, found))
    saved = dict(unstacked(load_file(folder / "original/model.safetensors"), ours))
    saved = {key: tensor for key, tensor in saved.items() if not key.startswith("mtp.")}
    torch.testing.assert_close(ours, saved, rtol=0, atol=1e-6)
    assert {key: tuple(one.shape) for key, one in ours.items()} == {
        key: header.shape for key, header in found.headers.items()
    }
    # Two configs may be spelled differently, so they are compared by what they compute.
    config = transformers.AutoConfig.for_model(**found.config)
    rebuilt = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    rebuilt.load_state_dict(original.state_dict())
    tokens = torch.tensor(generating.PROMPTS[1:2])
    with torch.no_grad():
        torch.testing.assert_close(
            rebuilt(tokens).logits, original(tokens).logits, rtol=0, atol=1e-3
        )
    return {"stored": set(found.header.tensors)}


@pytest.fixture(scope="module")
def restored():
    llama_cpp.source()
    results = jobs.run([(restore, case) for case in CONVERTED.values()])
    return dict(zip(CONVERTED, results, strict=True))


@pytest.mark.parametrize("name", CONVERTED)
def test_the_original_tensors_and_config_come_back(restored, name):
    assert restored[name].get("traceback") is None, restored[name]["traceback"]


def test_the_converter_wrote_each_merged_form(restored):
    stored = {name.split(".")[-2] for one in restored.values() for name in one["stored"]}
    assert {"attn_qkv_gate", "ssm_beta_alpha", "ffn_gate_up_exps", "eh_proj"} <= stored
    assert "blk.0.attn_qkv.bias" in restored["llama with biases, fused"]["stored"]


def quantized(folder, name, quant=None):
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CACHE_ROOT": str(folder / "cache")}
    gguf_models.original(folder / "original", name)
    # The llama.cpp that we compare with is from before Qwen3.5's matrices were merged.
    plain = gguf_models.convert(folder / "original", folder / "f32.gguf", merges=False)
    return llama_cpp.quantize(plain, folder / "model.gguf", quant or MODELS[name].quant)


def compared(llm, file, prompts):
    """Stops the engine once it has answered."""
    from vllm import SamplingParams

    sampling = SamplingParams(
        temperature=0, max_tokens=6, ignore_eos=True, logprobs=0, prompt_logprobs=0
    )
    try:
        asked = [{"prompt_token_ids": prompt} for prompt in prompts]
        outputs = llm.generate(asked, sampling, use_tqdm=False)
        has_experts = bool(llm.model_config.get_num_experts())
    finally:
        llm.llm_engine.engine_core.shutdown()
    prefill, decode = [], []
    with gguf_models.scorer(file) as score:
        for output in outputs:
            tokens = output.prompt_token_ids + list(output.outputs[0].token_ids)
            got = output.prompt_logprobs[1:] + list(output.outputs[0].logprobs)
            steps = zip(got, tokens[1:], score(tokens), strict=True)
            gaps = [step[token].logprob - right for step, token, right in steps]
            prefill, decode = prefill + gaps[:-5], decode + gaps[-5:]
    return {"nats": nats.Error.of(prefill, decode, has_experts=has_experts)}


def serve(folder, name, quant, options):
    file = quantized(folder, name, quant)
    llm = generating.engine(file, CASE, skip_tokenizer_init=False, enforce_eager=True, **options)
    return compared(llm, file, generating.PROMPTS)


@pytest.fixture(scope="module")
def served(request):
    llama_cpp.source(), llama_cpp.programs()
    chosen = {item.name for item in request.session.items}
    names = [
        name
        for name in (SERVED if IS_THOROUGH else ALWAYS_SERVED)
        if f"{test_the_engine_agrees_with_llama_cpp.__name__}[{name}]" in chosen
    ]
    return dict(zip(names, jobs.run([(serve, SERVED[name]) for name in names]), strict=True))


@pytest.mark.parametrize("name", SERVED)
def test_the_engine_agrees_with_llama_cpp(served, name):
    if name not in served:
        pytest.skip("it starts another engine; set THOROUGH=1")
    assert served[name].get("traceback") is None, served[name]["traceback"]
    print(f"{name}: {served[name]['nats']}")
    assert served[name]["nats"].is_right(), served[name]["nats"]


def run_on_a_card(folder, name):
    file = quantized(folder, name)
    # The runner makes its cache in the model's folder, so it gets the one that the engine makes.
    llm = engine.start(gguf_models.settled(file), CASE, {"dtype": "auto"})
    return compared(llm, file, generating.PROMPTS[:1])


def load_on_a_card(folder, name):
    loaded, _ = rehearse.load(quantized(folder, name), CASE, dtype="auto")
    return {"plain": [key for key, one in loaded.named_parameters() if is_large_and_plain(one)]}


def is_large_and_plain(parameter):
    return parameter.is_floating_point() and parameter.numel() >= 1 << 16


@pytest.mark.skipif(not IS_THOROUGH, reason="it loads every model for each card; set THOROUGH=1")
@pytest.mark.parametrize("card", ["sm_86", "gfx1201", "bmg"])
def test_each_architecture_is_rehearsed(card):
    """vLLM has a Qwen3.5 of its own for each vendor, so that one goes from prompt to tokens."""
    llama_cpp.source(), llama_cpp.programs()
    work = [(run_on_a_card, ("qwen35moe",)), *((load_on_a_card, (name,)) for name in MODELS)]
    ran, *loaded = results = jobs.run(work, card)
    faults = [result["traceback"] for result in results if "failed" in result]
    assert not faults, "\n".join(faults)
    print(f"qwen35moe on {card}: {ran['nats']}")
    assert ran["nats"].is_right()
    # llama.cpp never quantizes this one.
    plain = [key for result in loaded for key in result["plain"]]
    assert plain == ["model.per_layer_model_projection.weight"]
