"""What `check` and the engine learn from a GGUF file's tokenizer keys, with no transformers."""

import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from anycard.checkpoint.gguf import pre_tokenizers, tokenizer
from anycard.errors import AnycardError
from support import gguf_files

NORMAL, CONTROL, USER_DEFINED = 1, 3, 4
SIZE = 259  # Of the vocabulary that `small` starts from.


def small(extra=(), **keys):
    metadata = gguf_files.vocabulary_keys(0)
    for token, kind in extra:
        metadata["tokenizer.ggml.tokens"].append(token)
        metadata["tokenizer.ggml.token_type"].append(kind)
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return {key: value for key, value in metadata.items() if value is not None}


def written(metadata, name):
    return json.loads(tokenizer.files(metadata)[name])


def stops(metadata):
    ids = written(metadata, "generation_config.json").get("eos_token_id", [])
    return [metadata["tokenizer.ggml.tokens"][number] for number in ids]


def test_a_sound_file_has_no_findings():
    assert tokenizer.findings(small()) == []
    assert tokenizer.files(small())["chat_template.jinja"] == gguf_files.TEMPLATE


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"model": None}, "has no tokenizer"),
        ({"model": "no_vocab"}, "has no tokenizer"),
        ({"model": "bert"}, "of the kind 'bert'"),
        ({"model": 3}, "tokenizer.ggml.model that is not text"),
        ({"pre": "next-year"}, "pre-tokenizer 'next-year'"),
        ({"pre": "a\n" * 5000}, "which we do not know"),
        ({"tokens": []}, "has no tokenizer.ggml.tokens"),
        ({"tokens": [1, 2]}, "not a list of text"),
        ({"tokens": "abc"}, "not a list of text"),
        ({"token_type": [1]}, "259 tokens, and a tokenizer.ggml.token_type of only 1"),
        ({"token_type": [1.0] * SIZE}, "not a list of whole numbers"),
        ({"merges": None}, "no tokenizer.ggml.merges"),
        ({"eos_token_id": "2"}, "eos_token_id that is not a whole number"),
        ({"add_bos_token": 1}, "not true or false"),
        ({"add_bos_token": True, "bos_token_id": SIZE}, "has no BOS token"),
        ({"metaspace.prepend_scheme": "first"}, "prepend scheme 'first'"),
        ({"model": "llama", "scores": [math.nan] * SIZE}, "not numbers"),
        ({"model": "llama", "tokens": ["a" * 513]}, "513 characters, where the limit is 512"),
        ({"tokens": ["a"] * 2000, "token_type": None}, "repeats 1,999 tokens"),
    ],
)
def test_what_we_cannot_build_is_refused_in_one_line(keys, words):
    [finding] = tokenizer.findings(small(**keys))
    assert (finding.code, finding.severity) == ("tokenizer-missing", "error")
    assert words in finding.message
    assert "--tokenizer" in finding.fix
    assert len(finding.message) < 160
    assert "\n" not in finding.message
    with pytest.raises(AnycardError, match="--tokenizer"):
        tokenizer.files(small(**keys))


@pytest.mark.parametrize(
    ("metadata", "words"),
    [
        (small(pre=None), "generic rules"),
        (small(model="llama", scores=[-1000.0] * SIZE), "the same score"),
        (small(tokens=["a"], eos_token_id=None), "no token that ends an answer"),
        (small() | {"general.sampling.temp": 7.0}, "general.sampling.temp is 7.0"),
        (small() | {"general.sampling.top_k": "40"}, "general.sampling.top_k is '40'"),
    ],
)
def test_a_doubtful_file_is_served_with_a_warning(metadata, words):
    [finding] = tokenizer.findings(metadata)
    assert finding.severity == "warning"
    assert words in finding.message
    assert written(metadata, "generation_config.json").keys() <= {"bos_token_id", "eos_token_id"}


