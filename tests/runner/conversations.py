"""The job that holds conversations with a hybrid model, with drafting and prefix caching on."""

import operator
from dataclasses import dataclass, field
from itertools import pairwise

from runner import engine, models
from runner.reference import Reference
from support import checkpoints
from support.cases import CT
from support.checkpoints import Case

CASE = Case(CT, "hybrid with short blocks")
BLOCK = 64
TOLERANCE = 0.01  # Nats, at worst. Float16 gives 0.002.
# Each conversation's turns, as (message, answer) in tokens. They are asked side by side, and every
# answer but the last crosses the end of a block, each at another of its tokens.
TURNS = (((59, 9), (56, 8), (3, 5)), ((62, 8), (52, 10), (5, 5)))
SETTINGS = {"max_model_len": 192, "max_num_batched_tokens": 96, "enable_prefix_caching": True}
MTP = {"method": "mtp", "num_speculative_tokens": 2}
NGRAM = {"method": "ngram", "num_speculative_tokens": 3}
NGRAM |= {"prompt_lookup_min": 1, "prompt_lookup_max": 3}
COUNTERS = {
    "drafted": "vllm:spec_decode_num_draft_tokens",
    "accepted": "vllm:spec_decode_num_accepted_tokens",
    "hits": "vllm:prefix_cache_hits",
}


@dataclass(frozen=True)
class Talk:
    card: str
    name: str
    drafting: dict | None
    faults: tuple = ()  # Each is planted in turn, and the last turn is then asked again.
    options: dict = field(default_factory=dict)

    def __str__(self):
        return f"{self.card}: {self.name}"


def assert_right(talk, result):
    """The tokens are transformers', and the turns met what they are meant to prove."""
    assert "failed" not in result, result["traceback"]
    turns = result["turns"]
    for turn in turns:
        assert turn["tokens"] == turn["right_tokens"]
        assert turn["error"] < TOLERANCE
    assert result["block"] == BLOCK
    for earlier, turn in pairwise(turns):
        assert turn["hits"] == sum(turn["cached"])
        # Each goes on from a state that was saved in the middle of the last answer.
        assert all(map(operator.gt, turn["cached"], earlier["prompts"]))
    if talk.drafting:
        after_hits = [sum(turn[kind] for turn in turns[1:]) for kind in ("accepted", "drafted")]
        assert 0 < after_hits[0] < after_hits[1]


def _script(reference):
    """For each turn, every conversation's prompt and right answer."""
    conversations = []
    for lengths in TURNS:
        history, turns = [], []
        for message_length, answer_length in lengths:
            prompt, answer = reference.turn(history, message_length, answer_length)
            history = prompt + answer
            turns.append((prompt, answer))
        conversations.append(turns)
    return list(zip(*conversations, strict=True))


def _counters(llm):
    counts = {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}
    return {name: counts.get(metric, 0) for name, metric in COUNTERS.items()}


def _ask(llm, reference, turn):
    before = _counters(llm)
    # Asking for the prompt's log-probabilities would bypass the prefix cache.
    outputs = engine.ask(llm, turn, prompt_logprobs=None)
    return {name: count - before[name] for name, count in _counters(llm).items()} | {
        "tokens": [list(output.outputs[0].token_ids) for output in outputs],
        "right_tokens": [answer for _, answer in turn],
        "error": max(map(reference.error, outputs)),
        "prompts": [len(prompt) for prompt, _ in turn],
        "cached": [output.num_cached_tokens for output in outputs],
    }


def hold(folder, talk):
    config, stored, dense = models.generate(CASE)
    reference = Reference(folder / "plain", config, dense, TOLERANCE)
    script = _script(reference)
    options = SETTINGS | {"speculative_config": talk.drafting and dict(talk.drafting)}
    model = checkpoints.save(folder / "model", config, stored)
    llm = engine.start(model, CASE, options | talk.options)
    try:
        result = {"turns": [_ask(llm, reference, turn) for turn in script], "with_fault": {}}
        result["block"] = llm.llm_engine.vllm_config.cache_config.block_size
        for fault in talk.faults:
            llm.collective_rpc(fault)
            result["with_fault"][fault] = _ask(llm, reference, script[-1])
        return result
    finally:
        llm.llm_engine.engine_core.shutdown()
