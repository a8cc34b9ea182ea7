"""`smoke.sh --deep` passes sound servers, and each fault fails its own check and no other."""

import json
import re
import time
from types import SimpleNamespace
from xml.etree import ElementTree

import httpx2
import pytest

from anycard.serve.smoke.__main__ import main
from anycard.serve.smoke.deep import chat, suite
from support.chat_server import KEY, LINES, PERSON, ChatServer
from support.http import local_server

ALL = [check.__name__ for check in suite.CHECKS]
WHOLE, STREAMED, RESULT, SCHEMA, STREAMED_SCHEMA, TURNS, CACHED_CALLS, LONG = ALL
TOOLS = [WHOLE, STREAMED, RESULT, CACHED_CALLS]
CACHE = [TURNS, CACHED_CALLS]
CALL_AS_TEXT = '{"name": "book_hotel", "arguments": {"city": "Rio de Janeiro", "nights": 12}}'


@pytest.fixture
def deep(monkeypatch, capsys):
    monkeypatch.setenv("VLLM_API_KEY", KEY)

    def run(server, *options, checks=ALL):
        with local_server(server.handler()) as url:
            status = main([url, "--deep", "-k", " or ".join(checks), *map(str, options)])
        out, err = capsys.readouterr()
        assert KEY[:8] not in out + err
        named = {
            outcome.lower(): re.findall(rf"::(\w+) {outcome}", out)
            for outcome in ("PASSED", "FAILED", "SKIPPED")
        }
        why = dict(re.findall(r"^[A-Z]+ (\w+): (.*)", out, re.MULTILINE))
        return SimpleNamespace(status=status, why=why, progress=err, **named)

    return run


def when(condition, **changes):
    """A server that changes the replies that meet `condition`."""

    def spoil(turn):
        if condition(turn):
            vars(turn).update(changes)

    return {"spoil": spoil}


def whole_call(turn):
    return turn.calls and not turn.streams


def streamed_call(turn):
    return turn.calls and turn.streams


def call(call_id="call-1", name="book_hotel", arguments='{"city": "Rio de Janeiro", "nights": 12}'):
    return {"id": call_id, "function": {"name": name, "arguments": arguments}}


def as_text(content):
    return {"calls": [], "content": content, "finish_reason": "stop"}


def in_stream(old, new):
    """A server that changes the JSON of a streamed call's deltas."""
    return {"spoil_stream": lambda deltas: json.loads(re.sub(old, new, json.dumps(deltas)))}


def person(content, **changes):
    text = content if isinstance(content, str) else json.dumps(content)
    return when(lambda turn: "first_name" in turn.content, content=text, **changes)


def order(lines):
    text = json.dumps({"order_lines": lines})
    return when(lambda turn: "order_lines" in turn.content, content=text)


def cached_turn(turn):
    return turn.cached > 300 and len(turn.asked["messages"]) > 3


def cached_answer(turn):
    return cached_turn(turn) and not turn.calls


def cached_call(turn):
    return cached_turn(turn) and turn.calls


def is_long(turn):
    return turn.prompt_tokens > 3000


def without_results(words):
    return words[: words.index("<tool>")] if '"room_number":' in words[-2:] else words


def without_a_middle_turn(words):
    return [word for word in words if word != "863."]


