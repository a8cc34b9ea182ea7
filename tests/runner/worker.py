"""Each vendor's own worker, on a CPU. Import this only after the rehearsal's stand-in is in place.

The stand-in can build and load a model. This adds what a running one asks of its device: streams,
memory figures, compiled operators and a process group.
"""

import contextlib
import importlib
import os
import sys
from unittest import mock

import torch
from vllm.compilation.counter import compilation_counter
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
from vllm.distributed.parallel_state import GroupCoordinator
from vllm.platforms import current_platform
from vllm.v1.worker import gpu_worker, xpu_model_runner, xpu_worker
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from runner import bus, graphs, interpreter, no_device, vendor_ops
from runner.no_device import CPU


def install():
    no_device.install()
    vendor_ops.replace_everywhere("PIN_MEMORY", False)
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.get_device_capability = lambda _: current_platform.get_device_capability()
    torch.accelerator.empty_host_cache = lambda: None
    torch.Tensor.is_cuda = property(_is_asked_by_a_launcher)
    xpu_model_runner._torch_cuda_wrapper = contextlib.nullcontext

    stand_in = type(current_platform)
    # The vendor's own class chooses again.
    del stand_in.get_attn_backend_cls, stand_in.get_mla_prefill_backend_cls
    stand_in.is_pin_memory_available = staticmethod(lambda: False)
    stand_in.is_integrated_gpu = staticmethod(lambda *_: False)
    stand_in.get_current_memory_usage = staticmethod(lambda *_: 0)
    stand_in.manual_seed_all = staticmethod(torch.manual_seed)
    stand_in.current_device = staticmethod(lambda: CPU)
    stand_in.set_device = staticmethod(lambda _: None)
    stand_in.current_stream = staticmethod(torch.cuda.current_stream)

    # Ranks talk through Gloo, in place of the vendor's library. Forks inherit all of this.
    stand_in.dist_backend = "gloo"
    stand_in.get_device_communicator_cls = staticmethod(lambda: _path(DeviceCommunicatorBase))
    GroupCoordinator.device = property(lambda _: CPU, lambda *_: None)
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"

    # An autotuner would time every configuration, and the vendors' samplers are compiled code.
    importlib.import_module("vllm.triton_utils.force_first_config").install()
    os.environ["VLLM_USE_FLASHINFER_SAMPLER"] = os.environ["VLLM_XPU_USE_SAMPLER_KERNEL"] = "0"
    os.environ["VLLM_USE_FUSED_MOE_GROUPED_TOPK"] = "0"  # vLLM has DeepSeek's router in torch too.
    # These warm-ups compile kernels and measure memory. Here they would only take time.
    gpu_worker.kernel_warmup = GPUModelRunner._dummy_sampler_run = lambda *_, **__: None
    interpreter.install()
    vendor_ops.install(current_platform.device_name)
    graphs.install()
    bus.install()


def _is_asked_by_a_launcher(_tensor):
    """Some of the delta net's Triton launchers assert that their tensors are on a GPU."""
    return sys._getframe(1).f_globals["__name__"].startswith("vllm.model_executor.layers.mamba.ops")


class OnCpu:
    """Only the choice of the device is replaced. Loading, profiling and steps are vLLM's."""

    init_device = no_device.init_device

    def start_recording(self):
        """Whatever ran until now was the warm-up."""
        self.batches, self.traffic = [], []
        interpreter.launches.clear()
        vendor_ops.calls.clear()
        graphs.Graph.replays = 0

    def execute_model(self, step):
        if hasattr(self, "batches") and step.num_scheduled_tokens:
            self.batches.append(sorted(step.num_scheduled_tokens.values()))
            self.traffic.append(bus.begin_step())
        return super().execute_model(step)

    def recorded(self):
        return {
            "runner": _path(type(self.model_runner)),
            "kernels": set(interpreter.launches + vendor_ops.calls),
            "graphs": compilation_counter.num_graphs_seen,
            "batches": list(self.batches),
            "replays": graphs.Graph.replays,
            "traffic": [list(step) for step in self.traffic],
        }


def _path(kind):
    return f"{kind.__module__}.{kind.__name__}"


class GpuWorker(OnCpu, gpu_worker.Worker):
    pass


class XpuWorker(OnCpu, xpu_worker.XPUWorker):
    def __init__(self, vllm_config, *arguments, **options):
        with mock.patch.object(vllm_config.device_config, "device_type", "xpu"):
            super().__init__(vllm_config, *arguments, **options)


WORKER = _path(XpuWorker if current_platform.is_xpu() else GpuWorker)
