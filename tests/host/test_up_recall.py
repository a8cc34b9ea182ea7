"""`up NAME` after `down`. Everything is real but the start itself."""

import json
import os
import stat
from pathlib import Path
from types import SimpleNamespace

import pytest

from anycard import cli
from anycard.serve.up import starting
from support.echo_server import own_places

FILE = Path("state/anycard/settings/mine.json")


@pytest.fixture
def anycard(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.chdir(tmp_path)
    own_places(monkeypatch, tmp_path)
    for folder in ("Tiny", "elsewhere"):
        Path(folder).mkdir()
    Path("Tiny/config.json").write_text('{"model_type": "unheard-of"}')
    Path("Tiny/pytorch_model.bin").touch()

    def run(*words, start_gives=0):
        started = []
        monkeypatch.setattr(starting, "start", lambda *given: started.append(given) or start_gives)
        found = SimpleNamespace(status=cli.main(words))
        found.out, found.err = capsys.readouterr()
        for decision, _, _, found.wait_s, found.smoke in started:
            found.record, found.args = decision.record, decision.profile.args
        return found

    return run


def test_a_name_brings_back_what_was_asked_and_new_flags_lie_over_it(anycard):
    flags = ["--max-model-len", "2k", "--no-enable-prefix-caching", "--served-model-name", "a", "b"]
    first = anycard("up", "Tiny", "--name", "Mine", "--native", "--no-smoke", "--wait=9", *flags)
    again = anycard("up", "mine")
    assert (again.record, again.args, again.wait_s, again.smoke) == (
        first.record,
        first.args,
        9,
        False,
    )
    assert "recalled mine: `anycard up Tiny --native" in again.err and "--forget" in again.err
    assert "kv-cache" not in FILE.read_text() and stat.S_IMODE(FILE.stat().st_mode) == 0o600

    anycard("up", "MINE", "--max-model-len", "1k", "--seed", "3")
    anycard("up", "mine", "--seed", "4", "--dry-run")
    anycard("up", "mine", "--seed", "5", start_gives=1)
    assert anycard("up", "mine").args == first.args | {"max-model-len": "1k", "seed": "3"}
    assert anycard("up", "mine", "--name", "copy").args["seed"] == "3"
    assert "seed" not in anycard("up", "Tiny", "--name", "mine").args


@pytest.mark.parametrize("source", ["Tiny", "p.yaml"])
def test_relative_paths_keep_their_meaning_in_another_folder(
    anycard, monkeypatch, tmp_path, source
):
    Path("p.yaml").write_text("model: Tiny")
    for file in ("t.jinja", "elsewhere/t.jinja"):
        Path(file).write_text("{{ messages }}")
    first = anycard("up", source, "--name", "mine", "--chat-template", "t.jinja")
    monkeypatch.chdir("elsewhere")
    for _ in range(2):
        again = anycard("up", "mine")
        assert (again.record, again.args) == (first.record, first.args)
    anycard("up", "mine", "--chat-template", "t.jinja")
    assert anycard("up", "mine").args["chat-template"] == str(tmp_path / "elsewhere/t.jinja")


def test_a_profile_or_a_folder_of_that_name_keeps_its_meaning(anycard):
    Path("Tiny").rename("tiny")
    anycard("up", "tiny", "--seed", "3")
    assert anycard("up", "tiny", "--recall").args["seed"] == "3"
    afresh = anycard("up", "tiny")
    assert "seed" not in afresh.args and "last ran as `anycard up tiny --seed=3`" in afresh.err
    anycard("up", "tiny", "--name", "smollm2-360m")
    assert "HuggingFaceTB/SmolLM2-360M-Instruct" in anycard("up", "smollm2-360m").err
    assert "Did you mean 'tiny'?" in anycard("up", "tinny", "--recall").err


def test_speculation_is_replaced_as_a_whole(anycard):
    ngram = ["--spec-method", "ngram", "--spec-tokens", "3"]
    anycard("up", "Tiny", "--name", "mine", "--force", *ngram)
    assert "spec-method" not in anycard("up", "mine", "--no-speculation").args
    assert "speculative-config" not in anycard("up", "mine", *ngram).args


def test_no_secret_is_kept_and_a_shared_server_does_not_come_back_open(anycard):
    os.environ["VLLM_API_KEY"] = "a-key-for-this-test"
    secret = ["--model-loader-extra-config", '{"password": "hunter2hunter2"}']
    assert anycard("up", "Tiny", "--name", "mine", "--host", "0.0.0.0", *secret).status == 0
    assert "a-key" not in FILE.read_text() and "hunter2" not in FILE.read_text()
    del os.environ["VLLM_API_KEY"]
    again = anycard("up", "mine")
    assert again.status == 2 and "with no key" in again.err
    assert (
        "mine had a key" in again.err and "--model-loader-extra-config held a secret" in again.err
    )


def test_status_lists_it_only_when_asked_and_down_forgets_it(anycard):
    anycard("up", "Tiny", "--name", "mine")
    assert json.loads(anycard("status", "--json").out) == {"servers": []}
    [row] = json.loads(anycard("status", "--all", "--json").out)["servers"]
    assert (row["name"], row["state"], row["model"]) == ("mine", "down", "Tiny")
    assert anycard("down", "mine").status == 2
    assert anycard("down", "mine", "other", "--forget").status == 2
    assert anycard("down").out == "Nothing was stopped.\n" and FILE.exists()
    assert anycard("down", "Mine", "--forget").out == "Forgot mine.\n"
    assert "recalled" not in anycard("up", "mine").err


def test_the_first_version_of_the_file_opens(anycard, tmp_path):
    FILE.parent.mkdir(parents=True)
    stored = {"version": 1, "source": "Tiny", "arguments": ["--native", "--seed=3"]}
    FILE.write_text(
        json.dumps(stored | {"folder": str(tmp_path), "had_key": False, "left_out": []})
    )
    assert anycard("up", "mine").args["seed"] == "3"


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda text: text[:20], "is damaged"),
        (lambda text: "[]", "is damaged"),
        (lambda text: text.replace('"Tiny"', "7"), "is damaged"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "a newer anycard"),
        (lambda text: text.replace("--seed", "--gone"), "vLLM has no option 'gone'"),
    ],
)
def test_a_file_that_cannot_be_used_says_so_and_blocks_nothing_else(anycard, change, said):
    anycard("up", "Tiny", "--name", "mine", "--seed", "3")
    FILE.write_text(change(FILE.read_text()))
    refused = anycard("up", "mine")
    assert refused.status == 2 and said in refused.err and "--forget" in refused.err
    assert anycard("status", "--all").status == anycard("up", "Tiny", "--name", "mine").status == 0
