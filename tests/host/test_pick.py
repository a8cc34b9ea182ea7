"""`anycard pick`, and the catalogue that it chooses from."""

import json
import os
import shlex
import subprocess
import sys
from functools import cache
from http.server import BaseHTTPRequestHandler

import pytest
import yaml

from anycard import api, cli
from anycard.bench import traffic
from anycard.check import analysis, card_selection, verdict
from anycard.checkpoint import storage
from anycard.checkpoint.faults import Unreadable
from anycard.checkpoint.headers import Tensor
from anycard.hardware import catalog
from anycard.pick import candidates, catalogue, summary
from support import hollow, models
from support.http import local_server
from support.servers import ROOT, user_env
from tools.catalogue import folding

GIB = 1 << 30
INT4 = "RedHatAI/Qwen3.8-27B-INT4"
SOURCE = yaml.safe_load((ROOT / "tools/catalogue/releases.yaml").read_text())
# Of each size, the cards that leave the least room, or that lack a tuned FP8 kernel.
TIGHTEST = ("rx-7700-xt", "rx-9070-xt", "rx-7900-xt", "arc-pro-b60", "r9700")
LARGE = [card.id for card in catalog.gpus().values() if (card.memory or 0) >= 12]
thorough = pytest.mark.skipif(
    not os.environ.get("THOROUGH"), reason="each takes seconds; THOROUGH=1 runs them"
)


@pytest.fixture(scope="module", autouse=True)
def each_release_is_analyzed_once():
    """An analysis depends on no card, and is half of the time that these tests would take."""
    analyze, done = analysis.of, {}

    def remembered(subject, *args, **options):
        if subject.name not in done:
            done[subject.name] = analyze(subject, *args, **options)
        return done[subject.name]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(analysis, "of", remembered)
        yield


@pytest.fixture
def offline(monkeypatch):
    def unreachable(*_):
        raise Unreadable("hub-unreachable", "cannot reach the hub", "Check the network.")

    monkeypatch.setattr(storage.Repository, "__init__", unreachable)
    monkeypatch.setattr("anycard.checkpoint.hub.cached_copy", lambda *_: None)


@pytest.fixture
def run(capsys):
    def run(*words):
        status = cli.main([str(word) for word in words])
        return status, *capsys.readouterr()

    return run


@cache
def picked(card, **options):
    return api.pick(card, **{"ram_gib": 32} | options).choices


@pytest.mark.parametrize(
    "card", [one if one in TIGHTEST else pytest.param(one, marks=thorough) for one in LARGE]
)
def test_a_card_of_12_gb_has_a_choice_for_each_use_that_check_passes(card, run, offline):
    choices = picked(card)
    assert sorted(use for one in choices for use in one.best_for) == list(catalogue.USES)
    assert choices[0].weights_bytes_per_gpu >= min(catalog.gpu_named(card).memory, 32) * GIB / 2
    for choice in choices:
        program, command, *words = shlex.split(choice.command)
        assert (program, command, words[0]) == ("anycard", "up", choice.model)
        status, out, _ = run("check", *words, "--ram", 32, "--json")
        said = json.loads(out)
        assert (status, said["answer"], said["memory"][0]["card"]) == (0, "yes", card)
        for key in ("max_context", "weights_bytes_per_gpu", "download_bytes", "needs"):
            assert said[key] == getattr(choice, key)
        assert set(choice.best_for) <= set(choice.uses)
        if "vision" in choice.uses:
            assert "language-model-only" not in said["needs"]
            assert any("tower" in group["names"] for group in said["layers"])
        if choice.best_for:
            assert choice.max_context >= 32768 and not choice.slow_kernels


@pytest.mark.parametrize(("card", "place"), [("rx-9070-xt", 0), ("rx-7700-xt", 1)])
def test_a_small_card_is_offered_a_split_model_and_one_that_fits_alone(card, place):
    """The second card has only a slow kernel for experts, so there the split does not lead."""
    choices = picked(card)
    split = choices[place]
    assert split.is_split and split.host_bytes > 8 * GIB and "host-experts" in split.needs
    assert split.format == "INT4" and "with experts in RAM" in summary.facts(split)
    assert {use for one in choices if not one.is_split for use in one.uses} == set(catalogue.USES)


def test_no_split_is_offered_without_the_ram():
    assert not any(one.is_split for one in picked("rx-9070-xt", ram_gib=4, use="coding"))


