"""Checks the tensors of a call, and gives the algorithms contiguous tensors to send and to receive into."""

import ctypes
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

import torch

from crossdock._runtime.copies import copy
from crossdock._runtime.tensors import check_copyable, dtype_name, is_expanded, is_lazy

_MAX_KEPT_BYTES = 128 << 20


def checked(
    call: str, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Checks a call's tensors, and returns aliases of them.

    Autograd does not watch the aliases, and an assignment to `.data` can't redirect them.
    """
    tensors = [*inputs, *outputs]
    first = tensors[0]
    for tensor in tensors:
        _check(call, tensor)
        if tensor is not first and (tensor.dtype != first.dtype or tensor.device != first.device):
            raise ValueError(
                f"{call} needs one dtype and device, and has {dtype_name(first.dtype)} on {first.device} "
                f"and {dtype_name(tensor.dtype)} on {tensor.device}"
            )
    for tensor in outputs:
        if is_expanded(tensor):
            raise ValueError(f"{call} can't write to an expanded tensor, whose elements share memory")
    return [tensor.data for tensor in inputs], [tensor.data for tensor in outputs]


def _check(call: str, tensor: torch.Tensor) -> None:
    try:
        check_copyable(tensor, f"a tensor of {call}")
    except ValueError as error:
        # Other backends accept these tensors, so the argument is valid and the feature is missing.
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
            raise NotImplementedError(
                f"crossdock has no {call} of sparse, quantized or nested tensors"
            ) from error
        if tensor.is_meta:
            return
        if not (tensor.is_cpu or tensor.is_cuda):
            raise NotImplementedError(f"crossdock has no {call} of tensors on {tensor.device}") from error
        raise


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and not is_lazy(tensor)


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
    """Copies between contiguous tensors of one dtype and shape."""
    if tensor.is_cpu and source.is_cpu:
        ctypes.memmove(tensor.data_ptr(), source.data_ptr(), tensor.nbytes)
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
