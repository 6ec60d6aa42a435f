"""Checking users' tensors, and turning them into rows of bytes that the endpoint can move."""

import ctypes
from collections.abc import Sequence

import torch

from crossdock._runtime.copies import copy
from crossdock._runtime.tensors import check_copyable, dtype_name, is_lazy

_MOST_KEPT_BYTES = 128 << 20


def checked(
    call: str, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Aliases that autograd doesn't watch, and that an assignment to `.data` can't redirect."""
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
        if not tensor.is_contiguous() and any(
            length > 1 and step == 0 for length, step in zip(tensor.shape, tensor.stride(), strict=True)
        ):
            raise ValueError(f"{call} can't write to an expanded tensor, whose elements share memory")
    return [tensor.data for tensor in inputs], [tensor.data for tensor in outputs]


def _check(call: str, tensor: torch.Tensor) -> None:
    try:
        check_copyable(tensor, f"a tensor of {call}")
    except ValueError as error:
        # Other backends have these calls, so it is not the argument that is wrong.
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
            raise NotImplementedError(
                f"crossdock has no {call} of sparse, quantized or nested tensors"
            ) from error
        if not (tensor.is_cpu or tensor.is_cuda):
            raise NotImplementedError(f"crossdock has no {call} of tensors on {tensor.device}") from error
        raise


def _extent(tensor: torch.Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((length - 1) * step for length, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and not is_lazy(tensor)


def _room_for(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def cloned(tensor: torch.Tensor) -> torch.Tensor:
    clone = _room_for(tensor)
    copy(tensor, clone)
    return clone


def readable(tensor: torch.Tensor) -> torch.Tensor:
    """Its values, adjacent and in order: itself if they are so already."""
    return tensor if _is_plain(tensor) else cloned(tensor)


def writable(tensor: torch.Tensor) -> torch.Tensor:
    """Itself, or room that `put_back` then copies from."""
    return tensor if _is_plain(tensor) else _room_for(tensor)


def put_back(room: torch.Tensor, tensor: torch.Tensor) -> None:
    if room is not tensor:
        copy(room, tensor)


def overlap(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Gaps count as part of a tensor."""
    return -_extent(other) < other.data_ptr() - one.data_ptr() < _extent(one)


def bytes_of(tensor: torch.Tensor) -> bytes:
    """Of a contiguous tensor on the host. Going through numpy would make its storage unresizable for good."""
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def fill(tensor: torch.Tensor, data: bytes) -> None:
    """The tensor is contiguous, and as long as the data."""
    if tensor.is_cpu:
        ctypes.memmove(tensor.data_ptr(), data, tensor.nbytes)
    else:
        copy(torch.frombuffer(bytearray(data), dtype=torch.uint8).view(tensor.dtype), tensor)


class Scratch:
    """Room for one collective at a time. On the host it is kept, since fresh pages cost more than a copy."""

    def __init__(self) -> None:
        self._kept: torch.Tensor | None = None

    def take(self, count: int, like: torch.Tensor) -> list[torch.Tensor]:
        nbytes = count * like.nbytes
        if like.is_cuda or not 1 << 16 <= nbytes <= _MOST_KEPT_BYTES:
            return [_room_for(like) for _ in range(count)]
        if self._kept is None or len(self._kept) < nbytes:
            self._kept = torch.empty(nbytes, dtype=torch.uint8, device="cpu")
        return list(self._kept[:nbytes].view(like.dtype).view(count, *like.shape).unbind())

    def clear(self) -> None:
        self._kept = None
