"""The comparison's checkpoints, made in the cache on first use."""

import os
import shutil
from pathlib import Path

from anycard import cache
from anycard.build import engine, environments
from anycard.checkpoint import hub
from anycard.process import run, say
from comparison import llama_build

HERE = Path(__file__).parent
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
Q4_K_M = "q4_k_m"
Q4_K_M_FILE = "model-Q4_K_M.gguf"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")


def safetensors(shape: str, kind: str) -> Path:
    """`kind` is 4bit, 8bit or act-order for GPTQ, or else nvfp4, mxfp4 or fp8."""

    def make(staging: Path) -> None:
        for name in TOKENIZER_FILES:
            shutil.copyfile(_tokenizer_file(name), staging / name)
        _write(staging, shape, kind)

    return cache.ensure(_location(shape, kind), make)


def gguf(shape: str) -> Path:
    def make(staging: Path) -> None:
        _write(staging, shape, "gguf", llama_build.build() / "python")

    return cache.ensure(_location(shape, "gguf"), make) / "model.gguf"


def q4_k_m(shape: str) -> Path:
    """The one file that both engines run, from llama.cpp's own quantizer."""

    def make(staging: Path) -> None:
        built, tokenizer = llama_build.build(), staging / "tokenizer.json"
        shutil.copyfile(_tokenizer_file(tokenizer.name), tokenizer)
        _write(staging, shape, "gguf-f16", built / "python")
        source = staging / "model.gguf"
        run(
            [built / "openmp/llama-quantize", source, staging / Q4_K_M_FILE, "Q4_K_M"],
            env={"LD_LIBRARY_PATH": str(environments.toolchain() / "lib")},
            fix="Check the disk and the memory.",
        )
        source.unlink()
        tokenizer.unlink()

    return cache.ensure(_location(shape, Q4_K_M), make) / Q4_K_M_FILE


def _location(shape: str, kind: str) -> Path:
    recipe = [(HERE / name).read_text() for name in ("shapes.py", "weights.py", "gguf_weights.py")]
    return cache.entry(f"bench-{shape}-{kind}", recipe, TOKENIZER)


def _write(folder: Path, shape: str, kind: str, *libraries: Path) -> None:
    say(f"writing the {shape} {kind} checkpoint")
    built = engine.build()
    env = built.environment(os.environ)
    env["PYTHONPATH"] = os.pathsep.join([*map(str, [HERE.parent, *libraries]), env["PYTHONPATH"]])
    writer = "gguf_weights" if kind.startswith("gguf") else "weights"
    command = [built.python, "-m", f"comparison.{writer}", folder, shape, kind]
    run(command, env=env, fix="Check the disk and the memory.")


def _tokenizer_file(name: str) -> str:
    import huggingface_hub as hf

    try:
        return hf.hf_hub_download(TOKENIZER, name)
    except (*hub.failures(), OSError) as error:
        raise hub.error_for(error, TOKENIZER, None) from None
