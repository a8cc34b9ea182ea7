"""What each card would run, compiled with no card."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

KIB = 1024
THOROUGH = pytest.mark.skipif(os.environ.get("THOROUGH") != "1", reason="needs THOROUGH=1")


def compiled(card, extent, cache):
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TRITON_CACHE_DIR": str(cache)}
    command = [sys.executable, Path(__file__).with_name("ahead_of_time.py"), card, extent]
    lines = subprocess.check_output(command, env=env | {"TRITON_INTERPRET": "0"}).splitlines()
    return list(map(json.loads, lines))


@pytest.mark.parametrize(
    ("card", "instruction", "shared_bytes", "extent"),
    [
        ("gfx1100", "v_wmma", 64 * KIB, "more"),
        ("gfx1201", "v_wmma", 64 * KIB, "more"),
        ("sm_120", "mma.sync", 99 * KIB, "more"),
        ("sm_86", "mma.sync", 99 * KIB, "some"),
        ("gfx1100", "v_wmma", 64 * KIB, "some-blocks"),
        ("sm_86", "mma.sync", 99 * KIB, "some-blocks"),
        ("sm_86", "mma.sync", 99 * KIB, "plain-blocks"),
        pytest.param("gfx1100", "v_wmma", 64 * KIB, "blocks", marks=THOROUGH),
        pytest.param("gfx1201", "v_wmma", 64 * KIB, "blocks", marks=THOROUGH),
        pytest.param("sm_120", "mma.sync", 99 * KIB, "blocks", marks=THOROUGH),
        pytest.param("sm_86", "mma.sync", 99 * KIB, "blocks", marks=THOROUGH),
    ],
)
def test_matrix_instructions_and_no_spills(card, instruction, shared_bytes, extent, tmp_path):
    kernels = compiled(card, extent, tmp_path)
    assert {"vector_kernel", "matrix_kernel", "sum_kernel"} <= {one["kernel"] for one in kernels}
    for one in kernels:
        assert one["spills"] == 0, one
        assert one["shared_bytes"] <= shared_bytes, one
        assert one["kernel"] != "matrix_kernel" or one["matrix_instruction"] == instruction, one


@pytest.mark.parametrize(
    ("card", "extent"),
    [
        ("gfx1201", "some-layers"),
        *(
            pytest.param(card, "layers", marks=THOROUGH)
            for card in ("gfx1201", "gfx1100", "sm_120")
        ),
    ],
)
def test_a_layer_of_experts_spills_nothing(card, extent, tmp_path):
    kernels = compiled(card, extent, tmp_path)
    steps = ("gate_up", "vector", "combine", "gather", "route", "matrix", "activation")
    assert {one["kernel"] for one in kernels} == {f"{step}_kernel" for step in steps}
    for one in kernels:
        assert one["spills"] == 0, one
        assert one["shared_bytes"] <= 64 * KIB, one
