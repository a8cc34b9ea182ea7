"""The tokenizers that we build from GGUF metadata, as vLLM loads them, against llama.cpp's."""

import itertools
import json
import os
import random
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import xgrammar
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer
from transformers import AutoTokenizer, GenerationConfig
from vllm import SamplingParams
from vllm.tokenizers import get_tokenizer
from vllm.tokenizers.detokenizer_utils import convert_ids_list_to_tokens
from vllm.v1.engine.detokenizer import IncrementalDetokenizer

from anycard.checkpoint.gguf import header, pre_tokenizers, tokenizer
from anycard.checkpoint.gguf.tokenizer_json import BYTE_LETTERS, SPACE
from anycard.checkpoint.storage import Folder
from support import gguf_files, llama_cpp, texts

THOROUGH = os.environ.get("THOROUGH") == "1"
COUNT = 2000 if THOROUGH else 150
VOCABULARIES = ["llama-spm", "deepseek-coder", "qwen35", "gemma-4"]
MODELS = ["HuggingFaceTB/SmolLM2-360M-Instruct"]
if THOROUGH:
    VOCABULARIES += ["llama-bpe", "qwen2", "gpt-2", "starcoder", "refact", "mpt", "deepseek-llm"]
    VOCABULARIES += ["command-r", "falcon", "phi-3"]
    MODELS += ["HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-4.0-350m"]
MODEL_TYPES = ["llama", "mistral", "ministral3", "mixtral", "qwen2", "qwen3", "qwen3_moe"]
MODEL_TYPES += ["qwen3_5_text", "qwen3_5_moe_text", "gemma3_text", "gemma4_text", "gpt_oss"]
MODEL_TYPES += ["granite", "smollm3"]
# One name for each set of rules, unless THOROUGH is set.
PRES = list(pre_tokenizers.by_name())
if not THOROUGH:
    PRES = list({pre_tokenizers.by_name()[name]: name for name in reversed(PRES)}.values())
# The build that we can run is older than the source that we follow. These rules have changed since.
CHANGED = ("pixtral", "glm4")
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Größe? 123456"},
    {"role": "assistant", "content": "Big."},
    {"role": "user", "content": "  And now?\n"},
]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
NORMAL, CONTROL, USER_DEFINED, UNUSED = 1, 3, 4, 5


def metadata_of(file):
    return header.read(Folder(file.parent), file.name).metadata


def load(metadata, folder, model_type="llama", **options):
    for name, text in tokenizer.files(metadata).items():
        (folder / name).write_text(text, encoding="utf-8")
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return get_tokenizer(str(folder), **options)