def test_a_24_gb_card_gets_the_hybrid_27b():
    assert picked("arc-pro-b60")[0].model == INT4


def test_eight_bits_come_first_only_where_nothing_is_given_up_for_them():
    assert [picked(card)[0].format for card in ("r9700", "h100")] == ["INT4", "FP8"]


def test_a_choice_that_gives_up_its_tower_is_not_for_vision():
    choices = picked("rx-7600")
    text_only = [one for one in choices if "language-model-only" in one.needs]
    assert text_only and not any("vision" in one.uses for one in text_only)
    assert any("vision" in one.best_for for one in choices)


def test_a_cpu_gets_small_models_that_leave_room_for_the_rest():
    choices = picked("cpu", ram_gib=8)
    assert choices and all(one.weights_bytes_per_gpu < 5 * GIB for one in choices)
    assert {one.decode_tokens_per_s for one in choices} == {None}


def test_the_default_is_this_machines_cards_of_the_largest_kind(monkeypatch):
    here = catalog.gpus_named(["rtx-3050,rtx-4060,rtx-4060"])
    monkeypatch.setattr(card_selection, "detected", lambda _: here)
    picks = api.pick()
    assert [card.id for card in picks.cards] == ["rtx-4060"] * 2
    assert picks.choices[0].command == f"anycard up {picks.choices[0].model} --gpus 2"
    with pytest.raises(api.AnycardError, match="this machine has 3"):
        api.pick(gpus=4)


@pytest.mark.parametrize("name", [INT4, "openai/gpt-oss-20b", "google/gemma-4-31B-it-qat-w4a16-ct"])
def test_the_speed_limit_is_the_bandwidth_over_what_bench_counts(name, tmp_path):
    """`bench` counts the stored bytes and `pick` the loaded ones, which kernels pad a little."""
    release, card = catalogue.named(name), catalog.gpu_named("rtx-5090")
    found = release.checkpoint()
    step = traffic.of(str(hollow.save(tmp_path, found.config, found.headers))).step_bytes

    def limit(cards):
        one = candidates.judged(release, [card] * cards, None, keeps_tower=False, name_cards=False)
        return one.choice.decode_tokens_per_s

    assert limit(1) == pytest.approx(1792e9 / step, rel=0.06)
    assert limit(2) == pytest.approx(2 * limit(1), rel=0.06)


def test_the_text_has_each_command_and_the_json_each_key(run):
    status, text, _ = run("pick", "--card", "RTX 4060", "--for", "Vision")
    said = json.loads(run("pick", "--card", "4060", "--for", "vision", "--json")[1])
    assert (status, said["cards"]) == (0, ["rtx-4060"])
    assert f"Best for vision: {said['choices'][0]['model']}" in text
    for choice in said["choices"]:
        assert f"\n  {choice['command']}\n" in text and choice["format"] in text
        assert f"{choice['max_context']:,} tokens" in text
        assert choice["command"].endswith("--no-language-model-only")


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        ("--card sm_86:2", 1, "Nothing in the catalogue fits"),
        ("--card cpu --ram 1", 1, "Nothing in the catalogue fits the CPU"),
        ("--card gtx-1080", 1, "cannot serve"),
        ("--card rtx-3099", 2, "no card"),
        ("--card r9700 --gpus 0", 2, "--gpus cannot be 0"),
        ("--card r9700 --gpus 999999999999", 2, "too many"),
        ("--card r9700,r9700 --gpus 3", 2, "2 cards are named"),
        ("--card r9700,rtx-3090", 2, "one vendor"),
        ("--card cpu --gpus 2", 2, "not 2 cards"),
        ("--card r9700 --ram nan", 2, "--ram"),
    ],
)
def test_no_choice_exits_1_and_an_unusable_call_2(run, words, status, said):
    found, out, err = run("pick", *words.split())
    assert found == status and said in out + err
    found, out, _ = run("pick", *words.split(), "--json")
    assert (found, json.loads(out)["choices"]) == (status, [])


def test_the_api_refuses_an_unknown_use():
    with pytest.raises(api.AnycardError, match="Did you mean 'coding'"):
        api.pick("r9700", use="codin")


