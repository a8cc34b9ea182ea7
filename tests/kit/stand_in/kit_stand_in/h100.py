"""vLLM's own CUDA platform, which still chooses every kernel, with tensors on the CPU."""

import torch
from vllm.platforms.cuda import CudaPlatformBase
from vllm.platforms.interface import DeviceCapability

from kit_stand_in import operators

operators.install()
torch.cuda.get_device_capability = lambda *_: (9, 0)
torch.cuda.is_current_stream_capturing = lambda: False


def answers(value):
    return staticmethod(lambda *_, **__: value)


class H100(CudaPlatformBase):
    device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"

    get_device_capability = answers(DeviceCapability(9, 0))
    get_device_name = answers("NVIDIA H100 80GB HBM3")
    get_device_total_memory = answers(80 << 30)
    get_current_memory_usage = answers(0)
    device_count = answers(1)
    num_compute_units = answers(132)
    is_integrated_gpu = answers(False)
    is_pin_memory_available = answers(False)
    support_static_graph_mode = answers(False)  # Only a card can record a graph.
    current_device = answers(torch.device("cpu"))
    manual_seed_all = staticmethod(torch.manual_seed)

    @classmethod
    def check_and_update_config(cls, config):
        config.parallel_config.worker_cls = "kit_stand_in.worker.Worker"
        # The interpreter would take minutes to warm up at an H100's batch sizes.
        config.scheduler_config.max_num_seqs = 4
        config.scheduler_config.max_num_batched_tokens = 128
        # vLLM fills this in only on a platform that records graphs.
        config.compilation_config.compile_sizes = []
        super().check_and_update_config(config)
