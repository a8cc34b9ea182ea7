"""`check` with speculative decoding and LoRA. tests/engine holds the sizes to the engine's."""

import json

import pytest

from anycard.check import flags, verdict
from anycard.checkpoint import reader
from anycard.errors import AnycardError
from anycard.hardware import catalog
from support import drafters, hollow, models

DENSE = models.KINDS["qwen3"]
HYBRID = models.KINDS["qwen3_5"] | {"mtp_num_hidden_layers": 1, "attn_output_gate": True}
HYBRID |= {"layer_types": [*["linear_attention"] * 3, "full_attention"] * 2}
HYBRID |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4}
MOE = DENSE | models.QWEN3_MOE | {"num_experts": 4, "moe_intermediate_size": 512}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("drafting")
    hollow.write(root / "dense", DENSE)
    hollow.write(root / "stripped", HYBRID)
    hollow.write(root / "moe", MOE, "w4a16")
    head, shapes = drafters.eagle3(DENSE)
    wrapped = {"speculators_model_type": "eagle3", "transformer_layer_config": head}
    for name, made in {
        "hybrid": (HYBRID, hollow.shapes(HYBRID) | drafters.qwen_mtp(HYBRID)),
        "head": (head, shapes),
        "wrapped": (wrapped, shapes),
        "dense/eagle3": (head, shapes),
        "narrow": drafters.eagle3(DENSE | {"hidden_size": 1024}),
        "blocks": drafters.dflash(DENSE),
        "small": drafters.small_model(DENSE),
        "foreign": drafters.small_model(DENSE, vocab_size=1024),
    }.items():
        hollow.save(root / name, *hollow.pack(*made))
    hollow.save(root / "malformed", *hollow.pack(head | {"num_hidden_layers": "1"}, shapes))
    return root


def judge(root, model, *words, cards=("rtx-3090",)):
    args = flags.parse([word.replace("ROOT", str(root)) for word in words])
    found = reader.load(str(root / model))
    return verdict.judge(found, list(map(catalog.gpu_named, cards)), args, host_bytes=64 << 30)


def drafting(method=None, model=None, tokens=3, **more):
    given = {"method": method, "model": model and f"ROOT/{model}", "num_speculative_tokens": tokens}
    return ["-sc", json.dumps({key: value for key, value in given.items() if value} | more)]


@pytest.mark.parametrize(
    "words",
    [
        drafting("qwen3_5_mtp"),
        ["--speculative-config", '{"method": "mtp", "num-speculative-tokens": "3"}'],
        ["--speculative-config.method", "mtp", "--speculative-config.num_speculative_tokens=3"],
        ["--spec-method", "mtp", "--spec-tokens", "3"],
        ["-sc.method=mtp", "--spec-tokens=3"],
        drafting("mtp", "hybrid"),
    ],
)
def test_every_spelling_gives_the_same_verdict(root, words):
    assert judge(root, "hybrid", *words) == judge(root, "hybrid", *drafting("mtp"))


def test_mtp_adds_its_layer_its_cache_and_a_state_for_each_token(root):
    plain = judge(root, "hybrid", "--speculative-config", "None")
    one, three = (judge(root, "hybrid", *drafting("mtp", tokens=count)) for count in (None, 3))
    stored = sum(
        t.bytes for n, t in reader.load(str(root / "hybrid")).headers.items() if "mtp" in n
    )
    assert plain.has_mtp
    assert one.ok
    assert one.weights_bytes_per_gpu == plain.weights_bytes_per_gpu + stored
    assert one.download_bytes == plain.download_bytes
    assert one.kv_bytes_per_token_per_gpu == plain.kv_bytes_per_token_per_gpu * 3 // 2
    assert three.kv_bytes_per_request_per_gpu > one.kv_bytes_per_request_per_gpu
    assert any("drafter" in group.names for group in one.layers)
    assert not judge(root, "stripped").has_mtp


@pytest.mark.parametrize(
    "words", [drafting(None, "head"), drafting(None, "wrapped"), drafting("eagle3")]
)
def test_a_head_is_known_by_its_config_or_found_in_a_subfolder(root, words):
    found, named = judge(root, "dense", *words), judge(root, "dense", *drafting("eagle3", "head"))
    assert found.ok
    assert found.memory == named.memory
    assert found.download_bytes > judge(root, "dense").download_bytes


