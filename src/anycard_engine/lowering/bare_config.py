"""The base of our quantization configs that extend none of vLLM's."""

from typing import Any, Self

import torch
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig


class BareConfig(QuantizationConfig):  # type: ignore[misc]
    """It has no settings and no file, and runs on any card in 16 bits."""

    method: str  # Its name in --quantization.

    @classmethod
    def get_name(cls) -> str:
        return cls.method

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls()
