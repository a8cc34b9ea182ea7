"""`prune` on a cache of our own, whose entries have the real names and hold nothing."""

import os
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from anycard import cache, cli
from anycard.build import engine, environments, pins
from anycard.disk import builds
from support.daemon import described_engine
from support.hub_caches import private_places, process, tree
from support.servers import ROOT

OLD = "0123456789abcdef"
# It makes the entries that a build would, but only the plugin's links have any content.
HOLLOW_BUILD = """
from anycard import cache
from anycard.build import engine, environments
ensure = cache.ensure
cache.ensure = lambda path, make: ensure(path, make if "plugin-" in path.name else lambda _: None)
engine.build(), environments.toolchain()
"""


@pytest.fixture
def root(monkeypatch, tmp_path):
    private_places(monkeypatch, tmp_path)
    (tmp_path / "cache").mkdir()
    return tmp_path / "cache"


@pytest.fixture
def prune(root, capsys):
    def run(*words):
        before = names(root)
        status = cli.main(["prune", *words])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err, gone=before - names(root))

    return run


def names(folder):
    return {path.name for path in folder.iterdir()}


def make(root, *entries):
    for name in entries:
        (root / name).mkdir(parents=True)
        (root / name / "file").write_bytes(b"x" * (1 << 20))
    return set(entries)


def build(source=ROOT / "src"):
    before = names(cache.root())
    env = os.environ | {"PYTHONPATH": str(source)}
    subprocess.run([sys.executable, "-c", HOLLOW_BUILD], env=env, check=True)
    return names(cache.root()) - before - {"locks"}


def tools(root, name, requirements):
    for pin in requirements:
        package = pin.replace("-", "_").replace("==", "-")
        (root / name / f"lib/python3.11/site-packages/{package}.dist-info").mkdir(parents=True)
    (root / f"{name}.log").touch()
    return {name, f"{name}.log"}


def test_old_entries_go_and_the_next_start_builds_nothing(prune, root, monkeypatch):
    build()
    host = pins.load().tools["host"]
    tools(root, f"tools-{OLD[::-1]}", host)
    kinds = ("vllm", "kernels-avx2", "objects-avx512-bf16", "toolchain", "runtime", "packed")
    old = make(root, *(f"{kind}-{OLD}" for kind in kinds), f"packages-{OLD}.partial")
    old |= tools(root, f"tools-{OLD}", [*host[1:], "docker==1.0"])
    before = tree(root)
    dry = prune("--dry-run")
    assert tree(root) == before
    assert set(re.findall(r"Would remove (\S+)", dry.out)) == old
    done = prune()
    assert (done.status, done.gone) == (0, old)
    assert done.out.endswith(f"Freed 7 MiB in {root}.\n")
    assert prune().out == "Nothing to prune.\n"

    toolchain = environments.toolchain().name
    assert prune("--all").gone == {toolchain}
    monkeypatch.setattr(cache, "locked", lambda path: pytest.fail(f"it builds {path}"))
    assert engine.build().runtime.parent == root


def test_the_compiler_stays_while_the_engine_is_unbuilt_and_tests_entries_go_with_all(prune, root):
    build()
    next(root.glob("packed-*")).rmdir()
    for_tests = make(root, f"wheel-{OLD}", f"bench-1b-q4_k_m-{OLD}")
    assert prune().gone == set()
    assert prune("--all").gone == for_tests


def test_what_we_did_not_make_stays(prune, root, tmp_path):
    make(root, "photos", "vllm-notes", f"thesis-{OLD}", f"vllm-{OLD}.bak", "draft.partial")
    make(root, f"photos/vllm-{OLD}", "containers/cpu", "containers/mine", f"kit-results-{OLD}")
    (root / f"source-{OLD}").write_text("a file")
    (root / f"runtime-{OLD}").symlink_to(root / "photos")
    before = tree(root)
    (root / f"vllm-{OLD}").mkdir()
    (root / f"vllm-{OLD}/link").symlink_to(root / "photos")
    assert prune("--all").gone == {f"vllm-{OLD}"}
    assert {name: data for name, data in tree(root).items() if "locks" not in name} == before


def test_a_missing_cache_is_not_made(root, capsys):
    root.rmdir()
    assert cli.main(["prune"]) == 0
    assert (capsys.readouterr().out, root.exists()) == ("Nothing to prune.\n", False)


