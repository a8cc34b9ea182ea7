import os
from dataclasses import replace

import pytest

from support import logged

TOLERANCES = {"Llama-3.1-8B": 0.02, "Mistral-Small-3.1 W4": 0.05}
# By the cache that was logged.
MISSES = {
    3.99: "this launch, on auto-round's own kernels, held 4.4 GiB beside its weights",
    7.09: "the release is 4% larger than the layout that we assume for it",
}


@pytest.mark.parametrize("row", [row for row in logged.ROWS if row.model in TOLERANCES], ids=str)
def test_weights_match_what_real_cards_logged(row, tmp_path):
    verdict = logged.judge(row, tmp_path)
    assert verdict.ok, verdict.findings[0]
    wanted = pytest.approx(row.weights * logged.GIB, rel=TOLERANCES[row.model])
    assert verdict.weights_bytes_per_gpu == wanted


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("logged")


def _hybrids():
    for row in logged.HYBRIDS:
        marks = []
        if "27B" not in row.model and os.environ.get("THOROUGH") != "1":
            marks.append(pytest.mark.skip(reason="its 100,000 tensors and more need THOROUGH=1"))
        if reason := MISSES.get(row.caches[0]):
            marks.append(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))
        yield pytest.param(row, marks=marks, id=str(row))


@pytest.mark.parametrize("row", list(_hybrids()))
def test_a_hybrids_cache_is_within_a_tenth_of_the_logged_one(row, scratch):
    spent = logged.judge(row, scratch, reserve=False).memory[0]
    assert spent.kv_cache == pytest.approx(row.caches[0] * logged.GIB, rel=0.1)


@pytest.mark.parametrize("args", [logged.TWO_LONG, logged.TWO_LONG | logged.MTP])
def test_the_full_context_that_ran_on_two_3090s_gets_a_yes(args, scratch):
    verdict = logged.judge(replace(logged.FITTED[0], args=args), scratch)
    assert (verdict.answer, verdict.context) == ("yes", 262144), verdict.findings[0]
