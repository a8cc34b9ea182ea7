import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from anycard import resources
from anycard.build import packed, pins
from anycard.build.audit import families, image
from anycard.build.images import build, context, dotenv, install, preflight, recipe, upstream
from anycard.build.images.context import sha256
from anycard.build.images.manifest import Manifest
from anycard.errors import AnycardError
from support.sysfs import Machine


def built(target, archs="", **changes):
    wanted = recipe.choose(target, archs)
    empty = {"patches": [], "left_out": [], "stock_files": {}, "patched_files": {}}
    fields = {"prebuilt": False, "vllm": "0.35.0", "native_patch": "", **empty, **changes}
    return Manifest(target, wanted.platform, list(wanted.archs), **fields)


@pytest.mark.parametrize(
    ("target", "archs", "expected"),
    [
        ("cuda", "", "sm_80 sm_86 sm_89 sm_90 sm_100 sm_120"),
        ("Blackwell", "", "sm_120"),
        ("rocm", "", "gfx1100 gfx1101 gfx1102 gfx1150 gfx1151 gfx1200 gfx1201"),
        ("xpu", "", "bmg-g21 bmg-g31"),
        ("cuda", "12.0; 8.6", "sm_86 sm_120"),
        ("cuda", "RTX_4090,sm89", "sm_89"),
        ("rocm", "GFX1201 rx-7900-xtx", "gfx1100 gfx1201"),
        ("xpu", "bmg_g31", "bmg-g31"),
    ],
)
def test_architectures_come_from_the_cards(target, archs, expected):
    assert recipe.choose(target, archs).archs == tuple(expected.split())


@pytest.mark.parametrize(
    ("target", "archs", "said"),
    [
        ("blackwell", "8.6", "some of: sm_120"),
        ("rocm", "$(reboot)", r"cannot be built for '\$\(reboot\)'"),
        ("cpu", "avx2", "ANYCARD_ISA"),
        ("rcom", "", "one of: cpu, xpu, rocm"),
    ],
)
def test_a_wrong_target_or_architecture_is_named(target, archs, said):
    with pytest.raises(AnycardError, match=said):
        recipe.choose(target, archs)


@pytest.mark.parametrize(
    ("target", "choices", "compiles", "stock"),
    [
        ("cuda", {}, False, True),
        ("cuda", {"archs": "8.6"}, False, True),
        ("cuda", {"from_source": True}, True, False),
        ("blackwell", {}, True, False),
        ("blackwell", {"prebuilt": True}, False, True),
        ("rocm", {}, True, False),
        ("rocm", {"prebuilt": True}, False, True),
        ("xpu", {}, False, False),
        ("xpu", {"archs": "bmg-g21"}, True, False),
        ("xpu", {"from_source": True}, True, False),
    ],
)
def test_which_builds_compile(target, choices, compiles, stock):
    wanted = recipe.choose(target, **choices)
    assert (wanted.compiles, wanted.has_stock_kernels) == (compiles, stock)


def test_prebuilt_cannot_give_what_only_a_compile_does():
    assert "gfx1102" not in recipe.choose("rocm", prebuilt=True).archs
    with pytest.raises(AnycardError, match="no code for gfx1102"):
        recipe.choose("rocm", "rx-7600", prebuilt=True)
    with pytest.raises(AnycardError, match="Drop one"):
        recipe.choose("cuda", prebuilt=True, from_source=True)


def test_flashinfer_is_fetched_for_the_images_architectures_alone(tmp_path):
    (tmp_path / "docker").mkdir()
    (tmp_path / "docker/Dockerfile").write_text("ARG CUDA_VERSION=13.2.1\n")

    def download(*choice):
        return upstream.build_arguments(tmp_path, recipe.choose(*choice))["FLASHINFER_DOWNLOAD"]

    assert download("blackwell") == "install-jit-cache-wheel --sm=sm_120"
    assert download("cuda", "8.6 10.0") == "download-kernels --sm=sm_86 --sm=sm_100"


def test_every_base_image_names_its_registry():
    for name in pins.load().images.values():
        assert "." in name.partition("/")[0] and name.count("/") == 2, name


def test_every_package_of_the_cuda_image_is_pinned_by_version_and_hash():
    pinned = pins.load()
    lines = [*pinned.cuda_packages, *pinned.cuda_build_packages]
    for line in lines:
        assert re.fullmatch(r"[\w.-]+==[\w.]+( --hash=sha256:[0-9a-f]{64})+", line)
    versions = dict(line.split()[0].split("==") for line in lines)
    assert len(versions) == len(lines)
    assert versions["vllm"] == pinned.vllm_version
    assert {"torch", "nvidia-cuda-nvcc", *pinned.media} <= versions.keys()
    on_cpu = dict(line.split()[0].split("==") for line in pinned.packages)
    assert all(versions[name] == on_cpu[name] for name in pins.CHECKPOINT_READERS)


