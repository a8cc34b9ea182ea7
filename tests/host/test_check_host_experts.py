"""`check` for a MoE model that is larger than its cards, and keeps experts in the host's RAM."""

import json
import re

import pytest

from anycard import api, cli
from anycard.check import comparison, needs, settings, summary, verdict
from anycard.errors import AnycardError
from anycard.hardware import catalog, machine
from anycard.pick import catalogue
from support import hollow, large_moes, models
from support.large_moes import EXPERT_BYTES, EXPERTS, LAYERS

GIB = 1 << 30
OPTION = "host-experts"


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return large_moes.write(tmp_path_factory.mktemp("moe"))


def check(model, card="arc-b580", flags="", ram_gib=64, **more):
    return api.check(model, card, vllm_args=flags, ram_gib=ram_gib, **more)


def codes(found):
    return [finding.code for finding in found.findings]


def profile(folder, model, **args):
    file = folder / "profile.yaml"
    file.write_text(json.dumps({"model": str(model), "args": args}))
    return file


@pytest.mark.parametrize("card", ["arc-b580", "rx-9070-xt", "rtx-5060-ti"])
def test_the_fewest_experts_that_reach_the_usual_context_go_to_ram(moe, card):
    found = check(moe, card)
    count = int(found.needs[OPTION])
    assert found.ok and int(found.needs["max-model-len"]) >= 32768
    assert found.host_memory.experts == pytest.approx(count * LAYERS * EXPERT_BYTES, rel=0.01)
    whole = check(moe, card, "--host-experts 0")
    both = found.weights_bytes_per_gpu + found.host_bytes
    assert both == pytest.approx(whole.weights_bytes_per_gpu, rel=0.02)
    assert (whole.answer, whole.host_bytes) == ("no", 0) and f"--{OPTION}" in whole.findings[0].fix
    assert "max-num-batched-tokens" not in found.needs
    assert check(moe, card, f"--host-experts {count - 1}").max_context < 32768 / 0.97

    again = check(moe, card, needs.as_words(found.needs))
    assert (again.ok, again.needs, again.memory) == (True, {}, found.memory)


def test_short_ram_is_an_oom_that_says_how_much_would_do(moe):
    found = check(moe, ram_gib=4)
    assert (found.answer, codes(found)[0], found.host_bytes) == ("no", "oom", 0)
    enough = int(re.search(r"(\d+) GiB of RAM would do", found.findings[0].message)[1])
    assert check(moe, ram_gib=enough).max_context >= 32768
    shorter = check(moe, ram_gib=enough - 2)
    assert shorter.ok and shorter.max_context < 32768 and not shorter.host_memory.is_short

    given = check(moe, flags="--host-experts 32", ram_gib=16)
    assert codes(given)[0] == "oom" and "25 GiB would do" in given.findings[0].message


def test_a_model_that_fits_is_left_alone(moe):
    for card in ("rtx-5090", "sm_86:22.01"):
        found, forbidden = check(moe, card), check(moe, card, "--host-experts 0")
        assert found.ok and not found.is_split and found.decode_tokens_per_s is None
        assert (found.needs, found.memory) == (forbidden.needs, forbidden.memory)
    [offer] = [one for one in found.findings if one.code == "split-offered"]
    flag = re.search(r"--host-experts \d+", offer.fix)[0]
    assert found.max_context < 16384 < 32768 <= check(moe, card, flag).max_context


def test_a_length_that_the_user_gives_is_the_aim(moe):
    assert int(check(moe, flags="--max-model-len 4k").needs[OPTION]) < int(check(moe).needs[OPTION])
    assert check(moe, "sm_86:24.01", "--max-model-len 128K").is_split
    refused = check(moe, "rtx-5060-ti", "--max-model-len 128K")
    assert (
        refused.answer == "no" and {OPTION, "max-model-len"} <= refused.alternatives[0].args.keys()
    )


def test_streaming_takes_two_layers_of_the_card_and_is_given_up_last(moe):
    def overhead(flags):
        return check(moe, flags=f"--host-experts 30 {flags}").memory[0].overhead

    staging = overhead("") - overhead("--stream-experts-from 0")
    assert staging == pytest.approx(2 * 30 * EXPERT_BYTES, rel=0.01)
    assert overhead("--max-num-batched-tokens 128") == overhead("--stream-experts-from 0")
    tiny = check(moe, "sm_86:3.91")
    assert tiny.ok and tiny.needs["stream-experts-from"] == "0"
    assert "stream-experts-from" not in check(moe, "rtx-3050").needs