def test_a_draft_model_with_a_shorter_context_shortens_the_models(root):
    found = judge(root, "dense", *drafting(None, "small"), "--max-model-len", "8192")
    assert (found.answer, found.max_context, found.context) == ("yes", 2048, 2048)
    assert "context-too-long" in {finding.code for finding in found.findings}


STAGES = ["--pipeline-parallel-size", "2"]
ONE, TWO, CPU = ["rtx-3090"], ["rtx-3090"] * 2, ["cpu"]
LORA = ["--enable-lora"]


@pytest.mark.parametrize(
    ("model", "words", "cards", "answer", "said"),
    [
        ("hybrid", drafting("ngram"), CPU, "yes", ""),
        ("hybrid", drafting("mtp"), CPU, "yes", ""),
        ("hybrid", drafting("mtp") + STAGES, TWO, "yes", ""),
        ("dense", drafting("dflash", "blocks"), ONE, "yes", ""),
        ("moe", LORA, ONE, "yes", ""),
        ("stripped", drafting("mtp"), ONE, "no", "has no MTP layers"),
        ("dense", drafting("eagle3", "narrow"), ONE, "no", "hidden size of 1024"),
        ("dense", drafting("eagle3", "small"), ONE, "no", "is no eagle3 head"),
        ("dense", drafting("draft_model", "foreign"), ONE, "no", "vocabulary has 1,024"),
        ("dense", drafting("dflash", "blocks"), CPU, "no", "the CPU does not draft"),
        ("hybrid", drafting("eagle3", "head") + STAGES, TWO, "no", "pipeline stages"),
        ("hybrid", drafting("mtp", tokens=4096), ONE, "no", "no room for 4096"),
        ("hybrid", drafting("mtp", draft_tensor_parallel_size=4), TWO, "no", "only 1 or"),
        ("moe", LORA, CPU, "no", "LoRA cannot run on experts"),
        ("dense", drafting("dspark", "blocks"), ONE, "not checked", "dspark"),
        ("hybrid", drafting("mtp", draft_lm_head_quantization="fp8"), ONE, "not checked", "head"),
    ],
)
def test_what_runs_and_what_does_not(root, model, words, cards, answer, said):
    found = judge(root, model, *words, cards=cards)
    assert found.answer == answer, found.findings[0]
    assert said in found.findings[0].message


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (drafting("mpt"), "no speculative method 'mpt'"),
        (["-sc", "[1]"], "no JSON object"),
        (["-sc", "{method"], "takes JSON"),
        (["-sc", "{}"], "names no drafter"),
        (drafting("ngram", tokens=None), "how many tokens"),
        (drafting("ngram", tokens=-1), "whole number"),
        (drafting("ngram", tokens=[3]), "whole number"),
        (drafting("ngram", prompt_lookup_min=4, prompt_lookup_max=2), "prompt_lookup_min"),
        (drafting("ngram", num_tokens=2), "no key 'num_tokens'"),
        (drafting(7), "'method' as 7"),
        ([*drafting("mtp"), "--spec-tokens", "2"], "both give"),
        (drafting("eagle", "absent"), "the drafter cannot be read"),
        (drafting("eagle3", "malformed"), "the drafter cannot be read: config.json gives"),
        ([*LORA, "--max-loras", "0"], "--max-loras cannot be 0"),
        ([*LORA, "--max-loras", "4", "--max-cpu-loras", "2"], "--max-cpu-loras is below"),
        ([*LORA, "--max-expert-lora-rank", "32"], "is above --max-lora-rank"),
    ],
)
def test_what_vllm_cannot_parse_is_one_clear_error(root, words, said):
    with pytest.raises(AnycardError, match=said):
        judge(root, "hybrid", *words)


def test_loras_slots_follow_their_number_rank_and_targets(root):
    def slots(*words):
        found = judge(root, "dense", *LORA, *words)
        return found.weights_bytes_per_gpu - judge(root, "dense").weights_bytes_per_gpu

    assert slots("--lora-target-modules", "o_proj") == 4 * 16 * (2048 + 2048) * 2
    assert slots("--max-loras", "3", "--max-lora-rank", "64") == 12 * slots()
