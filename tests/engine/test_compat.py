"""`compat` holds every private name that the plugin borrows, and the pinned vLLM has each one."""

import ast
import importlib.util
import inspect
import re
from pathlib import Path

import pytest

from anycard_engine import compat

PLUGIN = Path(compat.__file__).parent
# They are read as text, since a platform's module loads its vendor's libraries.
HOMES = {
    "vllm/model_executor/model_loader/__init__.py": "_LOAD_FORMAT_TO_MODEL_LOADER",
    "vllm/model_executor/model_loader/default_loader.py": "_prepare_weights",
    "vllm/model_executor/kernels/linear/__init__.py": "_POSSIBLE_KERNELS",
    "vllm/model_executor/layers/fused_moe/routed_experts.py": "_map_global_expert_id_to_local_expert_id _expert_map",
    "vllm/model_executor/layers/fused_moe/router/base_router.py": "_compute_routing",
    "vllm/model_executor/custom_op.py": "_forward_method",
    "vllm/model_executor/models/registry.py": "_VLLM_MODELS _TEXT_GENERATION_MODELS _MULTIMODAL_MODELS "
    "_EMBEDDING_MODELS _TRANSFORMERS_SUPPORTED_MODELS _PREVIOUSLY_SUPPORTED_MODELS",
    "vllm/transformers_utils/config.py": "_CONFIG_REGISTRY",
    "vllm/config/model.py": "_FLOAT16_NOT_SUPPORTED_MODELS",
    "vllm/config/parallel.py": "_api_process_count",
    "vllm/config/quantization.py": "_ONLINE_SHORTHANDS",
    "vllm/_cpu_ops.py": "fused_sigmoid_gating_delta_rule_update_cpu",
    "vllm/platforms/interface.py": "_enum",
    "vllm/platforms/rocm.py": "_GCN_ARCH",
    "vllm/entrypoints/launchers/launcher.py": "_accept _readable _ACCEPT_DEFER_CHECKS _connecting "
    "_publish_load _least_loaded _track",
    "starlette/_utils.py": "get_route_path",
    "safetensors/torch.py": "_TYPES",
}  # fmt: skip
BORROWED = {name: file for file, names in HOMES.items() for name in names.split()}
# These are Python's own.
STANDARD = {"_exit", "_replace", "_asdict", "_fields", "_AppendAction", "_option_string_actions"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def private_names(file):
    """The private attributes and imports that a file uses, and the private names that it defines."""
    used, defined = set(), set()
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Attribute):
            is_own = isinstance(node.ctx, ast.Store) and ast.unparse(node.value) in ("self", "cls")
            (defined if is_own else used).add(node.attr)
        elif isinstance(node, ast.ImportFrom):
            used |= {*node.module.split("."), *(alias.name for alias in node.names)}
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
    return set(filter(is_private, used)), set(filter(is_private, defined))


@pytest.mark.parametrize("name", BORROWED)
def test_a_borrowed_name_is_still_defined(name):
    package, _, file = BORROWED[name].partition("/")
    source = (Path(importlib.util.find_spec(package).origin).parent / file).read_text()
    assert re.search(rf'def {name}\(|\b{name}(: .*| =.*)$|^ *"{name}", ', source, re.MULTILINE)


def test_the_list_has_every_name_that_compat_borrows():
    used, defined = private_names(Path(compat.__file__))
    assert used | defined == {*filter(is_private, BORROWED), "_utils", "_cpu_ops"}


def test_an_overridden_method_keeps_its_parameters():
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    ours, theirs = (kind._prepare_weights for kind in (compat.LoaderHooks, DefaultModelLoader))
    assert list(inspect.signature(ours).parameters) == list(inspect.signature(theirs).parameters)


def test_no_other_module_uses_a_private_name_that_is_not_the_plugins_own():
    others = {file: private_names(file) for file in PLUGIN.rglob("*.py") if file.stem != "compat"}
    own = {name for _, defined in others.values() for name in defined}
    assert not own & BORROWED.keys()
    foreign = {file.name: used - own - STANDARD for file, (used, _) in others.items()}
    assert {file: names for file, names in foreign.items() if names} == {}