@pytest.mark.parametrize(
    "flags", ["--tensor-parallel-size 2", "-tp 2 --enable-expert-parallel", "-tp 1 -pp 2"]
)
def test_two_cards_share_the_ram_and_its_bandwidth(moe, flags):
    one = check(moe, "rtx-4060", "--host-experts 99 --max-model-len 8k --max-num-seqs 4")
    two = check(moe, "rtx-4060", f"--host-experts 99 --max-model-len 8k --max-num-seqs 4 {flags}")
    assert two.ok and two.host_bytes == pytest.approx(EXPERTS * LAYERS * EXPERT_BYTES, rel=0.01)
    assert one.decode_tokens_per_s <= two.decode_tokens_per_s < 1.2 * one.decode_tokens_per_s
    chosen = check(moe, "rtx-4060", flags)
    assert chosen.ok and int(chosen.needs[OPTION]) < int(check(moe, "rtx-4060").needs[OPTION])


def test_the_limit_overlaps_the_two_halves_of_the_experts(moe):
    def seconds(count, gb_per_s):
        found = check(moe, "rtx-5090", f"--host-experts {count}", ram_gb_per_s=gb_per_s)
        assert found.ram_gb_per_s == gb_per_s
        return 1 / found.decode_tokens_per_s

    routed = 2 * LAYERS * EXPERT_BYTES
    assert seconds(32, 50) - seconds(16, 50) == pytest.approx(routed / 2 / 50e9, rel=0.02)
    # With RAM as fast as the card, an even split halves the experts' time.
    assert seconds(32, 1792) - seconds(16, 1792) == pytest.approx(routed / 2 / 1792e9, rel=0.02)


def test_gpt_oss_120b_runs_on_16_gb_with_64_of_ram():
    checkpoint = catalogue.named("openai/gpt-oss-120b").checkpoint()
    found = verdict.judge(checkpoint, [catalog.gpu_named("rtx-5080")], {}, host_bytes=62 * GIB)
    assert found.ok and found.max_context >= 32768 and 45 * GIB < found.host_bytes < 56 * GIB
    assert found.plans[0].host_bytes == found.host_memory.experts
    assert 20 < found.decode_tokens_per_s < 35


def test_a_gguf_quant_on_the_card_alone_wins_down_to_3_bits(tmp_path):
    quants = [("Q2_K", "Q2_K"), ("Q3_K_S", "Q3_K"), ("Q4_K_M", "Q4_K"), ("Q8_0", "Q8_0")]
    folder = large_moes.write_gguf(tmp_path / "gguf", *quants)

    def chosen(card, flags="", **more):
        found = check(folder, card, flags, **more)
        [row] = [one for one in found.quants if one.chosen]
        assert found.ok and row.fits and row.is_split == found.is_split
        return row.tag, found.is_split

    assert chosen("sm_86:21.01") == ("Q3_K_S", False)
    assert chosen("sm_86:17.01") == ("Q4_K_M", True)
    assert chosen("sm_86:17.01", "--host-experts 0") == ("Q2_K", False)
    assert chosen("sm_86:17.01", ram_gib=4) == ("Q2_K", False)
    assert chosen("arc-b580", ram_gib=12) == ("Q2_K", True)
    assert check(f"{folder}:Q8_0").is_split
    assert check(folder, ram_gib=4).lacks_ram


def test_a_profile_may_set_the_split_forbid_it_or_leave_it_to_serve(moe, tmp_path):
    left_open = check(profile(tmp_path, moe))
    assert left_open.ok and left_open.needs == check(moe).needs

    sized = {"max-model-len": 8192}
    given = check(profile(tmp_path, moe, **sized, **{OPTION: 28}))
    assert (given.ok, given.needs) == (True, {})
    assert given.host_bytes == pytest.approx(28 * LAYERS * EXPERT_BYTES, rel=0.01)

    for count in (0, 2):
        refused = check(profile(tmp_path, moe, **sized, **{OPTION: count}))
        assert codes(refused)[0] == "oom" and re.search(
            r"--host-experts \d\d", refused.findings[0].fix
        )


