"""How a checkpoint's tensors reach a lowered layer.

vLLM hands each tensor to the `weight_loader` of the parameter that has the same name. So a lowered
layer has an empty parameter for each tensor, whose `weight_loader` passes the tensor on to us.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config

from anycard.checkpoint.module_layouts import DAMAGED
from anycard.errors import AnycardError
from anycard.plan import table
from anycard.plan.model_plan import Device, LayerPlan
from anycard_engine.selftest import results

# Some models, such as Mistral 3, rename these tensors on the way to their layers.
RENAMED = {"weight_scale_inv": "weight_scale", "activation_scale": "input_scale"}


class Lowered:
    """The base of our quantization methods, by which the loader finds the layers that we lower."""

    def matrix_names(self) -> list[str]:
        """The checkpoint's names for the matrices that this rank reads."""
        raise NotImplementedError

    def missing(self) -> list[str]:
        """The checkpoint's tensors that have not arrived."""
        raise NotImplementedError

    def layer_plans(self, name: str, device: Device) -> list[LayerPlan]:
        raise NotImplementedError

    def table_rows(self, name: str) -> list[table.Row]:
        return table.rows(self.layer_plans(name, "gpu"))  # A row shows no device.

    def require_filled(self) -> None:
        """Refuses a layer that lacks tensors, except under `--load-format dummy`."""
        results.close()  # Every layer is planned by now, so the self-test is over.
        if get_current_vllm_config().load_config.load_format != "dummy":
            refuse_missing(self.missing())


def show_type_to_lora(layer: Any, device: torch.device) -> None:
    """LoRA asks the `weight` of an embedding or a head for its type and device, and nothing more."""
    if get_current_vllm_config().lora_config is not None:
        layer.weight = torch.empty(0, dtype=layer.params_dtype, device=device)


def refuse_missing(names: Sequence[str]) -> None:
    if names:
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        raise AnycardError(f"the checkpoint does not fill {names[0]}{more}", DAMAGED)


def open_all(
    layer: nn.Module, dtypes: Mapping[str, torch.dtype], take: Callable[..., Any], prefix: str = ""
) -> list[str]:
    """Makes vLLM call `take(suffix, ...)` with the tensor of each suffix in `dtypes`.

    Returns the names of the empty parameters that it added, for the caller to delete later.
    """
    added = []
    names = {RENAMED[suffix]: suffix for suffix in dtypes.keys() & RENAMED.keys()}
    for own_name, suffix in (names | {suffix: suffix for suffix in dtypes}).items():
        name, dtype = prefix + own_name, dtypes[suffix]
        if not hasattr(layer, name):
            empty = nn.Parameter(torch.empty(0, dtype=dtype), requires_grad=False)
            layer.register_parameter(name, empty)
            added.append(name)
        loader: Any = partial(take, suffix)
        # vLLM reads these two attributes of a weight loader, and a `partial` has neither.
        loader.supports_moe_loading = True
        loader.__name__ = "anycard_loader"
        getattr(layer, name).weight_loader = loader
    return added


def held(tensor: Tensor) -> Tensor:
    """The tensor in a form that is safe to keep until the rest of its matrix arrives.

    A CPU tensor is a view of its file, and stays valid. One on a device is copied, because the
    loaders that read straight onto a device reuse their buffers.
    """
    return tensor if tensor.is_cpu else tensor.clone()
