"""`kit/run.sh` itself, in a Python like the borrowed machine's, with a CPU standing in for the card."""

import json
import os
import subprocess
import tarfile
from pathlib import Path

import pytest

from kit import layout

HERE = Path(__file__).parent
SERVED = ("gptq-dense", "awq-moe", "eager-moe", "host-experts")
NO_HURRY = ("--arch=sm_90", "--minutes=600", "--task-minutes=300")
# What vLLM's modules name, and the kit's versions lack, on a path that the kit never takes.
NEVER_REACHED = {
    "torch._foreach_clone": ["worker/encoder_cudagraph.py"],  # For images and sound.
    "torch._guards._TLS.tracing_context": ["compilation/compiler_interface.py"],  # Set in tracing.
    "torch.accelerator.empty_host_cache": ["ipc_backends/memfd_storage.py"],  # The weight cache.
    "triton.language.cat(dim=)": ["ops/rocm_aiter_mla_sparse.py"],  # For AMD.
    "triton.language.extra.intel": ["utils/int8_utils.py"],
    # Behind a check of the version.
    "torch._library.opaque_object.register_custom_class": ["utils/torch_utils.py"],
    "triton.language.math.log1p": ["ops/mamba_ssm.py"],
    # Behind VLLM_DISTRIBUTED_USE_SPLIT_GROUP and VLLM_USE_LOCALITY_DOMAINS, which are off.
    "torch.distributed.split_group(backend=)": ["distributed/parallel_state.py"],
    "torch.cuda.LocalizedAllocator": ["distributed/localization.py"],
    "torch.cuda.green_contexts": ["distributed/localization.py"],
}


class Rehearsal:
    def __init__(self, python, folder):
        self.python, self.out, self.notes = python, folder / "out", folder / "notes"
        self.notes.mkdir()
        self.env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {
            "PYTHON": str(self.python),
            "KIT_CASES": str(HERE / "cases.toml"),
            "KIT_NOTES": str(self.notes),
            "VLLM_CACHE_ROOT": str(folder / "vllm"),
        }

    def run(self, task):
        """The task's entry in the report, and its logs as one text."""
        stand_in = {"PYTHONPATH": str(HERE / "stand_in"), "TRITON_INTERPRET": "1"}
        command = [layout.ROOT / "kit/run.sh", task, "--again", f"--out={self.out}", *NO_HURRY]
        subprocess.run(command, env=self.env | stand_in, check=False)
        with tarfile.open(self.out / "logs.tar.gz") as logs:
            own = [log for log in logs if log.name.startswith(f"{task}/")]
            text = "".join(logs.extractfile(log).read().decode() for log in own)
        outcome = json.loads((self.out / "report.json").read_text())["tasks"][task]
        assert outcome["status"] == "passed", f"{outcome}\n{text[-8000:]}"
        return outcome, text

    def script(self, name):
        """What one of this folder's scripts prints, given the notes of the engines that ran."""
        path = layout.load(layout.PACKED, "sm_90").environment()["PYTHONPATH"]
        command = [self.python, HERE / name, self.notes]
        printed = subprocess.check_output(command, env=self.env | {"PYTHONPATH": path}, text=True)
        return json.loads(printed.splitlines()[-1])


@pytest.fixture(scope="module")
def rehearsal(borrowed_python, tmp_path_factory):
    return Rehearsal(borrowed_python, tmp_path_factory.mktemp("kit"))


@pytest.fixture(scope="module")
def served(rehearsal):
    return {name: rehearsal.run(f"serve/{name}") for name in SERVED}


def test_the_kernels_compile_to_sm_90_and_load(rehearsal):
    outcome, _ = rehearsal.run("compile")
    assert {"_C::marlin_gemm", "_moe_C::moe_wna16_marlin_gemm"} <= set(outcome["operators"])
    cuobjdump = next(rehearsal.python.parents[1].glob("lib/*/site-packages/triton/**/cuobjdump"))
    for library in outcome["libraries"]:
        listing = subprocess.check_output([cuobjdump, "--list-elf", library], text=True)
        assert {line.split(".")[-2] for line in listing.splitlines()} == {"sm_90"}
        kernels = subprocess.check_output([cuobjdump, "--list-text", library], text=True)
        assert "6MarlinI" in kernels


def test_the_patched_engine_has_our_cpu_kernels_and_they_agree_with_torch_2_11(rehearsal, served):
    checked = rehearsal.script("../images/cpu_kernels_check.py")
    assert max(checked["errors"].values()) < 0.02, checked["errors"]
    assert len(checked["openmp"]["after"]) == 1


def test_dense_and_moe_checkpoints_are_served_rightly_under_torch_2_11(rehearsal, served):
    """A task passes only if it is near transformers, compiled unless eager, and planned for Marlin."""
    assert json.loads((rehearsal.out / "report.json").read_text())["machine"]["torch"] == "2.11.0"
    for _, log in served.values():
        assert "TRITON_ATTN" in log


def test_the_triton_kernels_that_ran_compile_to_sm_90(rehearsal, served):
    errors = rehearsal.script("triton_replay.py")
    assert any("attention" in name for name in errors)
    assert {name: error for name, error in errors.items() if error} == {}


def test_the_engine_needs_nothing_from_a_newer_torch(rehearsal, served):
    lacking = rehearsal.script("torch_names.py")
    for known, files in NEVER_REACHED.items():
        lacking = {n: f for n, f in lacking.items() if not (n.startswith(known) and f == files)}
    assert lacking == {}


def test_decode_and_prefill_are_timed_on_both_engines(rehearsal):
    outcome, log = rehearsal.run("time/awq-moe")
    assert [speed["streams"] for speed in outcome["decode"]] == [1]
    assert outcome["prefill"]["ratio"] > 0
    assert log.count("Application startup complete") == 2
    assert log.count("Quantized layers on this rank") == 1, "stock must not have the plugin"


def test_verify_finds_the_kits_kernels_right(rehearsal):
    outcome, _ = rehearsal.run("verify")
    tried = {trial["kernel"] for trial in outcome["cards"][0]["trials"]}
    assert {"Marlin", "MarlinExperts", "PortableTriton"} <= tried