def test_what_a_process_uses_or_a_build_has_locked_stays(prune, root, tmp_path):
    kinds = ("runtime", "packages", "vllm", "source", "toolchain")
    program, imported, opened, entered, unused = (root / f"{kind}-{OLD}" for kind in kinds)
    old = make(root, *(f"{kind}-{OLD}" for kind in kinds), f"packed-{OLD}.partial")
    (tmp_path / "alias").symlink_to(root)
    env = {"PYTHONPATH": f"/nowhere:{tmp_path}/alias/{imported.name}", "OLDPWD": str(unused)}
    code = f"file = open({str(opened / 'file')!r})"
    with (
        process(program / "bin/python", f"/other/{unused.name}", code=code, env=env, cwd=entered),
        cache.locked(root / f"packed-{OLD}"),
    ):
        assert prune().gone == {unused.name}
    assert prune().gone == old - {unused.name}


def test_another_checkout_keeps_its_entries_until_it_is_gone(prune, root, tmp_path):
    build()
    other = tmp_path / "other"
    for folder in ("src", "images", "patches", "configs"):
        shutil.copytree(ROOT / folder, other / folder, ignore=shutil.ignore_patterns("models"))
    with next(other.glob("src/anycard_engine/kernels/cpu/*.cpp")).open("a") as file:
        file.write("\n")
    its_own = build(other / "src")
    assert {name.partition("-")[0] for name in its_own} == {"plugin", "packed"}
    old = make(root, f"vllm-{OLD}")
    assert prune().gone == old

    old = make(root, f"vllm-{OLD}")
    (other / "images/pins.toml").write_text("half of a merge")
    unsure = prune()
    assert (unsure.gone, str(other) in unsure.err) == (set(), True)
    shutil.rmtree(other)
    assert prune().gone == its_own | old


def test_the_tools_script_records_its_checkout_once(root):
    python = root / "python"
    python.write_text(
        '#!/bin/sh\n[ "$1" = -m ] || exit 0\nmkdir -p "$4/bin"\n'
        'for name in pip python; do ln -s /bin/true "$4/bin/$name"; done\n'
    )
    python.chmod(0o755)
    for _ in range(2):
        env = os.environ | {"PYTHON": str(python)}
        subprocess.run([ROOT / "scripts/venv.sh", "host"], env=env, check=True)
    [record] = root.glob("tools-*/checkouts")
    assert record.read_text() == f"{ROOT.resolve()}\n"


def test_only_replaced_images_and_their_caches_are_offered(prune, root, monkeypatch, tmp_path):
    def image(name, tags, labels=(("anycard.target", "cpu"),), digests=()):
        row = {"Id": f"sha256:{name}", "RepoTags": tags, "RepoDigests": list(digests)}
        return row | {"Labels": dict(labels), "Size": 1 << 30}

    for target in ("cpu", "cuda", "rocm"):
        make(root, f"containers/{target}/.cache", f"containers/{target}/inductor")
    with described_engine(monkeypatch, tmp_path / "bin") as answers:
        answers["images/json"] = [
            image("current", ["localhost/anycard:cpu"]),
            image("replaced", ["<none>:<none>"]),
            image("untagged", None),
            image("running", []),
            image("derived", ["mine:latest"]),
            image("pulled", [], digests=["registry.example/anycard@sha256:1"]),
            image("foreign", [], labels=()),
        ]
        mounts = [{"Source": str(root / "containers/cuda")}]
        answers["containers/json"] = [{"ImageID": "sha256:running", "Mounts": mounts}]
        offered = r"Would remove (?:image |containers/)(\w+)"
        assert re.findall(offered, prune("-n").out) == ["rocm", "replaced", "untagged"]
        assert re.findall(offered, prune("-n", "--all").out)[:3] == ["cpu", "rocm", "replaced"]
        assert prune("--no-images", "--all").out == "Nothing to prune.\n"
        refused = prune()  # This engine refuses every change.
    assert (refused.status, refused.err.count("cannot remove image")) == (1, 2)
    assert names(root / "containers") == {"cpu", "cuda"}


def test_prune_knows_every_kind_of_entry_that_the_source_makes():
    source = "".join(file.read_text() for file in ROOT.glob("src/**/*.py"))
    made = re.findall(r'(?:cache\.entry|_conda_prefix|\.packages)\(\s*f?"([^"]+)"', source)
    assert len(made) > 10
    kinds = {re.sub(r"\{.*\}", "avx2", kind) for kind in made}
    assert [kind for kind in kinds if not re.fullmatch("|".join(builds.KINDS), kind)] == []
