"""Tiny random models of each GGUF architecture, converted and scored by llama.cpp.

These run in a job's fork, where the converter finds torch and transformers imported already.
"""

import json
import runpy
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from support import gguf_files, llama_cpp

VOCABULARY = 320
START_TIMEOUT_S = 120
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
TINY = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": None,
}
# The scalings are set so that they change the positions of a short prompt.
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "beta_fast": 32.0, "beta_slow": 1.0}
YARN |= {"original_max_position_embeddings": 32}
SCALED = {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
QWEN3_5 = {
    "head_dim": 256,
    "layer_types": [LINEAR, FULL],
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25},
}
GEMMA4 = {
    "head_dim": 64,
    "global_head_dim": 128,
    "layer_types": [SLIDING, FULL],
    "sliding_window": 16,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 10.0,
    "tie_word_embeddings": True,
}


@dataclass(frozen=True)
class Model:
    model_type: str
    settings: dict
    quant: str = "Q4_K_M"


MODELS = {
    "llama": Model("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    "llama with biases": Model(
        "llama",
        {"rope_parameters": SCALED, "attention_bias": True, "mlp_bias": True, "head_dim": 128},
        "Q5_0",
    ),
    "mixtral": Model("mixtral", {"num_local_experts": 4, "sliding_window": None}, "Q4_1"),
    "mistral3": Model(
        "ministral3",
        {
            "head_dim": 64,
            "rope_parameters": YARN
            | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 1.0},
        },
        "Q5_K_M",
    ),
    "qwen2": Model("qwen2", {"rope_parameters": YARN}, "Q4_0"),
    "qwen3": Model("qwen3", {"head_dim": 128}, "IQ4_XS"),
    "qwen3moe": Model("qwen3_moe", EXPERTS | {"head_dim": 64, "norm_topk_prob": True}, "Q3_K_M"),
    "qwen35": Model("qwen3_5_text", QWEN3_5),
    "qwen35moe": Model(
        "qwen3_5_moe_text", QWEN3_5 | EXPERTS | {"shared_expert_intermediate_size": 512}, "Q6_K"
    ),
    "gemma3": Model(
        "gemma3_text",
        {
            "num_hidden_layers": 6,
            "head_dim": 64,
            "query_pre_attn_scalar": 64,
            "sliding_window": 16,
            "rope_parameters": {FULL: SCALED, SLIDING: {"rope_type": "default", "rope_theta": 1e4}},
            "tie_word_embeddings": True,
        },
    ),
    "gemma4 with keys as values": Model(
        "gemma4_text", GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    ),
    "gemma4 with layer inputs and shared keys": Model(
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2, "num_kv_shared_layers": 2}
        | {"hidden_size_per_layer_input": 64, "vocab_size_per_layer_input": VOCABULARY}
        | {"use_double_wide_mlp": True},
    ),
    "gemma4 with experts": Model(
        "gemma4_text",
        GEMMA4
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
        | {"moe_intermediate_size": 96},
    ),
    "gpt-oss": Model(
        "gpt_oss",
        {"head_dim": 64, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 16}
        # llama.cpp always truncates YaRN's range, and a file that does not say so means otherwise.
        | {"intermediate_size": 352, "rope_parameters": YARN | {"truncate": True}},
        "MXFP4_MOE",
    ),
    "granite": Model(
        "granite",
        {"attention_multiplier": 0.0625, "embedding_multiplier": 3.0, "residual_multiplier": 0.5}
        | {"logits_scaling": 0.75, "tie_word_embeddings": True},
        "Q8_0",
    ),
    "smollm3": Model("smollm3", {"num_hidden_layers": 4, "tie_word_embeddings": True}, "IQ4_NL"),
}


