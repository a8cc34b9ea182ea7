"""A stand-in for a card's graphs, under vLLM's own code for capturing and breaking them.

Like a real graph, it replays kernels on the very buffers that they had, and runs no Python between
them. So a value that Python read, or a buffer that it replaced, goes stale here as it would there.
"""

import contextlib
from functools import wraps

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
READS_ON_THE_HOST = (aten._local_scalar_dense, aten.nonzero)
ONLY_ALLOCATES = (aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided)
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)


class Graph:
    capturing = None
    replays = 0

    def capture_begin(self, pool=None):
        self._kernels, Graph.capturing = [], self

    def capture_end(self):
        Graph.capturing = None

    def launch(self, kernel, arguments, options):
        Graph.capturing = None  # What the kernel does inside is no launch of its own.
        try:
            outputs = kernel(*arguments, **options)
        finally:
            Graph.capturing = self
        self._kernels.append((kernel, arguments, options, outputs))
        return outputs

    def replay(self):
        Graph.replays += 1
        for kernel, arguments, options, outputs in self._kernels:
            fresh = kernel(*arguments, **options)
            for kept, new in zip(tree_leaves(outputs), tree_leaves(fresh), strict=True):
                if torch.is_tensor(kept) and kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)


def one_kernel(function):
    """For Python that stands for one of the card's kernels."""

    @wraps(function)
    def launching(*arguments, **options):
        if Graph.capturing:
            return Graph.capturing.launch(function, arguments, options)
        return function(*arguments, **options)

    return launching


class _TorchsKernels(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if not Graph.capturing or op.overloadpacket in ONLY_ALLOCATES:
            return op(*args, **kwargs)
        if (
            op.namespace == "vllm"
        ):  # These are Python, which may launch kernels and break the graph.
            with self:
                return op.redispatch(CPU_KERNEL, *args, **kwargs)
        if op.namespace == "anycard_cpu" or op.overloadpacket in READS_ON_THE_HOST:
            raise RuntimeError(f"{op} cannot be captured")
        return Graph.capturing.launch(op, args, kwargs)


def install():
    from triton.runtime.interpreter import GridExecutor
    from vllm.compilation import breakable_cudagraph
    from vllm.distributed.device_communicators.base_device_communicator import (
        DeviceCommunicatorBase,
    )
    from vllm.platforms import current_platform
    from vllm.v1.worker.gpu import cudagraph_utils

    torch.cuda.CUDAGraph = Graph
    GridExecutor.__call__ = one_kernel(GridExecutor.__call__)
    DeviceCommunicatorBase.all_reduce = one_kernel(DeviceCommunicatorBase.all_reduce)
    type(current_platform).graph_pool_handle = staticmethod(lambda: (0, 0))
    torch.ops._C.weak_ref_tensor = lambda tensor: tensor
    capture = breakable_cudagraph.BreakableCUDAGraphCapture
    enter, leave, watcher = capture.__enter__, capture.__exit__, _TorchsKernels()

    def entering(self):
        watcher.__enter__()
        return enter(self)

    def leaving(self, *error):
        leave(self, *error)
        watcher.__exit__(*error)

    capture.__enter__, capture.__exit__ = entering, leaving
    # These choose a stream and a memory pool.
    breakable_cudagraph.capture_pool = lambda *_: contextlib.nullcontext()
    cudagraph_utils.graph_capture = lambda *_: contextlib.nullcontext(torch.cpu.StreamContext(None))
