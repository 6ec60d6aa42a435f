"""Moves the tensors of one Ray object. The source exports one ticket, and each reader makes one read."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import torch
from ray.experimental import TensorTransportMetadata

import crossdock
from crossdock._runtime.tensors import check_tensor, describe
from crossdock.ray._process import device_for_cuda_tensors, endpoint
from crossdock.ray._snapshot import HostBuffer, take_snapshots


@dataclass
class TensorMetadata(TensorTransportMetadata):
    """What Ray carries from the source to each reader, in place of the tensors' bytes."""

    # An object with no bytes has no ticket. A ticket is a credential, so it stays out of logs.
    ticket: bytes | None = field(default=None, repr=False)
    # The offset of each tensor in the ticket. Tied tensors have the same offset, and an empty one has None.
    offsets: list[int | None] = field(default_factory=list)
    on_cuda: list[bool] = field(default_factory=list)


class Export(NamedTuple):
    metadata: TensorMetadata
    local: list[torch.Tensor]  # The object's tensors for readers in this process.
    host_buffers: list[HostBuffer]


def export_snapshot(tensors: Sequence[torch.Tensor]) -> Export:
    """Copies the tensors, and exports the copies through one ticket.

    Only a copy is safe. A later change through `.data`, numpy, a fused optimizer or a CUDA graph could not be
    detected.
    """
    # Tied tensors have equal descriptions, and share one snapshot. An empty tensor needs none.
    views = [describe(tensor, "a tensor of a Ray object", allow_lazy=True) for tensor in tensors]
    distinct = {view: tensor for view, tensor in zip(views, tensors, strict=True) if tensor.numel()}
    snapshots = dict(zip(distinct, take_snapshots(list(distinct.values())), strict=True))
    starts = itertools.accumulate((tensor.nbytes for tensor in distinct.values()), initial=0)
    offsets = dict(zip(distinct, starts, strict=False))

    metadata = TensorMetadata(tensor_meta=[(tensor.shape, tensor.dtype) for tensor in tensors])
    metadata.offsets = [offsets.get(view) for view in views]
    metadata.on_cuda = [tensor.is_cuda for tensor in tensors]
    metadata.tensor_device = "cuda" if any(metadata.on_cuda) else "cpu"
    if snapshots:
        metadata.ticket = endpoint().export([each.exported for each in snapshots.values()], access="r")
    local = [
        snapshots[view].local if view in snapshots else tensor
        for view, tensor in zip(views, tensors, strict=True)
    ]
    return Export(metadata, local, [each.host_buffer for each in snapshots.values() if each.host_buffer])


def allocate_targets(metadata: TensorMetadata) -> list[torch.Tensor]:
    """Returns new tensors to read into. Those whose sources are tied are tied too."""
    gpu = device_for_cuda_tensors() if any(metadata.on_cuda) else None
    by_offset: dict[int | None, torch.Tensor] = {}
    tensors = []
    for (shape, dtype), offset, on_cuda in zip(
        metadata.tensor_meta, metadata.offsets, metadata.on_cuda, strict=True
    ):
        if offset is not None and offset in by_offset:
            # Ray's store can't hold one Python object twice, so return an alias.
            tensors.append(by_offset[offset].detach())
        else:
            device = gpu if on_cuda else "cpu"
            by_offset[offset] = torch.empty(shape, dtype=cast(torch.dtype, dtype), device=device)
            tensors.append(by_offset[offset])
    return tensors


class Read:
    """One read of an object into `tensors`. Making a `Read` starts the transfer."""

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
        """Once this returns or raises, nothing touches the tensors."""
        if self._remote is not None and self._transfer is not None:
            with self._remote:
                self._transfer.wait(timeout)

    def cancel(self) -> None:
        if self._transfer is not None:
            self._transfer.cancel()


def _distinct_targets(
    metadata: TensorMetadata, tensors: Sequence[torch.Tensor]
) -> tuple[list[int], list[torch.Tensor]]:
    """Returns the targets without duplicates, and their offsets in the ticket. Refuses any overlap."""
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
