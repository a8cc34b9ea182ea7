"""`anycard bench`, against a stand-in for a server."""

import json
import socket
import time
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from anycard import cli
from anycard.bench import bandwidth, ceiling, load, placement, report, traffic
from anycard.bench.client import Arrival, Client, Reply
from anycard.errors import AnycardError
from anycard.hardware import catalog, detect
from support import hollow, models
from support.http import local_server

KEY = "s3cret-key"
SHORT = ("--concurrency=1,3", "--waves=2", "--prompt-tokens=20", "--output-tokens=6")
LLAMA = {"model_type": "llama"} | models.sizes(256, 512, 2, 4, 2, 1000)
TABLE, ATTENTION, MLP, NORM = 1000 * 256, 2 * 256 * (256 + 128), 3 * 256 * 512, 256
LLAMA_BYTES = 2 * (TABLE + 2 * (ATTENTION + MLP) + 5 * NORM)


def events(asked, step=1, usage="always"):
    total, prompt = asked["max_tokens"], len(asked["prompt"])
    for count in [*range(1, total, step), total]:
        counted = {"usage": {"prompt_tokens": prompt, "completion_tokens": count}}
        choice = {"text": "a", "finish_reason": "length" if count == total else None}
        yield {"choices": [choice]} | (counted if usage == "always" else {})
    if usage != "never":
        yield {"choices": []} | counted


