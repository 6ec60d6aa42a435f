"""Copies of tensors' values at the moment when Ray is given the tensors."""

import weakref
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]

from crossdock._runtime.copies import copy
from crossdock.ray._free_list import FreeList

free_list = FreeList()


class HostBuffer(NamedTuple):
    """The memory of a CPU tensor's snapshot, which `recycle` can give to the free list."""

    storage: torch.UntypedStorage
    # This reference dies once no reader in this process has the snapshot.
    local_storage: weakref.ref[torch.UntypedStorage]


class Snapshot:
    """A contiguous copy, on the tensor's device if that has room. A GPU copies on the current stream."""

    def __init__(self, tensor: torch.Tensor, recycled: torch.UntypedStorage | None) -> None:
        raw = _allocate(tensor) if recycled is None else _as_tensor(recycled)
        copy(tensor.detach(), raw.view(tensor.dtype).view(tensor.shape))
        # `raw` is about to become copy-on-write, and taking its address would then copy it. This alias has a
        # storage of its own, so the endpoint can take its address.
        self.exported: torch.Tensor = from_dlpack(to_dlpack(raw))
        # Readers in this process get a copy-on-write view, so what they change stays their own.
        self.local = torch._lazy_clone(raw).view(tensor.dtype).view(tensor.shape)
        # On a GPU, torch's caching allocator already reuses memory.
        self.host_buffer = (
            HostBuffer(raw.untyped_storage(), weakref.ref(self.local.untyped_storage()))
            if tensor.is_cpu
            else None
        )


def take_snapshots(tensors: Sequence[torch.Tensor]) -> list[Snapshot]:
    recycled = iter(free_list.take([tensor.nbytes for tensor in tensors if tensor.is_cpu]))
    return [Snapshot(tensor, next(recycled) if tensor.is_cpu else None) for tensor in tensors]


def recycle(buffers: Iterable[HostBuffer]) -> None:
    """Gives the free list the buffers of snapshots whose ticket has been fenced.

    A buffer that a reader in this process still has is left out. Reusing it would be safe, because it is
    copy-on-write, but would cost a second copy.
    """
    free_list.put([buffer.storage for buffer in buffers if buffer.local_storage() is None])


def _allocate(tensor: torch.Tensor) -> torch.Tensor:
    try:
        return torch.empty(tensor.nbytes, dtype=torch.uint8, device=tensor.device)
    except torch.OutOfMemoryError:
        return torch.empty(tensor.nbytes, dtype=torch.uint8, device="cpu")


def _as_tensor(storage: torch.UntypedStorage) -> torch.Tensor:
    """The list keeps storages, because a tensor made in inference mode can't be written to outside it."""
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
