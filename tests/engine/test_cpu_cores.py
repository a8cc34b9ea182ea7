"""The choice of cores, on the files that Linux shows for some kinds of CPU."""

from types import SimpleNamespace

import pytest

from anycard_engine.decoding import cores

PERFORMANCE, EFFICIENCY, LOW_POWER = (5400000, True), (4600000, True), (2500000, False)


@pytest.mark.parametrize(
    ("kinds", "order"),
    [
        ([PERFORMANCE, EFFICIENCY, EFFICIENCY, PERFORMANCE], [0, 3, 1, 2]),
        ([EFFICIENCY, PERFORMANCE, LOW_POWER, LOW_POWER], [1, 0]),
        ([(None, False)] * 3, [0, 1, 2]),
        ([("<unknown>", True)] * 2, [0, 1]),
    ],
    ids=["desktop", "laptop", "virtual machine", "no driver"],
)
def test_the_fastest_cores_come_first(tmp_path, kinds, order):
    for number, (frequency, has_shared_cache) in enumerate(kinds):
        folder = tmp_path / f"cpu{number}"
        (folder / "cache" / ("index3" if has_shared_cache else "index2")).mkdir(parents=True)
        if frequency:
            (folder / "cpufreq").mkdir()
            (folder / "cpufreq/cpuinfo_max_freq").write_text(f"{frequency}\n")
    given = [SimpleNamespace(id=number) for number in reversed(range(len(kinds)))]
    assert [core.id for core in cores.fastest_first(given, tmp_path)] == order
