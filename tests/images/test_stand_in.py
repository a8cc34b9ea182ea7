"""The Dockerfiles' routes that need a vendor's base or compiler, built with those steps skipped."""

import json
import shutil

import pytest

from anycard.build import pins, series
from support.containers import confined, image_command, output
from support.servers import ANYCARD, ROOT

BUILDS = {
    "blackwell": ("blackwell", "sm_120", []),
    "rocm": ("rocm", "gfx1100 gfx1101 gfx1102 gfx1150 gfx1151 gfx1200 gfx1201", []),
    "xpu": ("xpu", "bmg-g21 bmg-g31", []),
    "xpu from source": ("xpu", "bmg-g31", ["--archs=arc-pro-b70"]),
}
MISSING = {
    "blackwell": "FlashAttention 2 has no code for sm_120",
    "rocm": "RDNA3 int4 has no code for gfx1100;",
    "xpu": "XPU experts has no code for bmg-g21 bmg-g31",
}


@pytest.fixture
def build(debian, stand_in_base):
    def built(target, *options, anycard=ANYCARD):
        # CUDA's packages are the real ones. Only its compile is skipped.
        base = debian if target == "blackwell" else stand_in_base
        options = (*options, "--build-arg=STAND_IN=1", "--progress=plain")
        return image_command(target, *options, anycard=anycard, BASE_IMAGE=base, BUILDER_IMAGE=base)

    return built


def image_id(tag):
    return output("docker", "images", "--quiet", tag)


@pytest.mark.parametrize("name", BUILDS)
def test_it_builds_up_to_the_audit_and_its_entrypoint_runs(build, name):
    target, archs, options = BUILDS[name]
    done = build(target, "--stage=unaudited", *options)
    assert done.returncode == 0, done.stderr[-6000:]
    tag = f"anycard-unaudited:{target}"
    labels = json.loads(output("docker", "inspect", tag))[0]["Config"]["Labels"]
    assert labels["anycard.archs"] == archs
    assert labels["anycard.vllm"] == pins.load().vllm_version
    assert labels["anycard.patches"].split() == [patch.name for patch in series.load()]

    served = confined(tag)
    assert (served.returncode, served.stderr.count("\n")) == (2, 1), served.stderr
    assert f"this is the {target} image" in served.stderr
    installed = confined(tag, "python", "-c", "import vllm; print(vllm.__version__)")
    assert installed.stdout.split()[-1:] == [pins.load().vllm_version], installed.stderr


@pytest.mark.parametrize("target", MISSING)
def test_the_full_build_fails_its_audit_and_tags_nothing(build, target):
    before = image_id(f"anycard:{target}")
    done = build(target)
    said = done.stderr.splitlines()[-1]
    assert done.returncode == 2
    assert said.startswith("anycard: the image fails its audit"), done.stderr[-6000:]
    assert ("is built for the CPU" in said) == (target != "blackwell")
    assert "native extensions do not import" in said
    assert "patches" not in said
    assert "plugin" not in said
    assert "CPU kernels" not in said
    assert MISSING[target] in said
    assert image_id(f"anycard:{target}") == before


def test_a_change_to_python_rebuilds_no_wheel(build, tmp_path):
    assert build("blackwell", "--stage=unaudited").returncode == 0
    for folder in ("configs", "images", "patches", "scripts", "src"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    with (tmp_path / "src/anycard_engine/plugin.py").open("a") as file:
        file.write(f"# {tmp_path}\n")
    patch = tmp_path / "patches/require-plugin.patch"
    patch.write_text(patch.read_text().replace("reinstall anycard", "install anycard again"))
    done = build("blackwell", "--stage=unaudited", anycard=tmp_path / "scripts/anycard")
    assert done.returncode == 0, done.stderr[-6000:]
    lines = [line.split(maxsplit=1) for line in done.stderr.splitlines() if " " in line]
    cached = {step for step, text in lines if text == "CACHED"}
    ran = [text for step, text in lines if "] RUN " in text and step not in cached]
    assert {text.split()[-1] for text in ran} == {"install_anycard"}
