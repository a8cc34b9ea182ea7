"""Which kernel each of ggml's types gets, and how much memory it takes there."""

from collections import Counter

import pytest

from anycard.checkpoint.formats import ggml
from anycard.plan import card_kernels, experts, fallbacks, layer_plans, linear

CARDS = ("bmg", "gfx1100", "gfx1201", "sm_86", "sm_90", "sm_120", "cpu")
CODEBOOKS = [name for name in ggml.FORMATS if name.startswith(("IQ1", "IQ2", "IQ3"))]
PACKED = [name for name in ggml.FORMATS if name not in CODEBOOKS]


def layout(name, rows, columns):
    format = ggml.FORMATS[name]
    return format.layout_of(rows, columns, frozenset({format.codes}))


def planned(name, card, columns=4096, rank=0, ranks=1):
    part = linear.Part("m", layout(name, 4096, columns), 4096)
    [found] = layer_plans.of_linear(
        "m", linear.plan([part], card_kernels.card(card), rank, ranks), "gpu"
    )
    return found


def planned_experts(up, down, card, inner=768, ranks=1):
    roles = {
        "gate": layout(up, inner, 2048),
        "up": layout(up, inner, 2048),
        "down": layout(down, 2048, inner),
    }
    counts = Counter(dict.fromkeys(roles.items(), 128))
    plan = experts.plan(counts, card_kernels.card(card), ranks - 1, ranks)
    return list(layer_plans.of_experts("m", plan, counts, "gpu"))


def growth(*plans):
    return sum(one.bytes + one.extra_bytes for one in plans) / sum(
        one.stored_bytes for one in plans
    )


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("name", PACKED)
def test_a_type_stays_within_15_percent_of_the_file(name, card):
    kind = ggml.FORMATS[name].kind
    assert planned(name, card).stored_bytes == 4096 * kind.row_bytes(4096)
    for rank, ranks in ((0, 1), (1, 2), (3, 4)):  # 18,944 is 74 super-blocks.
        assert growth(planned(name, card, 18944, rank, ranks)) <= 1.15
        assert growth(*planned_experts(name, name, card, ranks=ranks)) <= 1.15


@pytest.mark.parametrize("card", CARDS)
def test_experts_in_two_types_are_not_widened_to_one(card):
    assert growth(*planned_experts("Q4_0", "Q8_0", card)) <= 1.15


@pytest.mark.parametrize("name", CODEBOOKS)
def test_the_plan_has_the_cost_of_widening_a_codebook(name):
    found = planned(name, "sm_120")
    assert list(map(str, found.rewrites)) == ["widen to 4 bits"]
    assert found.bytes * 8 / 4096**2 == pytest.approx(4.57, abs=0.01)


@pytest.mark.parametrize(
    ("name", "card", "kernel"),
    [
        ("Q4_0", "sm_120", "Marlin"),
        ("Q8_0", "sm_86", "Marlin"),
        ("Q5_0", "sm_120", "Humming"),
        ("MXFP4", "sm_120", "MarlinMxFp4"),
        ("Q4_0", "gfx1100", "RDNA3W4A16"),
        ("Q8_0", "gfx1201", "RDNAHybridW4A16"),
        ("Q4_0", "bmg", "XPUwNa16"),
        ("Q5_0", "bmg", "PortableTriton"),
        ("Q4_K", "sm_120", "PortableTriton"),
        ("Q4_K", "cpu", "CPUPacked"),
    ],
)
def test_a_tuned_kernel_runs_what_it_can_take_exactly(name, card, kernel):
    assert planned(name, card).kernel == kernel


def test_a_rank_that_cuts_a_super_block_repeats_its_scale():
    found = planned("Q5_K", "cpu", columns=768, rank=1, ranks=2)
    assert list(map(str, found.rewrites)) == ["refine to g128"]


def test_the_warning_about_k_quants_names_the_quant_that_a_tuned_kernel_takes():
    found = fallbacks.of_layer(planned("Q4_K", "bmg"), card_kernels.card("bmg"))
    assert "XPUwNa16 takes the model's Q4_0" in found.advice
    assert fallbacks.of_layer(planned("Q4_K", "cpu"), card_kernels.card("cpu")) is None
