"""Lists what a call would launch on a card: each Triton kernel, and each torch operator that works."""

from contextlib import contextmanager
from unittest import mock

from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

ALLOCATIONS = {"aten::empty", "aten::new_empty", "aten::empty_like", "aten::empty_strided"}


class _Operators(TorchDispatchMode):
    def __init__(self, launches):
        super().__init__()
        self.launches = launches

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        # Under no_grad, an operator that only sometimes copies has been split up by now.
        if not operator.is_view and operator._schema.name not in ALLOCATIONS:
            self.launches.append(operator._schema.name)
        return operator(*args, **(kwargs or {}))


@contextmanager
def recorded():
    """Gives the list of names. Only views and allocations that write nothing are left out."""
    from triton.runtime.interpreter import GridExecutor

    launches, launch = [], GridExecutor.__call__

    def counted(executor, *arguments, **options):
        launches.append(executor.fn.__name__)
        with _disable_current_modes():  # The interpreter copies its arguments with torch.
            return launch(executor, *arguments, **options)

    with mock.patch.object(GridExecutor, "__call__", counted), _Operators(launches):
        yield launches
