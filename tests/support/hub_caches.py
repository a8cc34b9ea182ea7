"""A Hugging Face cache of our own, laid out as the hub's library does, and anycard run on it."""

import hashlib
import json
import os
import subprocess
import sys
from contextlib import contextmanager

from support.servers import ROOT

COMMIT = "c" * 40
CONFIG = json.dumps({"torch_dtype": "bfloat16"}).encode()
MODEL = {"config.json": CONFIG, "tokenizer.json": b"{}", "model.safetensors": b"weights" * 100}


def gguf(text):
    return b"GGUF" + text.encode() * 100


def store(cache, name, files, commit=COMMIT, ref="main", kind="models"):
    """Adds a snapshot with these files, and returns its folder."""
    folder = cache / "--".join((kind, *name.split("/")))
    snapshot = folder / "snapshots" / commit
    (folder / "blobs").mkdir(parents=True, exist_ok=True)
    for file, data in files.items():
        blob = folder / "blobs" / hashlib.sha256(data).hexdigest()
        blob.write_bytes(data)
        (snapshot / file).parent.mkdir(parents=True, exist_ok=True)
        (snapshot / file).symlink_to(os.path.relpath(blob, (snapshot / file).parent))
    if ref:
        (folder / "refs").mkdir(exist_ok=True)
        (folder / "refs" / ref).write_text(commit)
    return snapshot


def private_places(monkeypatch, folder):
    """Points this process and its children at empty caches and stores. Returns the hub's cache."""
    places = {
        "HF_HUB_CACHE": folder / "hf/hub",
        "HF_HOME": folder / "hf",
        "OLLAMA_MODELS": folder / "ollama",
        "XDG_STATE_HOME": folder / "state",
        "ANYCARD_CACHE": folder / "cache",
        "DOCKER_HOST": f"unix://{folder}/no-engine",
        "PYTHONPATH": ROOT / "src",
    }
    for name, place in places.items():
        monkeypatch.setenv(name, str(place))
    for name in ("VLLM_API_KEY", "VLLM_API_KEY_FILE", "HF_HUB_OFFLINE", "ANYCARD_PROFILES"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(folder / "hf/hub"))
    monkeypatch.chdir(folder)
    return folder / "hf/hub"


@contextmanager
def process(*words, code="", **options):
    """A Python that runs `code` and then waits, with `words` on its command line."""
    command = [sys.executable, "-S", "-c", f"{code}\nprint(flush=True); input()", *map(str, words)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, **options) as child:
        try:
            assert child.stdout.readline()
            yield child
        finally:
            child.kill()


def tree(folder):
    """Every path under `folder`, with a file's bytes or a link's target."""
    return {
        str(path.relative_to(folder)): (
            path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes()
        )
        for path in folder.rglob("*")
    }