def test_a_profile_whose_weights_fit_is_not_split_for_its_context(moe, tmp_path):
    found = check(profile(tmp_path, moe, **{"max-model-len": 131072}), "sm_86:24.01")
    assert (codes(found)[0], found.is_split) == ("kv-cache-too-small", False)
    assert any(OPTION in one.args for one in found.alternatives)


@pytest.mark.parametrize(
    ("card", "flags", "said"),
    [
        ("cpu", "", "on a CPU they are in RAM"),
        ("rtx-5090", "--enable-lora", "LoRA"),
        ("rtx-5090", "--data-parallel-size 2", "--data-parallel-size"),
        ("rtx-5090", "--prefill-context-parallel-size 2", "--prefill-context-parallel-size"),
    ],
)
def test_what_the_engine_refuses_is_a_no(moe, card, flags, said):
    reason = check(moe, card, f"--host-experts 4 {flags}").findings[0]
    assert reason.code == "bad-option" and said in reason.message


@pytest.mark.parametrize(
    ("value", "is_refused"), [("true", True), ("True", True), ("1", True), ("false", False)]
)
def test_adaptive_verification_is_refused_beside_a_split(moe, value, is_refused):
    drafting = "--spec-method ngram --spec-tokens 3"
    adaptive = f"--speculative-config.enable_adaptive_verification {value}"
    findings = check(moe, "rtx-5090", f"--host-experts 4 {drafting} {adaptive}").findings
    assert any("adaptive verification" in one.message for one in findings) == is_refused


def test_only_quantized_experts_move(tmp_path):
    dense = hollow.write(tmp_path / "dense", models.LLAMA_8B, "gptq")
    assert "with experts" in check(dense, flags="--host-experts 4").findings[0].message
    plain = large_moes.write(tmp_path / "plain", None)
    assert "sym_int4" in check(plain, "b200", "--host-experts 4").findings[0].fix
    assert {"quantization", OPTION} <= check(plain).alternatives[0].args.keys()
    assert check(plain, flags="--quantization sym_int4").is_split


@pytest.mark.parametrize(("card", "flags"), [("gfx1151:16", ""), ("rtx-4080", "--enable-lora")])
def test_no_split_is_chosen_where_it_gains_nothing_or_cannot_run(moe, card, flags):
    found = check(moe, card, flags)
    assert (found.answer, found.is_split, found.lacks_ram) == ("no", False, False)


@pytest.mark.parametrize("option", [OPTION, "stream-experts-from"])
@pytest.mark.parametrize("value", ["-1", "1.5", "all", "auto", "1k"])
def test_a_bad_count_is_one_error_that_names_the_option(moe, option, value):
    with pytest.raises(AnycardError, match=option):
        check(moe, flags=f"--{option}={value}")


@pytest.mark.parametrize("value", ["0", "nan", "1e9"])
def test_a_bad_bandwidth_is_refused_in_the_shape_of_a_verdict(moe, capsys, value):
    assert cli.main(["check", str(moe), "--card=r9700", "--ram-bandwidth", value, "--json"]) == 2
    said = json.loads(capsys.readouterr().out)
    assert said["host_bytes"] == 0 and "--ram-bandwidth" in said["findings"][0]["message"]


def test_both_pools_are_shown(moe):
    found = check(moe)
    said, text = json.loads(json.dumps(found.as_json())), summary.render(found)
    assert said["host_bytes"] == found.host_bytes >= said["host_memory"]["experts"] > 0
    assert "The host's RAM, 64.0 GiB" in text and "limits one stream to" in text
    assert "--host-experts 0" in text
    assert "in the host's RAM" in " ".join(comparison.render([("moe", found)]).split())


def test_offloaded_weights_count_as_host_bytes(moe):
    found = check(moe, "rtx-5090", "--cpu-offload-gb 3")
    assert (found.host_bytes, found.is_split) == (3 * GIB, False)


def test_a_containers_limit_is_the_ram_beside_a_card(tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text(f"{GIB}\n")
    monkeypatch.setattr(machine, "MEMORY_LIMITS", [tmp_path / "memory.max"])
    assert settings.read({}, [catalog.gpu_named("r9700")]).host_bytes == GIB
