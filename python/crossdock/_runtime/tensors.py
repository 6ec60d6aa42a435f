"""The one description of a tensor, and the checks that every layer applies before it uses a tensor's address.

This module never imports torch. A caller who has a torch tensor has imported torch already.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from crossdock._runtime.devices import CUDA, HOST, PINNED, torch_with_cuda

if TYPE_CHECKING:
    import torch

_LEAVE_TRACING = "make this call outside fake tensor mode, torch.compile and torch.export"
_ADVICE_BY_CLASS = {
    "DTensor": "pass its to_local() or its full_tensor()",
    "AsyncCollectiveTensor": "pass what its wait() returns",
    "FakeTensor": _LEAVE_TRACING,
    "FunctionalTensor": _LEAVE_TRACING,
}
_NO_MEMORY = "has no memory of its own; make this call outside vmap, grad, functionalize and torch.compile"


class TensorInfo(NamedTuple):
    """Where the elements of a torch tensor or a numpy array lie. Tied tensors have equal descriptions."""

    address: int
    device: str
    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    # torch applies these two to a lazy view's values only when they are read.
    conjugated: bool = False
    negated: bool = False

    @property
    def extent(self) -> int:
        """The bytes from the start of the first element to the end of the last, gaps included."""
        return 0 if 0 in self.shape else self.itemsize + _last_offset(self.shape, self.strides)


def describe(tensor: Any, what: str, *, allow_lazy: bool = False) -> TensorInfo:
    """Checks and describes a torch tensor or a numpy array. `what` names the tensor in errors."""
    if is_torch_tensor(tensor):
        (check_copyable if allow_lazy else check_tensor)(tensor, what)
        itemsize = tensor.itemsize
        return TensorInfo(
            tensor.data_ptr(),
            str(tensor.device),
            dtype_name(tensor.dtype),
            itemsize,
            tuple(tensor.shape),
            tuple(stride * itemsize for stride in tensor.stride()),
            tensor.is_conj(),
            tensor.is_neg(),
        )
    if not isinstance(tensor, np.ndarray) or tensor.dtype.hasobject:
        raise TypeError(
            f"{what} must be a torch tensor or a numpy array of numbers, not {type(tensor).__name__}"
        )
    return TensorInfo(
        tensor.ctypes.data, "cpu", str(tensor.dtype), tensor.itemsize, tensor.shape, tensor.strides
    )


def describe_torch(tensor: Any) -> tuple[int, int, int, int, Any, Any, str, Any] | None:
    """The extension's form of `describe`. It runs for each tensor of each transfer, so it builds no objects.

    Returns the address, memory kind, GPU index, item size, shape, strides in items, dtype and storage.
    Returns None for anything but a torch tensor.
    """
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(tensor, torch.Tensor):
        return None
    storage = check_tensor(tensor, "the tensor")
    if tensor.is_cuda:
        kind, device = CUDA, tensor.get_device()
    else:
        kind, device = PINNED if torch_with_cuda() and tensor.is_pinned() else HOST, 0
    address, dtype = tensor.data_ptr(), dtype_name(tensor.dtype)
    return address, kind, device, tensor.itemsize, tensor.shape, tensor.stride(), dtype, storage


def capsule_of(tensor: Any) -> Any:
    """The DLPack capsule of a tensor from any other library. Some libraries don't take `max_version`."""
    try:
        return tensor.__dlpack__(max_version=(1, 0))
    except TypeError:
        return tensor.__dlpack__()


def is_torch_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether the tensor is a conjugated or negated view, whose values differ from the bytes under it."""
    return tensor.is_conj() or tensor.is_neg()


@functools.cache
def dtype_name(dtype: Any) -> str:
    """The name that torch and numpy share, such as "float16"."""
    return str(dtype).removeprefix("torch.")


def extent_of(tensor: torch.Tensor) -> int:
    """`TensorInfo.extent` of a torch tensor, without the cost of describing it."""
    if tensor.is_contiguous():
        return tensor.nbytes
    return (1 + _last_offset(tensor.shape, tensor.stride())) * tensor.itemsize


def storage_bytes_needed(tensor: Any, numel: int) -> int:
    """The least size that the storage of a torch tensor must have. `numel` is the tensor's, and is not 0."""
    if not tensor.is_contiguous():
        numel = 1 + _last_offset(tensor.shape, tensor.stride())
    needed: int = (tensor.storage_offset() + numel) * tensor.itemsize
    return needed