FAULTS = [
    (WHOLE, "markup", when(whole_call, **as_text(f"<tool_call>{CALL_AS_TEXT}</tool_call>"))),
    (WHOLE, "left in the text", when(whole_call, **as_text(CALL_AS_TEXT))),
    (WHOLE, "left in the text", when(whole_call, **as_text("[book_hotel(nights=12)]"))),
    (WHOLE, "markup", when(whole_call, content="</tool_call>")),
    (WHOLE, "is lost", when(whole_call, **as_text(""))),
    (WHOLE, "is lost", when(whole_call, **as_text(""), reasoning=CALL_AS_TEXT)),
    (WHOLE, "one is required", when(whole_call, **as_text("I have booked it."))),
    (STREAMED, "one is required", when(streamed_call, **as_text("I have booked it."))),
    (WHOLE, "garbled", when(whole_call, **as_text("!" * 50))),
    (WHOLE, "JSON object", when(whole_call, calls=[call(arguments="{'city': 'Rio'}")])),
    (WHOLE, "JSON object", when(whole_call, calls=[call(arguments={"city": "Rio"})])),
    (WHOLE, "are not 'Rio", when(whole_call, calls=[call(arguments="{}")])),
    (WHOLE, "only tool", when(whole_call, calls=[call(name="functions.book_hotel")])),
    (WHOLE, "no id", when(whole_call, calls=[call(call_id=None)])),
    (WHOLE, "no id", when(whole_call, calls=[call(), call()])),
    (WHOLE, "finish_reason is 'stop'", when(whole_call, finish_reason="stop")),
    (STREAMED, "markup", when(streamed_call, **as_text(f"[TOOL_CALLS][{CALL_AS_TEXT}]"))),
    (STREAMED, "is lost", {"spoil_stream": lambda deltas: []}),
    (STREAMED, "JSON object", {"spoil_stream": lambda deltas: deltas[:-1]}),
    (STREAMED, "JSON object", {"spoil_stream": lambda deltas: deltas + deltas[2:]}),
    (STREAMED, "are not 'Rio", {"spoil_stream": lambda deltas: deltas[:7] + deltas[8:]}),
    (STREAMED, "only tool", in_stream('{"arguments"', '{"name": "book_hotel", "arguments"')),
    (STREAMED, "no index", in_stream('"index": 0, ', "")),
    (STREAMED, "no id", in_stream('"call-1"', "null")),
    (STREAMED, "finish_reason is None", when(streamed_call, finish_reason=None)),
    (RESULT, "lacks '582'", {"reads": without_results}),
    (RESULT, "empty", when(lambda turn: "room" in turn.content, content="", calls=[call()])),
    (RESULT, "gave 500", when(lambda turn: "room" in turn.content, status=500)),
    (SCHEMA, "not JSON alone", person("Anna is 34.")),
    (SCHEMA, "not JSON alone", person(f"```json\n{json.dumps(PERSON)}\n```")),
    (SCHEMA, "not JSON alone", person("{" + json.dumps(PERSON))),
    (SCHEMA, "exactly the keys", person({"name": "Anna", "age": 34})),
    (SCHEMA, "exactly the keys", person(PERSON | {"pet": "cat"})),
    (SCHEMA, "age_in_years is not of type", person(PERSON | {"age_in_years": "34"})),
    (SCHEMA, "age_in_years is not of type", person(PERSON | {"age_in_years": True})),
    (SCHEMA, "not one of", person(PERSON | {"record_kind": "person"})),
    (SCHEMA, "valid, but lacks", person(PERSON | {"first_name": "!!"})),
    (SCHEMA, "disable_any_whitespace", person("{" + "\n" * 90, finish_reason="length")),
    (SCHEMA, "gave 500", person("structured output is not supported", status=500)),
    (STREAMED_SCHEMA, "number of items", order(LINES * 2)),
    (STREAMED_SCHEMA, "an item of order_lines", order(["apple", "pear"])),
    (TURNS, "cached prefix is corrupt", when(cached_answer, content="It is 471.")),
    (TURNS, "cached prefix is corrupt", when(cached_answer, content="Marigold" + " the" * 30)),
    (TURNS, "cached prefix is corrupt", when(cached_answer, content="")),
    (
        TURNS,
        "in turn 4",
        when(lambda turn: turn.cached > 300 and "863" in turn.content, content="417"),
    ),
    (TURNS, "without the cache too", {"reads": without_a_middle_turn}),
    (CACHED_CALLS, "prefix is corrupt", when(cached_call, **as_text("<tool_call><tool_call>"))),
    (CACHED_CALLS, "prefix is corrupt", when(cached_call, calls=[call()])),
    (CACHED_CALLS, "prefix is corrupt", when(cached_call, **as_text("The hotel is a hotel."))),
    (LONG, "read 2,048 tokens", {"reads": lambda words: words[-2048:]}),
    (LONG, "read 2,048 tokens", {"reads": lambda words: words[:2048]}),
    (
        LONG,
        "at the start",
        {"reads": lambda words: words[-2048:], "tells": ("context", "tokenize")},
    ),
    (LONG, "lacks '739'", when(is_long, content="The code is 793.")),
    (LONG, "garbled", when(is_long, content="739" + "!" * 90, finish_reason="length")),
    (LONG, "garbled", when(is_long, content="", reasoning="!" * 90, finish_reason="length")),
    (LONG, "got 400", when(is_long, status=400, content="over the maximum context length")),
    (LONG, "lacks '739'", when(is_long, content="The code is 7399.")),
    (LONG, "got 413", when(is_long, status=413)),
    (LONG, "out of memory", when(is_long, status=0)),
    (LONG, "even for a fact in a short", when(lambda turn: "739" in turn.content, content="No.")),
    (LONG, "***", when(is_long, content=f"{'It is not known to me. ' * 2}{'':<100}: {KEY}")),
]


