"""Sends requests in waves, and works out the rates from when their tokens arrived."""

import queue
import random
import statistics
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass

from anycard.bench.acceptance import Acceptance
from anycard.bench.client import Client, Rejected, Reply

# Above the special tokens, and within any real vocabulary.
TOKEN_IDS = range(1000, 8000)
# Each is one token to the usual tokenizers.
WORDS = (
    "time year people way day man thing life world school state family group country problem hand "
    "part place case week company system program question work number night point home water room"
)


class Load:
    """Every prompt is random and unseeded, so that no run finds another's in the prefix cache."""

    def __init__(self, client: Client, model: str) -> None:
        self._client, self._model = client, model
        self.takes_token_ids = True

    def warm_up(self, prompt_tokens: int, output_tokens: int) -> None:
        try:
            self.wave(1, prompt_tokens, output_tokens)
        except Rejected:
            self.takes_token_ids = False
            self.wave(1, prompt_tokens, output_tokens)

    def wave(self, streams: int, prompt_tokens: int, output_tokens: int) -> list[Reply]:
        """`streams` requests, sent together. The first failure is raised."""
        done: queue.SimpleQueue[Reply | Exception] = queue.SimpleQueue()

        def ask(prompt: str | list[int]) -> None:
            try:
                done.put(self._client.complete(self._model, prompt, output_tokens))
            except Exception as error:
                done.put(error)

        for prompt in [self._prompt(prompt_tokens) for _ in range(streams)]:
            # Not a pool, whose threads would hold up a failure or Ctrl-C until they finished.
            threading.Thread(target=ask, args=(prompt,), daemon=True).start()
        replies = []
        for _ in range(streams):
            if isinstance(result := done.get(), Exception):
                raise result
            replies.append(result)
        return replies

    def _prompt(self, tokens: int) -> str | list[int]:
        if self.takes_token_ids:
            return random.choices(TOKEN_IDS, k=tokens)
        return " ".join(random.choices(WORDS.split(), k=tokens))


def first_token_s(reply: Reply) -> float:
    return reply.arrivals[0].time - reply.sent


def per_token_s(reply: Reply) -> float | None:
    first, last = reply.arrivals[0], reply.arrivals[-1]
    return (last.time - first.time) / (last.tokens - first.tokens) if last != first else None


def decode_rate(wave: Sequence[Reply]) -> float | None:
    """Tokens a second while every stream was decoding; None if they hardly ever all were."""
    start = max(reply.arrivals[0].time for reply in wave)
    end = min(reply.arrivals[-1].time for reply in wave)
    rate = 0.0
    for reply in wave:
        inside = [arrival for arrival in reply.arrivals if start <= arrival.time <= end]
        tokens = inside[-1].tokens - inside[0].tokens if inside else 0
        if tokens < reply.arrivals[-1].tokens / 4:
            return None
        rate += tokens / (inside[-1].time - inside[0].time)
    return rate


@dataclass(frozen=True)
class Latency:
    median: float
    worst: float


@dataclass(frozen=True)
class Level:
    """The figures at one concurrency."""

    concurrency: int
    requests: int
    prompt_tokens: float | None  # A request's mean, as the server counts them.
    output_tokens: float
    first_token_ms: Latency
    per_token_ms: Latency | None
    output_tokens_per_s: float
    decode_tokens_per_s: float | None
    client_cores: float
    acceptance: Acceptance | None = None  # None unless the server drafts.


def measure(load: Load, streams: int, prompt_tokens: int, output_tokens: int, waves: int) -> Level:
    started, cpu_started = time.perf_counter(), time.process_time()
    done = [load.wave(streams, prompt_tokens, output_tokens) for _ in range(waves)]
    return level(done, (time.process_time() - cpu_started) / (time.perf_counter() - started))


def level(waves: Sequence[Sequence[Reply]], client_cores: float) -> Level:
    replies = [reply for wave in waves for reply in wave]
    counted = [reply.prompt_tokens for reply in replies if reply.prompt_tokens]
    tokens = sum(reply.arrivals[-1].tokens for reply in replies)
    seconds = sum(
        max(reply.arrivals[-1].time for reply in wave) - min(reply.sent for reply in wave)
        for wave in waves
    )
    gaps = list(filter(None, map(per_token_s, replies)))
    rates = list(filter(None, map(decode_rate, waves)))
    return Level(
        concurrency=len(waves[0]),
        requests=len(replies),
        prompt_tokens=statistics.fmean(counted) if counted else None,
        output_tokens=tokens / len(replies),
        first_token_ms=_latency(list(map(first_token_s, replies))),
        per_token_ms=_latency(gaps) if gaps else None,
        output_tokens_per_s=tokens / seconds,
        decode_tokens_per_s=statistics.median(rates) if rates else None,
        client_cores=client_cores,
    )


def _latency(seconds: Sequence[float]) -> Latency:
    return Latency(statistics.median(seconds) * 1000, max(seconds) * 1000)
