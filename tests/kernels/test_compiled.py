"""What each card would run, compiled with no card."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

KIB = 1024
THOROUGH = pytest.mark.skipif(os.environ.get("THOROUGH") != "1", reason="needs THOROUGH=1")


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
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, Path(__file__).with_name("ahead_of_time.py"), card, extent]
    lines = subprocess.check_output(command, env=env | {"TRITON_INTERPRET": "0"}).splitlines()
    kernels = list(map(json.loads, lines))
    assert {"vector_kernel", "matrix_kernel", "sum_kernel"} <= {one["kernel"] for one in kernels}
    for one in kernels:
        assert one["spills"] == 0, one
        assert one["shared_bytes"] <= shared_bytes, one
        assert one["kernel"] != "matrix_kernel" or one["matrix_instruction"] == instruction, one