def may_overlap(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether the extents of two tensors overlap. The host and all GPUs share one address space."""
    return -extent_of(other) < other.data_ptr() - one.data_ptr() < extent_of(one)


def is_expanded(tensor: torch.Tensor) -> bool:
    """Whether an axis repeats one element, as after `expand`. Such a tensor can't be written to."""
    return not tensor.is_contiguous() and any(
        size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )


def check_tensor(tensor: Any, what: str) -> Any:
    """Raises TypeError or ValueError unless a torch tensor's values are the bytes at its address and strides.

    Every layer calls this before it gives an address to native code. Returns the tensor's storage.
    """
    torch: Any = sys.modules.get("torch")
    if torch is None or type(tensor) is not torch.Tensor:
        _check_class(torch, tensor, what)
    if not (tensor.is_cuda or tensor.is_cpu):
        raise ValueError(f"{what} must be on the CPU or a CUDA device, not on {tensor.device}")
    if tensor.layout is not torch.strided or tensor.is_nested:
        advice = "pass the tensors from its unbind()" if tensor.is_nested else "call to_dense() first"
        raise ValueError(f"{what} must be dense, not sparse, nested or opaque; {advice}")
    if tensor.is_quantized:
        raise ValueError(
            f"{what} is quantized, and its bytes lack its scale; pass int_repr() or dequantize()"
        )
    if tensor.is_conj() or tensor.is_neg():
        raise ValueError(f"{what} is a lazy view; call resolve_conj() and resolve_neg() first")
    try:
        storage = tensor.untyped_storage()
        address = storage.data_ptr()
    except RuntimeError:
        raise ValueError(f"{what} {_NO_MEMORY}") from None
    if numel := tensor.numel():
        if storage_bytes_needed(tensor, numel) > storage.nbytes():
            raise ValueError(f"{what} is larger than its storage; has that been freed or resized?")
        if not address:
            raise ValueError(f"{what} {_NO_MEMORY}")
    return storage


def check_copyable(tensor: Any, what: str) -> None:
    """`check_tensor` for a layer that copies values: a lazy view passes if the memory under it does."""
    torch: Any = sys.modules.get("torch")
    if torch is not None and isinstance(tensor, torch.Tensor):
        if tensor.is_conj():
            tensor = tensor.conj()
        if tensor.is_neg():
            tensor = torch._neg_view(tensor)
    check_tensor(tensor, what)


def require_tensor(
    what: str,
    tensor: Any,
    shape: Sequence[int | None],
    dtypes: Collection[torch.dtype] | None,
    device: torch.device | None = None,
    contiguous: bool = False,
) -> torch.Tensor:
    """`check_tensor`, and then checks on the shape, dtype and device. None allows any. Returns the tensor."""
    check_tensor(tensor, what)
    if dtypes is not None and tensor.dtype not in dtypes:
        raise TypeError(
            f"{what} must be of dtype {' or '.join(map(dtype_name, dtypes))}, not {dtype_name(tensor.dtype)}"
        )
    if not _has_shape(tensor.shape, shape):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{what} must have the shape [{wanted}], not {list(tensor.shape)}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{what} must be on {device}, not on {tensor.device}")
    if contiguous and not tensor.is_contiguous():
        raise ValueError(f"{what} must be contiguous")
    return tensor  # type: ignore[no-any-return]


def check_strides(info: TensorInfo, what: str) -> None:
    """Raises ValueError unless the tensor has elements, each with bytes of its own, at rising addresses."""
    if 0 in info.shape:
        raise ValueError(f"{what} is empty: its shape is {list(info.shape)}")
    extent = info.itemsize
    for stride, size in sorted(zip(info.strides, info.shape, strict=True)):
        if size > 1 and (stride < extent or stride % info.itemsize):
            raise ValueError(
                f"{what} overlaps itself or runs backwards: its strides in bytes are {list(info.strides)}"
            )
        extent += (size - 1) * stride


def _check_class(torch: Any, tensor: Any, what: str) -> None:
    kind = type(tensor)
    if torch is None or not issubclass(kind, torch.Tensor):
        raise TypeError(f"{what} must be a torch tensor, not {kind.__name__}")
    if kind is torch.nn.Parameter:
        return
    if torch.nn.parameter.is_lazy(tensor):
        raise ValueError(f"{what} is not initialized; run its lazy module once first")
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        known = (_ADVICE_BY_CLASS.get(base.__name__) for base in kind.__mro__)
        advice = next(filter(None, known), "pass the plain tensors that it wraps")
        raise TypeError(
            f"{what} is of the class {kind.__name__}, whose values are not its own memory; {advice}"
        )


def _has_shape(found: Sequence[int], wanted: Sequence[int | None]) -> bool:
    if len(found) != len(wanted):
        return False
    for axis, size in enumerate(wanted):  # noqa: SIM110 - a generator takes twice as long
        if size is not None and size != found[axis]:
            return False
    return True


def _last_offset(shape: Sequence[int], strides: Sequence[int]) -> int:
    return sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
