"""Ollama's API, as it reaches an engine and comes back."""

import json
from pathlib import Path

import pytest

CHAT = "/v1/chat/completions"
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]


def chunks(reply):
    assert reply.headers["content-type"] == "application/x-ndjson"
    return [json.loads(line) for line in reply.text.splitlines()]


def call(index, **function):
    return {"tool_calls": [{"index": index, "function": function}]}


def test_chat_streams_by_default_and_ends_with_its_figures(router):
    router.start("a")
    deltas = [{"reasoning": "Hm"}, {"content": "Hel"}, {"content": "lo"}]
    *parts, last = chunks(router.chat("a:latest", json.dumps(deltas), "/api/chat"))
    assert [(p["message"].get("thinking"), p["message"]["content"], p["done"]) for p in parts] == [
        ("Hm", "", False),
        (None, "Hel", False),
        (None, "lo", False),
    ]
    assert (last["model"], last["done"], last["done_reason"]) == ("a:latest", True, "stop")
    assert (last["prompt_eval_count"], last["eval_count"]) == (7, 3)
    assert last["total_duration"] > last["load_duration"] > 0 < last["eval_duration"]
    whole = router.chat("a", json.dumps(deltas), "/api/chat", stream=False).json()
    assert whole["message"] == {"role": "assistant", "content": "Hello", "thinking": "Hm"}


def test_a_tool_call_in_pieces_arrives_whole(router):
    router.start("a")
    deltas = [
        call(0, name="weather"),
        call(0, arguments='{"city": "Pa'),
        call(1, name="time"),
        call(0, arguments='ris"}'),
    ]
    first, last = chunks(router.chat("a", json.dumps(deltas), "/api/chat", tools=TOOLS))
    assert [one["function"] for one in first["message"]["tool_calls"]] == [
        {"index": 0, "name": "weather", "arguments": {"city": "Paris"}},
        {"index": 1, "name": "time", "arguments": {}},
    ]
    assert last["done"]
    broken = json.dumps([call(0, name="weather", arguments="{oh")])
    assert "no JSON object" in router.chat("a", broken, "/api/chat", tools=TOOLS).json()["error"]


def test_results_are_paired_with_their_calls_by_name_or_by_order(router):
    router.start("a")
    calls = [{"function": {"name": name, "arguments": {"n": 1}}} for name in ("x", "y", "z")]
    messages = [
        {"role": "user", "content": "Look", "images": ["QUJD"]},
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool", "tool_name": "y", "content": "1"},
        {"role": "tool", "content": "2"},
        {"role": "tool", "content": "3"},
    ]
    router.post("/api/chat", {"model": "a", "messages": messages})
    user, assistant, *results = router.events(CHAT)[0]["request"]["messages"]
    names = {one["id"]: one["function"]["name"] for one in assistant["tool_calls"]}
    assert [names[result["tool_call_id"]] for result in results] == ["y", "x", "z"]
    assert assistant["tool_calls"][0]["function"]["arguments"] == '{"n": 1}'
    assert user["content"][0]["image_url"]["url"].endswith(";base64,QUJD")


@pytest.mark.parametrize(
    ("fields", "sent"),
    [
        (
            {"options": {"num_predict": 10**6, "temperature": 0, "repeat_penalty": 1.1, "seed": 0}},
            {"max_tokens": 1000, "temperature": 0, "repetition_penalty": 1.1, "seed": 0},
        ),
        ({"options": {"num_predict": -1, "seed": -1, "num_ctx": 2048}, "format": ""}, {}),
        ({"options": {"top_p": 0, "top_k": 40}}, {"top_k": 1}),
        (
            {
                "messages": [
                    {"role": "user", "content": "Hi"},
                    {"role": "assistant", "content": "O"},
                ]
            },
            {"continue_final_message": True, "add_generation_prompt": False},
        ),
        ({"format": "json"}, {"response_format": {"type": "json_object"}}),
        ({"think": "high"}, {"reasoning_effort": "high"}),
        ({"think": False}, {"chat_template_kwargs": {"enable_thinking": False, "thinking": False}}),
    ],
)
def test_options_reach_the_engine_under_its_names(router, fields, sent):
    router.start("a")
    router.chat("a", path="/api/chat", **fields)
    request = router.events(CHAT)[0]["request"]
    usual = {"model", "messages", "stream", "stream_options"}
    assert {n: v for n, v in request.items() if n not in usual} == {"max_tokens": None} | sent


def test_generate_uses_the_template_unless_it_is_raw(router):
    router.start("a")
    body = {"model": "a", "prompt": "hi", "system": "Be brief", "stream": False}
    for raw in (False, True):
        assert router.post("/api/generate", body | {"raw": raw}).json()["response"] == "Hello"
    assert [one["role"] for one in router.events(CHAT)[0]["request"]["messages"]] == [
        "system",
        "user",
    ]
    assert router.events("/v1/completions")[0]["request"]["prompt"] == "hi"
    assert "`suffix`" in router.post("/api/generate", body | {"suffix": "}"}).json()["error"]
    refused = router.post("/api/generate", body | {"prompt": "refuse"})
    assert (refused.status_code, refused.json()) == (400, {"error": "That is too long."})


def test_an_empty_request_loads_or_unloads(router):
    router.start("a", "b")
    loaded = router.post("/api/generate", {"model": "a", "keep_alive": "1h30m"})
    assert (
        loaded.json()["done_reason"] == "load" and 5000 < router.status("a")["unloads_in_s"] <= 5400
    )
    [running] = router.get("/api/ps").json()["models"]
    assert (running["name"], running["context_length"], running["size_vram"]) == ("a", 1000, 0)
    unloaded = router.post("/api/chat", {"model": "a", "keep_alive": 0})
    assert unloaded.json()["done_reason"] == "unload" and router.living() == []


def test_models_are_described_without_a_load(router):
    router.start("a", router.model("embedder", config={"architectures": ["Qwen3Model"]}))
    assert [one["model"] for one in router.get("/api/tags").json()["models"]] == ["a", "embedder"]
    shown = router.post("/api/show", {"name": "a"}).json()
    assert shown["capabilities"] == ["completion", "tools", "thinking"]
    assert shown["model_info"]["qwen3.context_length"] == 8192
    assert router.post("/api/show", {"model": "embedder"}).json()["capabilities"] == ["embedding"]
    assert "does not support chat" in router.chat("embedder", path="/api/chat").json()["error"]
    assert router.post("/api/embed", {"model": "a", "input": "x"}).status_code == 400
    assert router.starts() == []

    body = {"model": "embedder", "input": ["x", "y"], "dimensions": 2}
    assert router.post("/api/embed", body).json()["embeddings"] == [[0.6, 0.8]] * 2
    assert len(router.post("/api/embeddings", body | {"prompt": "x"}).json()["embedding"]) == 2
    assert router.post("/api/embed", body | {"dimensions": -1}).status_code == 400


def test_a_model_with_mistrals_tokenizer_chats_with_no_template(router):
    models = [router.model("base"), router.model("mistral")]
    for model in models:
        for file in Path(model.profile.model).glob("*"):
            if file.name in ("chat_template.jinja", "tokenizer_config.json"):
                file.unlink()
    Path(models[1].profile.model, "tekken.json").write_text("{}")
    router.start(*models)
    assert "does not support chat" in router.chat("base", path="/api/chat").json()["error"]
    assert router.chat("mistral", path="/api/chat").ok
