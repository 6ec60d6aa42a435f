"""Checks on the integers, durations and names that callers pass. `what` names the argument in errors."""

import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crossdock._runtime.tensors import dtype_name

MAX_NAME_BYTES = 255
# About 30 years. Python's waits refuse an infinite timeout, but all of them accept this one.
FOREVER = 1e9


def as_index(value: Any, what: str) -> int:
    """Like `operator.index`, but refuses a bool of Python, numpy or torch."""
    if isinstance(value, bool) or dtype_name(getattr(value, "dtype", None)) == "bool":
        raise TypeError(f"{what} must be an integer, not a bool")
    return operator.index(value)


def as_int64(values: Any, what: str) -> NDArray[np.int64]:
    """A list, array or CPU tensor of integers, as a contiguous array that may share its memory."""
    if getattr(values, "is_cuda", False):
        raise TypeError(f"the {what} must be on the CPU; copying them here would wait for the GPU")
    if type(values) is not np.ndarray and isinstance(values, np.ndarray) and np.ma.is_masked(values):
        raise TypeError(f"some of the {what} are masked; pass the array's compressed()")
    array = np.asarray(values)
    if array.ndim == 0 or (array.size and array.dtype.kind not in "iu"):
        found = type(values).__name__ if array.ndim == 0 else array.dtype
        raise TypeError(f"the {what} must be a list or array of integers, not {found}")
    if array.ndim != 1:
        raise ValueError(f"the {what} must have one axis, not shape {array.shape}")
    if array.dtype.kind == "u" and array.size and int(array.max()) >> 63:
        raise ValueError(f"item {array.argmax()} of the {what} is out of range")
    return np.ascontiguousarray(array, np.int64)


def as_seconds(value: Any, what: str) -> float:
    """Accepts what the endpoint's timeouts accept: any number, numpy's and torch's included, but no bool."""
    if isinstance(value, bool | np.bool_ | str | bytes) or not hasattr(value, "__float__"):
        raise TypeError(f"{what} must be a number of seconds, not {type(value).__name__}")
    if not (seconds := float(value)) >= 0:
        raise ValueError(f"{what} must be 0 or more seconds, not {seconds}")
    return min(seconds, FOREVER)


def check_name(what: str, name: str, least: int = 0) -> str:
    """Returns a name that will be sent to other processes, if it has `least` to 255 bytes of UTF-8."""
    if not isinstance(name, str):
        raise TypeError(f"{what} must be text, not {type(name).__name__}")
    if not least <= (size := len(name.encode())) <= MAX_NAME_BYTES:
        raise ValueError(f"{what} must have {least} to {MAX_NAME_BYTES} bytes of UTF-8, not {size:,}")
    return name
