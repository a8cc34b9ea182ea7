"""A stand-in for the bus between a card and the host's experts, on which every copy is late.

A copy that does not block fills its target with NaN. The data arrives only when an event behind it
is waited for. So a missing wait gives wrong output here every time, where a card would seldom show it.
"""

import contextlib
import itertools

import torch

_clock = itertools.count(1)
_host_buffers = []
_last_read = {}  # When the card's own stream last copied out of each buffer that weights land in.
_step = []


class Stream:
    def __init__(self):
        self.pending, self.waited_for = [], 0


_streams = [Stream()]  # The first is the card's own, and the last is the current one.


@contextlib.contextmanager
def _on(stream):
    _streams.append(stream)
    try:
        yield
    finally:
        _streams.pop()


class Event:
    def __init__(self):
        self._stream, self._time = _streams[0], 0

    def record(self):
        self._stream, self._time = _streams[-1], next(_clock)

    def wait(self):
        _streams[-1].waited_for = self._time

    def synchronize(self):
        pending = self._stream.pending
        while pending and pending[0][0] < self._time:
            _, target, data = pending.pop(0)
            torch._C.TensorBase.copy_(target, data)


def begin_step():
    """A list that gets each copy from now on, as (kind, bytes), and each turn of the CPU."""
    global _step
    _step = []
    return _step


def _storage(tensor):
    return tensor.untyped_storage().data_ptr()


def _is_on_host(tensor):
    return _storage(tensor) in map(_storage, _host_buffers)


def _copy(target, source, non_blocking=False):
    copy = torch._C.TensorBase.copy_
    if not (_host_buffers and torch.is_tensor(source)):
        return copy(target, source)
    if not non_blocking or _is_on_host(target) == _is_on_host(source):
        if _storage(source) in _last_read:
            _last_read[_storage(source)] = next(_clock)
        return copy(target, source)
    stream = _streams[-1]
    is_weights = source.dim() == 1
    _step.append(("weights" if is_weights else "activations", source.nbytes))
    if is_weights:
        assert stream.waited_for >= _last_read.setdefault(_storage(target), 0), (
            "the card still reads it"
        )
    elif _is_on_host(source):  # The kernels behind it in the stream wait for it.
        return copy(target, source)
    stream.pending.append((next(_clock), target, source.clone()))
    return target.fill_(255)


def install():
    from anycard_engine.lowering.experts.host import exchange, memory, pool

    def after(kind, name, note):
        real = getattr(kind, name)

        def noting(self, *arguments, **options):
            result = real(self, *arguments, **options)
            note(self)
            return result

        setattr(kind, name, noting)

    def on_host(*buffers):
        _host_buffers.extend(buffers)
        torch.Tensor.copy_ = _copy

    torch.cpu.Stream, torch.cpu.Event, torch.cpu.stream = Stream, Event, _on
    after(memory.HostBlock, "__init__", lambda block: on_host(block.data))
    after(exchange.Exchange, "__init__", lambda one: on_host(one.host.request, one.host.answer))
    after(pool.HostExperts, "compute", lambda _: _step.append(("cpu", 0)))
