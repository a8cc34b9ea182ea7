"""The kit's own logic, with no torch and no network."""

import json
import os
import subprocess
import sys
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

import psutil
import pytest

from anycard.build import pins as product_pins
from anycard.build import series
from anycard.errors import AnycardError
from anycard.plan import card_kernels
from kit import cases, layout, marlin, native, pack, pins, run, steps, tasks

BINDINGS = """\
  ops.def("kept(Tensor x) -> ()");
  ops.def("dropped(Tensor x) -> ()");
// A comment that mentions ops.impl("name", &function) has no semicolon.
STABLE_TORCH_LIBRARY_IMPL(_C, CUDA, ops) {
  ops.impl("kept", TORCH_BOX(&kept));
  ops.impl(
      "dropped",
      TORCH_BOX(&dropped));
  ops.impl("kept.out", TORCH_BOX(&kept_out));
}
"""


def test_bindings_keep_every_schema_and_only_the_chosen_kernels():
    kept = native.keep_only(BINDINGS, ["kept"])
    assert kept.split() == [*BINDINGS.partition("  ops.impl(\n")[0].split(), "}"]


def test_marlin_is_compiled_only_for_the_chosen_cases():
    gptq, awq = marlin.Variant(4, True, "bfloat16", 128), marlin.Variant(4, False, "float16", 128)
    wanted = cases.marlin_for(["compile", "serve/gptq-moe", "serve/awq-dense"])
    assert wanted == {marlin.DENSE: {gptq, awq}, marlin.EXPERTS: {gptq}}
    others = ("verify", "experts", "serve/nvfp4-moe", "serve/gpt-oss", "serve/gguf-q4-0-moe")
    for chosen in (["compile"], *(["serve/gptq-moe", other] for other in others)):
        assert list(cases.marlin_for(chosen).values()) == [marlin.VARIANTS] * 2


def test_the_kit_carries_the_products_versions_by_hash():
    carried, held = pins.load().carried, pins.versions(product_pins.load().packages)
    for name in ("compressed-tensors", "pydantic", "fastapi", "transformers", "xgrammar"):
        assert pins.versions(carried)[name] == held[name], "run `make kit-lock`"
    assert all("--hash=sha256:" in line for line in carried)
    assert "://" not in pins.PINS_FILE.read_text()


def test_the_bridge_touches_no_file_that_the_product_patches():
    bridge, product = (
        {file for patch in patches for file in patch.diffs}
        for patches in (series.load(layout.BRIDGE), series.load())
    )
    assert bridge
    assert not bridge & product


def test_a_kit_that_cannot_travel_is_refused():
    pack.require_fit(64 << 20)
    with pytest.raises(AnycardError, match="64 MiB may travel"):
        pack.require_fit((64 << 20) + 1)


