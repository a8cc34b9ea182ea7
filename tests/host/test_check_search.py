"""The settings that `check` chooses when a model does not fit with vLLM's defaults."""

import json
import shlex

import pytest

from anycard import api
from anycard.check import comparison, concessions, needs, search, summary, verdict
from anycard.checkpoint import reader
from anycard.hardware import catalog, detect
from support import hollow, hybrids, models

GIB = 1 << 30
CARDS = ("rtx-3090", "rx-7900-xtx", "arc-pro-b60")
TABLE_BYTES = 248320 * 5120 * 2


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return hollow.save(tmp_path_factory.mktemp("hybrid"), *hybrids.qwen_27b())


def check(folder, card, flags="", ram_gib=64):
    return api.check(folder, card, vllm_args=flags, ram_gib=ram_gib)


def kinds(found):
    return [one.kind for one in found.concessions]


def said(found, code):
    return [finding for finding in found.findings if finding.code == code]


def as_written(folder, card, args):
    cards = [catalog.gpu_named(card)]
    return verdict.judge(reader.load(str(folder)), cards, args, True, host_bytes=64 * GIB)


@pytest.mark.parametrize("card", CARDS)
def test_a_hybrid_27b_gets_32k_tokens_and_its_images_on_24_gb(hybrid, card):
    found = check(hybrid, card)
    assert found.ok and int(found.needs["max-model-len"]) >= 32768
    assert not {"language-model-only", "kv-cache-dtype"} & found.needs.keys()
    assert as_written(hybrid, card, needs.as_args(found.needs)).ok
    assert not as_written(hybrid, card, {"max-model-len": "32768"}).ok


@pytest.mark.parametrize("card", CARDS)
def test_the_printed_flags_can_be_pasted(hybrid, card):
    found = check(hybrid, card)
    flags = summary.render(found).splitlines()[0].partition(", with ")[2].removesuffix(".")
    again = check(hybrid, card, shlex.split(flags))
    assert (again.ok, again.needs, again.max_context) == (True, {}, found.max_context)


def test_each_concession_is_reported_with_its_cost(hybrid):
    found = check(hybrid, "rx-7900-xtx")
    notes = [finding.message for finding in said(found, "settings-chosen")]
    assert len(notes) == len(found.concessions) > 1
    for one in json.loads(json.dumps(found.as_json()))["concessions"]:
        assert one["options"].items() <= found.needs.items()
        assert any(one["cost"] in note for note in notes)


@pytest.fixture(scope="module")
def shrinking(hybrid):
    """Its verdicts on ever smaller cards."""
    cards = [f"sm_86:{tenths / 10 + 0.01:.2f}" for tenths in range(260, 185, -2)]
    return {card: check(hybrid, card) for card in cards}


def test_less_memory_gives_up_dearer_things_in_order(shrinking):
    reached = [found for found in shrinking.values() if found.ok and found.max_context >= 32768]
    costs = [concessions.cost_of(found.concessions) for found in reached]
    assert costs == sorted(costs)
    dearest = {concessions.KINDS[cost - 1] for cost in costs if cost}
    assert costs[0] == 0 and dearest >= {"requests", "images", "embedding", "tower"}


@pytest.mark.parametrize(
    ("flags", "untouched"),
    [
        ("--max-num-seqs 8", "requests"),
        ("--max-num-batched-tokens 2048", "batches"),
        ("--mm-processor-kwargs {}", "images"),
        ("--limit-mm-per-prompt.image 2", "images"),
        ("--limit-mm-per-prompt.image 2", "tower"),
        ("--cpu-offload-gb 0", "embedding"),
        ("--no-language-model-only", "tower"),
    ],
)
def test_what_the_user_set_is_left_alone(hybrid, shrinking, flags, untouched):
    card = next(card for card, found in shrinking.items() if untouched in kinds(found))
    assert untouched not in kinds(check(hybrid, card, flags))


def test_a_length_that_the_user_gives_is_the_aim(hybrid):
    assert not check(hybrid, "sm_86:25.01", "--max-model-len 4k --max-num-seqs 8").concessions
    longer = check(hybrid, "rtx-3090", "--max-model-len 80k")
    assert longer.ok and "embedding" in kinds(longer) and "max-model-len" not in longer.needs
    refused = check(hybrid, "rtx-3090", "--max-model-len 200k")
    assert (refused.answer, refused.concessions) == ("no", ())