def small(extra=None, **keys):
    """A tiny byte-level vocabulary. `extra` gives more tokens, each with its type."""
    metadata = gguf_files.vocabulary_keys(0)
    for token, kind in extra or ():
        metadata["tokenizer.ggml.tokens"].append(token)
        metadata["tokenizer.ggml.token_type"].append(kind)
    return metadata | {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def run_llama_cpp(file, text, *options):
    command = [llama_cpp.programs() / "llama-tokenize", "-m", file, "--stdin", "--ids"]
    done = subprocess.run(
        [*command, "--no-escape", *options], input=text.encode(), capture_output=True
    )
    log = done.stderr.decode(errors="replace")
    if "unknown pre-tokenizer type" in log:
        pytest.skip("conda-forge's llama.cpp is older than this pre-tokenizer")
    assert done.returncode == 0, log[-2000:]
    return json.loads(done.stdout), log


def disagreements(file, backend, samples):
    """llama.cpp takes all the texts at once, with a special token after each to keep them apart."""
    added = backend.get_added_tokens_decoder()
    fence = max(
        (number for number, token in added.items() if token.special and not token.rstrip),
        key=lambda number: (len(added[number].content), number),
    )
    mark = added[fence].content
    samples = [text for text in samples if mark not in text]
    theirs = [[]]
    for number in run_llama_cpp(file, mark.join(samples), "--no-bos")[0]:
        if number == fence:
            theirs.append([])
        else:
            theirs[-1].append(number)
    ours = [backend.encode(text, add_special_tokens=False).ids for text in samples]
    return [text for text, a, b in zip(samples, ours, theirs, strict=True) if a != b]


def with_special_tokens(loaded):
    added = [token.content for _, token in sorted(loaded.added_tokens_decoder.items())]
    return texts.mixed(COUNT, added[:40] + added[-10:])


def streamed(loaded, prompt, answer, **options):
    request = SimpleNamespace(
        request_id="0",
        prompt_token_ids=prompt,
        prompt_embeds=None,
        sampling_params=SamplingParams(**options),
    )
    stream = IncrementalDetokenizer.from_new_request(loaded, request)
    pieces = []
    for number in answer:
        stream.update([number], False)
        pieces.append(stream.get_next_output_text(finished=False, delta=True))
    return "".join(pieces)


@pytest.fixture(scope="module", params=VOCABULARIES)
def shipped(request, tmp_path_factory):
    """One of the vocabularies that llama.cpp tests itself with."""
    file = llama_cpp.source() / f"models/ggml-vocab-{request.param}.gguf"
    folder = tmp_path_factory.mktemp("tokenizer")
    loaded = load(metadata_of(file), folder)
    return SimpleNamespace(name=request.param, file=file, folder=folder, loaded=loaded)


def test_it_gives_the_tokens_that_llama_cpp_expects_of_itself(shipped):
    between = "\n__ggml_vocab_test__\n"
    inputs = Path(f"{shipped.file}.inp").read_bytes().decode().removesuffix(between).split(between)
    lines = Path(f"{shipped.file}.out").read_text().splitlines()
    assert len(inputs) > 40
    ours = [shipped.loaded.encode(text, add_special_tokens=False) for text in inputs]
    assert ours == [list(map(int, line.split())) for line in lines]


def test_it_agrees_with_llama_cpp_on_mixed_texts(shipped):
    samples = with_special_tokens(shipped.loaded)
    # The two known differences, which docs/reference/gguf-tokenizers.md lists.
    if shipped.name == "phi-3":
        samples = [re.sub(r"[^\S \t-\r]", "", text) for text in samples]
    if shipped.name == "falcon":
        samples = [text for text in samples if "<<|" not in text and "|>>" not in text]
    assert disagreements(shipped.file, shipped.loaded.backend_tokenizer, samples) == []


def test_it_starts_and_stops_as_llama_cpp_does(shipped):
    theirs, log = run_llama_cpp(shipped.file, "Hello world")
    assert shipped.loaded.encode("Hello world") == theirs
    ends = {int(number) for number in re.findall(r"EOG token += (\d+)", log)}
    if shipped.name.startswith("qwen"):
        ends.remove(shipped.loaded.convert_tokens_to_ids("</s>"))  # For Qwen it is an HTML tag.
    assert set(GenerationConfig.from_pretrained(shipped.folder).eos_token_id) == ends


def test_decoding_gives_the_text_back_whole_and_streamed(shipped):
    loaded = shipped.loaded
    # SentencePiece cannot tell its own sign from a space, and Falcon lacks some control characters.
    lost = "[\x01-\x08\x0b\x0c\x0e-\x1f\x7f]" if shipped.name == "falcon" else SPACE
    prompt = loaded.encode("Say:")
    for text in (re.sub(lost, "", text) for text in texts.mixed(COUNT)):
        if "<s>" in text or "</s>" in text:
            continue
        assert loaded.decode(loaded.encode(text), skip_special_tokens=True) == text
        answer = loaded.encode(text, add_special_tokens=False)
        whole = loaded.decode(prompt + answer, skip_special_tokens=True)
        assert whole.endswith(text)
        assert "Say:" + streamed(loaded, prompt, answer) == whole


def test_logprobs_show_each_token_with_its_space(shipped):
    answer = shipped.loaded.encode("so it is", add_special_tokens=False)
    assert convert_ids_list_to_tokens(shipped.loaded, answer)[1:] == [" it", " is"]


def test_structured_output_can_read_the_vocabulary(shipped):
    info = xgrammar.TokenizerInfo.from_huggingface(shipped.loaded)
    answer = shipped.loaded.encode("Да 🙂\n", add_special_tokens=False)
    spelled = b"".join(map(info.decoded_vocab.__getitem__, answer)).decode()
    assert spelled == (" Да 🙂\n" if info.add_prefix_space else "Да 🙂\n")


@pytest.mark.parametrize("pre", PRES)
def test_each_pre_tokenizer_splits_as_llama_cpp_does(pre, tmp_path):
    """A trained vocabulary hides most wrong splits. This one merges any two bytes that meet."""
    if pre in CHANGED:
        pytest.skip("conda-forge's llama.cpp has older rules for this pre-tokenizer")
    samples = texts.mixed(COUNT)
    rules = "".join(pre_tokenizers.by_name()[pre].splits)
    if "[^a-z]" in rules:  # The older build does not take a mark for a part of a word here,
        samples = [texts.without_marks(text) for text in samples]
    if r"\p{S}" in rules:  # nor a tilde for a symbol.
        samples = [text.replace("~", "") for text in samples]
    spelled = ["".join(BYTE_LETTERS[byte] for byte in text.encode()) for text in samples]
    pairs = sorted({pair for text in spelled for pair in itertools.pairwise(text)})
    random.Random(0).shuffle(pairs)
    words = ["".join(pair) for pair in pairs if pair != ("t", "h")]
    words.append(f"{BYTE_LETTERS[32]}quick")  # No merge makes it, so it shows `ignore_merges`.
    metadata = small(
        [("<|fence|>", CONTROL), *((word, NORMAL) for word in words)],
        pre=pre,
        merges=[" ".join(pair) for pair in pairs],
    )
    file = gguf_files.write(tmp_path / "v.gguf", {"general.architecture": "llama"} | metadata, {})
    backend = Tokenizer.from_str(tokenizer.files(metadata)["tokenizer.json"])
    assert disagreements(file, backend, samples) == []
    assert backend.encode("a").ids == run_llama_cpp(file, "a")[0]


@pytest.mark.parametrize("converter", ["llama.cpp", "ollama"])
def test_a_vocabulary_laid_out_as_gemma_3s_agrees_with_llama_cpp(converter, tmp_path):
    """Gemma 4 has Gemma 3's pieces in the same order, and their rank is their score."""
    source = metadata_of(llama_cpp.source() / "models/ggml-vocab-gemma-4.gguf")
    size = None if THOROUGH else 20_000
    tokens, types = source["tokenizer.ggml.tokens"], source["tokenizer.ggml.token_type"]
    kept = [*range(len(tokens))][:size]
    kept += [number for number in range(len(kept), len(tokens)) if len(tokens[number]) == 1]
    tokens, types = [tokens[number] for number in kept], [types[number] for number in kept]
    scores = [-float(number) for number in kept]
    for number, token in enumerate(tokens):
        is_run = token != SPACE and not token.strip(f"{SPACE}\n\t")
        if is_run or re.fullmatch(r"</?t(able|r|d)>", token):
            scores[number] = 0.0
            if converter == "llama.cpp":
                tokens[number], types[number] = token.replace(SPACE, " "), USER_DEFINED
    keys = {"model": "llama", "tokens": tokens, "token_type": types, "scores": scores}
    keys |= {"bos_token_id": 2, "eos_token_id": 1, "unknown_token_id": 3}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    metadata["general.architecture"] = "gemma3"
    no_prefix = {"tokenizer.ggml.add_space_prefix": False}
    file = gguf_files.write(tmp_path / "v.gguf", metadata | no_prefix, {})
    backend = Tokenizer.from_str(tokenizer.files(metadata)["tokenizer.json"])
    samples = texts.mixed(COUNT, ["<table>", "<eos>", "<bos>", "</td>"])
    assert disagreements(file, backend, samples) == []
    for text in (text.replace(SPACE, "") for text in samples):
        ids = backend.encode(text, add_special_tokens=False).ids
        assert backend.decode(ids, skip_special_tokens=False) == text


@pytest.fixture(scope="module", params=MODELS)
def real(request, tmp_path_factory):
    original = snapshot_download(request.param, allow_patterns=["*.json", "*.txt", "*.jinja"])
    folder = tmp_path_factory.mktemp("tokenizer")
    file = llama_cpp.convert(original, folder / "v.gguf", "--vocab-only", "--outtype", "f16")
    model_type = json.loads(Path(original, "config.json").read_text())["model_type"]
    loaded = load(metadata_of(file), folder, model_type.removesuffix("moehybrid"))
    return SimpleNamespace(original=original, file=file, folder=folder, loaded=loaded)


def test_a_real_model_agrees_with_llama_cpp(real):
    samples = with_special_tokens(real.loaded)
    assert disagreements(real.file, real.loaded.backend_tokenizer, samples) == []
    assert real.loaded.encode("Hello") == run_llama_cpp(real.file, "Hello")[0]


def test_a_real_model_chats_and_stops_as_its_original_does(real):
    original = AutoTokenizer.from_pretrained(real.original)
    for chat, tools, tokenize in itertools.product((CHAT, CHAT[1:2]), (None, TOOLS), (False, True)):
        options = {"tools": tools, "tokenize": tokenize, "return_dict": False}
        ours, theirs = (
            each.apply_chat_template(chat, add_generation_prompt=True, **options)
            for each in (real.loaded, original)
        )
        assert ours == theirs
    assert real.loaded.eos_token_id == original.eos_token_id
    assert original.eos_token_id in GenerationConfig.from_pretrained(real.folder).eos_token_id
    answer = original.encode("<think>a</think><tool_call>b</tool_call>" + original.eos_token)
    expected = original.decode(answer, skip_special_tokens=True)
    assert streamed(real.loaded, real.loaded.encode("Hi"), answer) == expected


@pytest.mark.parametrize("trusts", [False, True])
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_no_model_type_swaps_in_a_tokenizer_of_its_own(model_type, trusts, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    # Trusting marks the class as custom code, and later tests could then not save a tokenizer.
    monkeypatch.setattr("transformers.TokenizersBackend._auto_class", None)
    metadata = small(pre="default", add_bos_token=True)
    loaded = load(metadata, tmp_path, model_type, trust_remote_code=trusts)
    direct = AutoTokenizer.from_pretrained(tmp_path, trust_remote_code=trusts or None)
    expected = Tokenizer.from_file(str(tmp_path / "tokenizer.json")).to_str()
    assert loaded.backend_tokenizer.to_str() == direct.backend_tokenizer.to_str() == expected


@pytest.mark.parametrize("start", ["", "{{ bos_token }}", "<s>", "  {% if true %}\n{% endif %}"])
def test_a_chat_has_one_bos_whether_or_not_its_template_writes_it(start, tmp_path):
    template = {"tokenizer.chat_template": start + "{{ messages[0].content }}"}
    loaded = load(small(add_bos_token=True) | template, tmp_path)
    assert loaded.apply_chat_template(CHAT, return_dict=False) == loaded.encode("Be brief.")
    assert loaded.encode("Be brief.").count(loaded.bos_token_id) == 1


def test_a_request_with_tools_gets_the_template_for_them(tmp_path):
    templates = {
        "tokenizer.chat_template": "{{ 1 }}",
        "tokenizer.chat_template.tool_use": "{{ 2 }}",
    }
    loaded = load(small() | templates, tmp_path)
    assert loaded.apply_chat_template(CHAT, tokenize=False) == "1"
    assert loaded.apply_chat_template(CHAT, tools=TOOLS, tokenize=False) == "2"


def test_our_own_templates_give_the_prompts_of_published_ones(tmp_path):
    ollamas = {"general.architecture": "gemma3", "tokenizer.ggml.add_padding_token": False}
    loaded = load(small(add_bos_token=True) | ollamas | {"tokenizer.chat_template": None}, tmp_path)

    def prompt(chat, template=None):
        return loaded.apply_chat_template(
            chat, chat_template=template, add_generation_prompt=True, tokenize=False
        )

    published = llama_cpp.source() / "models/templates"
    gemma = (published / "google-gemma-2-2b-it.jinja").read_text()
    joined = {"role": "user", "content": f"{CHAT[0]['content']}\n\n{CHAT[1]['content']}"}
    assert prompt(CHAT[1:]) == prompt(CHAT[1:], gemma)
    assert prompt(CHAT) == prompt([joined, *CHAT[2:]], gemma)
    chatml = tokenizer.chat_template({"tokenizer.chat_template": "chatml"})
    qwen = (published / "Qwen-Qwen2.5-7B-Instruct.jinja").read_text()
    assert prompt(CHAT, chatml) == prompt(CHAT, qwen)


def test_parsers_see_their_tokens_and_users_see_no_other_control_token(tmp_path):
    seen = ["<think>", "</think>", "<tool_call>", "<\uff5ctool\u2581calls\u2581begin\uff5c>"]
    extra = [*((token, CONTROL) for token in seen), ("<|im_start|>", CONTROL)]
    loaded = load(small([*extra, ("Größe", USER_DEFINED)]), tmp_path)
    answer = loaded.encode("".join(seen) + "<|im_start|>Größe")
    assert len(answer) == 6
    assert streamed(loaded, [0], answer) == "".join(seen) + "Größe"
    assert "<|im_start|>" in streamed(loaded, [0], answer, skip_special_tokens=False)


def test_every_id_keeps_its_place_among_repeated_empty_and_unused_tokens(tmp_path):
    extra = [("th", NORMAL), ("", NORMAL), ("[PAD]", UNUSED), ("<x>", CONTROL), ("<x>", CONTROL)]
    extra += [("<y>", USER_DEFINED), ("th", UNUSED), ("[PAD9]", UNUSED)]
    loaded = load(small(extra, merges=["t h", "no such", "nospace", "", "t h"]), tmp_path)
    assert loaded.encode("th<x><y>") == [259, 263, 264]
    assert loaded.decode([258, 259, 262, 263, 264, 265, 266]) == "thth<x><x><y>"
    assert loaded.decode([258, 262, 263], skip_special_tokens=True) == "th"


def test_a_role_does_not_make_an_ordinary_token_special(tmp_path):
    loaded = load(small(padding_token_id=2, unknown_token_id=3, bos_token_id=4), tmp_path)
    assert loaded.decode(loaded.encode('!"#'), skip_special_tokens=True) == '!"#'


def test_transformers_and_vllm_take_the_sampling_defaults(tmp_path):
    stated = {"temp": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05, "penalty_repeat": 1.1}
    values = small() | {f"general.sampling.{key}": value for key, value in stated.items()}
    load(metadata_of(gguf_files.write(tmp_path / "v.gguf", values, {})), tmp_path)
    config = GenerationConfig.from_pretrained(tmp_path).to_diff_dict()
    names = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
    sampling = SamplingParams(**{name: config[name] for name in names})
    assert [getattr(sampling, name) for name in names] == list(stated.values())
