"""Jobs that hold the same conversations with the CPU's engine, with and without drafting."""

import random
from dataclasses import dataclass

import torch
import transformers
from runner import models as runner_models

from anycard.errors import AnycardError
from support import checkpoints, generating, models, tiny_server
from support.cases import CT
from support.checkpoints import Case

CASES = {"dense": Case("plain", "llama"), "hybrid": Case(CT, "hybrid with MTP")}
# Float32 leaves no near ties on any CPU, but a gated delta net runs only in bfloat16.
OPTIONS = {
    "dense": {"dtype": "float32", "block_size": 32, "max_model_len": 128},
    "hybrid": {"block_size": 384, "max_model_len": 512, "hf_overrides": {"max_position_embeddings": 512}},
}  # fmt: skip
DRAFTING = {
    "ngram": {"num_speculative_tokens": 4, "prompt_lookup_min": 3, "prompt_lookup_max": 5},
    "mtp": {"num_speculative_tokens": 3},
    "eagle": {"num_speculative_tokens": 3},
    "eagle3": {"num_speculative_tokens": 2, "draft_sample_method": "probabilistic"},
}
# A random model repeats itself only if it has few tokens to choose from.
FEW = [11, 12, 13]


@dataclass
class Answer:
    tokens: list
    logprobs: list  # For each token, those of the likeliest two and its own.
    text: str
    finish: tuple
    cached: int


def start(folder, model, method=None, **options):
    config, stored, dense = runner_models.generate(CASES[model])
    checkpoint = checkpoints.save(folder / "model", config | {"eos_token_id": 1}, stored)
    tiny_server.write_tokenizer(checkpoint)
    drafting = None
    if method:
        drafting = {"method": method, **DRAFTING[method]}
        if method.startswith("eagle"):
            drafting["model"] = str(checkpoints.save(folder / "head", *_eagle(method, dense)))
    usual = {"skip_tokenizer_init": False, "disable_log_stats": False, "max_num_seqs": 8}
    usual |= {"enable_prefix_caching": True, "speculative_config": drafting}
    return generating.engine(checkpoint, CASES[model], **usual | OPTIONS[model] | options)


def _eagle(method, dense):
    """A head that copies the last layer, and reads the newest token and some of the hidden state."""
    config = models.CONFIGS["llama"] | {"num_hidden_layers": 1}
    width, last = config["hidden_size"], "model.layers.1."
    tensors = {name.replace(last, "layers.0."): dense[name] for name in dense if last in name}
    eye = torch.eye(width)
    if method == "eagle":
        del tensors["layers.0.input_layernorm.weight"]
        return config, tensors | {"fc.weight": torch.cat([eye, eye / 2], dim=1)}
    for name in (f"layers.0.self_attn.{part}_proj.weight" for part in "qkv"):
        tensors[name] = tensors[name].repeat(1, 2) / 2
    tensors["layers.0.hidden_norm.weight"] = torch.ones(width)
    tensors |= {"fc.weight": eye.repeat(1, 3), "norm.weight": torch.ones(width)}
    # Its own head knows only the tokens in FEW, and `d2t` holds the distance to each.
    tensors |= {"lm_head.weight": dense["lm_head.weight"][FEW]}
    tensors |= {"d2t": torch.tensor(FEW) - torch.arange(len(FEW))}
    config |= {"draft_vocab_size": len(FEW), "eagle_aux_hidden_state_layer_ids": [0, 1, 2]}
    return config, tensors


def ask(llm, prompts, settings):
    from vllm import SamplingParams

    usual = {"temperature": 0, "max_tokens": 40, "logprobs": 2, "allowed_token_ids": FEW}
    outputs = llm.generate(
        [{"prompt_token_ids": prompt} for prompt in prompts],
        [SamplingParams(**usual | own) for own in settings],
        use_tqdm=False,
    )
    return [
        Answer(
            list(answer.token_ids),
            [{token: one.logprob for token, one in top.items()} for top in answer.logprobs],
            answer.text,
            (answer.finish_reason, answer.stop_reason),
            output.num_cached_tokens,
        )
        for output in outputs
        for answer in output.outputs
    ]


def _prompt(length):
    draw, ending = random.Random(length), min(length, 12)
    return draw.choices(range(2, 500), k=length - ending) + draw.choices(FEW, k=ending)


