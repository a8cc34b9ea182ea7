"""Whole failed starts, in which the line that names the cause is not the loudest or the last."""

import re

import pytest

from anycard.explain import explain
from support.logs import ANSWERED, GAVE_UP, LOADING, READY, START, codes, said

WORKER = "Worker_TP0 pid=11"
CAUSED = "The above exception was the direct cause of the following exception:"
HANDLING = "During handling of the above exception, another exception occurred:"


def raised(exception, *places):
    """A traceback through `places`, each a file under site-packages and a function."""
    lines = ["Traceback (most recent call last):"]
    for place in places:
        file, function = place.split()
        lines += [f'  File "/venv/site-packages/{file}", line 12, in {function}', "    step()"]
    return [*lines, *exception.splitlines()]


def failed_start(*lines, before=()):
    """A worker's failure, followed by those of the engine and the API server."""
    engine = raised("Exception: WorkerProc initialization failed", "vllm/v1/engine/core.py run")
    return [
        *START,
        *before,
        *said("ERROR", "WorkerProc failed to start.", *lines, who=WORKER),
        *said("ERROR", "EngineCore failed to start.", *engine),
        *GAVE_UP,
    ]


def root(log):
    return explain(log).causes[0]


def test_intels_runtime_aborts():
    abort = ["Abort was called at 84 line in file:", "../../neo/shared/source/a/linear_stream.h"]
    cause = root([*START, *LOADING, *abort, *GAVE_UP])
    assert cause.finding.code == "gpu-fault"
    assert [line.text for line in cause.evidence] == abort


def test_error_in_tritons_language_under_a_compilation_error():
    log = failed_start(
        *raised("ValueError: a size is odd", "triton/language/core.py wrapper"),
        CAUSED,
        *raised(
            "triton.compiler.errors.CompilationError: at 9:4:\n    offsets = tl.arange(0, N)",
            "vllm/v1/attention/ops/a.py attend",
            "triton/compiler/compiler.py make_ir",
        ),
    )
    cause = root(log)
    assert cause.finding.code == "compile-failed"
    assert "a size is odd" in cause.finding.message


def test_a_warning_explains_a_missing_class():
    warning = said(
        "WARNING",
        "Failed to import from vllm._C with ImportError('libtorch_hip.so: cannot open shared "
        "object file: No such file or directory')",
    )
    missing = raised(
        "RuntimeError: Tried to instantiate class '_C.ScalarType', but it does not exist!",
        "torch/_classes.py __getattr__",
    )
    cause = root([*warning, *missing])
    assert cause.finding.code == "wrong-platform-build"
    assert [line.number for line in cause.evidence][:: len(cause.evidence) - 1] == [1, 5]
    assert codes([*warning, *START, *READY]) == []


def test_experts_that_would_need_padding():
    error = (
        "NotImplementedError: ('Intermediate size padding for w1 and w3, for %s NvFp4 backend, "
        "but this is not currently supported', 'VLLM_CUTLASS')"
    )
    log = failed_start(*raised(error, "vllm/model_executor/layers/quantization/a.py prepare"))
    assert codes(log) == ["tp-vs-group-size"]


@pytest.mark.parametrize(("weights", "is_too_large"), [(15.5, True), (8.1, False)])
def test_out_of_memory_is_set_against_the_weights(weights, is_too_large):
    error = "torch.OutOfMemoryError: HIP out of memory. GPU 0 has a total capacity of 15.92 GiB"
    loaded = said("INFO", f"Model loading took {weights} GiB", who=WORKER)
    finding = root(failed_start(*raised(error, "vllm/a.py forward"), before=loaded)).finding
    assert finding.code == "oom"
    assert ("too large" in finding.message) == is_too_large
    assert ("lower --gpu-memory-utilization" in finding.fix) != is_too_large


def test_collective_that_a_graph_cannot_record():
    error = "RuntimeError: oneCCL: EXCEPTION: sched algorithms do not support sycl_graph recording"
    [cause] = explain(failed_start(*raised(error, "torch/distributed/a.py all_reduce"))).causes
    assert "--enforce-eager" in cause.finding.fix
    assert "Graph capture" in cause.finding.message


def test_fp8_cache_that_the_checkpoint_turned_on():
    error = "ValueError: FP8 KV cache is not supported on this card (compute capability 8.6)"
    log = failed_start(*raised(error, "vllm/v1/attention/backends/triton_attn.py __init__"))
    fix = root([line.replace("torch.float16", "torch.bfloat16") for line in log]).finding.fix
    assert fix.startswith("Pass --kv-cache-dtype bfloat16.")
    assert root(log).finding.fix.startswith("Pass --kv-cache-dtype float16.")


