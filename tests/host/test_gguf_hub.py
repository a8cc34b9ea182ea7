"""GGUF quants on a hub of our own: which is chosen, and which bytes are asked for."""

import json
import subprocess
import sys

import pytest

from anycard import api
from anycard.check import summary
from support import gguf_files, gguf_stores
from support.servers import ROOT, user_env

NAME = "org/name-GGUF"
LLAMA_8B = {"layers": 32, "hidden": 4096, "inner": 14336, "heads": 32, "kv_heads": 8}
LLAMA_8B |= {"head_size": 128, "context": 131072}
KINDS = {"IQ2_XXS": "IQ2_XXS", "Q2_K": "Q2_K", "Q3_K_M": "Q3_K", "Q4_K_M": "Q4_K", "Q5_K_M": "Q5_K"}
KINDS |= {"Q6_K": "Q6_K", "Q8_0": "Q8_0", "BF16": "BF16", "TQ1_0": 34}
FETCH = """
import sys, types
from huggingface_hub import constants, file_download
from anycard.checkpoint.gguf import naming
from anycard.errors import AnycardError
constants.DOWNLOAD_CHUNK_SIZE = 1024
file_download.time = types.SimpleNamespace(sleep=lambda _: None)
for name in sys.argv[1:]:
    try:
        print(naming.fetch(naming.find(name, None)))
    except AnycardError as error:
        print(error)
"""


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    for tag, kind in KINDS.items():
        gguf_files.hollow(folder / f"Name-{tag}.gguf", kind=kind, **LLAMA_8B)
    return folder


@pytest.fixture
def small(tmp_path):
    folder = tmp_path / "small"
    gguf_files.hollow(folder / "Name-Q4_K_M.gguf")
    gguf_files.hollow(folder / "Q8_0/Name-Q8_0.gguf", kind="Q8_0", parts=2)
    gguf_files.hollow(folder / "Name-Q5_0.gguf", "rwkv7")
    gguf_files.hollow(folder / "mmproj-F16.gguf", "clip")
    (folder / "config.json").write_text("{}")
    return folder


@pytest.fixture
def run(tmp_path):
    def python(hub, *words, **more):
        places = {"HF_HOME": str(tmp_path / "home"), "OLLAMA_MODELS": str(tmp_path / "ollama")}
        env = {name: text for name, text in user_env().items() if not name.startswith("HF_")}
        env |= {"PYTHONPATH": str(ROOT / "src"), "HF_ENDPOINT": hub.url, **places, **more}
        return subprocess.run([sys.executable, *words], env=env, capture_output=True, text=True)

    return python


def check(name):
    return "-m", "anycard", "check", name, "--card", "rtx-3090", "--json"


@pytest.mark.parametrize(
    ("card", "flags", "tag"),
    [
        ("r9700", "", "Q8_0"),  # BF16 fits too.
        ("sm_86:12", "", "Q6_K"),  # Q8_0 fits, with a short context.
        ("sm_86:12", "--max-model-len 4096", "Q8_0"),
        ("sm_86:8", "", "Q5_K_M"),  # Context is given up before bits.
        ("sm_86:6", "", "Q3_K_M"),
        ("sm_86:6", "--max-num-seqs 256 --cpu-offload-gb 0", "Q2_K"),  # IQ2_XXS is widened.
    ],
)
def test_the_best_quant_that_fits_is_chosen(large, card, flags, tag):
    found = api.check(large, card, vllm_args=flags)
    assert (found.ok, found.model) == (True, str(large / f"Name-{tag}.gguf"))
    assert [(row.tag, row.estimated) for row in found.quants if row.chosen] == [(tag, False)]


def test_estimates_agree_with_each_quants_own_header(large):
    rows = api.check(large, "sm_86:12").quants
    assert sum(row.estimated for row in rows) >= 5
    for row in rows:
        own = api.check(f"{large}:{row.tag}", "sm_86:12")
        assert (row.fits, row.max_context) == (own.ok, pytest.approx(own.max_context, abs=2500))


def test_if_nothing_fits_the_smallest_gets_the_no(large):
    found = api.check(large, "sm_86:4")
    assert (found.answer, found.model) == ("no", str(large / "Name-Q2_K.gguf"))
    assert not any(row.fits for row in found.quants)
    assert "the best that fits" not in summary.render(found)


def test_a_quant_that_cannot_be_read_is_passed_over(small):
    (small / "Q8_0/Name-Q8_0-00002-of-00002.gguf").write_bytes(b"GGUF")
    gguf_files.hollow(small / "Name-Q5_0.gguf", "rwkv7", "Q5_0")
    found = api.check(small, "r9700")
    assert [(row.tag, row.fits) for row in found.quants if not row.problem] == [("Q4_K_M", True)]
    assert (found.ok, len(found.quants)) == (True, 3)


