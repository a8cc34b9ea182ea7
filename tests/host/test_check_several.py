"""`anycard check A B C`."""

import json
import re

import pytest

from anycard import cli
from support import hollow, models


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, format in (("int4", "gptq"), ("fp8", "fp8"), ("plain", None)):
        hollow.write(tmp_path / name, models.LLAMA_8B, format)

    def run(words):
        return cli.main(["check", *words.split()]), *capsys.readouterr()

    return run


def rows(text):
    return [re.split(r"\s{2,}", line) for line in text.split("\n\n")[0].splitlines()[1:]]


def test_each_model_has_a_row_and_the_verdict_that_it_gets_alone(run):
    flags = "--card rtx-4080 --max-model-len 4096"
    status, text, _ = run(f"int4 --enforce-eager fp8 {flags} plain")
    together = json.loads(run(f"int4 fp8 plain {flags} --enforce-eager --json")[1])
    alone = [
        json.loads(run(f"{name} {flags} --enforce-eager --json")[1]) for name, *_ in rows(text)
    ]
    assert together == {"ok": False, "verdicts": alone}
    assert status == 1
    assert [row[:2] for row in rows(text)] == [["int4", "yes"], ["fp8", "yes"], ["plain", "no"]]
    assert rows(text)[0][2:6] == [
        "gptq 4-bit g128 sym",
        "Marlin",
        f"{alone[0]['weights_bytes_per_gpu'] / (1 << 30):.1f} GiB",
        f"{alone[0]['max_context']:,}",
    ]
    assert "\nplain: the weights take" in text
    assert run(f"int4 fp8 {flags}")[0] == 0


def test_an_unreadable_model_does_not_hide_the_others(run):
    status, text, _ = run("./absent int4 --card rtx-4080")
    assert (status, [row[1] for row in rows(text)]) == (2, ["unreadable", "yes"])
    assert "there is no model folder at ./absent" in text
    absent, present = json.loads(run("./absent int4 --card rtx-4080 --json")[1])["verdicts"]
    assert (absent["model"], absent["ok"], present["ok"]) == ("./absent", False, True)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("int4 fp8 --card rtx-3099", "there is no card"),
        ("int4 fp8 --card r9700 --kv-cache-dtype fp9", "fp9"),
        ("int4 --card r9700 --max-model-len 8k 16k", "'16k' looks like a flag's value"),
        ("int4 --card r9700 rtx-3090", "'rtx-3090' looks like a flag's value"),
        ("--card r9700 --served-model-name a int4", "name one model"),
        ("int4 " * 33, "up to 32"),
    ],
)
def test_a_mistake_in_the_call_is_said_once(run, words, cause):
    status, out, err = run(words)
    assert (status, out, err.count("\n")) == (2, "", 1) and cause in err
