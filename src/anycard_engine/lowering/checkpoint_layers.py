"""Finds the checkpoint's matrices behind each of vLLM's layers."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch

from anycard.checkpoint import quant_config
from anycard.checkpoint.formats.module import Tensors
from anycard.checkpoint.headers import Headers
from anycard.checkpoint.module_layouts import DAMAGED, OTHER_TENSORS, ModuleLayouts
from anycard.checkpoint.weight_layout import WeightLayout
from anycard.errors import AnycardError
from anycard.plan import names
from anycard.plan.experts import Role
from anycard.plan.linear import USUAL_FUSIONS
from anycard_engine import compat

NamedLayout = tuple[str, WeightLayout]  # A matrix's name in the checkpoint, and its layout.


def expert_roles(layer: Any) -> dict[Role, str]:
    """What the checkpoint calls each of an expert's matrices, such as `w2` for "down"."""
    leaves: dict[Role, str | None] = {
        "gate": layer.ckpt_gate_proj_name,
        "up": layer.ckpt_up_proj_name,
        "down": layer.ckpt_down_proj_name,
    }
    return {role: name for role, name in leaves.items() if name}


def local_experts(layer: Any) -> dict[int, int]:
    """Maps the local id of each of this rank's experts to its number in the whole model."""
    numbers = range(layer.moe_config.num_experts)
    local = {compat.local_expert_id(layer, number): number for number in numbers}
    # Another rank's expert has a negative local id.
    return {local_id: number for local_id, number in sorted(local.items()) if local_id >= 0}