def test_the_checkouts_size_counts_untracked_files_and_not_ignored_ones(tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    (tmp_path / ".gitignore").write_text("big\n")
    (tmp_path / "big").write_bytes(bytes(1000))
    (tmp_path / "with space").write_bytes(bytes(10))
    assert pack.checkout_bytes(tmp_path) == 14


def test_an_absent_or_stale_kit_is_refused(tmp_path):
    with pytest.raises(AnycardError, match="holds no kit"):
        layout.load(tmp_path, "sm_90")
    (tmp_path / layout.INDEX).write_text(json.dumps(layout.part_names() | {"vllm": "older"}))
    with pytest.raises(AnycardError, match="other patches or pins"):
        layout.load(tmp_path, "sm_90")


def test_stock_is_given_neither_the_patched_tree_nor_the_plugin(tmp_path, monkeypatch):
    laid_out = layout.Layout(tmp_path, layout.part_names(), "sm_90")
    monkeypatch.setenv("PYTHONPATH", laid_out.environment("patched")["PYTHONPATH"])
    path = laid_out.environment("stock")["PYTHONPATH"].split(os.pathsep)
    assert path[0].endswith("/stock")
    assert not any(entry.endswith("/patched") for entry in path)


def test_dense_and_moe_models_are_both_served_and_timed():
    for step in ("serve", "time"):
        assert {"Marlin", "MarlinExperts"} <= {case.kernel for case in cases.load()[step].values()}


def test_a_case_misses_what_its_log_does_not_show():
    case = cases.load()["serve"]["gptq-dense"]
    row = "8 x o_proj, qkv_proj  gptq 4-bit  none  {}  0.50 (0.50)\n"
    right = row.format("Marlin") + "torch.compile took 9 s\nGraph capturing finished in 2 secs"
    assert case.read_log(right)["missing"] == []
    warmed = right.replace("took", "and initial profiling/warmup run together took")
    assert case.read_log(warmed)["missing"] == []
    slow = row.format("PortableTriton") + row.format("MarlinExperts") + "Marlin failed its trial"
    assert case.read_log(slow)["missing"] == ["compiled", "graphs", "Marlin"]
    advised = "[loader.py:1] PortableTriton is a slow fallback: 2 x o_proj. Marlin takes Q4_0."
    assert case.read_log(f"[loader.py:1] {row.format('Marlin')}{advised}")["plan"] == [
        row.format("Marlin").strip()
    ]


def test_a_mistyped_case_gets_one_line(tmp_path):
    (tmp_path / "cases.toml").write_text('[serve]\na = { formt = "gptq" }')
    with pytest.raises(AnycardError, match="formt"):
        cases.load(tmp_path / "cases.toml")


def test_a_step_or_case_alone_brings_what_it_needs():
    names = run.task_names()
    assert run.choose([], names) == names
    assert run.choose(["unpack"], names) == ["unpack"]
    assert run.choose(["Serve/GPTQ_moe"], names) == ["unpack", "compile", "serve/gptq-moe"]
    assert run.choose(["kernels/floats"], names) == ["unpack", "kernels/floats"]
    assert run.choose(["time"], names)[2:] == [f"time/{name}" for name in cases.load()["time"]]
    with pytest.raises(AnycardError, match="Did you mean 'verify'"):
        run.choose(["verfy"], names)


def test_every_kernel_test_that_uses_a_card_is_a_task():
    files = {file.stem for file in (layout.ROOT / "tests/kernels").glob("test_*.py")}
    tested = {name.replace("kernels/", "test_") for name in run.task_names()}
    assert files - tested == {"test_compiled"}


def test_a_case_with_no_flags_and_each_benchmark_have_the_card_to_themselves():
    batches = run.batches(run.task_names())
    assert sorted(name for batch in batches for name in batch) == sorted(run.task_names())
    assert cases.load()["serve"]["gptq-dense"].arguments == []
    assert batches[:2] == [["unpack"], ["compile"]]
    assert all([name] in batches for name in ("serve/gptq-dense", "bandwidth/gguf", "hand-off"))
    assert {"serve/gptq-moe", "verify", "kernels/floats", "time/awq-moe"} <= set(batches[2])


def test_a_timing_waits_until_no_other_task_uses_the_card(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYCARD_CACHE", str(tmp_path))
    events = []

    def time_it(lock):
        with lock:
            steps.Task(None, "", tmp_path, 1, [], lock).wait_for_the_card()
            events.append("timed")

    with ThreadPoolExecutor() as pool:
        with steps.share_the_card():
            timings = [
                pool.submit(time_it, lock) for lock in [steps.share_the_card() for _ in "ab"]
            ]
            assert not wait(timings, timeout=0.2).done
            events.append("served")
        assert not wait(timings, timeout=60).not_done, "two timings wait for each other"
    assert events == ["served", "timed", "timed"]


def test_a_timing_logs_each_round_and_leaves_the_first_out_of_its_medians(capsys):
    found = steps._in_turns("prefill", 10, 40, lambda server, turn: server * (turn or 100))
    assert found == {"patched_tokens_per_s": 30, "stock_tokens_per_s": 120, "ratio": 0.25}
    assert "prefill, round 2: 20.0 tokens/s patched, 80.0 stock" in capsys.readouterr().err


def test_compiled_kernels_travel_and_only_for_their_own_recipe(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYCARD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(layout.metadata, "version", lambda _: "2.11.0")
    here = layout.Layout(tmp_path, layout.part_names(), "sm_90")
    here.kernels.mkdir(parents=True)
    for library in native.LIBRARIES:
        (here.kernels / library).write_text(library)
    (tmp_path / f"{layout.COMPILED}-older.tar.xz").touch()
    here.pack_compiled()
    assert list(tmp_path.glob("*.xz")) == [here.compiled_archive]
    monkeypatch.setenv("ANYCARD_CACHE", str(tmp_path / "another machine"))
    assert {file.read_text() for file in here.unpack_compiled().iterdir()} == {*native.LIBRARIES}
    assert not layout.Layout(tmp_path, layout.part_names(), "sm_120").compiled_archive.exists()
    monkeypatch.setattr(layout, "RECIPE", layout.RECIPE[1:])
    assert not here.compiled_archive.exists()


def scripted(folder, code):
    start = f"import json, os, subprocess, time; os.chdir({str(folder)!r}); {code}"
    return tasks.Task(folder.name, [sys.executable, "-c", start], folder)


def reporting(ok):
    return f"json.dump({{'ok': {ok}}}, open('result.json', 'w'))"


def test_a_task_that_hangs_fails_and_takes_its_server_with_it(tmp_path):
    server = "subprocess.Popen(['sleep', '60'], start_new_session=True)"
    task = scripted(tmp_path / "a", f"print({server}.pid, flush=True); time.sleep(60)")
    task.run(os.environ, 2, time.monotonic() + 60)
    assert task.outcome()["reason"] == "it did not end in 2 s"
    with suppress(psutil.NoSuchProcess):
        psutil.Process(int((task.folder / tasks.LOG).read_text())).wait(10)  # It raises if alive.


@pytest.fixture
def call(tmp_path, monkeypatch):
    """Runs the kit's command, with a line of Python in place of each task's work."""
    monkeypatch.setenv("ANYCARD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(run, "_machine", lambda arch: {"arch": "sm_90"})
    (tmp_path / layout.INDEX).write_text(json.dumps(layout.part_names()))

    def call(work, *arguments):
        def task(name, _layout, results, *_):
            made = scripted(results / name, work.get(name, reporting(True)))
            return tasks.Task(name, made.command, made.folder)

        monkeypatch.setattr(run, "_task", task)
        status = run.main([f"--kit={tmp_path}", f"--out={tmp_path / 'out'}", *arguments])
        return status, json.loads((tmp_path / "out/report.json").read_text())

    return call


def test_a_failed_case_stops_no_other_and_is_repeated_only_when_asked(call, tmp_path):
    work = {"serve/gptq-dense": "raise ValueError('no start')", "verify": reporting(False)}
    status, report = call(work)
    failed = {name for name, found in report["tasks"].items() if found["status"] != "passed"}
    assert (status, report["ok"], failed) == (run.FAILED, False, set(work))
    assert report["tasks"]["serve/gptq-dense"]["reason"] == "ValueError: no start"
    with tarfile.open(tmp_path / "out/logs.tar.gz") as logs:
        assert b"Traceback" in logs.extractfile("serve/gptq-dense/task.log").read()
    assert call({})[0] == run.FAILED
    status, report = call({}, "--again", *work)
    assert (status, report["ok"]) == (run.PASSED, True)


def test_nothing_is_served_after_a_failed_compile(call):
    status, report = call({"compile": reporting(False)})
    assert status == run.FAILED
    assert report["tasks"]["serve/gptq-dense"] == {"status": "unfinished"}


def test_a_call_that_runs_out_of_time_is_resumed_by_the_next(call):
    status, report = call({"verify": "time.sleep(60)"}, "verify", "--minutes=0.05")
    assert (status, report["tasks"]["verify"]) == (run.UNFINISHED, {"status": "unfinished"})
    assert call({}, "verify")[0] == run.PASSED


def test_the_runner_starts_before_the_kits_packages_are_unpacked(tmp_path):
    """Until then there is only what the borrowed machine has, of which the runner needs psutil."""
    assert "psutil" in pins.versions(pins.load().machine)
    (tmp_path / "psutil").symlink_to(psutil.__path__[0])
    path = os.pathsep.join(map(str, (layout.ROOT, layout.ROOT / "src", tmp_path)))
    command = [sys.executable, "-S", "-c", "import kit.__main__, kit.steps"]
    ended = subprocess.run(
        command, env={"PYTHONPATH": path}, capture_output=True, text=True, check=False
    )
    assert (ended.returncode, ended.stderr) == (0, "")


def test_verify_skips_only_kernels_that_exist():
    assert set(cases.skipped_kernels()) < set(card_kernels.registry())


def test_the_rehearsal_skips_what_a_card_skips_and_otherwise_only_floats():
    on_a_card = set(cases.skipped_kernels())
    rehearsed = cases.skipped_kernels(layout.ROOT / "tests/kit/cases.toml")
    assert {name for name in rehearsed if "int" in card_kernels.named(name).encodings} == on_a_card


def test_cases_without_a_verify_table_skip_nothing(tmp_path):
    (tmp_path / "cases.toml").write_text("[serve]\n")
    assert cases.skipped_kernels(tmp_path / "cases.toml") == []
