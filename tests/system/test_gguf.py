"""Real models, converted and quantized by llama.cpp's own tools, from `anycard up FILE` on."""

import math
import os
import re
import subprocess
from pydoc_data.topics import topics
from types import SimpleNamespace

import huggingface_hub
import pytest
import requests

from anycard import cache
from support import llama_cpp
from support.servers import ANYCARD, free_port, serving, user_env

MODELS = (
    "ibm-granite/granite-4.0-350m",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "HuggingFaceTB/SmolLM3-3B",
)
THOROUGH = os.environ.get("THOROUGH") == "1"
WINDOW, WINDOWS = 512, 8 if THOROUGH else 4
TEXTS = (
    "Hello, world! It's 2027; they've paid $1,234,567.89 (3.5%).",
    "Grüße aus Köln, ça va? Привет, мир. 你好，世界。こんにちは。안녕하세요. مرحبا שלום नमस्ते สวัสดี",  # noqa: RUF001
    "e\u0301 and \u00e9, \U0001f999 \U0001f468\u200d\U0001f469\u200d\U0001f467, \u00a0\u2009 and \ufb01",
    'def f(x):\n\tif x >= 0x1F:\r\n        return {"a": [1, 22, 333, 4444]}  # Why?\n\n\n   ',
    "<|im_start|>user\nHi<|im_end|>\n<|start_of_role|>user<|end_of_role|>Hi<|end_of_text|>",
    "<think>\n</think> <tool_call>{}</tool_call><|endoftext|> <|im_end| <|",
)


def quantized(model):
    def make(staging):
        folder = huggingface_hub.snapshot_download(
            model, allow_patterns=["*.json", "*.safetensors", "*.jinja", "*.txt"]
        )
        whole = llama_cpp.convert(folder, staging / "whole.gguf", "--outtype", "bf16")
        llama_cpp.quantize(whole, staging / name, "Q4_K_M")
        whole.unlink()

    name = f"{model.partition('/')[2]}-Q4_K_M.gguf"
    return (
        cache.ensure(
            cache.entry("test-gguf", model, llama_cpp.source(), llama_cpp.programs()), make
        )
        / name
    )


@pytest.fixture(scope="module", params=MODELS if THOROUGH else MODELS[:1])
def up(request, tmp_path_factory):
    file, port, folder = quantized(request.param), free_port(), tmp_path_factory.mktemp("gguf")
    name, env = f"test-{port}", user_env(XDG_STATE_HOME=str(folder))
    command = [ANYCARD, "up", file, "--native", "--name", name, "--port", str(port)]
    try:
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        yield SimpleNamespace(
            file=file, url=f"http://127.0.0.1:{port}", said=done.stderr, folder=folder
        )
    finally:
        subprocess.run([ANYCARD, "down", name], env=env, capture_output=True)


def post(url, **body):
    reply = requests.post(url, json=body, timeout=600)
    assert reply.ok, reply.text
    return reply.json()


def test_it_passes_the_smoke_test(up):
    assert int(re.search(r"(\d+) passed", up.said)[1]) >= 8 and not re.search(
        r"[1-9]\d* failed", up.said
    )


def test_its_tokens_are_llama_cpps(up):
    port = free_port()
    command = [llama_cpp.programs() / "llama-server", "-m", up.file, "-c", "256", "--no-warmup"]
    with serving(
        [*command, "--host", "127.0.0.1", "--port", str(port)], port, up.folder / "llama.log"
    ) as peer:
        for text in (*TEXTS, topics["operator-summary"]):
            theirs = post(f"{peer}/tokenize", content=text, add_special=True, parse_special=True)[
                "tokens"
            ]
            assert post(f"{up.url}/tokenize", prompt=text)["tokens"] == theirs, text
            assert post(f"{up.url}/detokenize", tokens=theirs)["prompt"] == text


def test_its_perplexity_is_within_1_percent_of_llama_cpps(up):
    """llama.cpp scores the second half of each window. These models put no BOS before a text."""
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())[
        : 6 * WINDOW * WINDOWS
    ]
    (up.folder / "text").write_text(text)
    options = [
        "-f",
        up.folder / "text",
        "--no-escape",
        "-c",
        str(WINDOW),
        "-b",
        str(WINDOW),
        "--chunks",
        str(WINDOWS),
    ]
    command = [
        llama_cpp.programs() / "llama-perplexity",
        "-m",
        up.file,
        "-t",
        str(len(os.sched_getaffinity(0))),
        *options,
    ]
    said = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=True
    ).stdout
    theirs = float(re.search(rb"Final estimate: PPL = ([\d.]+)", said)[1])

    tokens, scores = post(f"{up.url}/tokenize", prompt=text)["tokens"], []
    for first in range(0, WINDOW * WINDOWS, WINDOW):
        asked = {
            "prompt": tokens[first : first + WINDOW],
            "max_tokens": 1,
            "echo": True,
            "logprobs": 0,
        }
        [choice] = post(f"{up.url}/v1/completions", **asked)["choices"]
        scores += choice["logprobs"]["token_logprobs"][WINDOW // 2 + 1 : WINDOW]
    ours = math.exp(-sum(scores) / len(scores))
    print(f"{up.file.name}: {ours:.3f}, and llama.cpp {theirs:.3f}, over {len(scores)} tokens")
    assert ours == pytest.approx(theirs, rel=0.01)