def test_the_audit_finds_a_driver_that_fails_on_a_geforce(tmp_path):
    assert not list(image.forward_compatibility(tmp_path))
    Machine(tmp_path).write("usr/local/cuda-13.2/compat/libcuda.so.595.58.03")
    [fault] = image.forward_compatibility(tmp_path)
    assert "error 804" in fault


@pytest.fixture
def broken_cpu_kernels(tmp_path, monkeypatch):
    """The library is there, and the process that loads it dies as it would on an old CPU."""
    (tmp_path / packed.LIBRARY).touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(image, "LOAD_CPU_KERNELS", "import os; os.kill(os.getpid(), 4)")


def test_the_audit_finds_that_our_cpu_kernels_are_absent_on_any_cpu():
    for flags in (packed.CPU_FLAGS, frozenset()):
        assert list(image.cpu_kernels_fault(flags)) == ["our CPU kernels are absent"]


def test_the_audit_finds_that_our_cpu_kernels_do_not_load(broken_cpu_kernels):
    [fault] = image.cpu_kernels_fault(packed.CPU_FLAGS)
    assert fault.startswith("our CPU kernels do not load")


def test_the_audit_does_not_load_our_cpu_kernels_without_avx2(broken_cpu_kernels, capsys):
    assert not list(image.cpu_kernels_fault(packed.CPU_FLAGS - {"avx2"}))
    assert "warning: this CPU lacks avx2," in capsys.readouterr().err


def test_the_stage_that_compiles_our_cpu_kernels_needs_no_other_module_or_package(tmp_path):
    context.copy_cpu_kernels(tmp_path)
    code = "from anycard.build import packed; print(*packed.source_files())"
    command = [sys.executable, "-S", "-P", "-c", code]
    done = subprocess.run(command, env={"PYTHONPATH": tmp_path}, capture_output=True, text=True)
    sources = [tmp_path / f.relative_to(resources.PACKAGE.parent) for f in packed.source_files()]
    assert done.stdout.split() == list(map(str, sources)), done.stderr


def test_no_option_tags_an_image_that_skipped_its_audit():
    with pytest.raises(AnycardError, match="Use --stage"):
        build.build("xpu", ["--target=unaudited"])