def test_the_failure_outranks_the_clean_up_that_it_broke():
    torn = raised("AttributeError: 'Worker' object has no attribute 'x'", "vllm/v1/a.py shutdown")
    cause = root(failed_start(*raised("mylib.Trouble: stuck", "mylib/a.py f"), HANDLING, *torn))
    assert cause.finding.message.endswith("mylib.Trouble: stuck")


def test_an_expected_miss_yields_to_what_was_raised_for_it():
    miss = raised("KeyError: 'a'", "mylib/a.py look_up")
    cause = root(failed_start(*miss, HANDLING, *raised("mylib.Trouble: no a", "mylib/a.py f")))
    assert cause.finding.message.endswith("mylib.Trouble: no a")


def test_a_dying_engine_is_not_saved_by_a_late_answer():
    crash = raised("mylib.Trouble: stuck", "mylib/a.py f")
    dying = said("ERROR", "EngineCore encountered a fatal error.", *crash)
    assert root([*START, *READY, *dying, *ANSWERED]).finding.message.endswith("stuck")


def test_an_engine_that_is_killed_is_not_explained_by_its_clients_errors():
    gone = said("WARNING", "[shutdown] MPClient: engine core exited unexpectedly; starting cleanup")
    dead = "vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue."
    cut = "vllm.entrypoints.anthropic.serving._StreamError: The server had an error."
    after = [
        *said("ERROR", "AsyncLLM output_handler failed.", *raised(dead, "vllm/a.py f")),
        *said("ERROR", "Error in message stream converter.", *raised(cut, "vllm/b.py f")),
    ]
    assert root([*START, *READY, *gone, *after]).rule.id == "ended-while-serving"
    crash = said(
        "ERROR", "EngineCore encountered a fatal error.", *raised("a.Trouble: x", "a.py f")
    )
    assert root([*START, *READY, *crash, *gone, *after]).finding.message.endswith("Trouble: x")


@pytest.mark.parametrize(
    ("cause", "fix", "code"),
    [
        ("the tensor a.scales in m.safetensors holds NaN.", "Download it again.", "bad-shard"),
        (
            "the model's output is NaN in float16, so it cannot be served.",
            "Pass --dtype bfloat16.",
            "garbage-output",
        ),
        (
            "the config says awq, and a.qweight is packed as GPTQ.",
            "Restore config.json.",
            "config-mismatch",
        ),
        ("something new is wrong, and out of memory is not it.", "Mend it.", "refused"),
    ],
)
def test_our_refusal_is_quoted_as_the_cause(cause, fix, code):
    for log in (
        [*START, *LOADING, f"anycard: {cause} {fix}", "vllm-1 exited with code 2"],
        failed_start(*raised(f"anycard.errors.AnycardError: {cause} {fix}", "anycard/a.py f")),
    ):
        finding = root(log).finding
        assert (finding.code, finding.message) == (code, cause)
        assert finding.fix.startswith(fix)


def test_the_place_of_an_aftermath_is_no_cause():
    gave_up = raised(GAVE_UP[-1], "vllm/v1/engine/utils.py wait_for_engine_startup")
    finding = root([*START, *LOADING, *gave_up]).finding
    assert finding.code == "unknown"
    assert "only what followed" in finding.message


def test_a_silent_death_is_judged_by_how_far_the_start_got():
    bar = "Loading safetensors checkpoint shards:  21% Completed | 8/39 [00:05<00:20, 2.00s/it]"
    assert codes([*START, bar, *GAVE_UP]) == ["oom"]
    assert codes([*START, bar, *LOADING, *GAVE_UP]) == ["unknown"]


def test_a_message_that_is_logged_before_its_traceback_is_read_with_it():
    message = "The size of tensor a (1024) must match the size of tensor b (2048)"
    error = raised(f"RuntimeError: {message}", "vllm/model_executor/models/a.py forward")
    assert codes(said("ERROR", message, *error)) == ["engine-bug"]


@pytest.mark.parametrize(
    "relay",
    [
        "ray.exceptions.RayTaskError(Trouble): ray::RayWorkerWrapper.execute_method()",
        "subprocess.CalledProcessError: Command 'vllm.model_executor.models.registry' returned 1",
        "torch.distributed.DistBackendError: NCCL error: remote process exited",
        "RuntimeError: Worker failed with error 'stuck'",
    ],
)
def test_what_relays_a_failure_yields_to_it(relay):
    relayed = said("ERROR", *raised(relay, "vllm/v1/a.py get"))
    own = said("ERROR", *raised("mylib.Trouble: stuck", "mylib/a.py f"), who=WORKER)
    assert root([*relayed, *own]).event.text == "mylib.Trouble: stuck"
    assert root(relayed).event.text == relay