@pytest.mark.parametrize(("check", "said", "fault"), FAULTS)
def test_a_fault_fails_its_own_check_and_no_other(deep, check, said, fault):
    done = deep(ChatServer(**fault))
    assert (done.status, done.failed) == (1, [check]), done.why
    assert said in done.why[check]


@pytest.mark.parametrize(
    "sound",
    [
        {},
        {"context": 1024},
        {"tells": ("context", "usage", "details")},
        {"tells": ("context", "tokenize", "metrics")},
        {"tells": ("context", "usage", "tokenize", "metrics"), "uncounted": 60},
        {"thinks": 700},
        {"thinks": 700, "parses_thoughts": False},
        {"thinks": 700, "tells": ("context", "tokenize", "metrics")},
        {"block": 1600, "context": 8192},
        when(streamed_call, content="I will book it."),
        when(
            streamed_call, calls=[call(arguments='{"nights":"12","city":"Rio de Janeiro, Brazil"}')]
        ),
    ],
)
def test_a_sound_server_passes(deep, sound):
    done = deep(ChatServer(**sound))
    assert (done.status, done.passed) == (0, ALL), done.why
    assert all("tokens from the cache" in done.why[check] for check in CACHE)
    assert "and one at the start" in done.why[LONG]


@pytest.mark.parametrize(
    ("server", "skipped", "said"),
    [
        ({"refuses": ("tools",)}, TOOLS, "--enable-auto-tool-choice and --tool-call-parser"),
        ({"refuses": ("messages",)}, ALL, "--chat-template"),
        ({"refuses": ("response_format",)}, [SCHEMA, STREAMED_SCHEMA], "--structured-outputs"),
        ({"context": 512}, ALL, "--max-model-len"),
        ({"caches": False}, CACHE, "--enable-prefix-caching"),
        ({"hits": False, "tells": ("context", "usage", "details")}, CACHE, "was not cached"),
        ({"block": 4000}, CACHE, "too short for this model's cache blocks"),
        ({"tells": ("usage", "metrics")}, [LONG], "--max-context"),
        ({"tells": ("context",)}, [*CACHE, LONG], "/tokenize"),
        ({"thinks": 5000}, ALL, "still thinking"),
        (
            when(lambda t: t.calls and "tool_choice" not in t.asked, **as_text("I cannot.")),
            [WHOLE, STREAMED, CACHED_CALLS],
            "no tool call",
        ),
        (
            {"refuses": ("tool_choice",), **when(lambda t: t.calls, **as_text("I cannot."))},
            [WHOLE, STREAMED, CACHED_CALLS],
            "no tool call",
        ),
    ],
)
def test_what_cannot_be_proved_is_skipped_with_the_reason(deep, server, skipped, said):
    done = deep(ChatServer(**server))
    assert (done.status, done.skipped) == (0, skipped), done.why
    assert all(said in done.why[check] for check in skipped), done.why


@pytest.mark.parametrize(
    ("stream", "said"),
    [
        ('data: {"choices": []}\n\n', "does not end with"),
        ('data: {"error": {"message": "no grammar"}}\n\ndata: [DONE]\n\n', "no grammar"),
    ],
)
def test_a_stream_that_breaks_off_fails(deep, stream, said):
    server = ChatServer()
    server.stream = lambda _: stream
    done = deep(server)
    assert done.failed == [STREAMED, STREAMED_SCHEMA]
    assert said in done.why[STREAMED]


def test_an_embedder_is_skipped(deep):
    server = ChatServer()
    server.post = lambda path, _: (200, {}) if path == "/v1/embeddings" else (404, "Not Found")
    done = deep(server)
    assert done.skipped == ALL
    assert set(done.why.values()) == {
        "the server does embeddings, and this check needs a chat model"
    }


