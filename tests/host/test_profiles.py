import json

import jsonschema
import pytest
import yaml

from anycard import cli
from anycard.check import verdict
from anycard.errors import AnycardError
from anycard.hardware import catalog
from anycard.pick import catalogue
from anycard.profile import options, profiles

CLEAN = "model: org/name\nargs:\n  max-model-len: 8192\n  enforce-eager: true\n"


@pytest.fixture
def load(tmp_path):
    def load(text, target="cpu"):
        path = tmp_path / "mine.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return profiles.load(path, target)

    return load


def test_a_profile_becomes_a_command_line(load):
    profile = load(
        "model: org/name\nrevision: 0123e4\nargs:\n"
        "  served-model-name: [a, b]\n  middleware: [x.y, z]\n  enable-prefix-caching: off\n"
        "  hf-overrides: {rope: {factor: 2}}\n  compilation-config.use_inductor_graph_partition: no\n"
        "  chat-template: '--port $(reboot) `id`'\n"
    )
    assert profile.serve_arguments() == [
        *("serve", "org/name", "--revision=0123e4", "--served-model-name", "a", "b"),
        *("--middleware=x.y", "--middleware=z", "--no-enable-prefix-caching"),
        '--hf-overrides={"rope": {"factor": 2}}',
        "--compilation-config.use_inductor_graph_partition=false",
        "--chat-template=--port $(reboot) `id`",
    ]


def test_a_target_overrides_and_removes(load):
    text = CLEAN + (
        "env: {A: 007, B: true}\ntargets:\n"
        "  rocm: {args: {max_model_len: 1k, no-enforce-eager: true}, env: {A: null}}\n"
    )
    assert load(text).args == {"max-model-len": "8192", "enforce-eager": True}
    assert load(text).env == {"A": "007", "B": "1"}
    assert load(text, "rocm").args == {"max-model-len": "1k", "enforce-eager": False}
    assert load(text, "rocm").env == {"B": "1"}


@pytest.mark.parametrize(
    "typed",
    [
        CLEAN.replace("\n", "\r\n"),
        b"\xef\xbb\xbf" + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace("max-model-len", "MAX_MODEL_LEN").replace("args", "Args"),
        CLEAN.replace("max-model-len", "--max-model-len").replace("true", "Yes"),
        "# My profile\n---\n\n" + CLEAN.replace("\n", "\n\n"),
        CLEAN.replace("  enforce-eager: true", "  <<: {enforce-eager: true, max-model-len: 1}"),
    ],
)
def test_a_file_as_people_save_it_reads_the_same(load, typed):
    assert load(typed) == load(CLEAN)


BOMB = "a: &a [x, x, x, x]\n" + "".join(
    f"{b}: &{b} [*{a}, *{a}, *{a}, *{a}]\n" for a, b in zip("abcdefghij", "bcdefghijk", strict=True)
)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (CLEAN + "  max-model-length: 1\n", ":5: vLLM has no option 'max-model-length'. Did you mean 'max-model-len'?"),
        (CLEAN + "  swap-space: 4\n", ":5: vLLM has no option 'swap-space'"),
        (CLEAN + "  tp: 2\n", "Did you mean 'tensor-parallel-size'?"),
        (CLEAN + "targets:\n  xpu:\n    args: {dtyp: half}\n", ":7: vLLM has no option 'dtyp'"),
        (CLEAN + "  max_model_len: 1\n", ":5: 'max-model-len' is already set on line 3"),
        (CLEAN + "  no-enforce-eager: true\n", "set both on and off"),
        (CLEAN + "  quantization: symint4\n", "Did you mean 'sym_int4'?"),
        (CLEAN + "  tensor-parallel-size: two\n", "Give it a plain number"),
        (CLEAN + "  trust-remote-code: maybe\n", "is a switch"),
        (CLEAN + "  served-model-name: [a, --port]\n", "starts with a dash"),
        (CLEAN + "  hf-overrides: {a: !!python/name:os.system x}\n", "no JSON form"),
        (CLEAN + "target: {}\n", "Did you mean 'targets'?"),
        (CLEAN + "env: [A=1]\n", "`env` is not a mapping"),
        ("args: {}\n", "no model is named"),
        ("My profile\n" + CLEAN, "start a title with #"),
        ("```yaml\n" + CLEAN, "Remove the Markdown fence"),
        (CLEAN.replace("model: ", "model:\N{NO-BREAK SPACE}"), "Replace the no-break space"),
        (CLEAN.replace("  ", "\t"), "Replace the tab"),
        ("", "is empty"),
        (b"model: \xff\n", "not UTF-8"),
        ("model: " + "[" * 5000, "nests deeper"),
        ("args: &a {x: *a}", "holds over"),
        (BOMB, "holds over"),
        pytest.param("#" * 300_000, "is over 256 KiB", id="huge"),
    ],
)  # fmt: skip
def test_a_mistake_gets_one_line_with_the_file(load, text, said):
    with pytest.raises(AnycardError) as caught:
        load(text)
    assert said in str(caught.value)
    assert "mine.yaml" in str(caught.value)
    assert "\n" not in str(caught.value)