def test_the_catalogue_is_made_from_its_source():
    listed = {n: one for model in SOURCE["models"].values() for n, one in model["releases"].items()}
    assert [release.name for release in catalogue.releases()] == list(listed)
    for release in catalogue.releases():
        source = listed[release.name]
        assert release.uses and release.seen_at == source["seen_at"]
        assert release.seen_at.startswith("https://")
        assert (release.shapes == "read") == ("format" in source)
        assert "vision" not in release.uses or "vision_config" in release.config
        if size := source.get("reported_gb"):
            assert release.bytes == pytest.approx(size * 1e9, rel=0.01)
    for use, order in SOURCE["order"].items():
        assert list(dict.fromkeys(one.model for one in catalogue.ranked(use))) == order


@pytest.mark.parametrize(
    "release",
    [
        one if one.bytes < 20e9 else pytest.param(one, marks=thorough)
        for one in catalogue.releases()
    ],
    ids=lambda one: one.name,
)
def test_each_release_is_whole_and_runs_on_a_large_card(release):
    checkpoint = release.checkpoint()
    found = verdict.judge(checkpoint, [catalog.gpu_named("b200")], {})
    assert found.ok, found.findings[0]
    assert not {"mixed-bit-layers", "config-mismatch"} & {one.code for one in found.findings}
    assert release.bytes == sum(tensor.bytes for tensor in checkpoint.headers.values())
    assert release.least_bytes <= found.weights_bytes_per_gpu + GIB


def test_headers_come_back_from_their_patterns():
    headers = {
        name: Tensor("BF16", shape)
        for name, shape in hollow.shapes(models.CONFIGS["llama"]).items()
    }
    for layer, experts in ((0, [0, 1, 2, 5]), (1, [0, 1]), (10, [7])):
        headers |= {f"a.{layer}.experts.{n}.w1.weight": Tensor("U8", (2, 4)) for n in experts}
    patterns = folding.tensors(headers)
    assert "a.0.experts.{0-2,5}.w1.weight" in patterns
    back = {
        name: text for pattern, text in patterns.items() for name in catalogue.unfolded(pattern)
    }
    assert back == {n: " ".join(map(str, (t.dtype, *t.shape))) for n, t in headers.items()}


@pytest.fixture
def check_with_hub(tmp_path):
    """Runs `check` with a hub that gives every request one status, or with none at all."""

    def check(status, *words):
        class Hub(BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_error(status)

        with local_server(Hub) as url:
            env = {"HF_ENDPOINT": url, "HF_HUB_OFFLINE": "0" if status else "1"}
            env = user_env(PYTHONPATH=str(ROOT / "src"), HF_HOME=str(tmp_path / "home"), **env)
            command = [sys.executable, "-m", "anycard", "check", *words, "--card=r9700", "--json"]
            done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
        return done.returncode, [one["code"] for one in json.loads(done.stdout)["findings"]]

    return check


@pytest.mark.parametrize(
    ("status", "words", "exit_status", "code"),
    [
        (None, [INT4.lower()], 0, "catalogue-shapes"),
        (503, [INT4], 0, "catalogue-shapes"),
        (404, [INT4], 2, "model-not-found"),
        (401, [INT4], 2, "gated-repo"),
        (None, [INT4, "--revision", "v2"], 2, "hub-unreachable"),
    ],
)
def test_check_uses_the_catalogue_only_where_the_hub_gave_no_answer(
    check_with_hub, status, words, exit_status, code
):
    found, codes = check_with_hub(status, *words)
    assert found == exit_status and code in codes


def test_real_files_win_over_the_catalogue(check_with_hub, tmp_path):
    repository = tmp_path / "home/hub" / f"models--{INT4.replace('/', '--')}"
    hollow.write(repository / "snapshots" / ("a" * 40), models.CONFIGS["llama"])
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    status, codes = check_with_hub(None, INT4)
    assert status == 0 and "catalogue-shapes" not in codes


def test_pick_says_that_drafting_may_shorten_the_context(run):
    assert "--no-speculation" in run("pick", "--card", "rtx-3060-12gb", "--for", "vision")[1]


def test_a_refusal_by_the_hub_points_to_the_catalogue(monkeypatch):
    def refused(*_):
        raise Unreadable("gated-repo", "it is gated", "Set HF_TOKEN.")

    monkeypatch.setattr("anycard.checkpoint.reader.find", refused)
    for name, count in ((INT4, 1), ("org/other", 0)):
        notes = []
        with pytest.raises(api.AnycardError, match="gated"):
            api.check(name, "r9700", on_note=notes.append)
        assert sum("HF_HUB_OFFLINE=1" in note for note in notes) == count
