"""Our CPU kernels, compiled by a GPU image's own step against the `cuda` image's torch."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from anycard import resources
from anycard.build import environments, packed, pins
from anycard.build.images import context
from support.containers import output

CHECK = Path(__file__).with_name("cpu_kernels_check.py")


@pytest.fixture(scope="module")
def torch_site():
    """With the image's NumPy too, since conda's would load an OpenMP runtime of its own."""
    lines = pins.load().cuda_packages
    wanted = [line for line in lines if line.startswith(("torch==", "numpy==", "nvidia-"))]
    return environments.packages("cuda-torch", [line for line in wanted if "cutlass" not in line])


@pytest.fixture(scope="module")
def python():
    return environments.runtime() / "bin/python"


@pytest.fixture(scope="module")
def library(python, torch_site, tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("this machine has no g++ to compile the kernels with")
    folder = tmp_path_factory.mktemp("cpu-kernels")
    context.copy_cpu_kernels(folder / "src")
    env = os.environ | {"PYTHONPATH": f"{folder / 'src'}:{torch_site}"}
    command = [python, "-P", "-m", "anycard.build.packed", folder / "out", "g++", "2"]
    output(*command, env=env)
    return folder / "out" / packed.LIBRARY


@pytest.fixture(scope="module")
def checked(python, torch_site, library):
    others = environments.packages("packages", pins.load().packages)
    path = f"{library.parent}:{resources.PACKAGE.parent}:{torch_site}:{others}"
    return json.loads(output(python, "-P", CHECK, env=os.environ | {"PYTHONPATH": path}))


def test_they_agree_with_the_cuda_images_torch(checked):
    [pinned] = (line for line in pins.load().cuda_packages if line.startswith("torch=="))
    assert checked["torch"].startswith(pinned.split()[0].removeprefix("torch==") + "+cu")
    assert {"linear on avx2", "mixture on avx2"} <= checked["errors"].keys()
    assert max(checked["errors"].values()) < 0.02, checked["errors"]


def test_they_start_no_second_openmp_runtime(checked, torch_site):
    bundled = [str(torch_site / "torch/lib/libgomp.so.1")]
    assert checked["openmp"] == {"before": bundled, "after": bundled}


def test_a_torch_with_llvms_openmp_is_linked_to_that(python):
    """Conda's torch is one. Linking with plain -fopenmp would bring GNU's runtime beside it."""
    torch = packed.InstalledTorch.of(python)
    assert Path(torch.openmp) == (environments.runtime() / "lib/libomp.so").resolve()
    assert torch.openmp in torch.toolchain("g++").link_options


def test_a_compiler_that_fails_ends_the_step_in_one_line(python, tmp_path):
    command = [python, "-P", "-m", "anycard.build.packed", tmp_path, "false", "1"]
    env = os.environ | {"PYTHONPATH": str(resources.PACKAGE.parent)}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("anycard: false failed")