def _sampling_settings():
    from vllm.sampling_params import StructuredOutputsParams

    drawn = {"temperature": 1.5, "seed": 7}
    grammar = StructuredOutputsParams(regex=r"(w11w12|w11w13w12)+")
    return {
        "seeded": drawn,
        "two answers": drawn | {"n": 2},
        "top-k, top-p and min-p": drawn | {"top_k": 2, "top_p": 0.9, "min_p": 0.05},
        "penalties": {"frequency_penalty": 0.3, "presence_penalty": 0.5, "repetition_penalty": 1.2},
        "stop string": drawn | {"stop": "w12 w11", "min_tokens": 15},
        "stop token": drawn | {"stop_token_ids": [12], "min_tokens": 20},
        "grammar": drawn | {"structured_outputs": grammar, "allowed_token_ids": [*FEW, 20]},
    }


def converse(folder, model, method, options=None):
    """Named answers, and vLLM's counts of the tokens that it drafted and accepted."""
    llm = start(folder, model, method, **options or {})
    config = llm.llm_engine.vllm_config
    block, longest = config.cache_config.block_size, config.model_config.max_model_len
    answers = {}

    def record(prompts, settings):
        answers.update(zip(prompts, ask(llm, prompts.values(), settings), strict=True))

    # Each answer crosses into a new block at another offset, which the next turn then reuses.
    turn = {f"{gap} before a block": _prompt(block - gap) for gap in (0, 5, 14, 23, 27)}
    free = {"allowed_token_ids": None, "ignore_eos": True}
    settings = [{}, {}, {}, {}, free]
    record(turn, settings)
    again = {f"{name}, again": [*turn[name], *answers[name].tokens, 5, 6] for name in turn}
    record(again, settings)
    edges = {"short": _prompt(20), "one token": _prompt(1), "full": _prompt(longest - 9)}
    record(edges, [{}, {}, {}])
    record({"alone": _prompt(30)}, [{}])
    if model == "dense":
        named = _sampling_settings()
        names = [name for name, own in named.items() for _ in range(own.get("n", 1))]
        prompts = [_prompt(20 + number) for number in range(len(named))]
        for number, answer in enumerate(ask(llm, prompts, named.values())):
            answers[f"{names[number]} ({number})"] = answer
    counts = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    llm.llm_engine.engine_core.shutdown()
    return {
        "answers": answers,
        "block": block,
        "drafted": counts.get("vllm:spec_decode_num_draft_tokens", 0),
        "preempted": counts["vllm:num_preemptions"],
        "accepted": counts.get("vllm:spec_decode_num_accepted_tokens", 0),
    }


def eagles_drafts(folder):
    """Pairs of the engine's drafts and those of the same head in transformers, which has no cache."""
    llm = start(folder, "dense", "eagle", max_num_batched_tokens=16)
    runner = llm.llm_engine.model_executor.driver_worker.model_runner
    take, seen = runner.take_draft_token_ids, []

    def recording():
        drafts, requests = take(), runner.req_states
        for name, draft in zip(drafts.req_ids, drafts.draft_token_ids, strict=True):
            row = requests.req_id_to_index[name]
            if draft:
                seen.append((requests.all_token_ids[row, : requests.total_len[row]].clone(), draft))
        return drafts

    runner.take_draft_token_ids = recording
    free = {"allowed_token_ids": None, "max_tokens": 12}
    ask(llm, [_prompt(27), _prompt(40)], [free, free])
    ask(llm, [_prompt(40)], [free])  # The head's cache is reused too.
    llm.llm_engine.engine_core.shutdown()

    target = transformers.AutoModelForCausalLM.from_pretrained(folder / "model", dtype="float32")
    config, tensors = _eagle("eagle", target.state_dict())
    head = transformers.LlamaModel(transformers.AutoConfig.for_model(**config))
    head.norm = head.layers[0].input_layernorm = torch.nn.Identity()
    head.load_state_dict(tensors, strict=False)

    @torch.no_grad()
    def reference(tokens, count):
        states = target.model(tokens[None, :-1]).last_hidden_state[0]
        for _ in range(count):
            both = torch.cat([target.model.embed_tokens(tokens[1:]), states], dim=1)
            last = head(inputs_embeds=(both @ tensors["fc.weight"].T)[None]).last_hidden_state[
                0, -1:
            ]
            tokens = torch.cat([tokens, target.lm_head(last).argmax(dim=-1)])
            states = torch.cat([states, last])
        return tokens[-count:].tolist()

    return {"pairs": [(draft, reference(tokens.long(), len(draft))) for tokens, draft in seen]}


def refusals(folder, asked):
    """For each model and set of options, the error with which vLLM declines to configure it."""
    from vllm.engine.arg_utils import EngineArgs

    messages = []
    for number, (config, options) in enumerate(asked):
        model = checkpoints.save(folder / str(number), config, {"weight": torch.zeros(1)})
        try:
            EngineArgs(str(model), skip_tokenizer_init=True, **options).create_engine_config()
            messages.append("accepted")
        except AnycardError as error:
            messages.append(str(error))
    return {"messages": messages}