SCALARS = (st.booleans(), st.integers(-2, 300), st.floats(), st.text(max_size=4))
NAMES = st.sampled_from(["llama", "gemma4", "gpt2", "tekken", "</s>", "<|end|>", "", "t h"])
VALUES = st.one_of(*SCALARS, NAMES, *(st.lists(one, max_size=5) for one in (*SCALARS, NAMES)))
KEYS = [*small(), "general.architecture", "general.name", "tokenizer.chat_template.tool_use"]
KEYS += [f"general.sampling.{key}" for key in tokenizer.SAMPLING]
KEYS += [
    f"tokenizer.ggml.{key}"
    for key in ("scores", "add_bos_token", "add_eos_token", "eos_token_ids", "unknown_token_id")
]


@given(st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=4))
def test_files_are_made_exactly_when_there_is_no_error(changes):
    metadata = small() | changes
    assert tokenizer.chat_template(metadata) != ""
    if any(finding.severity == "error" for finding in tokenizer.findings(metadata)):
        with pytest.raises(AnycardError):
            tokenizer.files(metadata)
    else:
        assert written(metadata, "tokenizer.json")["model"]["type"] == "BPE"


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["<|im_start|>", "<|im_end|>", "<|fim_pad|>"], ["<|im_end|>", "<|fim_pad|>"]),
        (["<|eot_id|>", "<|eom_id|>", "<|python_tag|>"], ["<|eot_id|>", "<|eom_id|>"]),
        (["<|end|>"], ["<|end|>"]),
        (["<|end|>", "<|return|>", "<|call|>", "<|channel|>"], ["<|return|>", "<|call|>"]),
    ],
)
@pytest.mark.parametrize("kind", [NORMAL, CONTROL])
def test_stop_tokens_are_found_by_name(names, expected, kind):
    assert stops(small([(name, kind) for name in names])) == ["</s>", *expected]


def test_stop_tokens_are_found_by_key():
    extra = [("<a>", CONTROL), ("<b>", CONTROL), ("<c>", CONTROL)]
    metadata = small(extra, eot_token_id=SIZE, eom_token_id=SIZE + 1, eos_token_ids=[SIZE + 2, -1])
    assert stops(metadata) == ["</s>", "<a>", "<b>", "<c>"]


@pytest.mark.parametrize("kind", [NORMAL, USER_DEFINED])
def test_an_html_tag_does_not_end_an_answer(kind):
    metadata = small([("<end_of_turn>", CONTROL)], eos_token_id=SIZE)
    metadata["tokenizer.ggml.token_type"][:2] = [kind, kind]
    assert stops(metadata) == ["<end_of_turn>"]
    added = written(metadata, "tokenizer.json")["added_tokens"]
    assert [token["special"] for token in added if token["content"] == "</s>"] == [False]


def test_a_file_with_no_eos_does_not_stop_at_an_ordinary_token():
    metadata = small(eos_token_id=None)
    assert stops(metadata) == ["</s>"]
    assert written(metadata, "tokenizer_config.json")["eos_token"] == "</s>"


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, False),
        ({"pre": "llama-bpe"}, True),
        ({"pre": "llama-bpe", "add_bos_token": False}, False),
        ({"model": "llama"}, True),
        ({"model": "gemma4", "add_bos_token": False}, True),
    ],
)
def test_bos_is_added_by_llama_cpps_defaults(keys, expected):
    first = written(small(**keys), "tokenizer.json")["post_processor"]["single"][0]
    assert ("SpecialToken" in first) == expected


@pytest.mark.parametrize("stated", [None, "", "mistral-v7", 7, ["{{ a }}"]])
def test_what_is_not_jinja_is_no_chat_template(stated):
    metadata = small() | {"tokenizer.chat_template": stated}
    assert tokenizer.chat_template(metadata) is None
    assert "chat_template.jinja" not in tokenizer.files(metadata)


def test_parsers_are_chosen_from_every_template():
    metadata = small() | {"tokenizer.chat_template.tool_use": "{{ tools }}"}
    assert tokenizer.chat_template(metadata) == f"{gguf_files.TEMPLATE}\n{{{{ tools }}}}"


def test_no_pattern_is_left_with_a_part_to_fill_in():
    splits = {split for rules in pre_tokenizers.by_name().values() for split in rules.splits}
    assert len(splits) > 20
    assert [split for split in splits if pre_tokenizers.PART.search(split)] == []
