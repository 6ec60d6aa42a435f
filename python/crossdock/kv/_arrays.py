"""What differs between torch and numpy. It never imports torch: a tensor's owner has done so."""

import sys
from typing import Any, Literal, NamedTuple

import numpy as np

from crossdock._native import GpuMark
from crossdock._runtime.storages import stand_for
from crossdock._runtime.tensors import check_tensor, dtype_name


class Array(NamedTuple):
    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    device: str
    raw: Any  # from its first byte to its last, gaps included: a numpy array, or a tensor on a GPU


def describe(tensor: Any, what: str) -> Array:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(tensor, torch.Tensor):
        check_tensor(tensor, what)
        size = tensor.element_size()
        strides = tuple(step * size for step in tensor.stride())
        count = _extent(tensor.shape, strides, size, what) // size
        raw = tensor.detach().as_strided((count,), (1,)).view(torch.uint8)
        stand_for(raw, tensor)
        return Array(dtype_name(tensor.dtype), size, tuple(tensor.shape), strides, str(tensor.device), raw)
    if not isinstance(tensor, np.ndarray) or tensor.dtype.hasobject:
        raise TypeError(
            f"{what} must be a torch tensor or a numpy array of numbers, not {type(tensor).__name__}"
        )
    count = _extent(tensor.shape, tensor.strides, tensor.itemsize, what) // tensor.itemsize
    raw = np.lib.stride_tricks.as_strided(tensor, (count,), (tensor.itemsize,)).view(np.uint8)
    return Array(str(tensor.dtype), tensor.itemsize, tensor.shape, tensor.strides, "cpu", raw)


def _extent(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int, what: str) -> int:
    if 0 in shape:
        raise ValueError(f"{what} is empty: its shape is {list(shape)}")
    extent = itemsize
    for stride, count in sorted(zip(strides, shape, strict=True)):
        if count > 1 and (stride < extent or stride % itemsize):
            raise ValueError(
                f"{what} overlaps itself or runs backwards: its strides in bytes are {list(strides)}"
            )
        extent += (count - 1) * stride
    return extent


def mark(after: Any, device: str) -> GpuMark | Literal[False]:
    """The work that `after` names now, as the endpoint takes it; False if there is none."""
    return False if after is False or (after is None and device == "cpu") else GpuMark(after, device)
