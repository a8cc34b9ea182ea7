"""A script that prints, as JSON, the entries of the cache that one copy of anycard would use.

`prune` runs this file with each copy on PYTHONPATH, and that copy may be an older release. So it
asks the copy's own build code, with `cache.ensure` replaced by a function that builds nothing.
"""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from anycard import cache
from anycard.build import engine, environments, kernels, pins, series, source
from anycard.build.images import context
from anycard.hardware import isa


def asked_for(build: Callable[[], object]) -> list[Path]:
    asked = []

    def record(path: Path, make: Callable[[Path], object]) -> Path:
        asked.append(path)
        return path

    cache.ensure = record
    build()
    return asked


def main() -> None:
    pinned, patches = pins.load(), series.load()
    # The links to the plugin are made with no compiler and no network.
    parts = [path for path in asked_for(engine.build) if not path.name.startswith("plugin-")]
    is_built = all(path.exists() for path in parts)
    to_start: list[Path] = []
    to_build = asked_for(lambda: (environments.toolchain(), source.archive(pinned.vllm_version)))
    to_develop = asked_for(lambda: environments.packages("triton", pinned.triton))
    to_develop += asked_for(context.vllm_files)
    for level in isa.BEST_FIRST:
        if level.cpu_flags <= isa.host_flags():  # Any of these may be chosen at the next start.
            os.environ["ANYCARD_ISA"] = level.name
            to_start += [*asked_for(engine.build), kernels.location(patches, level)]
            to_develop += asked_for(lambda: engine.build(baseline=True, for_tests=True))
            to_develop.append(kernels.location(series.load(baseline=True), level))
            with suppress(AttributeError):  # Older releases do not name it.
                to_build.append(kernels.work_folder(patches, level))
    with suppress(ImportError):  # Older releases have no completion.
        to_develop.append(import_module("anycard.completion.arguments").location())
    needs = {
        "required": [path.name for path in to_start + ([] if is_built else to_build)],
        "useful": [path.name for path in to_build + to_develop],
        "tools": pinned.tools["host"],
    }
    print(json.dumps(needs))


if __name__ == "__main__":
    main()