@pytest.mark.parametrize(
    "earlier",
    [
        said(
            "ERROR",
            *raised("ImportError: cannot import name 'a'", "vllm/a.py load_plugins_by_group"),
        ),
        raised(
            "PermissionError: [Errno 13] Permission denied: '/a'", "vllm/a.py _report_usage_once"
        ),
        said(
            "ERROR",
            *raised("ModuleNotFoundError: No module named 'a'", "a.py f"),
            who="APIServer pid=1",
        ),
    ],
)
def test_an_error_that_the_start_got_past_is_no_cause(earlier):
    log = failed_start(*raised("mylib.Trouble: stuck", "mylib/a.py f"), before=earlier)
    assert root(log).event.text == "mylib.Trouble: stuck"


@pytest.mark.parametrize(
    ("place", "code"),
    [
        ("torch/distributed/distributed_c10d.py", "collective-init-error"),
        ("triton/compiler/compiler.py", "compile-failed"),
        ("torch/_ops.py", "gpu-fault"),
    ],
)
def test_a_crash_is_placed_by_the_stack_of_its_own_thread(place, code):
    dump = [
        "Fatal Python error: Segmentation fault",
        "Thread 0x1 (most recent call first):",
        '  File "<frozen importlib._bootstrap>", line 2 in wait',
        "Current thread 0x2 (most recent call first):",
        f'  File "/venv/{place}", line 2 in run',
        '  File "/venv/vllm/a.py", line 2 in <module>',
    ]
    assert codes([*START, *LOADING, *dump, *GAVE_UP]) == [code]


@pytest.mark.parametrize("column", range(30, 108, 4))
def test_frame_that_a_terminal_wrapped(column):
    log = raised("KeyError: 'vision.a'", "vllm/model_executor/models/llama.py load_weights")
    log = [f"({WORKER}) {line}" for line in log]
    log[1:2] = log[1][:column], log[1][column:]
    assert codes(log) == ["ignore-target-naming"]


def test_progress_that_is_printed_late_does_not_excuse_an_uncaught_exception():
    ended = raised("mylib.Trouble: stuck", "multiprocessing/process.py _bootstrap", "mylib/a.py f")
    bar = "Loading safetensors checkpoint shards:   0% Completed | 0/4 [00:00<?, ?it/s]"
    assert root([*ended, bar, *GAVE_UP]).event.text == "mylib.Trouble: stuck"


def test_paths_from_windows():
    log = raised("ValueError: a size is odd", "triton/language/core.py wrapper")
    assert codes([line.replace("/", "\\") for line in log]) == ["compile-failed"]


@pytest.mark.parametrize("name", ["(VllmWorker rank={0} pid=1{0})", "[Worker_TP{0} pid=1{0}]"])
def test_ranks_are_told_apart_however_they_are_named(name):
    loader = raised("KeyError: 'vision.a'", "vllm/model_executor/models/a.py load_weights")
    pairs = zip(loader, raised("EOFError", "vllm/v1/a.py recv"), strict=True)
    log = [f"{name.format(rank)} {line}" for pair in pairs for rank, line in enumerate(pair)]
    assert codes(log) == ["ignore-target-naming"]


@pytest.mark.parametrize("width", [64, 72, 80, 93])
def test_whole_log_that_a_terminal_wrapped(width):
    places = [f"vllm/model_executor/models/{name}.py load_weights" for name in "ghijkl"]
    log = failed_start(*raised("KeyError: 'vision.a'", *places))
    wrapped = [piece for line in log for piece in re.findall(f".{{1,{width}}}", line)]
    assert root(wrapped).finding == root(log).finding
    assert root(log).finding.code == "ignore-target-naming"


def test_the_advice_under_every_cuda_error_is_no_evidence():
    error = "RuntimeError: odd\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions."
    assert codes(raised(error, "mylib/a.py f")) == ["unknown"]


def test_lines_of_one_length_are_not_taken_for_wrapped():
    warnings = said("WARNING", *(f"cannot use the kernel named {name * 40}" for name in "ghijkl"))
    assert codes([*warnings, "torch.OutOfMemoryError: HIP out of memory"]) == ["oom"]