def test_a_repository_is_listed_from_two_headers(large, run):
    with gguf_stores.hub(large) as hub:
        done = run(hub, *check(NAME))
    said = json.loads(done.stdout)
    assert (done.returncode, said["model"]) == (0, f"{NAME}:Q8_0")
    sizes = {tag: (large / f"Name-{tag}.gguf").stat().st_size for tag in KINDS}
    assert {row["tag"]: row["bytes"] for row in said["quants"]} == sizes
    assert said["download_bytes"] == sizes["Q8_0"]
    assert hub.reads == [(f"Name-{tag}.gguf", 0, 1 << 16) for tag in ("Q4_K_M", "Q8_0")]


def test_only_the_named_quant_is_downloaded_and_then_it_works_offline(small, run, tmp_path):
    parts = sorted(str(file.relative_to(small)) for file in small.glob("Q8_0/*"))
    names = [
        f"{NAME}:q8_0",
        f"hf.co/{NAME}:Q8_0",
        f"https://huggingface.co/{NAME}/resolve/main/{parts[1]}?download=true",
        f"{NAME}/{parts[0]}",
    ]
    with gguf_stores.hub(small) as hub:
        snapshot = tmp_path / "home/hub/models--org--name-GGUF/snapshots" / hub.commit
        *found, wrong, untagged, unserved = run(
            hub, "-c", FETCH, *names, f"{NAME}:Q4_K", NAME, f"{NAME}:Q5_0"
        ).stdout.splitlines()
        assert found == [str(snapshot / parts[0])] * len(names)
        assert wrong.endswith("Use one of these tags: Q4_K_M, Q5_0, Q8_0.")
        assert "holds 3 quants" in untagged
        assert "has the architecture 'rwkv7'" in unserved
        whole = [(part, 0, (small / part).stat().st_size) for part in parts]
        assert sorted(read for read in hub.reads if read[2] > 1 << 16) == whole
        assert all((snapshot / part).read_bytes() == (small / part).read_bytes() for part in parts)

        hub.commit = "d" * 40  # The branch moves on to a snapshot that lacks the first quant.
        run(hub, "-c", FETCH, f"{NAME}:Q4_K_M")
        hub.reads.clear()
        assert run(hub, "-c", FETCH, *names, HF_HUB_OFFLINE="1").stdout.splitlines() == found
        done = run(hub, *check(NAME), HF_HUB_OFFLINE="1")
        assert (done.returncode, hub.reads) == (0, [])
        assert "using the copy downloaded before" in done.stderr
        assert [row["tag"] for row in json.loads(done.stdout)["quants"]] == ["Q4_K_M"]


def test_a_download_resumes(small, run):
    with gguf_stores.hub(small) as hub:
        hub.cut_at = 100 << 10
        assert "broke off" in run(hub, "-c", FETCH, f"{NAME}:Q4_K_M").stdout
        hub.cut_at = None
        assert run(hub, "-c", FETCH, f"{NAME}:Q4_K_M").stdout.endswith("Name-Q4_K_M.gguf\n")
    size = (small / "Name-Q4_K_M.gguf").stat().st_size
    assert hub.reads[-1] == ("Name-Q4_K_M.gguf", 100 << 10, size)


def test_up_takes_the_best_and_pins_its_tag(small, run, tmp_path):
    saved = tmp_path / "saved.yaml"
    words = ("-m", "anycard", "up", NAME, "--native", "--dry-run", "--save", str(saved))
    with gguf_stores.hub(small) as hub:
        done = run(hub, *words, XDG_STATE_HOME=str(tmp_path / "state"))
    assert done.returncode == 0, done.stderr
    assert f"taking {NAME}:Q8_0, the best of 3 quants" in done.stderr
    assert f"model: {NAME}:Q8_0\nrevision: {hub.commit}\n" in done.stdout
    profile = api.profile(saved)
    assert profile.model == f"{NAME}:Q8_0"
    assert list(profile.args["served-model-name"]) == [NAME, f"{NAME}:Q8_0"]
    assert max(end for _, _, end in hub.reads) == 1 << 16


def test_ollamas_model_stands_in_for_a_name_that_the_hub_lacks(small, run, tmp_path):
    weights = (small / "Name-Q4_K_M.gguf").read_bytes()
    gguf_stores.pull(tmp_path / "ollama", "registry.ollama.ai/user/model/latest", model=weights)
    with gguf_stores.hub(small) as hub:
        done, absent = run(hub, *check("user/model")), run(hub, *check("llama3.2"))
    assert (done.returncode, json.loads(done.stdout)["model"]) == (0, "ollama://user/model:latest")
    assert (absent.returncode, "Run `ollama pull llama3.2:latest`" in absent.stderr) == (2, True)
