"""The tensors of one Ray object: one ticket on the source, and one read on each receiver."""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import cast

import torch
from ray.experimental import TensorTransportMetadata

import crossdock
from crossdock._runtime.tensors import check_copyable, check_tensor
from crossdock.ray._process import device_for_cuda_tensors, endpoint
from crossdock.ray._snapshot import Snapshot


@dataclass
class TensorMetadata(TensorTransportMetadata):
    """What travels through Ray in place of the bytes."""

    # None if there are no bytes. It is a key, so it stays out of logs.
    ticket: bytes | None = field(default=None, repr=False)
    # Where each tensor starts in the ticket. Tied tensors start at the same place; an empty one, nowhere.
    offsets: list[int | None] = field(default_factory=list)
    on_cuda: list[bool] = field(default_factory=list)


def pack(tensors: Sequence[torch.Tensor]) -> tuple[TensorMetadata, list[torch.Tensor]]:
    """Exports a snapshot of the tensors, which the ticket holds. Returns their values for this process too.

    Only a copy is safe: a change through `.data`, numpy, a fused optimizer or a CUDA graph leaves no trace.
    """
    for tensor in tensors:
        check_copyable(tensor, "a tensor of a Ray object")
    metadata = TensorMetadata(tensor_meta=[(tensor.shape, tensor.dtype) for tensor in tensors])
    metadata.on_cuda = [tensor.is_cuda for tensor in tensors]
    metadata.tensor_device = "cuda" if any(metadata.on_cuda) else "cpu"
    taken: dict[Hashable, tuple[int, Snapshot]] = {}
    local = list(tensors)
    end = 0
    for index, tensor in enumerate(tensors):
        if not tensor.numel():
            metadata.offsets.append(None)
            continue
        view = _view_of(tensor)
        if view not in taken:
            taken[view] = end, Snapshot(tensor)
            end += tensor.nbytes
        offset, snapshot = taken[view]
        metadata.offsets.append(offset)
        local[index] = snapshot.local
    if taken:
        metadata.ticket = endpoint().export([snapshot.exported for _, snapshot in taken.values()], access="r")
    return metadata, local


def _view_of(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors that are tied."""
    lazy = tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), lazy


def allocate(metadata: TensorMetadata) -> list[torch.Tensor]:
    """Tensors to receive into, tied as the source's are."""
    gpu = device_for_cuda_tensors() if any(metadata.on_cuda) else None
    first: dict[int | None, torch.Tensor] = {}
    tensors = []
    for (shape, dtype), offset, on_cuda in zip(
        metadata.tensor_meta, metadata.offsets, metadata.on_cuda, strict=True
    ):
        if offset is not None and offset in first:
            # Ray's store can't hold one Python object twice.
            tensors.append(first[offset].detach())
        else:
            device = gpu if on_cuda else "cpu"
            first[offset] = torch.empty(shape, dtype=cast(torch.dtype, dtype), device=device)
            tensors.append(first[offset])
    return tensors


class Read:
    """Fills `tensors` from a metadata, starting now."""

    def __init__(self, metadata: TensorMetadata, tensors: Sequence[torch.Tensor]) -> None:
        self._remote: crossdock.Remote | None = None
        self._transfer: crossdock.Transfer | None = None
        if metadata.ticket is None:
            return
        offsets, targets = _distinct_targets(metadata, tensors)
        self._remote = endpoint().open(metadata.ticket)
        source = self._remote.segments(offsets, [target.nbytes for target in targets])
        self._transfer = endpoint().read(source, targets)

    def wait(self, timeout: float | None) -> None:
        """However this ends, nothing touches the tensors afterwards."""
        if self._remote is not None and self._transfer is not None:
            with self._remote:
                self._transfer.wait(timeout)

    def cancel(self) -> None:
        if self._transfer is not None:
            self._transfer.cancel()


def _distinct_targets(
    metadata: TensorMetadata, tensors: Sequence[torch.Tensor]
) -> tuple[list[int], list[torch.Tensor]]:
    """Each target once, with its offset in the ticket. Refuses those that would overwrite each other."""
    indices: dict[tuple[int, int, int], int] = {}
    for index, (tensor, offset) in enumerate(zip(tensors, metadata.offsets, strict=True)):
        if offset is not None:
            check_tensor(tensor, f"target buffer {index}")
            # The host and all GPUs share one address space.
            start = tensor.data_ptr()
            indices.setdefault((start, start + tensor.nbytes, offset), index)
    for low, high in itertools.pairwise(sorted(indices)):
        if high[0] < low[1]:
            raise ValueError(
                f"target buffers {indices[low]} and {indices[high]} share memory, but their sources differ"
            )
    return [offset for _, _, offset in indices], [tensors[index] for index in indices.values()]
