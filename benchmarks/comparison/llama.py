"""llama.cpp as a contender, with the settings that are fastest here for each measure."""

import json
import os
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from anycard import cache
from anycard.build import environments, pins
from anycard.errors import AnycardError
from anycard.process import say
from comparison import llama_build
from comparison.disturbance import Watch
from comparison.measures import BATCH, DECODE, LONG, PREFILL, Measure

Settings = dict[str, str]
# The search starts from the first value of each.
ATTENTION = {"flash-attn": ("on", "off"), "cache-type": ("f16", "q8_0")}
COMMON = ATTENTION | {"repack": ("on", "off")}
# These suit a machine and not a measure, so the other measures keep what is best for `decode`.
MACHINE = {
    "huge-pages": ("on", "off"),
    "load-mode": ("none", "mmap"),
    "threading": tuple(llama_build.THREADINGS),
    "pinned": ("on", "off"),
}
CHOICES = {
    DECODE: COMMON | MACHINE,
    PREFILL: COMMON | {"ubatch-size": ("512", "256", "128")},
    BATCH: COMMON | {"kv-unified": ("off", "on")},
    LONG: ATTENTION,
}
CLEARLY_SLOWER = 0.8
SHORTEST_CONTEXT = 256  # llama.cpp pads each stream's cache to this.


def fastest(choices: Mapping[str, Sequence[str]], rate: Callable[[Settings], float]) -> Settings:
    """Changes one setting at a time. A challenger runs on either side of the holder, for drift."""
    best = {name: values[0] for name, values in choices.items()}
    held = rate(best)
    for name, values in choices.items():
        for value in values[1:]:
            challenger = best | {name: value}
            if (first := rate(challenger)) < held * CLEARLY_SLOWER:
                continue
            held = rate(best)
            if (mean := (first + rate(challenger)) / 2) > held:
                best, held = challenger, mean
    return best


class Llama:
    def __init__(
        self, name: str, model: Path, measures: tuple[Measure, ...], cores: Sequence[int], log: Path
    ) -> None:
        self.name, self.measures = name, measures
        self.instructions = ""  # Or `llama_build.AVX2`.
        self.threads: int | None = len(cores)
        self._build, self._model = llama_build.build(), model
        # With a tied head, a step of a dense model reads every tensor in the file.
        self.step_bytes = self._model.stat().st_size
        self._cores, self._log = cores, log
        self._chosen: dict[Measure, Settings] = {}
        self._peak_bytes = 0

    def tune(self, measure: Measure, again: bool = False) -> None:
        """Tune `decode` first."""
        watch, inherited = Watch(), self._chosen.get(DECODE, {})

        def trial(settings: Settings) -> float:
            settings = inherited | settings
            if settings["flash-attn"] == "off" and settings["cache-type"] != "f16":
                return 0  # llama.cpp quantizes its cache only under flash attention.
            rate = watch.undisturbed(lambda: self._rate(measure, settings, brief=True))
            say(f"{self.name} {measure.name}: {rate:.1f} with {_words(settings)}")
            return rate

        def search(staging: Path) -> None:
            say(f"finding llama.cpp's best settings for {measure.name}; this happens once")
            (staging / "best.json").write_text(json.dumps(fastest(CHOICES[measure], trial)))
            if watch.disturbed_runs:
                say("that search was disturbed. Repeat it on a quiet machine, with --retune.")

        inputs = self._build.name, self._model.parent.name, self._cores, measure, CHOICES[measure]
        place = cache.entry("llama-cpp-settings", *inputs)
        if again and place.exists():
            (place / "best.json").unlink()
            place.rmdir()
        best = json.loads((cache.ensure(place, search) / "best.json").read_text())
        self._chosen[measure] = inherited | best

    def start(self) -> None:
        """It has no server to start, so this times loading the model and making one token."""
        self._peak_bytes, started = 0, time.perf_counter()
        self._run("llama-bench", self._chosen[DECODE], "-p 0 -n 1 -r 1 --no-warmup -o jsonl")
        self.start_s = time.perf_counter() - started

    def rate(self, measure: Measure) -> float:
        return self._rate(measure, self._chosen[measure])

    def peak_bytes(self) -> int:
        return self._peak_bytes

    def settings(self) -> dict[str, object]:
        chosen = {measure.name: _words(settings) for measure, settings in self._chosen.items()}
        return {"llama-cpp-python": pins.load().llama_cpp_version, **chosen}

    def _rate(self, measure: Measure, settings: Settings, brief: bool = False) -> float:
        """A brief run, for the search, does half the steps, or skips the warm-up of the prompt."""
        prompt, streams = measure.prompt_tokens, measure.streams
        steps = measure.steps // 2 if brief else measure.steps
        if streams == 1:
            work = f"-p 0 -d {prompt} -n {steps}" if steps else f"-p {prompt} -n 0"
            options = f"{work} -r 1 -o jsonl" + " --no-warmup" * (brief and not steps)
            return self._run("llama-bench", settings, options)["avg_ts"]
        context = streams * max(SHORTEST_CONTEXT, prompt + steps)
        # It can exit before its logger has printed the last result, so a small case follows ours.
        options = f"-npp {prompt} -ntg {steps} -npl {streams},1 -c {context} --output-format jsonl"
        options += " --kv-unified" if settings["kv-unified"] == "on" else " --no-kv-unified"
        return self._run("llama-batched-bench", settings, options)["speed_tg"]

    def _run(self, program: str, settings: Settings, options: str) -> dict[str, float]:
        kind = settings["cache-type"]
        options += f" -t {self.threads} -fa {settings['flash-attn']} -ctk {kind} -ctv {kind}"
        options += f" -lm {settings['load-mode']} -ub {settings.get('ubatch-size', 512)}"
        if settings["repack"] == "off":
            options += " --repack 0" if program == "llama-bench" else " --no-repack"
        if settings["pinned"] == "on":
            options += f" --cpu-strict 1 -C {sum(1 << core for core in self._cores):#x}"
        # Nothing is inherited, as llama.cpp reads its options from the environment too.
        env = {"LD_LIBRARY_PATH": str(environments.toolchain() / "lib")}
        if settings["huge-pages"] == "on":
            env["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1"
        command = [
            self._build / (settings["threading"] + self.instructions) / program,
            "-m",
            self._model,
        ]
        with self._log.open("wb") as log:
            child = subprocess.Popen([*command, *options.split()], env=env, stdout=log, stderr=log)
        try:
            _, status, usage = os.wait4(child.pid, 0)
        except BaseException:
            child.kill()
            raise
        child.returncode = os.waitstatus_to_exitcode(status)
        results = [line for line in self._log.read_bytes().splitlines() if line.startswith(b"{")]
        if child.returncode or not results:
            raise AnycardError(f"{program} failed with {_words(settings)}", f"See {self._log}.")
        self._peak_bytes = max(self._peak_bytes, usage.ru_maxrss << 10)
        return dict(json.loads(results[0]))


def _words(settings: Settings) -> str:
    return " ".join(map("=".join, settings.items()))
