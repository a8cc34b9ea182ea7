"""What lowered layers must keep working: graphs, a bounded load, and other formats."""

import os
import weakref
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rehearsal import rehearse
from support import cases, checkpoints, jobs, models
from support.checkpoints import Case
from support.packers import Layout

TRACED = [
    cases.NAMED["GPTQ, v in 8 bits and up in 16"],
    Case("gptq", layout=Layout(bits=3, group=48, symmetric=False, act_order=True), head=True),
    Case("gptq", "moe", Layout(group=16, act_order=True), ((r"experts\.1\.", None),)),
]


def without_launches():
    from triton.runtime.interpreter import InterpretedFunction

    return mock.patch.object(InterpretedFunction, "run")


def trace(folder, case):
    """Each layer of ours in one graph, on fake tensors, which a host sync would fail on."""
    torch.compiler.set_stance("default")
    torch._dynamo.config.disable = False
    checkpoints.save(folder, *checkpoints.generate(case)[:2])
    model, _ = rehearse.load(folder, case)
    graphs = []

    def keep(graph, _):
        graphs.append(graph)
        return graph.forward

    layers = rehearse.quantized_layers(model)
    # A CPU has no graphs to capture, and its experts are a loop inside vLLM's own opaque op.
    layers = {n: x for n, x in layers.items() if "Loop" not in type(x.quant_method).__name__}
    for name, layer in layers.items():
        if name.endswith("experts"):
            ids = torch.tensor([[0, 1], [3, 2], [1, 3]])
            run, inputs = layer.forward_modular, (torch.randn(3, 256).half(), torch.rand(3, 2), ids)
        else:
            x = torch.randn(3, layer.input_size).half()
            run, inputs = layer.quant_method.apply, (layer, x, layer.bias)
        if type(layer.quant_method).__name__ == "PortableExperts":
            # vLLM hides experts from Dynamo, but a CUDA graph still captures them.
            with FakeTensorMode(allow_non_fake_inputs=True) as fake, without_launches():
                assert run(*map(fake.from_tensor, inputs)).shape == (3, 256)
            graphs.append(None)
            continue
        torch._dynamo.reset()
        with torch.no_grad():
            compiled = torch.compile(run, fullgraph=True, dynamic=True, backend=keep)
            assert torch.equal(compiled(*inputs), run(*inputs))
    return len(layers), len(graphs)


@pytest.mark.parametrize("card", ["cpu", "gfx1100"])
def test_layers_trace_as_one_graph(card):
    work = TRACED if card == "cpu" else TRACED[1:]
    for result in jobs.run([(trace, (case,)) for case in work], card, TORCH_COMPILE_DISABLE="0"):
        assert isinstance(result, tuple), result["traceback"]
        assert result[0] == result[1] >= 4


class PeakBytes(TorchDispatchMode):
    """The most bytes that tensors made by torch's operators held at once."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        inputs = {
            t.untyped_storage()._cdata for t in tree_leaves((args, kwargs)) if torch.is_tensor(t)
        }
        result = op(*args, **(kwargs or {}))
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            storage = tensor.untyped_storage()
            if not tensor.is_meta and storage._cdata not in inputs | self.live.keys():
                self.live[storage._cdata] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, storage._cdata, None)
        self.peak = max(self.peak, sum(self.live.values()))
        return result


WIDE = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 6}


def load_peak(folder, offload):
    os.environ["VLLM_OFFLOAD_WEIGHTS_BEFORE_QUANT"] = offload
    config = models.CONFIGS["dense"] | WIDE
    shapes = checkpoints.tensor_shapes(config)
    torch.manual_seed(0)
    stored = {name: torch.randn(shape).half() for name, shape in shapes.items()}
    checkpoints.save(folder, config, stored)
    with PeakBytes() as memory:
        model, _ = rehearse.load(folder, Case("sym_int4"))
    return {
        "peak": memory.peak,
        "model": sum(param.nbytes for param in model.parameters()),
        "layer": sum(t.nbytes for name, t in stored.items() if "layers.0." in name),
        "checksum": sum(param.double().sum().item() for param in model.parameters()),
    }


def test_sym_int4_peaks_under_the_model_and_two_plain_layers():
    direct, offloaded = jobs.run([(load_peak, (offload,)) for offload in "01"])
    assert direct.get("traceback") is None
    assert direct["model"] < 0.3 * WIDE["num_hidden_layers"] * direct["layer"]
    assert direct["model"] < direct["peak"] < direct["model"] + 2 * direct["layer"]
    assert offloaded["checksum"] == direct["checksum"]


FP8 = {"num_bits": 8, "type": "float", "strategy": "channel"}
NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
INT8 = {"num_bits": 8, "type": "int", "strategy": "channel"}
DYNAMIC_INT8 = INT8 | {"strategy": "token", "dynamic": True}


def compressed(packing, weights, **group):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, **group}}
    return {"quant_method": "compressed-tensors", "format": packing, "config_groups": groups}


FLOAT_FORMATS = [
    {"quant_method": "fp8", "activation_scheme": "dynamic"},
    compressed("float-quantized", FP8),
    compressed("nvfp4-pack-quantized", NVFP4),
    compressed("int-quantized", INT8 | {"num_bits": 4}, input_activations=DYNAMIC_INT8),
    {"quant_method": "auto-round", "data_type": "mx_fp", "bits": 4, "group_size": 32},
]  # fmt: skip
OTHER_FORMATS = [
    {"quant_method": "mxfp4"},  # We read it only for gpt-oss.
    compressed("int-quantized", INT8 | {"symmetric": False}, input_activations=DYNAMIC_INT8),
    {"quant_method": "modelopt", "quant_algo": "INT8_PB_WO", "group_size": 128},
    {"quant_method": "quark", "export": {"kv_cache_group": []},
     "global_quant_config": {"weight": {"dtype": "fp6_e2m3"}}},
]  # fmt: skip


def config_class(folder, settings):
    config = models.CONFIGS["dense"] | {"quantization_config": settings}
    (checkpoints.save(folder, config, {}) / "model.safetensors").unlink()
    # The folder has no weights, which the engine refuses under any other load format.
    options = {"dtype": "bfloat16", "load_format": "dummy"}
    found = type(rehearse.configure(folder, Case("plain"), **options).quant_config)
    return f"{found.__module__}.{found.__name__}"


def test_float_formats_get_a_config_of_ours():
    found = jobs.run([(config_class, (settings,)) for settings in FLOAT_FORMATS], "sm_120")
    assert all(str(name).startswith("anycard_engine.") for name in found), found


def test_other_formats_get_stocks_own_config():
    work = [(config_class, (settings,)) for settings in OTHER_FORMATS]
    ours = jobs.run(work, "sm_120")
    assert all(str(name).startswith("vllm.") for name in ours), ours
    assert ours == jobs.run(work, "sm_120", baseline=True)
