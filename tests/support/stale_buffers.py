"""Faults to plant in the hand-off to the host's experts. Each leaves an eager run right.

A server plants one with `--worker-extension-cls=support.stale_buffers.StaleAnswer`.
"""

from vllm.compilation.breakable_cudagraph import (
    BreakableCUDAGraphCapture,
    eager_break_during_capture,
)

from anycard_engine.lowering.experts.host.exchange import Exchange


def stale_answer():
    """The CPU's answer comes in a new buffer each time, and the graph reads the first for ever."""
    Exchange.receive = eager_break_during_capture(_cloning(Exchange.receive))


def _cloning(receive):
    return lambda *arguments: receive(*arguments).clone()


def stale_request():
    """A replay skips the copy to the host, so the CPU works on whichever request came last."""
    send = Exchange.send

    def send_once(*arguments):
        send(*arguments)
        if capture := BreakableCUDAGraphCapture.current():
            capture.segments.pop()

    Exchange.send = send_once


def stale_answer_on_the_first_rank():
    from vllm.distributed import get_tensor_model_parallel_rank

    right = Exchange.receive
    stale_answer()
    stale = Exchange.receive
    Exchange.receive = lambda *given: (right if get_tensor_model_parallel_rank() else stale)(*given)


def __getattr__(name):
    """vLLM asks a worker's process for the extension by name, before it builds the model."""
    if name != "StaleAnswer":
        raise AttributeError(name)
    stale_answer()
    return globals().setdefault(name, type(name, (), {}))
