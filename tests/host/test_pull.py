"""`pull` against a hub of our own."""

import json
import subprocess
import sys

import pytest

from support import gguf_files, gguf_stores, hollow, models
from support.hub_caches import private_places
from support.servers import free_port

QUANTS = "org/name-GGUF"
# The library retries for many seconds, and keeps nothing of a chunk that is cut short.
IMPATIENT_ANYCARD = """
import sys, types
from huggingface_hub import constants, file_download
from anycard import cli
constants.DOWNLOAD_CHUNK_SIZE = 1024
file_download.time = types.SimpleNamespace(sleep=lambda _: None)
sys.exit(cli.main(sys.argv[1:]))
"""


@pytest.fixture
def cache(monkeypatch, tmp_path):
    return private_places(monkeypatch, tmp_path)


@pytest.fixture
def anycard(cache, monkeypatch):
    def run(url, *words, impatient=False):
        monkeypatch.setenv("HF_ENDPOINT", url)
        program = ["-c", IMPATIENT_ANYCARD] if impatient else ["-m", "anycard"]
        command = [sys.executable, *program, *words]
        return subprocess.run(command, capture_output=True, text=True)

    return run


@pytest.fixture
def quants(tmp_path):
    gguf_files.hollow(tmp_path / "repo/Name-Q4_K_M.gguf")
    gguf_files.hollow(tmp_path / "repo/Q8_0/Name-Q8_0.gguf", kind="Q8_0", parts=2)
    gguf_files.hollow(tmp_path / "repo/Name-Q5_0.gguf", "rwkv7")
    with gguf_stores.hub(tmp_path / "repo") as hub:
        yield hub


def checkpoint(folder):
    hollow.write(folder, models.CONFIGS["llama"])
    (folder / "tokenizer.json").write_text("{}")
    return folder


def states(anycard, hub):
    rows = json.loads(anycard(hub.url, "list", "--json").stdout)["models"]
    return {row["name"]: row["state"] for row in rows}


def test_it_takes_the_quant_that_up_would_and_then_reads_nothing_again(anycard, quants):
    assert f"{QUANTS}:Q8_0" in anycard(quants.url, "up", QUANTS, "--dry-run").stdout
    assert f"Pulled {QUANTS}:Q8_0" in anycard(quants.url, "pull", QUANTS).stdout
    assert states(anycard, quants) == {f"{QUANTS}:Q8_0": "complete"}
    quants.reads.clear()
    again = anycard(quants.url, "pull", "name_gguf:q8_0")
    assert (again.stdout, again.stderr, quants.reads) == (f"{QUANTS}:Q8_0 is up to date.\n", "", [])
    offline = anycard(f"http://127.0.0.1:{free_port()}", "pull", f"{QUANTS}:Q8_0")
    assert (offline.returncode, "is here already" in offline.stdout) == (0, True)


def test_a_broken_download_is_listed_by_its_tag_and_resumes(anycard, quants, cache):
    name, quants.cut_at = f"{QUANTS}:Q4_K_M", 8192
    broken = anycard(quants.url, "pull", name, impatient=True)
    assert "goes on from where it stopped" in broken.stderr
    assert states(anycard, quants) == {name: "partial"}
    quants.cut_at = None
    assert anycard(quants.url, "pull", name).returncode == 0
    assert quants.reads[-1][:2] == ("Name-Q4_K_M.gguf", 8192)
    assert not list(cache.glob("*/.anycard-pending/*"))

    quants.cut_at = 8192
    assert anycard(quants.url, "pull", f"{QUANTS}:Q8_0", impatient=True).returncode == 2
    assert anycard(quants.url, "rm", f"{QUANTS}:Q8_0").returncode == 0
    assert len(list(cache.glob("*/blobs/*"))) == 1
    assert states(anycard, quants) == {name: "complete"}


def test_a_gguf_file_that_we_refuse_is_downloaded_only_by_force(anycard, quants, cache):
    refused = anycard(quants.url, "pull", f"{QUANTS}:Q5_0")
    assert (refused.returncode, refused.stdout[:3], cache.exists()) == (1, "No:", False)
    assert anycard(quants.url, "pull", f"{QUANTS}:Q5_0", "--force").returncode == 0
    assert list(cache.glob("*/snapshots/*/Name-Q5_0.gguf"))


def test_a_no_stops_the_download_unless_it_is_forced(anycard, cache, tmp_path):
    checkpoint(tmp_path / "repo")
    words = ["pull", "org/name:latest", "--card", "arc-b580", "--kv-cache-memory-bytes", "99G"]
    with gguf_stores.hub(tmp_path / "repo", "org/name") as hub:
        refused = anycard(hub.url, *words)
        assert (refused.returncode, refused.stdout[:3], cache.exists()) == (1, "No:", False)
        assert "--force" in refused.stderr
        assert anycard(hub.url, *words, "--force").returncode == 0
        assert states(anycard, hub) == {"org/name": "complete"}


def test_a_profile_gives_the_model_and_the_folder_and_a_new_commit_is_followed(anycard, tmp_path):
    checkpoint(tmp_path / "repo")
    profile = f"model: org/name\nargs:\n  download-dir: {tmp_path}/own\n  host: 0.0.0.0\n"
    (tmp_path / "mine.yaml").write_text(profile)
    with gguf_stores.hub(tmp_path / "repo", "org/name") as hub:
        assert "`anycard up mine.yaml`" in anycard(hub.url, "pull", "mine.yaml").stdout
        hub.commit = "d" * 40
        (tmp_path / "repo/tokenizer.json").write_text("{ }")
        assert "Pulled org/name" in anycard(hub.url, "pull", "mine.yaml").stdout
    folder = tmp_path / "own/models--org--name"
    assert (folder / "refs/main").read_text() == hub.commit
    assert (folder / "snapshots" / hub.commit / "tokenizer.json").read_text() == "{ }"


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ([], "name one model"),
        (["starter-arc"], "--force"),
        (["qwen3:8b"], "ollama pull qwen3:8b"),
        (["org/absent"], "no model"),
    ],
)
def test_what_cannot_be_pulled_gets_one_line(anycard, quants, words, said):
    done = anycard(quants.url, "pull", *words)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1), done.stderr
    assert said in done.stderr
