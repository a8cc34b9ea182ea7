"""The named cases on every card, ours and stock's, and the table in docs/reference/formats.md."""

import re
from functools import cache

from anycard.hardware import isa
from rehearsal.rehearse import dtype_of, rehearse, rehearse_on_a_card, tolerance
from support import cases, generating, jobs, nats
from support.servers import ROOT

PAGE = ROOT / "docs/reference/formats.md"
TABLE = re.compile(r"(?<=<!-- table -->\n).*?(?=<!-- /table -->)", re.DOTALL)
STOCK_HAS_INT4 = isa.current().name != "avx2"
# Stock's CPU kernels, and so its results, depend on the instruction set.
IS_LIKE_THE_TABLE = isa.current().name == "avx512-bf16"
# A failure of our stand-in must never be entered as one of vLLM's.
# Stock does call Marlin on cards that have none.
STAND_IN_GAP = re.compile(
    "_OpNamespace(?!.*marlin_repack)|MagicMock|'Group'|no reference reads|process died|Import"
)
FLOAT_REFERENCE = re.compile(r"rehearsal/(float_\w+|reference_floats)\.py")
CASES = cases.NAMED | cases.FLOATS | cases.GGUF
# Stock binds each rank to a NUMA node of its own, which is not the fault under test here.
ONE_NODE = {"VLLM_CPU_OMP_THREADS_BIND": "nobind"}


@cache
def _rehearsed(card, baseline):
    job = rehearse if baseline or card == "cpu" else rehearse_on_a_card
    work = [(job, (case,)) for case in CASES.values()]
    return dict(zip(CASES, jobs.run(work, card, baseline), strict=True))


def rehearsed(card, baseline=False):
    return _rehearsed(card, baseline)


def served(baseline=False):
    return _served(baseline)


@cache
def _served(baseline):
    """What stock cannot even load is not started."""
    results = dict(rehearsed("cpu", baseline))
    names = [name for name, result in results.items() if not (baseline and "failed" in result)]
    work = [(generating.serve, (CASES[name],)) for name in names]
    outcomes = jobs.run(work, baseline=baseline, **ONE_NODE if baseline else {})
    return results | {name: results[name] | got for name, got in zip(names, outcomes, strict=True)}


def rounds_inputs_unasked(result, case):
    """The checkpoint quantizes only its weights, and a kernel rounds the inputs to as few bits."""
    return case.format.endswith("-a16") and (4 if "fp4" in case.format else 8) in result["rounded"]


def _verdict(result, case, limit):
    if "failed" in result:
        assert not STAND_IN_GAP.search(result["failed"]), result["traceback"]
        assert not FLOAT_REFERENCE.search(result["traceback"]), result["traceback"]
        # It loaded, and a reference kernel could not read what it was handed.
        return "**misloaded**" if "rehearsal/layouts.py" in result["traceback"] else "fails"
    if result["error"] > limit or rounds_inputs_unasked(result, case):
        return "**inexact**" if dtype_of(case) == "bfloat16" else "**wrong**"
    names = [name for kind in ("linear", "experts") for name in result["kernels"].get(kind, [])]
    # Stock's classes and our table spell some expert kernels differently.
    short = (re.sub(r"W[N4n]A16|wNa16", "", name).replace("Rdna3", "RDNA3") for name in names)
    return " + ".join(dict.fromkeys(name.partition("/")[0] for name in short))


def _served_verdict(name, baseline):
    verdict = _verdict(served(baseline)[name], CASES[name], nats.TOLERANCE)
    return verdict if verdict in ("fails", "**wrong**", "**inexact**") else "right"


def table():
    gpus = [card for card in cases.CARDS if card != "cpu"]
    lines = [["Checkpoint", *gpus, "cpu"], ["---"] * (len(gpus) + 2)]
    for name, case in CASES.items():
        cells = [
            f"{_verdict(rehearsed(card)[name], case, tolerance(card, case))}, rehearsed"
            f"<br>stock: {_verdict(rehearsed(card, True)[name], case, tolerance(card, case))}"
            for card in gpus
        ]
        # Kernel names on a CPU depend on its instruction set, so these cells leave them out.
        ours = _served_verdict(name, baseline=False)
        stock = _served_verdict(name, baseline=True) if IS_LIKE_THE_TABLE else "not run"
        lines.append([name, *cells, f"{ours}, served<br>stock: {stock}"])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def comparable(text):
    return text if IS_LIKE_THE_TABLE else re.sub(r"(served)<br>stock: [^|]*", r"\1", text)


def write_page():
    assert IS_LIKE_THE_TABLE, "stock's results in the table need a CPU with AVX512-BF16 and no AMX"
    PAGE.write_text(TABLE.sub(lambda _: table(), PAGE.read_text()))
