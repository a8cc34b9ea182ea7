"""The records in configs/kernels.yaml are whole, and the code names no kernel besides."""

import ast

import pytest

from anycard.hardware import catalog
from anycard.plan import card_kernels
from anycard.plan.gemm import PLAIN_KERNEL, Gemm, Shard
from anycard.resources import CONFIGS

SOURCE = CONFIGS.parent / "src"
KERNELS = card_kernels.registry()
FAMILIES = sorted({arch.kernels for arch in catalog.architectures().values()})


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_lists_kernels_of_the_right_kind_and_ends_on_ours(family):
    card = card_kernels.card(family)
    assert not any(kernel.for_experts for kernel in card.linear)
    assert all(kernel.for_experts for kernel in card.experts)
    assert all(kernel.tiles or kernel.uses_linear_kernels for kernel in card.linear + card.experts)
    assert card.linear[-1].ours and card.experts[-1].ours


@pytest.mark.parametrize("name", [k.name for k in KERNELS.values() if k.ours or k.implementation])
def test_a_record_names_a_class_that_exists(name):
    kernel = KERNELS[name]
    module, _, wanted = kernel.implementation.partition(":")
    folder = "experts" if kernel.for_experts else "linear_kernels"
    file = SOURCE / "anycard_engine/lowering" / folder / f"{module.replace('.', '/')}.py"
    tree = ast.parse(file.read_text())
    assert wanted in {node.name for node in tree.body if isinstance(node, ast.ClassDef)}


def test_the_planner_and_the_engine_name_no_kernel():
    files = [*(SOURCE / "anycard/plan").rglob("*.py"), *(SOURCE / "anycard_engine").rglob("*.py")]
    literals = [
        (file.name, node.value)
        for file in files
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Constant) and node.value in KERNELS
    ]
    assert literals == [("gemm.py", PLAIN_KERNEL)]


def test_a_family_may_use_a_kernel_for_some_widths_only():
    on_hopper, on_blackwell = (
        next(kernel for kernel in card_kernels.card(name).linear if kernel.name == "Humming")
        for name in ("sm_90", "sm_120")
    )
    assert on_hopper.takes(4, symmetric=True) and not on_blackwell.takes(4, symmetric=True)
    assert on_blackwell.takes(3, symmetric=False)


@pytest.mark.parametrize(
    ("backend", "name", "is_slow"),
    [
        ("MARLIN", "MarlinExperts", False),
        ("TRITON", "TritonExperts", True),
        ("RDNA3", "RDNA3Experts", False),
        ("FLASHINFER_TRTLLM", "FLASHINFER_TRTLLMExperts", False),  # It has no record.
    ],
)
def test_each_backend_of_vllms_has_a_kernel(backend, name, is_slow):
    kernel = card_kernels.of_moe_backend(backend)
    assert (kernel.name, bool(kernel.fallback)) == (name, is_slow)
    assert kernel.for_experts and not kernel.ours


@pytest.mark.parametrize(
    ("kernel", "bits", "symmetric", "bytes_per_group"),
    [
        ("Marlin", 4, False, 0),
        ("Machete", 4, False, 1.5),
        ("Machete", 8, False, 1),
        ("Machete", 4, True, 0),
        ("RDNA3W4A16", 4, True, 0.5),
        ("RDNA3Experts", 4, False, 0),
        ("CPUPacked", 4, False, 0.5),
        ("PortableTritonExperts", 8, False, 0),
    ],
)
def test_what_a_kernel_keeps_besides_the_weights(kernel, bits, symmetric, bytes_per_group):
    gemm = Gemm(kernel, Shard(64, 0, 256), bits, symmetric, 128, rows=64, lead=0, width=256)
    assert gemm.extra_bytes(gathers=False) == 64 * 2 * bytes_per_group
    assert gemm.extra_bytes(gathers=True) == 64 * 2 * bytes_per_group + 4 * 256
