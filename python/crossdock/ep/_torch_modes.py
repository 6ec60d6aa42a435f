"""Hides a call's own tensor operations from any active `TorchDispatchMode`.

A mode sees torch's operators, but not what the engine does between them. Selective checkpointing, for
example, would answer a `torch.empty` with the tensor of an earlier pass, and the engine would write past
its end.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_internals: Any = torch._C
active_modes: Callable[[], int] = _internals._len_torch_dispatch_stack


def outside_modes(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Decorates a function so that it runs with all modes off. It refuses to run under tracing."""

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        if not active_modes():
            return function(*arguments, **options)
        if _internals._get_dispatch_mode(_internals._TorchDispatchModeKey.PROXY) is not None:
            raise ValueError("a dispatch or a combine can't be traced: the trace would not contain it")
        with _internals._DisableTorchDispatch():
            return function(*arguments, **options)

    return call


def is_tracing() -> bool:
    """Whether one of torch's own modes is active, under which tensors may have no values."""
    keys = _internals._TorchDispatchModeKey
    return any(
        _internals._get_dispatch_mode(key) is not None for key in (keys.PROXY, keys.FAKE, keys.FUNCTIONAL)
    )


def traced_graph() -> Any:
    """The FX graph in which operators are being recorded, or None."""
    mode = _internals._get_dispatch_mode(_internals._TorchDispatchModeKey.PROXY)
    return None if mode is None else mode.tracer.graph