def test_an_fp8_cache_is_offered_and_never_chosen(tmp_path):
    folder = hollow.write(tmp_path, models.LLAMA_8B | {"tie_word_embeddings": True})
    found = check(folder, "sm_89:17.51")
    assert found.ok and found.max_context < search.USEFUL_CONTEXT
    assert "kv-cache-dtype" not in found.needs
    assert said(found, "short-context")[0].severity == "warning"
    assert "too short" in " ".join(comparison.render([("llama", found)]).split())
    offered = check(folder, "sm_89:17.51", "--kv-cache-dtype fp8")
    assert f"{offered.max_context:,} tokens" in said(found, "lossy-option")[0].message
    assert not said(check(folder, "rtx-4090"), "lossy-option")
    assert "embedding" not in kinds(found)  # It is also the head.


def test_the_embedding_moves_only_where_the_host_can_hold_it(hybrid, monkeypatch, tmp_path):
    moved = check(hybrid, "rx-7900-xtx")
    whole = check(hybrid, "w7900")
    assert whole.weights_bytes_per_gpu - moved.weights_bytes_per_gpu == TABLE_BYTES
    assert "embedding" not in kinds(check(hybrid, "rx-7900-xtx", ram_gib=4))
    assert "embedding" not in kinds(check(hybrid, "gfx1151:24"))
    monkeypatch.setattr(detect, "WSL_NODE", tmp_path)
    assert "embedding" not in kinds(check(hybrid, "rx-7900-xtx"))


def test_a_table_that_cannot_be_loaded_cannot_be_moved(tmp_path):
    config = models.LLAMA_8B | {"vocab_size": 1 << 20, "num_hidden_layers": 2}
    flags = "--cpu-offload-gb 8 --cpu-offload-params embed_tokens"
    folder = hollow.write(tmp_path, config)
    assert check(folder, "rtx-3090", flags).weights_bytes_per_gpu < 10 * GIB
    assert check(folder, "rtx-4080", flags).findings[0].code == "oom"


def test_a_length_out_of_reach_is_answered_with_the_longest_in_reach(hybrid):
    nearest = check(hybrid, "rtx-3090", "--max-model-len 200k").alternatives[0]
    assert int(nearest.args["max-model-len"]) > 100_000 and "kv-cache-dtype" not in nearest.args
    assert as_written(hybrid, "rtx-3090", nearest.args).ok


def test_a_refusal_has_no_advice_on_the_context(hybrid):
    found = check(hybrid, "rtx-3090", "--spec-method mtp --spec-tokens 3")
    assert found.findings[0].code == "bad-option"
    assert not said(found, "short-context") + said(found, "lossy-option")


def test_the_offer_of_an_fp8_cache_names_what_it_really_gains(hybrid, shrinking):
    gains = {"images at full size": "images", "still take images": "tower", "table": "embedding"}
    seen = set()
    for card, found in shrinking.items():
        for offer in said(found, "lossy-option"):
            taken = check(hybrid, card, "--kv-cache-dtype fp8")
            named = {kind for words, kind in gains.items() if words in offer.message}
            assert f"{taken.max_context:,} tokens" in offer.message
            assert named or taken.max_context > found.max_context
            assert not named & set(kinds(taken))
            loses_tower = "tower" in kinds(taken) and "tower" not in kinds(found)
            assert ("text alone" in offer.message) == loses_tower
            seen |= named
    assert seen == set(gains.values())


def test_an_option_that_we_add_is_not_asked_of_the_user(tmp_path):
    config, tensors = hybrids.qwen_27b()
    text_only = {name: tensor for name, tensor in tensors.items() if "visual" not in name}
    found = check(hollow.save(tmp_path, config, text_only), "r9700")
    assert said(found, "bad-shard")[0].fix.startswith("`anycard up` adds --language-model-only.")


def test_check_says_that_it_leaves_out_the_mtp_layer(hybrid, tmp_path):
    folder = hollow.save(tmp_path, *hybrids.qwen_27b(mtp=True))
    flags = said(check(folder, "r9700"), "mtp-off")[0].fix.partition("add ")[2].removesuffix(".")
    counted = check(folder, "r9700", flags)
    assert counted.ok and counted.max_context < check(folder, "r9700").max_context
    assert not said(counted, "mtp-off") + said(check(hybrid, "r9700"), "mtp-off")


def test_a_rank_that_vllm_lacks_is_answered_with_those_it_has(hybrid):
    with pytest.raises(api.AnycardError, match="Use one of: 1, 8, 16, 32"):
        check(hybrid, "r9700", "--enable-lora --max-lora-rank 17")


def test_room_for_a_given_length_has_a_margin_for_error(hybrid):
    for length in range(20_000, 105_000, 7_000):
        found = check(hybrid, "rtx-3090", f"--max-model-len {length}")
        assert found.ok and found.concessions and found.max_context >= 1.03 * length


def test_a_comparison_calls_each_profile_by_its_own_name(hybrid):
    found = check(hybrid, "r9700")
    rows = comparison.render([("first", found), ("second", found)]).splitlines()[1:3]
    assert [row.split()[0] for row in rows] == ["first", "second"]
