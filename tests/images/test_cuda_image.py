"""The very image that `make image TARGET=cuda` gives users, built with no step skipped."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from anycard.build import environments, pins
from support.containers import confined, image_command, output

TAG = "anycard:cuda"
STUB = "--env=LD_PRELOAD=/opt/cuda/lib64/stubs/libcuda.so"


@pytest.fixture(scope="module")
def built(debian):
    done = image_command("cuda", "--progress=plain", BASE_IMAGE=debian)
    assert done.returncode == 0, done.stderr[-6000:]
    return done


def test_it_compiles_nothing_for_the_gpu_and_skips_nothing(built):
    assert "compiles nothing for the GPU" in built.stderr
    assert "build_vllm" not in built.stderr
    assert "stand-in" not in built.stderr


def test_its_audit_passes_and_warns_of_ptx(built):
    audit = confined(TAG, "audit")
    assert audit.returncode == 0, audit.stderr
    assert "for sm_80 sm_86 sm_89 sm_90 sm_100 sm_120" in audit.stdout
    assert "Marlin has no code for sm_100 sm_120, only PTX" in audit.stderr
    assert "Marlin experts has no code for sm_90 sm_100 sm_120, only PTX" in audit.stderr


def test_it_holds_the_pinned_packages_and_they_suit_each_other(built):
    uv = ["--entrypoint=/opt/uv/bin/uv", "--env=UV_NO_CACHE=1", "--env=VIRTUAL_ENV=/opt/venv"]
    listed = json.loads(confined(TAG, "pip", "list", "--format=json", options=uv).stdout)
    installed = {f"{package['name']}=={package['version']}" for package in listed}
    pinned = {line.split()[0] for line in pins.load().cuda_packages}
    assert pinned <= installed
    assert {name.split("==")[0] for name in installed - pinned} == {"pip", "anycard-engine"}
    checked = confined(TAG, "pip", "check", options=uv)
    assert checked.returncode == 0, checked.stderr


@pytest.mark.parametrize(
    ("hidden", "said"),
    [
        ("nvidia/cu13/lib", "native extensions do not import"),
        ("nvidia/cu13/nvvm", "nvcc cannot build a kernel"),
        ("av", "audio or video cannot be decoded"),
    ],
)
def test_the_audit_notices_a_missing_part(built, hidden, said):
    site = confined(TAG, "python", "-c", "import site; print(site.getsitepackages()[0])").stdout
    audit = confined(TAG, "audit", options=[f"--tmpfs={site.strip()}/{hidden}"])
    assert audit.returncode == 1
    assert said in audit.stderr


def test_our_cpu_kernels_agree_with_torch_and_share_its_threads(built):
    check = Path(__file__).with_name("cpu_kernels_check.py").read_text()
    done = confined(TAG, "python", "-c", check)
    assert done.returncode == 0, done.stderr
    checked = json.loads(done.stdout)
    assert max(checked["errors"].values()) < 0.02, checked["errors"]
    assert len(checked["openmp"]["after"]) == 1


def test_the_audit_notices_that_our_cpu_kernels_are_missing(built):
    audit = confined(TAG, "audit", options=["--tmpfs=/opt/anycard/cpu-kernels"])
    assert audit.returncode == 1
    # With no other fault, this also shows that the plugin loads without them.
    assert audit.stderr.endswith("fails its audit: our CPU kernels are absent\n")


def test_with_no_card_it_says_so_in_one_line(built):
    served = confined(TAG)
    assert (served.returncode, served.stderr.count("\n")) == (2, 1), served.stderr
    assert "this is the cuda image" in served.stderr


def test_flashinfer_can_compile_and_load_a_kernel_in_the_confined_container(built):
    code = "from flashinfer.page import gen_page_module as m; print(m().build_and_load())"
    options = [STUB, "--env=FLASHINFER_CUDA_ARCH_LIST=8.6"]
    done = confined(TAG, "python", "-c", code, options=options)
    assert done.returncode == 0, done.stderr[-6000:]
    assert "Module" in done.stdout


def test_flash_attention_3_is_compiled_only_for_hopper(built, patched_source, tmp_path):
    """vLLM's setup.py lists its extensions, beside the real torch and nvcc."""
    tools = environments.packages("cuda-build", pins.load().cuda_build_packages)
    source = shutil.copytree(patched_source, tmp_path / "vllm")
    code = (
        "import runpy, setuptools; setuptools.setup = lambda **_: None;"
        "print([e.name for e in runpy.run_path('setup.py')['ext_modules']])"
    )

    def extensions(archs):
        return output(
            *("docker", "run", "--rm", "--network=none", "--user=0", "--workdir=/vllm"),
            *(f"--volume={source}:/vllm", f"--volume={tools}:/tools", "--env=PYTHONPATH=/tools"),
            *("--env=VLLM_TARGET_DEVICE=cuda", f"--env=TORCH_CUDA_ARCH_LIST={archs}"),
            f"--env=VLLM_VERSION_OVERRIDE={pins.load().vllm_version}",
            *("--entrypoint=python3", TAG, "-c", code),
        )

    for_blackwell = extensions("12.0")
    assert "_vllm_fa2_C" in for_blackwell
    assert "_vllm_fa3_C" not in for_blackwell
    assert "_vllm_fa3_C" in extensions("8.9 9.0")


def test_prebuilt_patches_an_image_like_the_official_one(built, wheel, tmp_path):
    """It has stock vLLM, and NVIDIA's forward-compatibility driver, which must not stay."""
    shutil.copy(wheel(f"vllm=={pins.load().vllm_version}"), tmp_path)
    (tmp_path / "Dockerfile").write_text(
        f"FROM {TAG}\nUSER root\nCOPY *.whl /tmp/\n"
        "RUN pip install --no-deps --force-reinstall /tmp/*.whl && userdel anycard"
        " && rm -r /opt/anycard /opt/uv /opt/venv/lib/*/site-packages/anycard*"
        " && mkdir -p /usr/local/cuda-13.2/compat && touch /usr/local/cuda-13.2/compat/libcuda.so.1\n"
    )
    official = "anycard-stand-in-official"
    subprocess.run(["docker", "build", "--network=none", "--tag", official, tmp_path], check=True)
    done = image_command("cuda", "--prebuilt", "--stage=unaudited", BASE_IMAGE=official)
    assert done.returncode == 0, done.stderr[-6000:]
    assert (
        "leaves out: cuda-marlin-on-blackwell, cuda-flash-attention-on-blackwell\n" in done.stderr
    )
    audit = confined("anycard-unaudited:cuda", "audit")
    assert audit.returncode == 0, audit.stderr
