"""Gives the algorithms contiguous tensors to send and to receive into."""

import ctypes
from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, TypeVar

import torch

from crossdock import _native
from crossdock._runtime.copies import copy, outside_dispatch_modes
from crossdock._runtime.tensors import is_lazy
from crossdock.distributed._streams import current_handle

CPU = -1  # What `Tensor.get_device` returns for a CPU tensor.
_MAX_KEPT_BYTES = 128 << 20
# torch's threads copy more than this sooner than one thread does.
_ONE_THREAD_BYTES = 1 << 20
# The native kernel copies bytes that are not so aligned one by one.
_KERNEL_ALIGNMENT = 16
# `torch.inference_mode` wraps this class, and takes five times as long.
_InferenceMode: Any = torch._C._InferenceMode

_Result = TypeVar("_Result")


def ignoring_modes(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """Calls a function that works on a call's tensors, whatever modes of torch the thread is in."""
    # Only in inference mode may a thread write to both inference tensors and ordinary ones.
    with _InferenceMode(True), outside_dispatch_modes():
        return function(*arguments)


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and not is_lazy(tensor)


def nbytes_of(tensor: torch.Tensor | None) -> int:
    """None stands for a message with no data."""
    return 0 if tensor is None else tensor.nbytes


def empty_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def cloned(tensor: torch.Tensor) -> torch.Tensor:
    clone = empty_like(tensor)
    copy(tensor, clone)
    return clone


def readable(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor if its memory holds its values contiguously, and otherwise a copy that does."""
    return tensor if _is_plain(tensor) else cloned(tensor)


def writable(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor if bytes can be written straight to it, and otherwise a buffer for `copy_back`."""
    return tensor if _is_plain(tensor) else empty_like(tensor)


def copy_back(target: torch.Tensor, tensor: torch.Tensor) -> None:
    """Copies what `writable` or `readable` returned into the caller's tensor, if the two differ."""
    if target is not tensor:
        copy(target, tensor)


def apart_from(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Returns the sources, with a copy in place of each that overlaps a target. All are contiguous."""
    extents = sorted((target.data_ptr(), target.data_ptr() + target.nbytes) for target in targets)
    reaches = [0, *accumulate((end for _, end in extents), max)]

    def overlaps(source: torch.Tensor) -> bool:
        return reaches[bisect_left(extents, (source.data_ptr() + source.nbytes, 0))] > source.data_ptr()

    return [cloned(source) if overlaps(source) else source for source in sources]


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Views a contiguous tensor as one row of bytes."""
    # `view(-1)` could keep the odd stride of a single element, which a view of another dtype refuses.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def to_bytes(tensor: torch.Tensor) -> bytes:
    """Copies a contiguous CPU tensor. Going through numpy would make its storage unresizable for good."""
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def fill_from(tensor: torch.Tensor, source: torch.Tensor) -> None:
    """Copies between plain tensors of one dtype and length, in less time than torch takes."""
    to, start, nbytes, device = tensor.data_ptr(), source.data_ptr(), tensor.nbytes, tensor.get_device()
    if device != source.get_device():
        copy(source, tensor)
    elif device == CPU and (nbytes <= _ONE_THREAD_BYTES or torch.get_num_threads() == 1):
        ctypes.memmove(to, start, nbytes)
    elif device != CPU and (to | start) % _KERNEL_ALIGNMENT == 0:
        _native.launch_copy(start, to, nbytes, device, current_handle(device))
    else:
        copy(source, tensor)


def fill_from_bytes(tensor: torch.Tensor, data: bytes) -> None:
    """Copies `data` into a contiguous tensor of exactly that many bytes."""
    if tensor.is_cpu:
        ctypes.memmove(tensor.data_ptr(), data, tensor.nbytes)
    else:
        copy(torch.frombuffer(bytearray(data), dtype=torch.uint8).view(tensor.dtype), tensor)


class Scratch:
    """Temporary tensors for one collective at a time.

    Host memory is kept for the next collective, because faulting in fresh pages costs more than the copy.
    """

    def __init__(self) -> None:
        self._kept: torch.Tensor | None = None

    def take(self, count: int, like: torch.Tensor) -> list[torch.Tensor]:
        nbytes = count * like.nbytes
        if like.is_cuda or not 1 << 16 <= nbytes <= _MAX_KEPT_BYTES:
            return [empty_like(like) for _ in range(count)]
        if self._kept is None or len(self._kept) < nbytes:
            self._kept = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
        return list(self._kept[:nbytes].view(like.dtype).view(count, *like.shape).unbind())

    def clear(self) -> None:
        self._kept = None
