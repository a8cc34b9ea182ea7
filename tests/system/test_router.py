"""The official clients through `anycard router`, on real models; and the router in the CPU image."""

import json
import math
import os
import re
import subprocess

import anthropic
import httpx2
import ollama
import openai
import pytest
import requests
import yaml

from support.containers import output
from support.servers import ANYCARD, ROOT, engine_socket, free_port, serving, user_env

KEY = "a-key-for-this-test"
GRANITE, SMALL = "ibm-granite/granite-4.0-350m", "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
# No second model that knows tools is small enough for CI.
THOROUGH = bool(os.environ.get("THOROUGH"))
SMOLLM3 = {
    "model": "HuggingFaceTB/SmolLM3-3B",
    "args": {
        "quantization": "sym_int4",
        "default-chat-template-kwargs": {"enable_thinking": False},
    },
}
CHATTING = [GRANITE, "smollm3" if THOROUGH else SMALL]
CALLING = CHATTING if THOROUGH else [GRANITE]

QUESTION = [{"role": "user", "content": "What is the capital of France? Answer briefly."}]
WEATHER = [{"role": "user", "content": "What is the weather in Boston?"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
NAMED = {"name": "get_weather", "description": "Get the current weather in a city."}
TOOLS = [{"type": "function", "function": NAMED | {"parameters": CITY}}]
RESULT = '{"temperature": 17, "unit": "celsius"}'


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    return user_env(VLLM_API_KEY=KEY, XDG_STATE_HOME=str(tmp_path_factory.mktemp("state")))


@pytest.fixture(scope="module")
def url(tmp_path_factory, env):
    folder, port = tmp_path_factory.mktemp("router"), free_port()
    (folder / "smollm3.yaml").write_text(yaml.dump(SMOLLM3))
    second = folder / "smollm3.yaml" if THOROUGH else SMALL
    command = [ANYCARD, "router", GRANITE, second, EMBEDDER, "--native", f"--port={port}"]
    with serving(command, port, folder / "log", env=env) as url:
        yield url


@pytest.mark.parametrize("model", CHATTING)
def test_openais_client_chats_and_streams(url, model):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY)
    asked = {"model": model, "messages": QUESTION, "temperature": 0, "stop": ["\n"]}
    whole = client.chat.completions.create(**asked, max_tokens=10**6)  # It is cut to fit.
    assert "Paris" in whole.choices[0].message.content and whole.model == model
    stream = client.chat.completions.create(**asked, max_tokens=20, stream=True)
    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in stream)
    assert model in [one.id for one in client.models.list()]


@pytest.mark.parametrize("model", CALLING)
def test_openais_client_calls_a_tool(url, model):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY)
    reply = client.chat.completions.create(
        model=model, messages=WEATHER, tools=TOOLS, temperature=0, max_tokens=80
    )
    [call] = reply.choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == (
        "get_weather",
        {"city": "Boston"},
    )


def test_a_model_that_knows_tools_passes_the_deep_smoke_test(url, env):
    """It is in 16 bits. At Q4_K_M this small model repeats `<tool_call>`, in llama.cpp too."""
    context = "4096" if THOROUGH else "1024"
    command = [
        ROOT / "scripts/smoke.sh",
        url,
        "--model",
        GRANITE,
        "--deep",
        "--max-context",
        context,
    ]
    command += ["-k", "whole or streamed or result or cached or context"]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.splitlines()[-1].startswith("8 passed in")
    assert done.stdout.count("tokens from the cache") == 2


@pytest.mark.parametrize("model", CHATTING)
def test_anthropics_client_chats_and_streams(url, model):
    client = anthropic.Anthropic(base_url=url, api_key=KEY)
    asked = {"model": model, "messages": QUESTION, "extra_body": {"temperature": 0}}
    assert "Paris" in client.messages.create(**asked, max_tokens=20).content[-1].text
    with client.messages.stream(**asked, max_tokens=64000, stop_sequences=["\n"]) as stream:
        assert "Paris" in "".join(stream.text_stream)
    assert model in [one.id for one in client.models.list()]


@pytest.mark.parametrize("model", CALLING)
def test_anthropics_client_calls_a_tool(url, model):
    client = anthropic.Anthropic(base_url=url, api_key=KEY)
    asked = {"messages": WEATHER, "max_tokens": 80, "extra_body": {"temperature": 0}}
    with client.messages.stream(
        model=model, tools=[NAMED | {"input_schema": CITY}], **asked
    ) as stream:
        [call] = [one for one in stream.get_final_message().content if one.type == "tool_use"]
    assert (call.name, call.input) == ("get_weather", {"city": "Boston"})


@pytest.fixture
def ollamas(url):
    return ollama.Client(url, headers={"Authorization": f"Bearer {KEY}"})


