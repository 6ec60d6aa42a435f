"""The check on a tensor that a user gives. It runs for each argument of each call."""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from crossdock._runtime.tensors import check_tensor, dtype_name


def require(
    name: str,
    tensor: Any,
    shape: Sequence[int | None],
    dtypes: Collection[torch.dtype] | None,
    device: torch.device | None = None,
    written: bool = False,
) -> torch.Tensor:
    """`None` in the shape is any size."""
    check_tensor(tensor, name)
    if dtypes is not None and tensor.dtype not in dtypes:
        raise TypeError(
            f"{name} must be of dtype {' or '.join(map(dtype_name, dtypes))}, not {dtype_name(tensor.dtype)}"
        )
    if not _fits(tensor.shape, shape):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} must have the shape [{wanted}], not {list(tensor.shape)}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} must be on {device}, not on {tensor.device}")
    if written and not tensor.is_contiguous():
        raise ValueError(f"{name} must be contiguous")
    return tensor  # type: ignore[no-any-return]


def _fits(found: Sequence[int], shape: Sequence[int | None]) -> bool:
    if len(found) != len(shape):
        return False
    for axis, size in enumerate(shape):  # noqa: SIM110 - a generator takes twice as long
        if size is not None and size != found[axis]:
            return False
    return True
