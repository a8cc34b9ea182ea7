"""The key, the limits, and what a request cannot reach."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
import requests

from anycard_engine.router import app

KEY = "a-key-for-this-test"
METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
CHAT = "/v1/chat/completions"


def test_only_health_is_open_without_the_key(router):
    router.start("a", env={"VLLM_API_KEY": KEY}, origins=["http://page.test"])
    paths = {re.sub(r"\{.*?\}", "a", route.path) for route in app.routes(Mock())}
    assert {CHAT, "/metrics", "/api/tags", "/router/status", "/"} <= paths
    paths |= {"/health", "/health/", "//health", "/anycard/sleep", "/docs"}
    with requests.Session() as session:
        answered = {
            (method, path)
            for path in paths
            for method in METHODS
            for headers in ({}, {"Authorization": "Bearer another", "x-api-key": ""})
            if session.request(method, router.url + path, headers=headers).status_code != 401
        }
    assert answered == {("GET", "/health")} and router.starts() == []
    assert router.get("/v1/models", headers={"x-api-key": KEY}).ok
    assert isinstance(router.get("/api/tags", headers={}).json()["error"], str)


def test_no_secret_reaches_an_engine_or_the_log(router):
    env = {"VLLM_API_KEY": KEY, "HF_TOKEN": "a-token-for-this-test", "VLLM_SERVER_DEV_MODE": "1"}
    router.start("a", env=env)
    assert router.chat("a").ok
    router.get(f"/v1/models/{KEY}?key={KEY}")
    assert "for-this-test" not in (router.folder / "events").read_text() + router.log
    assert "VLLM_SERVER_DEV_MODE" not in router.events("start")[0]["env"]


def test_a_request_cannot_name_a_path_or_the_hub(router):
    outside = router.model("not-offered").profile.model
    router.start("a", "b")
    for name in (
        outside,
        f"file://{outside}",
        "../not-offered",
        "org/name",
        "a\0",
        "x" * 10**6,
        "\ud800",
    ):
        for path in (CHAT, "/api/chat", "/api/show", "/v1/messages"):
            assert router.chat(name, path=path).status_code in (400, 404), (name[:20], path)
    for path in ("/api/pull", "/api/create", "/api/delete"):
        assert router.post(path, {"model": "org/name"}).status_code == 403
    for path in ("/v1/load_lora_adapter", "/collective_rpc", "/invocations", "/sleep"):
        assert router.post(path, {"model": "a"}).status_code == 404
    assert router.starts() == []


def test_a_malformed_request_gets_400_and_loads_nothing(router):
    router.start("a", "b")
    bodies = [b"", b"[1]", b"\xff", b"[" * 100_000, b'{"model": 5}', b'{"model": ["a"]}', b"{}"]
    for path in (CHAT, "/api/chat", "/api/embed", "/v1/audio/transcriptions"):
        assert {router.post(path, data=body).status_code for body in bodies} == {400}, path
    for fields in (
        {"keep_alive": "soon"},
        {"options": {"seed": "x"}},
        {"messages": "hi"},
        {"format": "xml"},
    ):
        reply = router.post("/api/chat", {"model": "a", **fields})
        assert reply.status_code == 400 and next(iter(fields)) in reply.json()["error"]
    assert router.starts() == []


def test_the_servers_limits_hold(router):
    router.start("a", env={"ANYCARD_MAX_REQUEST_MB": "1"})
    assert router.chat("a", "x" * (2 << 20)).status_code == 413
    assert router.chat("a", n=2000).status_code == 400
    assert router.get("/v1/models", headers={f"h{n}": "x" for n in range(300)}).status_code == 400
    assert 'anycard_refused_requests_total{status="413"} 1.0' in router.get("/metrics").text


def test_the_body_of_a_get_is_not_kept(router):
    router.start("a")
    router.get("/v1/models")

    def resident():
        status = Path(f"/proc/{router.process.pid}/status").read_text()
        return int(re.search(r"VmRSS:\s*(\d+)", status)[1]) << 10

    before, sizes = resident(), []

    def body():
        for _ in range(128):
            yield bytes(1 << 20)
        sizes.append(resident())

    assert router.get("/v1/models", data=body()).ok
    assert sizes[0] - before < 64 << 20


def test_with_no_key_only_known_pages_may_call(router):
    router.start("a", origins=["https://chat.test"])

    def from_page(origin):
        return router.post("/api/show", {"model": "a"}, headers={"Origin": origin})

    for origin in ("https://other.test", "null", "http://localhost.other.test", "http://["):
        assert from_page(origin).status_code == 403
    assert from_page("http://localhost:3000").ok and from_page("app://notes").ok
    assert (
        from_page("https://chat.test").headers["access-control-allow-origin"] == "https://chat.test"
    )


@pytest.mark.parametrize("field", ["max_tokens", "max_completion_tokens", "max_output_tokens"])
def test_a_length_beyond_the_context_is_cut_to_fit(router, field):
    router.start("a")
    for asked in (10**6, 5):
        router.chat("a", **{field: asked})
    assert [event["request"][field] for event in router.events(CHAT)] == [1000, 5]


def test_a_model_of_the_wrong_kind_is_refused_in_words(router):
    ranker = router.model("ranker", config={"architectures": ["Qwen3Model"]}, lacks="/classify")
    router.start("a", ranker)

    def refusal(model, path):
        reply = router.chat(model, path=path)
        return reply.status_code, reply.json()["error"]["message"].partition(". ")[0]

    for model, path in [("a", "/v1/embeddings"), ("ranker", CHAT), ("ranker", "/v1/messages")]:
        assert refusal(model, path) == (400, f"{model} does not support {path}")
    assert router.starts() == []
    assert refusal("ranker", "/classify") == (400, "ranker does not support /classify")
    assert router.post("/tokenize", {"model": "ranker"}).ok


def test_an_adapter_answers_however_its_name_is_spelled(router):
    router.start(replace(router.model("base"), adapters=("Pirate", "v_1", "v-1")), "other")
    for name in ("Pirate", "pirate", "Pirate:latest", "BASE"):
        assert router.chat(name).ok and router.chat(name, path="/api/chat").ok
    assert [one["request"]["model"] for one in router.events(CHAT)] == ["Pirate"] * 6 + ["base"] * 2
    assert router.chat("V-1:latest").status_code == 400
    assert router.get("/v1/models/pirate").json()["id"] == "Pirate"
    assert "Pirate" in [one["name"] for one in router.get("/api/tags").json()["models"]]


def test_a_form_reaches_the_model_that_it_names(router):
    router.start("a", "whisper")
    reply = router.post(
        "/v1/audio/transcriptions", data={"model": "Whisper"}, files={"file": ("a.wav", b"RIFF")}
    )
    [event] = router.events("/v1/audio/transcriptions")
    assert reply.ok and event["model"] == "whisper"
    assert re.search(
        r'name="model"\r\n\r\nwhisper\r\n.*a\.wav.*RIFF', event["request"]["form"], re.S
    )


def test_metrics_hold_each_engines_series_under_one_heading(router):
    router.start("a", "b", "c")
    router.chat("a"), router.chat("b")
    page = router.get("/metrics").text
    assert "POST /v1/chat" in router.log and "GET /metrics" not in router.log
    assert page.count("# TYPE vllm:generation_tokens") == 1 and "12345" not in page
    assert re.findall(r'vllm:generation_tokens_total{.*"(\w)"} 3', page) == ["a", "b"]
    assert 'anycard_router_loaded{model_name="c"} 0.0' in page and "anycard_healthy 1.0" in page


def test_the_router_imports_neither_torch_nor_vllm():
    script = (
        "import sys, anycard_engine.router.__main__; print({'torch', 'vllm'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