def test_a_secret_is_refused_and_not_repeated(load):
    with pytest.raises(AnycardError, match="VLLM_API_KEY") as caught:
        load(CLEAN + "  api_key: hunter2\n")
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("name", ["smollm2-360m", "SmolLM2_360M", "smollm2-360m.yaml"])
def test_a_profile_is_found_by_its_name(name):
    assert profiles.find(name) == profiles.available()[profiles.DEFAULT]


def test_own_profiles_win_over_built_in_ones(tmp_path, monkeypatch):
    (tmp_path / "smollm2-360m.yml").write_text(CLEAN)
    monkeypatch.setenv("ANYCARD_PROFILES", str(tmp_path))
    assert profiles.find(profiles.DEFAULT).parent == tmp_path


def test_the_schema_takes_our_profiles_and_refuses_a_misspelling():
    schema = json.loads(options.SCHEMA_FILE.read_text())
    validator = jsonschema.validators.validator_for(schema)(schema)
    for path in profiles.available().values():
        validator.validate(yaml.safe_load(path.read_text()))
        assert profiles.load(path, "cpu").model
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"model": "m", "args": {"max-model-length": 1}}, schema)


def test_each_predicted_profile_runs_as_written_on_its_cards():
    """The rehearsed ones are judged in tests/engine/test_shipped_profiles.py."""
    targets = set()
    for name, path in profiles.available().items():
        profile = profiles.load(path, profiles.load(path, "cpu").target or "cpu")
        if profile.evidence != "predicted":
            continue
        checkpoint = catalogue.named(profile.model).checkpoint()
        for card in map(catalog.gpu_named, profile.cards):
            found = verdict.judge(checkpoint, [card], profile.args, True, host_bytes=16 << 30)
            assert (found.ok, found.needs) == (True, {}), (name, found.findings[0])
            assert "slow-kernel" not in [finding.code for finding in found.findings]
            targets.add(card.arch.target)
    assert targets == {"cuda", "rocm", "xpu"}


def test_the_list_for_a_target_has_only_its_profiles(tmp_path, monkeypatch, capsys):
    own = {
        "anywhere": "targets: {cpu: {args: {seed: 1}}}",
        "by-card": "cards: [r9700]",
        "also": "target: cuda\ntargets: {rocm: {args: {seed: 1}}}",
        "other": "target: cuda",
    }
    for name, text in own.items():
        (tmp_path / f"{name}.yaml").write_text(f"model: org/m\n{text}")
    monkeypatch.setenv("ANYCARD_PROFILES", str(tmp_path))
    assert cli.main(["profiles", "--target", "ROCm"]) == 0
    listed = {line.split()[0] for line in capsys.readouterr().out.splitlines()}
    shipped = {name for name in profiles.available() if "radeon" in name}
    assert listed == {"anywhere", "by-card", "also", *shipped}
