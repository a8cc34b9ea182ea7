"""Starts a full-size model with a command line, as far as a machine with no card can."""

import contextlib
import json
from unittest import mock

import torch
from safetensors.torch import _TYPES as TORCH_DTYPES

from rehearsal import meta_card, rehearse, split_layers, stand_in
from support import checkpoints, hollow
from support.checkpoints import Case

MEDIA_TOKENS = ("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")


def save_processor(folder):
    """Qwen3.5's processor with the pixel budgets of its releases, and a tokenizer of five words."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="?")
    tokenizer.add_tokens(list(MEDIA_TOKENS), special_tokens=True)
    tokenizer.save_pretrained(folder)
    shared = {"patch_size": 16, "temporal_patch_size": 2, "merge_size": 2}
    shared |= {"processor_class": "Qwen3VLProcessor"}
    images = {"image_processor_type": "Qwen2VLImageProcessorFast"}
    images["size"] = {"shortest_edge": 65536, "longest_edge": 16777216}
    videos = {"video_processor_type": "Qwen3VLVideoProcessor"}
    videos["size"] = {"shortest_edge": 4096, "longest_edge": 25165824}
    (folder / "preprocessor_config.json").write_text(json.dumps(shared | images))
    (folder / "video_preprocessor_config.json").write_text(json.dumps(shared | videos))


def configure(folder, words):
    """The config that `vllm serve FOLDER WORDS…` makes."""
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.model_executor.models import registry
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    stand_in.join(Case("plain"), 0, 0)
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    parsed = parser.parse_args(["--model", str(folder), "--no-use-tqdm-on-load", *words])
    with mock.patch.object(registry, "_run_in_subprocess", lambda function: function()):
        args = AsyncEngineArgs.from_cli_args(parsed)
        return args.create_engine_config(UsageContext.OPENAI_API_SERVER)


@contextlib.contextmanager
def offloading(config):
    """vLLM's offloader, with the meta device in place of a card's view of pinned RAM."""
    from vllm.model_executor import offloader

    move, wrap = torch.Tensor.to, offloader.UVAOffloader.wrap_modules

    def to(tensor, *arguments, **options):
        if tensor.is_meta and options == {"device": "cpu"}:
            return torch.empty_like(tensor, device="cpu")
        return move(tensor, *arguments, **options)

    def wrap_modules(self, modules, prefix=""):
        modules = list(modules)  # This builds them.
        # The offloader skips meta tensors, since a real one has no data to move.
        with (
            mock.patch.object(torch.nn.Parameter, "is_meta", False, create=True),
            mock.patch.object(torch.Tensor, "to", to),
        ):
            return wrap(self, iter(modules), prefix)

    with (
        mock.patch.object(offloader.UVAOffloader, "wrap_modules", wrap_modules),
        mock.patch.object(offloader.uva, "should_pin_memory", return_value=False),
        mock.patch.object(offloader.uva, "get_accelerator_view_from_cpu_tensor", _as_meta),
    ):
        offloader.set_offloader(offloader.create_offloader(config.offload_config))
        yield


def _as_meta(tensor):
    return torch.empty_like(tensor, device="meta")


def offloaded(model):
    return {
        name: param.nbytes
        for name, param in model.named_parameters()
        if getattr(param, "_vllm_is_uva_offloaded", False)
    }


def start(folder, checkpoint, words, cache_bytes):
    """Loads it on the meta device, and has vLLM plan a KV cache in `cache_bytes`."""
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model
    from vllm.multimodal import MULTIMODAL_REGISTRY
    from vllm.multimodal.encoder_budget import MultiModalBudget
    from vllm.v1.core.kv_cache_planning import get_kv_cache_configs
    from vllm.v1.worker.gpu.spec_decode.eagle.utils import load_eagle_model

    save_processor(hollow.save(folder, *checkpoint))
    config = configure(folder, words)
    config.device_config.device = meta_card.META
    typed = {name: (TORCH_DTYPES[dtype], shape) for name, (dtype, shape) in checkpoint[1].items()}
    with set_current_vllm_config(config):
        with offloading(config), rehearse.hollow_files(typed), rehearse.writing_each_kind_once():
            model = get_model(vllm_config=config)
            split_layers.connect(model, config)
            if config.speculative_config:
                model.drafter = load_eagle_model(model, config)
        layers, groups = rehearse.cache_groups(config)
        (cache,) = get_kv_cache_configs(config, [layers], [cache_bytes], groups)
    budget = MultiModalBudget(config, MULTIMODAL_REGISTRY)
    in_host = sum(offloaded(model).values())
    held = rehearse.held_by(model)
    return {
        "on_card": held["bytes"] - in_host,
        "in_host": in_host + held["host_bytes"],
        "staging": held["staging_bytes"],
        "plans": held["plans"],
        "graphs": config.compilation_config.cudagraph_mode.name,
        "context": config.model_config.max_model_len,
        "requests": config.scheduler_config.max_num_seqs,
        "blocks": cache.num_blocks,
        "image_tokens": budget.mm_max_toks_per_item.get("image"),
    }


def tables_moved(folder, case, words):
    """What a tiny checkpoint's load leaves in the host's RAM."""
    config, stored, _ = checkpoints.generate(case)
    saved = checkpoints.save(folder, config, stored)
    engine = configure(saved, [*words, "--skip-tokenizer-init", "--enforce-eager"])
    with offloading(engine):
        return {"moved": offloaded(rehearse.load_onto(meta_card.MetaCard(), engine))}
