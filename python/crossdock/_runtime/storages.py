"""Helps the extension to keep a torch storage in place while the engine uses it (bindings/python/holds.h).

torch has no call that makes a storage resizable again, nor a quick call that tells where a tensor points. The
extension therefore uses those fields of torch's C++ objects directly. This module finds their offsets by
probing a tensor, so that no version's layout is assumed.
"""

import ctypes
import sys
from collections.abc import Callable
from typing import Any

from crossdock import _native
from crossdock._runtime.tensors import storage_bytes_needed

_WORD = ctypes.sizeof(ctypes.c_uint64)
# The search skips two words: the header of a PyObject, or the vtable and the counts of a c10 object.
_HEADER_BYTES = 2 * _WORD
_STORAGE_BYTES = 80
_TENSOR_BYTES = 192


def find_fields() -> tuple[int, int, int, int]:
    """The offsets of `resizable_` in a StorageImpl, of the TensorImpl pointer in a Python tensor, and of the
    storage pointer and the storage offset in a TensorImpl."""
    torch: Any = sys.modules["torch"]
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
        tensor = torch.empty(5000, dtype=torch.uint8, device="cpu")[4321:]
        storage = tensor.untyped_storage()
        return (
            _find(range(_HEADER_BYTES, _STORAGE_BYTES), lambda offset: _is_resizable_flag(storage, offset)),
            _find_word(id(tensor), type(tensor).__basicsize__, tensor._cdata),
            _find_word(tensor._cdata, _TENSOR_BYTES, storage._cdata),
            _find_word(tensor._cdata, _TENSOR_BYTES, tensor.storage_offset()),
        )


def _find(offsets: range, matches: Callable[[int], bool]) -> int:
    for offset in filter(matches, offsets):
        return offset
    version = sys.modules["torch"].__version__
    raise RuntimeError(f"crossdock can't hold the tensors of torch {version} in place; upgrade crossdock")


def _find_word(address: int, nbytes: int, value: int) -> int:
    offsets = range(_HEADER_BYTES, nbytes, _WORD)
    return _find(offsets, lambda offset: ctypes.c_uint64.from_address(address + offset).value == value)


def _is_resizable_flag(storage: Any, offset: int) -> bool:
    byte = ctypes.c_uint8.from_address(storage._cdata + offset)
    if byte.value != 1:
        return False
    byte.value = 0
    try:
        return not storage.resizable()
    finally:
        byte.value = 1


def _guard(name: str, action: str, leaves_in_place: Callable[[Any], bool]) -> Callable[..., Any]:
    """Wraps a method of a storage, so that it raises rather than moves the bytes of a held storage."""

    def method(storage: Any, *arguments: Any) -> Any:
        _native.run_deferred()
        if name in vars(storage) and not leaves_in_place(storage):
            raise RuntimeError(
                f"the storage can't be {action} while crossdock uses it; first close its regions, "
                "revoke its tickets and wait for its transfers"
            )
        return getattr(type(storage), name)(storage, *arguments)

    return method


def _is_shared_by_descriptor(storage: Any) -> bool:
    try:
        storage._get_shared_fd()
    except RuntimeError:
        return False
    return True


def _is_shared_by_name(storage: Any) -> bool:
    return storage.is_shared() and not _is_shared_by_descriptor(storage)


# The extension sets these as attributes of a held storage, where they hide the methods of its class. Clearing
# `resizable_` is not enough, because `share_memory_` frees even a storage that is not resizable.
GUARDS = {
    name: _guard(name, action, leaves_in_place)
    for name, action, leaves_in_place in [
        ("resize_", "resized", lambda _: False),
        ("_share_fd_cpu_", "moved to shared memory", _is_shared_by_descriptor),
        ("_share_filename_cpu_", "moved to shared memory", _is_shared_by_name),
    ]
}


def undo_refused_resize(tensor: Any, shape: Any, strides: Any) -> None:
    """Restores a tensor's shape. torch changes the shape before it finds that the storage can't grow."""
    if tensor.numel() and storage_bytes_needed(tensor, tensor.numel()) > tensor.untyped_storage().nbytes():
        with sys.modules["torch"].inference_mode(tensor.is_inference()):
            tensor.data = tensor.detach().as_strided(shape, strides)


def set_source(view: Any, tensor: Any) -> None:
    """Makes a region of `view` fail once `tensor`, which starts at the same byte, is given other memory."""
    view._crossdock_source = tensor


def source_of(tensor: Any) -> Any:
    """The tensor whose memory must stay in place for a region of `tensor` to be valid."""
    return getattr(tensor, "_crossdock_source", tensor)