@pytest.mark.parametrize(
    "file", sorted(resources.IMAGES.glob("Dockerfile.*")), ids=lambda f: f.name
)
def test_hadolint(file):
    hadolint = Path(sys.executable).with_name("hadolint")
    done = subprocess.run([hadolint, file], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


def test_compile_jobs_follow_the_memory():
    def jobs(gib, **env):
        script = f"source {resources.IMAGES}/build-env.sh; jobs_for {gib}"
        return int(subprocess.check_output([shutil.which("bash"), "-c", script], env=env))

    assert jobs(1 << 20) == 1
    assert 1 <= jobs(1) <= os.cpu_count()
    assert jobs(1 << 20, JOBS="7") == 7


@pytest.mark.parametrize(
    ("compiled", "card", "runs"),
    [
        ("sm_80", "sm_89", True),
        ("sm_89", "sm_86", False),
        ("sm_90", "sm_120", False),
        ("sm_100", "sm_120", False),
        ("sm_120f", "sm_120", True),
        ("sm_100a", "sm_103", False),
        ("gfx1100", "gfx1101", False),
    ],
)
def test_which_code_runs_where(compiled, card, runs):
    assert families.runs_on(compiled, card) == runs


def test_the_audit_finds_an_unpatched_file_and_unpatched_kernels(tmp_path):
    for name in ("a.py", "b.py", "native.patch"):
        (tmp_path / name).write_text(name)
    hashes = {name: sha256(tmp_path / name) for name in ("a.py", "b.py")}
    manifest = built("cuda", patched_files=hashes, native_patch=sha256(tmp_path / "native.patch"))
    assert not list(image.unpatched(tmp_path, tmp_path, manifest))
    (tmp_path / "b.py").write_text("stock")
    (tmp_path / "native.patch").write_text("older")
    assert list(image.unpatched(tmp_path, tmp_path, manifest)) == [
        "b.py lacks our patches",
        "the kernels were built without our patches",
    ]


def test_patches_are_not_laid_over_another_vllm(tmp_path):
    (tmp_path / "a.py").write_text("another release")
    with pytest.raises(AnycardError, match=r"another a\.py than vLLM"):
        install.install(tmp_path, tmp_path, built("cuda", stock_files={"a.py": "0" * 64}))
    assert (tmp_path / "a.py").read_text() == "another release"


def errors(manifest, host):
    found = preflight.findings(manifest, host.root)
    return [(f.code, f"{f.message}. {f.fix}") for f in found if f.severity == "error"]


@pytest.mark.parametrize(
    ("manifest", "fit", "code", "said"),
    [
        (("xpu",), lambda m: m.radeon(), "wrong-platform-build", "TARGET=rocm"),
        (("xpu",), lambda m: m.intel_igpu().geforce(), "wrong-platform-build", "TARGET=cuda"),
        (("cuda",), lambda m: m, "wrong-platform-build", "TARGET=cpu"),
        (("blackwell",), lambda m: m.geforce("10de:2204"), "missing-gpu-arch", "is sm_86"),
        (("cuda",), lambda m: m.geforce(version="570.86.10"), "driver-mismatch", "580"),
    ],
)
def test_a_card_that_does_not_suit_the_image(tmp_path, manifest, fit, code, said):
    [(found, line), *_] = errors(built(*manifest), fit(Machine(tmp_path)))
    assert found == code
    assert said in line


@pytest.mark.parametrize(
    ("card", "prebuilt", "severities"),
    [
        ("10de:2b85", True, ["error"]),
        ("10de:2b85", False, []),
        ("10de:2330", True, ["warning"]),
        ("10de:2204", True, []),
    ],
)
def test_r580_cannot_compile_the_published_ptx(tmp_path, card, prebuilt, severities):
    host = Machine(tmp_path).geforce(card, "580.65.06", bar=128 << 30)
    found = preflight.findings(built("cuda", prebuilt=prebuilt), host.root)
    assert [finding.severity for finding in found] == severities


def test_a_device_that_was_not_passed_in(tmp_path):
    host = Machine(tmp_path).radeon()
    assert not errors(built("rocm"), host)
    (tmp_path / "dev/kfd").unlink()
    [(code, line)] = errors(built("rocm"), host)
    assert (code, "/dev/kfd" in line) == ("device-access", True)


def test_an_image_for_one_of_two_vendors_starts(tmp_path):
    assert not errors(built("xpu"), Machine(tmp_path).geforce().arc())


def test_ipex_is_reported(tmp_path, monkeypatch):
    assert not preflight.leftovers()
    (tmp_path / "intel_extension_for_pytorch.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert "vllm-xpu-kernels replace it" in preflight.leftovers()[0].fix


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file any group")
def test_group_ids_are_those_of_the_nodes(tmp_path):
    (tmp_path / "dri").mkdir()
    for name, group in (("renderD128", 4242), ("card0", 4343)):
        (tmp_path / "dri" / name).touch()
        os.chown(tmp_path / "dri" / name, -1, group)
    expected = {"TARGET": "rocm", "RENDER_GID": "4242", "VIDEO_GID": "4343"}
    assert dotenv.host_values("rocm", tmp_path) == expected
    os.chown(tmp_path / "dri/card0", -1, 4242)
    assert dotenv.host_values("rocm", tmp_path).get("VIDEO_GID") != "4242"


@pytest.mark.parametrize("before", ["TARGET=cpu\nPORT=9\n", "\ufeffTARGET=cpu\r\n\r\nPORT=9"])
def test_recording_keeps_the_users_lines(tmp_path, before):
    (tmp_path / ".env").write_text(before, encoding="utf-8")
    dotenv.record(tmp_path / ".env", {"TARGET": "xpu", "RENDER_GID": "7"})
    assert (tmp_path / ".env").read_text().split() == ["TARGET=xpu", "PORT=9", "RENDER_GID=7"]


def test_the_cpu_images_builder_is_given_every_module_that_it_imports(tmp_path):
    builder = (resources.IMAGES / "Dockerfile.cpu").read_text().partition("\nFROM ${BASE_IMAGE}")[0]
    for line in builder.splitlines():
        if line.startswith("COPY src/anycard/"):
            *patterns, folder = line.split()[1:]
            (tmp_path / folder).mkdir(parents=True)
            for file in (file for pattern in patterns for file in resources.ROOT.glob(pattern)):
                shutil.copy(file, tmp_path / folder)
    command = [sys.executable, "-c", "import anycard.build.bundle"]
    env = {"PYTHONPATH": str(tmp_path / "src")}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
