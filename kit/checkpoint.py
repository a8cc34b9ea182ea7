"""Writes a case's checkpoint with the test suite's generators."""

import re
from pathlib import Path
from typing import Any
from unittest.mock import patch

from runner import models as runner_models
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

from kit.cases import Case
from support import checkpoints, generating, models, packers

ADAPTER = "adapter"
LATER_EXPERT = re.compile(r"\.experts\.[1-9]")


def with_reference(case: Case, folder: Path) -> tuple[Path, Path]:
    """The checkpoint, and the folder of its dequantized reference.

    With --enable-lora, an adapter is written to ADAPTER, and the reference has it merged in.
    """
    config = (models.CONFIGS | runner_models.HYBRIDS)[case.model]
    with patch.dict(config, case.sizes, dtype=case.dtype):
        config, stored, dense = runner_models.generate(_generated(case))
        model = checkpoints.save(folder / "model", config, stored)
        if case.has_adapter:
            dense = runner_models.save_adapter(folder / ADAPTER, dense)
        plain = generating.save_plain(folder / "plain", config, dense)
        if files := list(model.glob("*.gguf")):
            return files[0], plain
        _add_tokenizer(model, config)
    return model, plain


def repeating(case: Case, folder: Path) -> Path:
    """A checkpoint whose layers and experts are all alike: generating each would take minutes."""
    sizes = models.CONFIGS[case.model] | case.sizes | {"dtype": case.dtype}
    with patch.dict(models.CONFIGS[case.model], sizes | {"num_hidden_layers": 1}):
        shapes = checkpoints.tensor_shapes(models.CONFIGS[case.model])
        first = {name: shape for name, shape in shapes.items() if not LATER_EXPERT.search(name)}
        config, stored, _ = checkpoints.generate(_generated(case), shapes=first)
    layers = sizes["num_hidden_layers"]
    tensors = {
        name.replace("layers.0.", f"layers.{layer}.").replace("experts.0.", f"experts.{expert}."): (
            tensor.clone()
        )
        for name, tensor in stored.items()
        for layer in range(layers if "layers.0." in name else 1)
        for expert in range(sizes["num_experts"] if "experts.0." in name else 1)
    }
    if ignored := config.get("quantization_config", {}).get("modules_to_not_convert"):
        ignored[:] = sorted(
            {name.replace("layers.0.", f"layers.{n}.") for name in ignored for n in range(layers)}
        )
    checkpoints.save(folder, config | {"num_hidden_layers": layers}, tensors)
    _add_tokenizer(folder, sizes)
    return folder


def _generated(case: Case) -> Any:
    overrides = tuple(map(tuple, case.overrides))
    return checkpoints.Case(case.format, case.model, packers.Layout(**case.layout), overrides)


def _add_tokenizer(folder: Path, config: dict[str, Any]) -> None:
    words = {f"w{number}": number for number in range(config["vocab_size"])}
    PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(WordLevel(words, "w0")),
        chat_template="{{ messages[0].content }}",
    ).save_pretrained(folder)