def stand_in(answer=events, seen=None, metrics=lambda: (404, ""), **listed):
    """`answer` gives a request's events, or a status and a message. `metrics` gives a reply."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.headers["Authorization"] != f"Bearer {KEY}":
                return self.send(401, "")
            if self.path == "/metrics":
                return self.send(*metrics())
            return self.send(200, json.dumps({"data": [{"id": "org/tiny"} | listed]}))

        def do_POST(self):
            asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if seen is not None:
                seen.append(asked)
            if isinstance(result := answer(asked), tuple):
                return self.send(result[0], json.dumps({"error": {"message": result[1]}}))
            return self.send(200, "".join(f"data: {json.dumps(event)}\n\n" for event in result))

        def send(self, status, text):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

    return local_server(Handler)


@pytest.fixture
def bench(tmp_path, monkeypatch, capsys):
    """Runs the command in an empty folder, on a machine with no card."""
    (folder := tmp_path / "here").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr(detect, "cards", list)
    monkeypatch.setattr(bandwidth, "read_gb_per_s", lambda: 50.0)

    def run(url, *options):
        status = cli.main(["bench", url, *options])
        out, err = capsys.readouterr()
        files = {file.name: file.read_text() for file in folder.iterdir()}
        assert KEY not in "".join([out, err, *files.values()])
        return SimpleNamespace(status=status, out=out, err=err, files=files)

    return run


def refusal(done):
    assert (done.status, done.out, done.files) == (2, "", {})
    [line] = [line for line in done.err.splitlines() if "timing" not in line]
    return line


def test_it_prints_a_table_and_saves_figures_and_a_chart(bench, tmp_path):
    with stand_in(root=str(hollow.write(tmp_path / "model", LLAMA))) as url:
        done = bench(f"{url}/v1/", *SHORT)
    found = json.loads(done.files["anycard-bench.json"])
    assert (done.status, found["format"], found["model"]) == (0, 1, "org/tiny")
    assert (found["card"], found["bandwidth_gb_per_s"]) == ("cpu", 50)
    assert found["step_bytes"] == LLAMA_BYTES
    keys = ("concurrency", "requests", "prompt_tokens", "output_tokens")
    assert [[level[key] for key in keys] for level in found["levels"]] == [
        [1, 2, 20, 6],
        [3, 6, 20, 6],
    ]
    alone = found["levels"][0]
    assert alone["bandwidth_share"] == pytest.approx(
        alone["decode_tokens_per_s"] * LLAMA_BYTES / 50e9
    )
    assert f"{alone['output_tokens_per_s']:.1f}" in done.out
    assert "Share of memory bandwidth" in done.files["anycard-bench.svg"]


def counters(drafts, drafted, accepted):
    """As vLLM writes them, for two engines that share the work."""
    lines = ["# HELP vllm:spec_decode_num_drafts_total Number of spec decoding drafts."]
    for name, count in (
        ("drafts", drafts),
        ("draft_tokens", drafted),
        ("accepted_tokens", accepted),
    ):
        for engine in "01":
            labels = f'{{engine="{engine}",model_name="a}} 7"}}'
            lines.append(f"vllm:spec_decode_num_{name}_total{labels} {count / 2:e}")
            lines.append(f"vllm:spec_decode_num_{name}_created{labels} 1.7e+09")
    lines.append('vllm:spec_decode_num_accepted_tokens_per_pos_total{position="0"} 5.0')
    return 200, "\n".join(lines) + "\n"


def test_acceptance_is_that_of_each_levels_own_requests(bench):
    def metrics():
        """A request drafts 20 times 3 tokens, of which 24 pass. Earlier traffic had none pass."""
        return counters(1000 + 20 * len(seen), 3000 + 60 * len(seen), 24 * len(seen))

    with stand_in(seen=(seen := []), metrics=metrics) as url:
        done = bench(url, *SHORT)
    found = json.loads(done.files["anycard-bench.json"])
    assert [level["acceptance"] for level in found["levels"]] == [
        {"draft_tokens": 120, "accepted_tokens": 48, "rate": 0.4, "mean_length": 2.2},
        {"draft_tokens": 360, "accepted_tokens": 144, "rate": 0.4, "mean_length": 2.2},
    ]
    assert "DRAFTS ACCEPTED" in done.out and done.out.split("\n\n")[1].endswith("2.20")
    assert "not those of real text" in done.out and "At 1 streams it drafted under" in done.out


@pytest.mark.parametrize(
    ("accepted", "drafted", "cells"), [(0, 60, ["0%", "1.00"]), (0, 0, ["-", "-"])]
)
def test_a_drafter_that_gains_nothing_shows_that(bench, accepted, drafted, cells):
    def metrics():
        return counters(*(len(seen) * each for each in (drafted / 3, drafted, accepted)))

    with stand_in(seen=(seen := []), metrics=metrics) as url:
        assert bench(url, *SHORT).out.split("\n\n")[1].split()[-2:] == cells


@pytest.mark.parametrize(
    "reply",
    [
        lambda _: (404, ""),
        lambda _: (200, "vllm:num_requests_running 0.0\n<html>"),
        lambda _: (200, counters(2, 2, 2)[1].replace("1.000000e+00", "NaN")),
        lambda requests: (500, counters(requests, requests, requests)[1]),
        lambda requests: counters(*[1000 - requests] * 3),
    ],
    ids=["absent", "no drafting", "not numbers", "an error", "restarted"],
)
def test_without_sound_counters_there_is_no_acceptance(bench, reply):
    with stand_in(seen=(seen := []), metrics=lambda: reply(len(seen))) as url:
        done = bench(url, *SHORT)
    found = json.loads(done.files["anycard-bench.json"])
    assert [level.pop("acceptance") for level in found["levels"]] == [None, None]
    assert "DRAFT" not in done.out and "drafts" not in done.out
    assert report.summary(found).strip() == done.out.strip()  # As a report from before that key.


def test_a_models_name_stays_text(bench):
    with stand_in(id="<b onload='x'>&$a$\x1b[2J") as url:
        done = bench(url, *SHORT)
    chart = ElementTree.fromstring(done.files["anycard-bench.svg"])
    assert "<b onload='x'>&$a$" in "".join(chart.itertext())
    assert "\x1b" not in done.out


def test_no_prompt_is_sent_twice_even_in_another_run(bench):
    with stand_in(seen=(seen := [])) as url:
        assert [bench(url, *SHORT, "--json").files for _ in range(2)] == [{}, {}]
    starts = [tuple(asked["prompt"][:4]) for asked in seen]
    assert len(set(starts)) == len(starts) > 16


def test_the_default_lengths_fit_a_short_context_and_given_ones_must(bench):
    with stand_in(seen=(seen := []), max_model_len=40) as url:
        assert "more than the server's 40" in refusal(bench(url, "--prompt-tokens=39"))
        assert bench(url, "--concurrency=1").status == 0
    assert max(len(asked["prompt"]) + asked["max_tokens"] for asked in seen) == 40


@pytest.mark.parametrize(
    "refused", [(400, "not a string"), [{"error": {"message": "out of vocabulary", "code": 400}}]]
)
def test_a_server_that_refuses_the_token_ids_gets_words(bench, refused):
    def answer(asked):
        return events(asked) if isinstance(asked["prompt"], str) else refused

    with stand_in(answer) as url:
        assert bench(url, *SHORT).status == 0


@pytest.mark.parametrize(
    ("usage", "counts"),
    [("always", [1, 4, 6]), ("at the end", [2, 4, 6]), ("never", [1, 2, 3])],
)
def test_tokens_are_counted_as_well_as_the_server_allows(usage, counts):
    with stand_in(lambda asked: events(asked, step=3, usage=usage)) as url:
        reply = Client(url, KEY).complete("org/tiny", [1, 2], 6)
    assert [arrival.tokens for arrival in reply.arrivals] == counts


def test_a_closing_event_is_no_token():
    sent = [{"choices": [{"text": "a"}]}] * 2 + [
        {"choices": [{"text": "", "finish_reason": "stop"}]}
    ]
    with stand_in(lambda _: sent) as url:
        assert len(Client(url, KEY).complete("org/tiny", [1], 6).arrivals) == 2


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (lambda _: (500, f"no memory\nfor {KEY}"), "gave 500: no memory for ***"),
        (lambda _: (429, "busy"), "Lower --concurrency"),
        (lambda _: (307, "moved"), "gave 307"),
        (lambda asked: list(events(asked))[:3], "broke off a reply"),
        (lambda asked: [next(events(asked)), {"error": {"message": "dead"}}], "failed: dead"),
        (lambda _: [], "does not stream"),
        (lambda _: [7], "not the API's"),
    ],
)
def test_one_failed_request_leaves_no_figures(bench, fault, said):
    numbers = iter(range(100))
    with stand_in(lambda asked: (fault if next(numbers) == 8 else events)(asked)) as url:
        assert said in refusal(bench(url, *SHORT))


def test_a_silent_server(bench):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"127.0.0.1:{listener.getsockname()[1]}"
        assert "silent for 0.1 s" in refusal(bench(url, "--timeout=0.1"))


def test_a_dead_server(bench):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        assert "cannot reach" in refusal(bench(f"127.0.0.1:{unheard.getsockname()[1]}"))


@pytest.mark.parametrize(("key", "said"), [("", "wants a key"), ("x", "refuses"), ("é", "ASCII")])
def test_a_wrong_key(bench, monkeypatch, key, said):
    monkeypatch.setenv("VLLM_API_KEY", key)
    with stand_in() as url:
        assert said in refusal(bench(url))


@pytest.mark.parametrize(
    ("option", "said"),
    [
        ("--concurrency=1,,2", "not a count"),
        ("--concurrency=513", "not a count"),
        ("--waves=0", "not a count"),
        ("--output-tokens=1", "Raise --output-tokens"),
        ("--bandwidth=nan", "not a number"),
        ("--card=rtx-5091", "Did you mean 'rtx-5090'?"),
        ("--model=org/tini", "Did you mean 'org/tiny'?"),
        ("--checkpoint=./absent", "no model folder"),
        ("--output=absent/a.json", "cannot write"),
        ("--output=.", "cannot write"),
        ("--output=a.svg", "--chart"),
        ("--chart=a.png", ".svg"),
    ],
)
def test_bad_options_stop_it_before_any_request(bench, option, said):
    with stand_in(seen=(seen := [])) as url:
        assert said in refusal(bench(url, option))
    assert not seen


@pytest.mark.parametrize(
    "form", ["ftp://{}", f"http://me:{KEY}@{{}}", f"{{}}?key={KEY}", "{}x", ""]
)
def test_a_bad_url_is_not_repeated(bench, form):
    with stand_in() as url:
        assert "not a server's URL" in refusal(bench(form.format(url.removeprefix("http://"))))


def test_a_failed_write_keeps_the_last_report(tmp_path):
    (tmp_path / "a.json").write_text("before")
    with pytest.raises(UnicodeError):
        report.save(tmp_path / "a.json", "after \ud800")
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"a.json": "before"}


def steady(first, tokens=11, gap=0.1):
    return Reply(0, [Arrival(first + n * gap, n + 1) for n in range(tokens)], 8)


def test_the_decode_rate_leaves_out_the_time_spent_on_other_prompts():
    held_up = Reply(0, [Arrival(1, 1), *(Arrival(3 + n / 10, n + 2) for n in range(10))], 8)
    level = load.level([[held_up, steady(3)]], client_cores=0)
    assert level.decode_tokens_per_s == pytest.approx(20)
    assert level.output_tokens_per_s == pytest.approx(22 / 4)
    assert level.first_token_ms == load.Latency(2000, 3000)
    assert (level.per_token_ms.median, level.per_token_ms.worst) == pytest.approx((195, 290))


def test_streams_that_queue_have_no_decode_rate():
    assert load.decode_rate([steady(1), steady(3)]) is None


class TestStepBytes:
    @pytest.mark.parametrize("tied", [True, False])
    def test_the_vocabulary_is_read_once(self, tmp_path, tied):
        folder = hollow.write(tmp_path, LLAMA | {"tie_word_embeddings": tied})
        assert traffic.of(str(folder)).step_bytes == LLAMA_BYTES

    def test_only_routed_experts_are_read(self, tmp_path):
        experts = {"n_routed_experts": 8, "n_shared_experts": 1, "moe_intermediate_size": 512}
        folder = hollow.write(tmp_path, LLAMA | experts | {"num_experts_per_tok": 2})
        found = traffic.of(str(folder))
        assert found.step_bytes == LLAMA_BYTES + 2 * 2 * (2 * MLP + 8 * 256)
        limit = ceiling.Ceiling("r9700", 1, 640, "maker", found)
        shares = [limit.share(load.level([[steady(1)] * n], 0)) for n in (1, 2)]
        assert shares == [pytest.approx(found.step_bytes * 10 / 640e9), None]

    def test_packed_weights_count_with_their_scales(self, tmp_path):
        matrices = 2 * (ATTENTION + MLP)
        expected = 2 * (TABLE + 5 * NORM) + matrices // 2 + 2 * matrices // 128
        assert traffic.of(str(hollow.write(tmp_path, LLAMA, "gptq"))).step_bytes == expected
        plain = hollow.write(tmp_path / "plain", LLAMA)
        assert traffic.of(str(plain), "sym_int4").step_bytes == expected


class TestWhatIsNotKnown:
    def test_a_remote_server_needs_flags(self, tmp_path):
        place, folder = placement.of("far.invalid", 8000), str(hollow.write(tmp_path, LLAMA))
        found = ceiling.find(ceiling.Given(), place, folder)
        assert (found.gb_per_s, found.traffic) == (None, None)
        assert "--card" in found.notes[0] and "--checkpoint" in found.notes[1]
        cpu = ceiling.Given(catalog.gpu_named("cpu"))
        assert "--bandwidth" in ceiling.find(cpu, place, folder).notes[0]

    def test_a_card_in_this_machine_is_not_taken_for_the_servers(self, bench, monkeypatch):
        monkeypatch.setattr(detect, "cards", lambda: [radeon(0)])
        with stand_in() as url:
            unknown = json.loads(bench(url, *SHORT, "--json").out)
            flags = ("--card=r9700", "--gpus=2", "--step-gb=4")
            told = json.loads(bench(url, *SHORT, "--json", *flags).out)
        assert unknown["card"] is unknown["levels"][0]["bandwidth_share"] is None
        assert "--card" in unknown["notes"][0]
        alone = told["levels"][0]
        assert alone["bandwidth_share"] == pytest.approx(alone["decode_tokens_per_s"] * 4 / 1280)

    def test_up_knows_which_cards_its_server_has(self, monkeypatch):
        record = SimpleNamespace(target="rocm", cards=[1, 2], model="org/big", is_router=False)
        record.host_bytes = 0
        monkeypatch.setattr(detect, "cards", lambda: [radeon(0, "w7900"), radeon(1), radeon(2)])
        monkeypatch.setattr(placement, "_started_by_up", lambda _: record)
        with stand_in() as url:
            place = placement.of("127.0.0.1", Client(url).port)
        assert (place.card.id, place.gpus, place.checkpoint) == ("r9700", 2, "org/big")
        assert not place.is_split
        record.host_bytes = 1 << 35
        assert placement.of("127.0.0.1", Client(url).port).is_split
        record.is_router = True  # Its model may be on one of the cards, or on both.
        assert placement.of("127.0.0.1", Client(url).port).card is None

    def test_a_tunnel_is_not_this_machine(self, monkeypatch):
        monkeypatch.setattr("psutil.Process.name", lambda _: "ssh")
        with stand_in() as url:
            assert not placement.of("127.0.0.1", Client(url).port).is_local

    def test_weights_rounded_at_load_are_not_those_of_the_headers(self, tmp_path):
        place = placement.Placement(True, catalog.gpu_named("r9700"), quantization="fp8")
        found = ceiling.find(ceiling.Given(), place, str(hollow.write(tmp_path, LLAMA)))
        assert found.traffic is None and "--step-gb" in found.notes[0]


def radeon(index, name="r9700"):
    return SimpleNamespace(product=catalog.gpu_named(name), target="rocm", index=index)


def test_bandwidth_is_the_whole_buffer_over_the_best_pass(monkeypatch):
    monkeypatch.setattr(bandwidth, "LEAST_BYTES", 64 << 20)
    monkeypatch.setattr(bandwidth, "TIMES_THE_CACHE", 0)
    monkeypatch.setattr(bandwidth, "PASSES", 2)
    monkeypatch.setattr(time, "perf_counter", iter([0, 4, 10, 12]).__next__)
    assert bandwidth.read_gb_per_s() == pytest.approx((64 << 20) / 2 / 1e9, rel=0.05)
    monkeypatch.setattr(bandwidth, "LEAST_BYTES", 1 << 60)
    with pytest.raises(AnycardError, match="--bandwidth"):
        bandwidth.read_gb_per_s()
