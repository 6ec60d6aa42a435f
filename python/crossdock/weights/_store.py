"""Where a sink's fetch puts its bytes: in a staging buffer, or in the caller's tensors."""

import numpy as np

from crossdock._native import Endpoint, Span
from crossdock._runtime.tensors import TensorInfo, is_torch_tensor
from crossdock.weights._arrays import ALIGNMENT, Array, Memory, as_bits, copy
from crossdock.weights._batch_size import BatchSize
from crossdock.weights._fp8 import quantize
from crossdock.weights._inventory import Inventory, Slot
from crossdock.weights._plan import Pieces
from crossdock.weights._spans import Read, Targets, dense_strides, grid


class Store:
    """In place, only the slots that a read can't fill well are staged: those in FP8, and transposed ones."""

    def __init__(
        self,
        endpoint: Endpoint,
        inventory: Inventory,
        tensors: list[tuple[Array, TensorInfo]] | None,
        device: str,
    ) -> None:
        """`tensors` are the caller's, for a fetch in place."""
        self.in_place = tensors is not None
        self.devices = sorted({device, *inventory.devices})
        # The version that the store holds in full, or None.
        self.version: int | None = None
        self.batch_size = BatchSize()
        # The last plan that was read in a single batch, and its reads.
        self.single_batch: tuple[Pieces, dict[int, Read]] | None = None
        self._slots = slots = inventory.slots
        self._direct = {
            number: (tensor, info)
            for number, (tensor, info) in enumerate(tensors or [])
            if not slots[number].fp8 and _has_dense_rows(info)
        }
        region, start = np.zeros((2, len(slots)), np.int64)
        itemsize = np.array([slot.dtype.itemsize for slot in slots], np.int64)
        strides = dense_strides(inventory.columns([slot.size for slot in slots], 1), itemsize)
        nbytes, regions = 0, []
        for number, slot in enumerate(slots):
            if number in self._direct:
                tensor, info = self._direct[number]
                regions.append(endpoint.register(_extent_of(tensor, info)))
                region[number] = len(regions)
                strides[-len(info.strides) :, number] = info.strides
            else:
                start[number] = nbytes
                nbytes += slot.nbytes + -slot.nbytes % ALIGNMENT
        self._nbytes = nbytes
        self._memory = Memory(endpoint, nbytes, device)
        low = inventory.columns([slot.box.low for slot in slots], 0)
        self.targets = Targets([self._memory.region, *regions], region, start, itemsize, low, strides)

    def fits(self, tensors: list[tuple[Array, TensorInfo]] | None) -> bool:
        """Whether the store can serve a fetch into these tensors, or with None, a staged fetch."""
        if tensors is None:
            return not self.in_place
        return self.in_place and all(tensors[number][1] == info for number, (_, info) in self._direct.items())

    @property
    def stages(self) -> bool:
        return self._nbytes > 0

    def view(self, number: int) -> Array:
        if number in self._direct:
            return self._direct[number][0]
        return self._slots[number].view_in(self._memory, int(self.targets.start[number]))

    def copy_to(self, tensors: list[tuple[Array, TensorInfo]]) -> None:
        for number, slot in self._staged():
            if slot.fp8:
                quantize(self.view(number), slot.fp8)
            else:
                copy(self.view(number), tensors[number][0])

    def copy_from(self, tensors: list[tuple[Array, TensorInfo]]) -> None:
        """No slot may be in FP8."""
        for number, _ in self._staged():
            copy(tensors[number][0], self.view(number))

    def spans(self) -> list[Span]:
        """The slots, laid out as the sink's contents say."""
        if not self._direct:
            return [self._memory.region]
        targets, spans = self.targets, []
        for number, slot in enumerate(self._slots):
            region, starts = targets.regions[targets.region[number]], targets.start[number : number + 1]
            strides = targets.strides[-len(slot.shape) :, number].tolist()
            spans.append(grid(region, starts, slot.dtype.itemsize, slot.size, strides))
            if padding := -slot.nbytes % ALIGNMENT:
                spans.append(self._memory.region[:padding])
        return spans

    def _staged(self) -> list[tuple[int, Slot]]:
        return [(number, slot) for number, slot in enumerate(self._slots) if number not in self._direct]


def _has_dense_rows(info: TensorInfo) -> bool:
    strides = [stride for stride, size in zip(info.strides, info.shape, strict=True) if size > 1]
    return not strides or strides[-1] == info.itemsize


def _extent_of(tensor: Array, info: TensorInfo) -> Array:
    """The tensor's memory with its gaps, which is contiguous and can thus be registered."""
    shape, bits = (info.extent // info.itemsize,), as_bits(tensor)
    if is_torch_tensor(tensor):
        return bits.as_strided(shape, (1,))
    return np.lib.stride_tricks.as_strided(bits, shape, (info.itemsize,))
