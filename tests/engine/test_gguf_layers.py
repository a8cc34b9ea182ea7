"""ggml's types, from a file's bytes to a product or an embedding, against the `gguf` package."""

from dataclasses import replace

import gguf
import pytest
import torch

from anycard.checkpoint.formats import ggml
from anycard.checkpoint.gguf import types
from anycard.errors import AnycardError
from anycard.plan import card_kernels, gemm
from anycard_engine.formats import ggml as reader
from anycard_engine.formats import slicing
from anycard_engine.formats.stored_matrix import StoredMatrix
from anycard_engine.kernels import tiles
from anycard_engine.lowering.lowered_gemm import LoweredGemm
from anycard_engine.verify.blocks import random_bytes, set_scales
from support import cpu_kernels
from support.cpu_kernels import PATHS, whole_numbers, worst_error

ROWS, COLUMNS = 72, 768
every_type = pytest.mark.parametrize("name", ggml.FORMATS)


@pytest.fixture(params=[*PATHS, "torch"])
def kernel(request, monkeypatch):
    torch.manual_seed(0)
    if request.param == "torch":
        return "TileDequant"
    cpu_kernels.use_path(request, monkeypatch)
    return "CPUPacked"


def source_of(name, data, runs=None):
    """The matrix as a file holds it, and its weights as llama.cpp's package reads them."""
    format = ggml.FORMATS[name]
    weights = gguf.dequantize(data.numpy(), gguf.GGMLQuantizationType[name])
    weights, tensors = torch.from_numpy(weights.copy()).double(), {format.codes: data}
    rows, columns = weights.shape
    if runs:
        tensors[ggml.COLUMN_RUNS] = torch.tensor(runs, dtype=torch.int32)
        weights = weights.view(rows, len(runs), -1)[:, runs].flatten(1)
    layout = format.layout_of(rows, columns, frozenset(tensors), columns // len(runs or [0]))
    return StoredMatrix("layer", layout, tensors), weights


def random_source(name, runs=None):
    return source_of(name, random_bytes(types.TYPES[name], ROWS, COLUMNS), runs)


def lowered(source, kernel, start=0, stop=None):
    shard = gemm.Shard(source.rows, start, stop or source.stored.columns)
    plan = next(gemm.candidates(source.stored, shard, [card_kernels.named(kernel)], 1))
    layer = LoweredGemm(plan, torch.float32)
    layer.write(source, torch.arange(source.rows))
    layer.finish()
    return layer


def test_the_table_of_types_is_ggmls():
    theirs = gguf.GGML_QUANT_SIZES
    for kind in types.TYPES.values():
        own = gguf.GGMLQuantizationType[kind.name]
        assert (kind.number, kind.block, kind.block_bytes) == (own.value, *theirs[own])
    assert {own.value for own in theirs} <= {*types.BY_NUMBER, *types.UNSUPPORTED}
    assert ggml.FORMATS.keys() == {name for name, kind in types.TYPES.items() if kind.is_quantized}


@every_type
def test_every_weight_is_read_exactly(name):
    source, weights = random_source(name)
    got = reader.dequantize(source.tensors[ggml.FORMATS[name].codes], types.TYPES[name])
    assert 0.3 < weights.std() * COLUMNS**0.5 < 3
    torch.testing.assert_close(got.double(), weights, rtol=2e-7, atol=0)


# Whole; the second of two ranks, which cuts a super-block; a share that cuts a block at each end.
@pytest.mark.parametrize("columns", [(0, 768), (384, 768), (208, 416)])
@every_type
def test_a_product_is_exact_on_any_share(name, columns, kernel, monkeypatch):
    monkeypatch.setattr(slicing, "CHUNK_WEIGHTS", 32 * COLUMNS)
    source, weights = random_source(name)
    layer = lowered(source, kernel, *columns)
    whole = whole_numbers(29, COLUMNS, torch.float32)
    whole[:, columns[0]] = 127 / 64  # The share's first block must not be rounded either.
    for tokens in (*range(1, 13), 29) if columns == (0, 768) else (1, 29):
        x = whole[:tokens, slice(*columns)]
        assert worst_error(layer(x), x.double() @ weights[:, slice(*columns)].T) < 2e-5


@pytest.mark.parametrize("name", ["Q4_0", "Q4_K", "Q6_K", "IQ2_XS"])
@pytest.mark.parametrize("columns", [(0, 768), (384, 768)])
def test_runs_of_columns_are_reordered_inside_super_blocks(name, columns, kernel):
    source, weights = random_source(name, runs=[0, 3, 1, 4, 2, 5])
    x = whole_numbers(3, columns[1] - columns[0], torch.float32)
    got = lowered(source, kernel, *columns)(x)
    assert worst_error(got, x.double() @ weights[:, slice(*columns)].T) < 2e-5


@pytest.mark.parametrize("byte", [0x00, 0xFF])
@every_type
def test_the_largest_sums_do_not_overflow(name, byte, kernel):
    kind = types.TYPES[name]
    data = torch.full((32 * 256 // kind.block, kind.block_bytes), byte, dtype=torch.uint8)
    set_scales(data, kind, torch.full((len(data),), 2.0**-8))
    source, weights = source_of(name, data.view(32, -1))
    x = torch.tensor([[127.0], [-127.0]]).expand(2, 256)
    got = lowered(source, kernel)(x).double()
    torch.testing.assert_close(got, x.double() @ weights.T, rtol=1e-4, atol=1e-2)


@every_type
def test_an_embedding_gives_its_rows(name, kernel, monkeypatch):
    monkeypatch.setattr(tiles, "LOOK_UP_WEIGHTS", 2 * COLUMNS)
    source, weights = random_source(name)
    layer, ids = lowered(source, kernel), torch.tensor([71, 0, 17, 17, 32])
    plan = layer.gemm
    got = tiles.look_up(
        *(ids, layer.words, layer.scales, layer.zeros, plan.bits, plan.group, plan.encoding),
        *(layer.row_scales, layer.sub_scales, torch.float32),
    )
    torch.testing.assert_close(got.double(), weights[ids], rtol=2e-7, atol=0)


@every_type
def test_the_plan_counts_the_bytes_that_a_layer_holds(name):
    source, _ = source_of(name, random_bytes(types.TYPES[name], 64, COLUMNS))
    plan = lowered(source, "CPUPacked").gemm
    assert sum(p.nbytes for p in LoweredGemm(plan, torch.bfloat16).parameters()) == plan.bytes


@pytest.mark.parametrize(("name", "at"), [("Q4_K", 3), ("Q6_K", 209), ("Q8_0", 1), ("MXFP4", 0)])
def test_a_scale_that_is_not_finite_is_refused(name, at):
    source, _ = random_source(name)
    data = source.tensors[ggml.FORMATS[name].codes].clone()
    data[40, types.TYPES[name].block_bytes + at] = 0xFF
    with pytest.raises(AnycardError, match="the scales of layer hold NaN or infinity"):
        lowered(replace(source, tensors={ggml.FORMATS[name].codes: data}), "CPUPacked")
