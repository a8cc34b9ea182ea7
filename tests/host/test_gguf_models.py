"""What a GGUF file's header becomes. tests/formats has the same on the converter's own files."""

import math

import pytest

from anycard.check import analysis
from anycard.checkpoint import reader
from anycard.checkpoint.config import Config
from anycard.checkpoint.faults import Unreadable
from anycard.checkpoint.gguf import model
from anycard.checkpoint.gguf.architectures import ARCHITECTURES
from anycard.checkpoint.headers import Tensor
from anycard.checkpoint.storage import Folder
from support import gguf_files
from support.gguf_files import Stored

LAYER = "model.layers.0"
VECTOR = Stored("F32", (256,))


@pytest.fixture
def read(tmp_path):
    def read(values, tensors):
        file = gguf_files.write(tmp_path / "model.gguf", values, tensors)
        return model.read(Folder(tmp_path), file.name)

    return read


def contents(architecture="llama", keys=None, tensors=None, **sizes):
    """`keys` have no prefix. A tensor of None is left out."""
    values, usual = gguf_files.contents(architecture, **sizes)
    values |= {f"{architecture}.{key}": value for key, value in (keys or {}).items()}
    return values, {name: one for name, one in (usual | (tensors or {})).items() if one}


def renamed(tensors, **names):
    for old, new in names.items():
        tensors = {name.replace(old, new): one for name, one in tensors.items()}
    return tensors


@pytest.mark.parametrize("kind", ["F16", "Q4_K"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_check_finds_nothing_missing(tmp_path, architecture, kind):
    found = reader.load(str(gguf_files.hollow(tmp_path / "model.gguf", architecture, kind)))
    findings = analysis.of(found, Config(found.config), None).findings
    has_vision = architecture.startswith(("gemma", "qwen35", "mistral"))
    assert [(f.code, f.severity) for f in findings] == (
        [("text-only", "note")] if has_vision else []
    )
    assert ("quantization_config" in found.config) == (kind == "Q4_K")


def test_large_matrices_stay_packed_and_small_ones_do_not(read):
    types = {"ffn_gate_inp": "Q8_0", "ffn_down_exps": "Q6_K", "attn_gate": "F16"}
    found = read(*contents("qwen35moe", types=types, tied=True))
    assert found.config["tie_word_embeddings"]
    assert (found.config["bos_token_id"], found.config["eos_token_id"]) == (0, 1)
    assert found.config["rms_norm_eps"] == 1e-5
    expected = {
        "model.embed_tokens.ggml_q4_k": Tensor("U8", (320, 144)),
        f"{LAYER}.mlp.experts.3.down_proj.ggml_q6_k": Tensor("U8", (256, 420)),
        f"{LAYER}.mlp.gate.weight": Tensor("BF16", (4, 256)),
        f"{LAYER}.linear_attn.in_proj_a.weight": Tensor("BF16", (4, 256)),
        f"{LAYER}.linear_attn.in_proj_z.weight": Tensor("F16", (512, 256)),
        f"{LAYER}.linear_attn.out_proj.column_runs": Tensor("I32", (4,)),
    }
    assert {name: found.headers[name] for name in expected} == expected


def test_the_first_mixtrals_have_a_tensor_for_each_expert(read):
    values, stacked = contents(experts=4)
    apart = {name: one for name, one in stacked.items() if "_exps" not in name}
    for name in stacked.keys() - apart.keys():
        matrix = stacked[name]._replace(shape=stacked[name].shape[1:])
        apart |= {name.replace("_exps", f".{expert}"): matrix for expert in range(4)}
    found = read(values, apart)
    assert found.headers == read(values, stacked).headers
    origin = found.origins[f"{LAYER}.block_sparse_moe.experts.2.w3.ggml_q4_k"]
    assert (origin.stored.name, origin.expert) == ("blk.0.ffn_up.2.weight", None)


def test_a_bias_that_the_file_leaves_out_is_zero(read):
    found = read(*contents(tensors={f"blk.{n}.attn_q.bias": VECTOR for n in range(2)}))
    assert found.config["attention_bias"]
    assert found.origins[f"{LAYER}.self_attn.o_proj.bias"].values == (0,)


def llama3_divisors(head_size, theta, factor, low, high, length):
    """As Meta's reference code has it, by wavelengths."""
    for pair in range(head_size // 2):
        wavelength = 2 * math.pi * theta ** (2 * pair / head_size)
        smooth = (length / wavelength - low) / (high - low)
        if wavelength < length / high:
            yield 1
        else:
            yield factor if wavelength > length / low else 1 / ((1 - smooth) / factor + smooth)


@pytest.mark.parametrize(
    ("head_size", "theta", "settings", "is_recognised"),
    [
        (128, 5e5, (8, 1, 4, 8192), True),
        (64, 5e5, (32, 1, 4, 8192), True),
        (128, 1e6, (16, 1, 4, 4096), True),
        (128, 5e5, (6.5, 2, 7, 10000), False),
        (16, 5e5, (8, 1, 4, 2048), False),  # At most one pair is between the fast and the slow.
        (64, 5e5, (8, 1, 1.01, 8192), False),
    ],
)
def test_llama3s_scaling_is_recovered(read, head_size, theta, settings, is_recognised):
    divisors = list(llama3_divisors(head_size, theta, *settings))
    tensors = {"rope_freqs.weight": gguf_files.floats(divisors)}
    found = read(
        *contents("llama", {"rope.freq_base": theta}, tensors, head_size=head_size, heads=16)
    )
    rope = found.config["rope_parameters"]
    names = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
    ours = tuple(rope[name] for name in names)
    assert list(llama3_divisors(head_size, theta, *ours)) == pytest.approx(divisors, rel=1e-4)
    assert ours == settings or not is_recognised


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"rope.freq_base": None}, {"rope_type": "default", "rope_theta": 10000}),
        ({"rope.scale_linear": 4.0}, {"rope_type": "linear", "factor": 4}),
        ({"rope.scaling.type": "none", "rope.scaling.factor": 4.0}, {"rope_type": "default"}),
        ({"rope.scaling.type": "linear", "rope.scaling.factor": 0.0}, {"rope_type": "default"}),
        (
            {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0},
            {"rope_type": "yarn", "original_max_position_embeddings": 4096},
        ),
    ],
)
def test_absent_rope_keys_have_llama_cpps_defaults(read, keys, expected):
    assert expected.items() <= read(*contents(keys=keys)).config["rope_parameters"].items()