def test_expected_tools_fail_where_they_would_be_skipped(deep):
    assert deep(ChatServer(refuses=("tools",)), "--expect=tools").failed == TOOLS


def test_a_server_that_refuses_the_key_fails(deep):
    server = ChatServer()
    server.get = lambda _: (401, "")
    done = deep(server)
    assert (done.status, "VLLM_API_KEY" in done.why[WHOLE]) == (1, True)


def test_a_cache_that_is_on_and_never_used_fails(deep):
    done = deep(ChatServer(hits=False))
    assert done.failed == CACHE
    assert "is on and was not used" in done.why[TURNS]


@pytest.mark.parametrize(
    "server", [{"tells": ("context", "usage")}, {"hits": False, "other_traffic": 5000}]
)
def test_it_says_when_caching_cannot_be_told(deep, server):
    done = deep(ChatServer(**server), checks=CACHE)
    assert done.passed == CACHE
    assert all("cannot be told" in done.why[check] for check in CACHE)


def test_a_model_that_forgets_the_start_of_a_whole_prompt_passes_with_a_note(deep):
    done = deep(ChatServer(**when(lambda turn: "Juniper" in turn.content, content="Dobbin.")))
    assert (done.passed, "missed one at the start" in done.why[LONG]) == (ALL, True)


@pytest.mark.parametrize(
    ("server", "options", "filled", "said"),
    [
        ({"context": 2048}, [], 2048, "in a context of 2,048"),
        ({"context": 131072}, [], 131072, "in a context of 131,072"),
        ({"context": 4096}, ["--max-context", 9000], 4096, "in a context of 4,096"),
        ({"context": 131072}, ["--max-context", 3000], 3000, "at 3,000 of the server's 131,072"),
        ({"tells": ("usage",)}, ["--max-context", 3000], 3000, "capped at 3,000"),
    ],
)
def test_the_fact_is_near_the_end_of_a_full_context(deep, server, options, filled, said, tmp_path):
    server = ChatServer(**server)
    done = deep(server, *options, "--junitxml", tmp_path / "report.xml", checks=[LONG])
    turn = server.turns[-2]
    assert 0.98 * filled < turn.prompt_tokens + turn.asked["max_tokens"] <= filled
    prompt = turn.asked["messages"][0]["content"]
    assert 0.9 < prompt.index("739") / len(prompt) < 0.98
    assert f"{turn.prompt_tokens:,} tokens" in done.why[LONG] and said in done.why[LONG]
    assert ElementTree.parse(tmp_path / "report.xml").findtext(".//system-out") == done.why[LONG]


def test_a_long_prompt_gets_a_longer_timeout(deep, monkeypatch):
    timeouts, request = [], httpx2.Client.request

    def recording(*arguments, **options):
        timeouts.append(options.get("timeout"))
        return request(*arguments, **options)

    monkeypatch.setattr(httpx2.Client, "request", recording)
    assert deep(ChatServer(context=65536), checks=[LONG]).passed == [LONG]
    assert timeouts[-1] > 65536 / 10


def test_a_slow_answer_shows_progress(deep, monkeypatch):
    said = []

    def answer_after_progress(turn):
        for _ in range(1000):
            if not said:
                time.sleep(0.01)

    monkeypatch.setattr(chat, "PROGRESS_S", 0.01)
    monkeypatch.setattr(chat, "say", said.append)
    done = deep(ChatServer(spoil=answer_after_progress), checks=[LONG])
    assert "still waiting" in said[0]
    assert re.search(r"sending 3,9\d\d tokens, for a context of 4,096", done.progress)


def test_without_the_flag_no_deep_check_runs(capsys):
    with local_server(ChatServer().handler()) as url:
        assert main([url, "--collect-only"]) == 0
        plain = capsys.readouterr().out.split()
        assert main([url, "--collect-only", "--deep"]) == 0
    assert capsys.readouterr().out.split() == [*plain, *(f"checks.py::{name}" for name in ALL)]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--max-context=2048"], "Add --deep"),
        (["--deep", "--max-context=0"], "out of range"),
        (["--deep", f"--max-context={10**12}"], "out of range"),
    ],
)
def test_a_bad_cap_is_refused(options, said, capsys):
    with local_server(ChatServer().handler()) as url:
        assert main([url, *options]) == 2
    assert said in capsys.readouterr().err