class CheckpointLayers:
    """Here a *module* is a tensor's name without its suffix, and a *prefix* is a layer's in vLLM."""

    def __init__(
        self, config: quant_config.Config, headers: Headers, leaves_floats: bool = False
    ) -> None:
        """With `leaves_floats`, layers in FP8, FP4 or W8A8 are left to vLLM."""
        self._config = config
        self._headers = headers
        self._leaves_floats = leaves_floats
        modules = self.checkpoint.modules
        self._by_vllm_name = {module: module for module in modules}
        # GPTQ writers add a bias of zeros to layers that have none.
        self.surplus_biases: set[str] = set()
        self.has_lowered_layers = False
        # For the message if vLLM then finds no kernel, since its own does not name the layer.
        self.last_left_to_stock: str | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Omits the cached `checkpoint`, which holds functions that cannot be pickled."""
        return {name: value for name, value in vars(self).items() if name != "checkpoint"}

    def __deepcopy__(self, memo: object) -> "CheckpointLayers":
        return self  # vLLM copies its config for each layer, and we may list 100,000 tensors.

    @cached_property
    def checkpoint(self) -> ModuleLayouts:
        reader = quant_config.reader(self._config, self._leaves_floats)
        assert reader is not None
        return ModuleLayouts(self._headers, reader)

    @property
    def has_float_codes(self) -> bool:
        return any(tensor.dtype in ("F8_E4M3", "U8") for tensor in self._headers.values())

    @property
    def lacks_head(self) -> bool:
        """Whether the headers show no LM head, so that the model's must be tied to the embedding."""
        leaves = (module.rpartition(".")[2] for module in self.checkpoint.modules)
        return bool(self._headers) and not any(leaf in names.HEADS for leaf in leaves)

    def leave_floats(self) -> None:
        if not self._leaves_floats:
            self._leaves_floats = True
            vars(self).pop("checkpoint", None)
            modules = self.checkpoint.modules  # Stacked experts are whole again.
            self._by_vllm_name = {k: v for k, v in self._by_vllm_name.items() if v in modules}

    def rename(self, mapper: Any) -> None:
        """Adds vLLM's name for each module. Old names stay, as each inner model has its mapper."""
        for name, module in list(self._by_vllm_name.items()):
            if mapped := mapper.map_name(f"{name}.weight"):
                self._by_vllm_name[mapped.rpartition(".")[0]] = module

    def add_names(self, vllm_name: Callable[[str], str]) -> None:
        """As `rename`, for a model whose loader renames modules without a mapper."""
        self._by_vllm_name |= {vllm_name(module): module for module in self.checkpoint.modules}

    def dtypes(self, matrices: Iterable[NamedLayout]) -> dict[str, torch.dtype]:
        return {
            suffix: compat.torch_dtype(self.checkpoint.modules[name][suffix].dtype)
            for name, stored in matrices
            if name in self.checkpoint.modules
            for suffix in stored.tensors
        }

    def linear(
        self, layer: Any, prefix: str, fusions: Mapping[str, Sequence[str]]
    ) -> list[NamedLayout] | None:
        """The matrices that make up a linear layer, such as q, k and v for `qkv_proj`.

        None if we leave the layer to vLLM, or cannot find it in the checkpoint.
        """
        parent, dot, leaf = prefix.rpartition(".")
        # Try the layer's own name, then the parts that the model lists, then the usual parts.
        for leaves in ([leaf], fusions.get(leaf, []), *USUAL_FUSIONS.get(leaf, [])):
            modules = [self._module(f"{parent}{dot}{name}") for name in leaves]
            if any(modules):
                break
        else:
            return None
        found: list[NamedLayout] = []
        module = next(filter(None, modules))
        for name, own in zip(leaves, modules, strict=True):
            # An absent part borrows its neighbour's layout, because Gemma 4 has no v_proj in some
            # layers and loads k_proj twice. Any other absent part is refused after the load.
            module = own or module
            if (stored := self.checkpoint.stored(module, layer.input_size)) is None:
                return None
            found.append((own or f"{parent}{dot}{name}", stored))
            if not layer.has_bias and "bias" in self.checkpoint.modules[module]:
                self.surplus_biases.add(f"{module}.bias")
        return found

    def embedding(self, layer: Any, prefix: str) -> NamedLayout | None:
        """The table behind an embedding. Many models give their main one no prefix."""
        module = self._module(prefix)
        if module is None and prefix.rpartition(".")[2] in ("", "embedding", *names.EMBEDDINGS):
            tables = (
                m for m in self.checkpoint.modules if m.rpartition(".")[2] in names.EMBEDDINGS
            )
            module = next(tables, None)
        stored = module and self.checkpoint.stored(module, layer.embedding_dim)
        return (module, stored) if module and stored else None

    def experts(self, layer: Any, prefix: str) -> dict[int, dict[Role, NamedLayout]] | None:
        """Each expert's matrices, or None as in `linear`.

        It includes other ranks' experts, since vLLM offers every tensor to every rank.
        """
        moe, roles = layer.moe_config, expert_roles(layer)
        # Gemma 4 keeps its experts one level below where the checkpoint has them.
        for stem in (prefix, prefix.replace(".moe.experts", ".experts")):
            if any(self._module(f"{stem}.{e}.{roles['down']}") for e in range(moe.num_experts)):
                break
        else:
            self._require_like_other_layers(prefix)
            return None
        if extra := self._module(f"{stem}.{moe.num_experts}.{roles['down']}"):
            raise AnycardError(
                f"nothing takes {extra}: the config has {moe.num_experts} experts",
                "Check that config.json belongs to these weights.",
            )
        found: dict[int, dict[Role, NamedLayout]] = {}
        for number in range(moe.num_experts):
            for role, name in roles.items():
                if (module := self._module(f"{stem}.{number}.{name}")) is None:
                    raise AnycardError(f"the checkpoint has no {stem}.{number}.{name}", DAMAGED)
                columns = moe.intermediate_size if role == "down" else moe.hidden_dim
                if (stored := self.checkpoint.stored(module, columns)) is None:
                    return None
                found.setdefault(number, {})[role] = module, stored
                if not moe.has_bias and "bias" in self.checkpoint.modules[module]:
                    self.surplus_biases.add(f"{module}.bias")
        # Only gpt-oss's stacks bring their biases along, and only they suit its activation.
        is_biased = found[0]["down"][1].biased_expert
        return found if is_biased == moe.has_bias else None

    def stacks(self, prefix: str) -> list[Tensors]:
        """The modules that hold all of a layer's experts in a few tensors, if it is saved so."""
        stems = (prefix, prefix.replace(".moe.experts", ".experts"))
        spellings = (stem + leaf for stem in stems for leaf in ("", ".gate_up_proj", ".down_proj"))
        return [self.checkpoint.modules[name] for name in map(self._module, spellings) if name]

    def _require_like_other_layers(self, prefix: str) -> None:
        """If other layers have experts under such names, this layer's are missing from the files."""
        if not any(name.startswith(prefix) for name in self._by_vllm_name):
            # The prefix as a pattern, with any number in place of each of its own.
            any_layer = re.compile(re.sub(r"\d+", r"\\d+", re.escape(prefix)))
            if any(map(any_layer.match, self._by_vllm_name)):
                raise AnycardError(f"the checkpoint has no {prefix}", DAMAGED)

    def _module(self, vllm_name: str) -> str | None:
        """The checkpoint's name for it, unless it is absent or has only a bias or cache scales."""
        module = self._by_vllm_name.get(vllm_name)
        has_weights = module and self.checkpoint.modules[module].keys() - OTHER_TENSORS
        return module if has_weights else None