def test_gemma3_27b_scales_its_queries_in_its_own_way(read):
    configs = [read(*contents("gemma3", layers=count, heads=8)).config for count in (48, 62)]
    assert [config["query_pre_attn_scalar"] for config in configs] == [64, 32]


def test_ollamas_gpt_oss_is_llama_cpps(read):
    scaling = {"rope.scaling.factor": 32.0, "rope.scaling.original_context_length": 128}
    values, tensors = contents("gpt-oss", scaling)
    expected = read(values | {"gpt-oss.rope.scaling.type": "yarn"}, tensors)
    theirs = {key.replace("gpt-oss", "gptoss"): value for key, value in values.items()}
    theirs |= {"general.architecture": "gptoss", "gptoss.expert_feed_forward_length": None}
    names = {"attn_output": "attn_out", "sinks.weight": "sinks", "post_attention_norm": "ffn_norm"}
    found = read(theirs | {"tokenizer.ggml.pre": "default"}, renamed(tensors, **names))
    assert (found.config, found.headers) == (expected.config, expected.headers)
    assert found.header.metadata["tokenizer.ggml.pre"] == "gpt-4o"


def test_ollamas_qwen35_is_llama_cpps(read):
    expected = read(*contents("qwen35"))
    keys = {"attention.head_count_kv": [0, 2], "rope.dimension_sections": [11, 11, 10]}
    values, tensors = contents(
        "qwen35", keys, {"v.post_ln.weight": VECTOR, "mtp.norm.weight": VECTOR}
    )
    found = read(values, renamed(tensors, **{"ssm_dt.bias": "ssm_dt"}))
    assert (found.config, found.headers) == (expected.config, expected.headers)


def test_ollamas_gemma3_gets_the_keys_that_it_lacks(read):
    keys = {"attention.layer_norm_rms_epsilon": None, "rope.freq_base": None}
    values, tensors = contents("gemma3", keys, {"mm.norm.weight": VECTOR}, context=131072)
    found = read(values | gguf_files.vocabulary_keys(321), tensors)
    scaled = {"rope_type": "linear", "rope_theta": 1e6, "factor": 8}
    assert found.config["rope_parameters"]["full_attention"] == scaled
    assert len(found.header.metadata["tokenizer.ggml.tokens"]) == 320


def test_ollamas_first_gemma3_files_are_corrected_by_their_size(read):
    keys = {"rope.local.freq_base": 1e4, "final_logit_softcapping": 30.0}
    small, large = (
        read(*contents("gemma3", keys, layers=n, context=8192)).config for n in (26, 34)
    )
    assert not small["final_logit_softcapping"]
    factors = [one["rope_parameters"]["full_attention"].get("factor") for one in (small, large)]
    assert factors == [None, 8]


def test_what_no_key_states_is_as_in_the_released_models(read):
    assert read(*contents("qwen35")).config["mamba_ssm_dtype"] == "float32"
    yarn = {"rope.scaling.type": "yarn", "rope.scaling.factor": 32.0}
    assert read(*contents("gpt-oss", yarn)).config["rope_parameters"]["truncate"] is False
    stated = contents("gpt-oss", yarn | {"rope.scaling.yarn_truncate": True})
    assert read(*stated).config["rope_parameters"]["truncate"] is True