@pytest.mark.parametrize("model", CHATTING)
def test_ollamas_client_chats_streams_and_generates(ollamas, model):
    options = {"temperature": 0, "num_predict": 20}
    assert "Paris" in ollamas.chat(model, QUESTION, options=options).message.content
    *parts, last = ollamas.chat(model, QUESTION, options=options, stream=True)
    assert "Paris" in "".join(part.message.content for part in parts) and last.eval_count > 0
    raw = ollamas.generate(
        model, "The capital of France is", raw=True, options=options, logprobs=True
    )
    assert "Paris" in raw.response and len(raw.logprobs) == raw.eval_count
    assert model in {one.model for one in ollamas.list().models} & {
        one.model for one in ollamas.ps().models
    }
    assert ("tools" in ollamas.show(model).capabilities) == (model in CALLING)


@pytest.mark.parametrize("model", CALLING)
def test_ollamas_client_calls_a_tool_and_uses_its_result(ollamas, model):
    options = {"temperature": 0, "num_predict": 80}
    whole = ollamas.chat(model, WEATHER, tools=TOOLS, options=options).message
    stream = ollamas.chat(model, WEATHER, tools=TOOLS, options=options, stream=True)
    streamed = [call for part in stream for call in part.message.tool_calls or ()]
    for [call] in (whole.tool_calls, streamed):
        assert (call.function.name, call.function.arguments) == ("get_weather", {"city": "Boston"})
    if model != GRANITE:
        return  # SmolLM3's template leaves earlier calls out, so it would call the tool again.
    result = {"role": "tool", "tool_name": "get_weather", "content": RESULT}
    after = ollamas.chat(model, [*WEATHER, whole, result], tools=TOOLS, options=options)
    assert "17" in after.message.content


def test_ollamas_client_embeds_a_text_of_any_length(ollamas):
    texts = ["A cat sleeps.", "A kitten is napping.", "Interest rates rose. " * 500]
    cat, kitten, rates = ollamas.embed("all-minilm-l6-v2", texts, keep_alive=0).embeddings
    assert math.dist(cat, kitten) < 1 < math.dist(cat, rates)


def test_each_client_raises_its_own_error_for_an_unknown_model(url, ollamas):
    with pytest.raises(openai.NotFoundError, match="not found"):
        openai.OpenAI(base_url=f"{url}/v1", api_key=KEY).completions.create(model="x/y", prompt="a")
    with pytest.raises(anthropic.NotFoundError, match="not found"):
        anthropic.Anthropic(base_url=url, api_key=KEY).messages.create(
            model="x/y", messages=QUESTION, max_tokens=1
        )
    with pytest.raises(ollama.ResponseError, match="not found"):
        ollamas.chat("x/y", QUESTION)


def test_an_engine_sleeps_and_wakes_through_its_private_socket_alone(url, ollamas):
    """A CPU's worker keeps its weights where they are, but vLLM pauses and resumes all the same."""
    ollamas.generate(GRANITE)
    status = requests.get(f"{url}/router/status", headers={"x-api-key": KEY}, timeout=60).json()
    socket = engine_socket(next(one["pid"] for one in status["models"] if one["name"] == GRANITE))
    with httpx2.Client(
        transport=httpx2.HTTPTransport(uds=socket), base_url="http://e", timeout=60
    ) as engine:
        assert {engine.post(path).status_code for path in ("/sleep", "/collective_rpc")} == {404}
        assert engine.post("/anycard/sleep").is_success
        assert re.search(r'sleep_state="awake"} 0', engine.get("/metrics").text)
        assert engine.post("/anycard/wake").is_success
    assert "Paris" in ollamas.chat(GRANITE, QUESTION, options={"temperature": 0}).message.content


def test_it_stays_up_in_a_container_until_down(image, env):
    port = free_port()
    start = [ANYCARD, "router", SMALL, "--target=cpu", f"--port={port}", "--detach"]
    said = output(*start, env=env)
    name = said.split("`anycard down ")[1].split("`")[0]
    try:
        assert f":{port}" in output(*start, env=env)  # The same call again starts nothing.
        body = {"model": SMALL, "messages": QUESTION, "max_tokens": 20, "temperature": 0}
        reply = requests.post(
            f"http://127.0.0.1:{port}/v1/chat/completions",
            json=body,
            headers={"x-api-key": KEY},
            timeout=600,
        )
        assert "Paris" in reply.text
        assert f"loaded {SMALL}" in output(ANYCARD, "logs", name, env=env)
    finally:
        subprocess.run([ANYCARD, "down", name], env=env, check=True)
    assert not output(
        "docker", "ps", "-aq", f"--filter=label=com.docker.compose.project=anycard-{name}"
    )
