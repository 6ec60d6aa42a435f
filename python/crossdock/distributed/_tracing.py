"""What torch's tools see of the backend: the profiler sees each call, and Dynamo sees none of its code."""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch

_Class = TypeVar("_Class", bound=type)

_autograd: Any = torch.autograd
is_profiling = _autograd._profiler_enabled


@contextlib.contextmanager
def profiled(name: str, tensors: Sequence[torch.Tensor] = ()) -> Iterator[None]:
    """Records a range such as "crossdock:all_reduce", with the shapes of the tensors."""
    handle = _autograd._record_function_with_args_enter(f"crossdock:{name}", *tensors)
    try:
        yield
    finally:
        _autograd._record_function_with_args_exit(handle)


def hidden_from_dynamo(cls: _Class) -> _Class:
    """Stops `torch.compile` from tracing a class's methods, and all that they call.

    torch's C++ code calls the methods from inside compiled functions, as DDP does to broadcast its buffers.
    """
    for name, method in list(vars(cls).items()):
        if inspect.isfunction(method):
            setattr(cls, name, _hidden(method))
    return cls


def _hidden(method: Any) -> Any:
    # `torch.compiler.disable` would import Dynamo, which takes seconds, and would add microseconds to each
    # call. Marking the code object costs nothing, but torch 2.6 has no mark that covers the code's callees.
    frames: Any = torch._C._dynamo.eval_frame
    if not hasattr(frames, "set_code_exec_strategy"):
        return torch._disable_dynamo(method)
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(method.__code__, frames._FrameExecStrategy(skip, skip))
    method._torchdynamo_disable = True  # Dynamo reads this before it inlines a function.
    return method