def test_ollamas_mistral3_is_llama_cpps(read):
    yarn = {"rope.scaling.type": "yarn", "rope.scaling.factor": 16.0}
    ours = {"rope.scaling.yarn_log_multiplier": 1.0, "attention.temperature_scale": 0.1}
    theirs = {"rope.scaling.mscale_all_dim": 1.0, "rope.scaling_beta": 0.1}
    found = read(*contents("mistral3", yarn | theirs)).config
    assert found == read(*contents("mistral3", yarn | ours)).config
    assert (found["rope_parameters"]["attention_factor"], found["llama_4_scaling"]["beta"]) == (
        1,
        0.1,
    )
    unscaled = read(*contents("mistral3", {"rope.scaling.type": "", "rope.scaling.factor": 0.0}))
    assert unscaled.config["rope_parameters"]["rope_type"] == "default"


NO, BAD_KEY, BAD_TENSOR = "unsupported-architecture", "bad-config", "bad-shard"
UNEVEN = gguf_files.floats([1 + pair % 3 for pair in range(32)])
JOINED = {
    "blk.0.ffn_up_exps.weight": None,
    "blk.0.ffn_gate_up_exps.weight": Stored("MXFP4", (4, 1024, 256)),
}
# The arguments of `contents`, the code, and what the message says.
REFUSED = [
    (("phi3",), NO, "the architecture 'phi3'"),
    (("clip",), BAD_KEY, "(mmproj), not a language model"),
    (("qwen3", {"pooling_type": 3}), NO, "an embedding or reranking model"),
    (("llama", {"attention.causal": False}), NO, "an embedding or reranking model"),
    (("llama", {"rope.scaling.type": "longrope"}), NO, "the RoPE scaling 'longrope'"),
    (("llama", {"rope.dimension_count": 32}), NO, "only a part of each head"),
    (("llama", {}, {"rope_freqs.weight": UNEVEN}), NO, "a RoPE scaling of its own"),
    (("llama", {"attention.head_count": [4, 2]}), NO, "different llama.attention.head_count"),
    (("qwen35", {"ssm.v_head_reordered": False}), NO, "value heads in another order"),
    (("gpt-oss", {"attention.sliding_window_pattern": 3}), NO, "other windows"),
    (("gemma4", {}, {"rope_freqs.weight": None}), BAD_KEY, "no tensor rope_freqs.weight"),
    (("llama", {"block_count": None}), BAD_KEY, "has no llama.block_count"),
    (("llama", {"block_count": 1 << 31}), BAD_KEY, "llama.block_count as 2147483648"),
    (("llama", {"embedding_length": "256"}), BAD_KEY, "llama.embedding_length as '256'"),
    (("llama", {"attention.head_count_kv": 3}), BAD_KEY, "a divisor of its 4 heads"),
    (("qwen3moe", {"expert_used_count": 5}), BAD_KEY, "a whole number from 1 to 4"),
    (("qwen3moe", {"block_count": 500, "expert_count": 4000}), BAD_KEY, "65,536 experts"),
    (("llama", {"block_count": 3}), BAD_TENSOR, "no tensor blk.2.attn_norm.weight"),
    (("llama", {"block_count": 1}), BAD_TENSOR, "'blk.1.attn_norm.weight', which nothing"),
    (("llama", {"feed_forward_length": 256}), BAD_TENSOR, "makes it [256, 256]"),
    (("llama", {}, {"blk.1.attn_q.scale": VECTOR}), BAD_TENSOR, "'blk.1.attn_q.scale', which"),
    (("gpt-oss", {}, JOINED), BAD_TENSOR, "no tensor blk.0.ffn_up_exps.weight"),
]


@pytest.mark.parametrize(("arguments", "code", "said"), REFUSED)
def test_what_we_cannot_serve_exactly_is_refused(read, arguments, code, said):
    with pytest.raises(Unreadable) as caught:
        read(*contents(*arguments))
    assert said in str(caught.value)
    assert caught.value.code == code


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"general.type": "adapter"}, "a LoRA adapter"),
        ({"general.type": "imatrix", "general.architecture": None}, "an importance matrix"),
        ({"general.architecture": 7}, "does not name its architecture"),
        ({"prism.hadamard.version": 1}, "a Hadamard transform"),
        (gguf_files.vocabulary_keys(321), "321 tokens, and an embedding for only 320"),
    ],
)
def test_a_file_that_only_looks_like_a_model_is_refused(read, values, said):
    usual, tensors = contents()
    with pytest.raises(Unreadable, match=said):
        read(usual | values, tensors)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_any_value_of_any_key_gives_a_model_or_a_refusal(read, architecture):
    values, tensors = contents(architecture)
    values = {key: value for key, value in values.items() if not key.startswith("tokenizer.")}
    refused = 0
    for key in values:
        for odd in (None, 0, 1, -1, 1 << 40, math.nan, True, "x", [], [0, 0], ["x", "x"]):
            try:
                read(values | {key: odd}, tensors)
            except Unreadable:
                refused += 1
    assert refused > 6 * len(values)
