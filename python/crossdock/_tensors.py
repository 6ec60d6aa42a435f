"""What the extension asks of torch and numpy. It never imports torch: a tensor's owner has done so."""

import functools
import operator
import re
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

# The values of MemoryKind.
_HOST, _PINNED, _CUDA = range(3)

_UNTRACED = "make this call outside fake tensor mode, torch.compile and torch.export"
_CURES = {
    "DTensor": "pass its to_local() or its full_tensor()",
    "AsyncCollectiveTensor": "pass what its wait() returns",
    "FakeTensor": _UNTRACED,
    "FunctionalTensor": _UNTRACED,
}
_NO_MEMORY = "has no memory of its own; make this call outside vmap, grad, functionalize and torch.compile"


def _torch_with_cuda() -> Any:
    torch = sys.modules.get("torch")
    return torch if torch is not None and torch.cuda.is_initialized() else None


def check_tensor(tensor: Any, what: str) -> Any:
    """Raises TypeError or ValueError unless the torch tensor's values are the bytes that its address and
    strides name. Every layer calls this before it gives an address to native code. Returns the storage."""
    torch: Any = sys.modules.get("torch")
    if torch is None or type(tensor) is not torch.Tensor:
        _check_class(torch, tensor, what)
    if not (tensor.is_cuda or tensor.is_cpu):
        raise ValueError(f"{what} must be on the CPU or a CUDA device, not on {tensor.device}")
    if tensor.layout is not torch.strided or tensor.is_nested:
        cure = "pass the tensors from its unbind()" if tensor.is_nested else "call to_dense() first"
        raise ValueError(f"{what} must be dense, not sparse, nested or opaque; {cure}")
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
    if count := tensor.numel():
        if extent_of(tensor, count) > storage.nbytes():
            raise ValueError(f"{what} is larger than its storage; has that been freed or resized?")
        if not address:
            raise ValueError(f"{what} {_NO_MEMORY}")
    return storage


def extent_of(tensor: Any, count: int) -> int:
    """How many bytes a torch tensor of `count` items, and not none, needs its storage to have."""
    if not tensor.is_contiguous():
        count = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    extent: int = (tensor.storage_offset() + count) * tensor.itemsize
    return extent


def _check_class(torch: Any, tensor: Any, what: str) -> None:
    kind = type(tensor)
    if torch is None or not issubclass(kind, torch.Tensor):
        raise TypeError(f"{what} must be a torch tensor, not {kind.__name__}")
    if kind is torch.nn.Parameter:
        return
    if torch.nn.parameter.is_lazy(tensor):
        raise ValueError(f"{what} is not initialized; run its lazy module once first")
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        known = (_CURES[base.__name__] for base in kind.__mro__ if base.__name__ in _CURES)
        cure = next(known, "pass the plain tensors that it wraps")
        raise TypeError(
            f"{what} is of the class {kind.__name__}, whose values are not its own memory; {cure}"
        )


def describe_torch(tensor: Any) -> tuple[int, int, int, int, Any, Any, str, Any] | None:
    """Address, kind, device, item size, shape, strides, dtype and storage. None for other objects."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(tensor, torch.Tensor):
        return None
    storage = check_tensor(tensor, "the tensor")
    if tensor.is_cuda:
        kind, device = _CUDA, tensor.get_device()
    else:
        kind, device = _PINNED if _torch_with_cuda() and tensor.is_pinned() else _HOST, 0
    address, dtype = tensor.data_ptr(), name_of(tensor.dtype)
    return address, kind, device, tensor.itemsize, tensor.shape, tensor.stride(), dtype, storage


@functools.cache
def name_of(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def capsule_of(tensor: Any) -> Any:
    try:
        return tensor.__dlpack__(max_version=(1, 0))
    except TypeError:
        return tensor.__dlpack__()


def current_stream(device: int) -> int:
    """Without torch, CUDA's default stream."""
    torch = _torch_with_cuda()
    if torch is None:
        return 0
    # The public call builds a Stream object, which takes a quarter of a small transfer's time.
    raw = getattr(torch._C, "_cuda_getCurrentRawStream", None)
    return int(raw(device) if raw else torch.cuda.current_stream(device).cuda_stream)


def parse_device(device: Any) -> tuple[int, int]:
    name = str(device)
    if name in ("cpu", "cpu:0", "pinned"):
        return _PINNED if name == "pinned" else _HOST, 0
    if match := re.fullmatch(r"cuda:([0-9]{1,4})", name):
        return _CUDA, int(match[1])
    if name == "cuda":
        torch = _torch_with_cuda()
        return _CUDA, torch.cuda.current_device() if torch else 0
    raise ValueError(f"device must be 'cpu', 'pinned', 'cuda' or 'cuda:N', not {name!r}")


def as_index(value: Any, what: str) -> int:
    """As `operator.index`, but a bool of Python, numpy or torch is not taken for 0 or 1."""
    if isinstance(value, bool) or name_of(getattr(value, "dtype", None)) == "bool":
        raise TypeError(f"{what} must be an integer, not a bool")
    return operator.index(value)


def as_int64(values: Any, what: str) -> NDArray[np.int64]:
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