def original(folder, name):
    """Saves the transformers model, with every weight exact in bfloat16, and returns it."""
    torch.manual_seed(0)
    settings = TINY | MODELS[name].settings
    if name == "qwen35moe":  # As in its releases.
        del settings["intermediate_size"]
    config = transformers.AutoConfig.for_model(MODELS[name].model_type, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for key, tensor in model.state_dict().items():
        tensor.copy_(_random(key, tensor, config).bfloat16())
    model.save_pretrained(folder)
    if "qwen3_5" in config.model_type:
        _add_draft_layer(folder / "model.safetensors")
    # Qwen's tokenizer classes add tokens of their own, which need rows too.
    _write_tokenizer(folder, spare_rows=8 if name.startswith("qwen") else 0)
    return model


def _random(key, usual, config):
    """Large enough for a misplaced row, norm or bias to change the answer."""
    noise = torch.randn(usual.shape)
    if key.endswith("A_log"):
        return noise - 2
    if key.endswith(("bias", "sinks")):
        return noise / 2
    if key.endswith(("q_norm.weight", "k_norm.weight")) and config.model_type == "gemma4_text":
        return 0.35 + noise / 16  # Gemma 4 does not scale its attention down.
    if usual.dim() == 1:
        return usual + noise / 4
    is_transposed = config.model_type == "gpt_oss" and usual.dim() == 3
    gain = 1.25 if key.endswith(("lm_head.weight", "embed_tokens.weight", "gate.weight")) else 1
    return gain * noise * usual.shape[1 if is_transposed else -1] ** -0.5


def _add_draft_layer(file):
    """Qwen3.5's releases have a layer that predicts a further token, which transformers drops."""
    tensors = load_file(file)
    last = {key: one for key, one in tensors.items() if ".layers.1." in key}
    tensors |= {
        f"mtp.layers.0.{key.partition('.layers.1.')[2]}": one.clone() for key, one in last.items()
    }
    hidden = TINY["hidden_size"]
    tensors["mtp.fc.weight"] = torch.randn(hidden, 2 * hidden)
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        tensors[f"mtp.{norm}.weight"] = torch.randn(hidden)
    save_file(tensors, file)


def _write_tokenizer(folder, spare_rows):
    import tokenizers

    tokens = gguf_files.vocabulary_keys(VOCABULARY - spare_rows)["tokenizer.ggml.tokens"]
    bpe = tokenizers.models.BPE({token: at for at, token in enumerate(tokens)}, [("t", "h")])
    inner = tokenizers.Tokenizer(bpe)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=gguf_files.TEMPLATE
    ).save_pretrained(folder)


def convert(folder, out, *options, merges=True):
    """Without `merges`, Qwen3.5's matrices stay apart, as earlier converters left them."""
    source = llama_cpp.source()
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    from conversion import base, gemma, qwen

    # The converter knows only published vocabularies, by their hashes.
    base.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    gemma.Gemma4Model.set_vocab = gemma.Gemma3Model.set_vocab
    if not merges:
        qwen.Qwen3_5TextModel._SHARED_INPUT_MERGES = ()
    sys.argv = ["convert", str(folder), "--outfile", str(out), "--outtype", "f32", *options]
    runpy.run_path(str(source / "convert_hf_to_gguf.py"), run_name="__main__")
    return out


def settled(file):
    """The folder that the engine makes for `file`."""
    from vllm.engine.arg_utils import EngineArgs

    from anycard_engine.checkpoint import preflight

    args = EngineArgs(model=str(file))
    preflight.settle(args)
    return Path(args.model)


@contextmanager
def scorer(file):
    """A function from tokens to llama.cpp's log-probability of each one after the first.

    llama.cpp gets the file in F32, since it would round its activations to 8 bits otherwise.
    """
    plain = llama_cpp.quantize(file, file.with_suffix(".plain"), "F32", "--allow-requantize")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, log = f"http://127.0.0.1:{port}", file.with_suffix(".log")
    command = [llama_cpp.programs() / "llama-server", "--model", plain, "--host", "127.0.0.1"]
    command += f"--port {port} -c 256 -t 1 -np 1 -ngl 0 -fa off --no-warmup --swa-full".split()
    with log.open("w") as output:
        server = subprocess.Popen(command, stdout=output, stderr=output)
    try:
        assert _answers(server, url), log.read_text(errors="replace")[-3000:]
        yield lambda tokens: [_next(url, tokens[:at], tokens[at]) for at in range(1, len(tokens))]
    finally:
        server.kill()
        server.wait()


def _answers(server, url):
    deadline = time.monotonic() + START_TIMEOUT_S
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), urllib.request.urlopen(f"{url}/health"):
            return True
        time.sleep(0.05)
    return False


def _next(url, tokens, wanted):
    """The probabilities are from before the bias, which makes it say a whole character."""
    body = {"prompt": tokens, "n_predict": 1, "n_probs": VOCABULARY, "logit_bias": [[70, 100]]}
    with urllib.request.urlopen(f"{url}/completion", json.dumps(body).encode()) as reply:
        [step] = json.loads(reply.read().decode(errors="replace"))["completion_probabilities"]
    return next(one["logprob"] for one in step["top_logprobs"] if one["id"] == wanted)
