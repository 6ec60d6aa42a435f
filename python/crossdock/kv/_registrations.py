"""Registering a worker's tensors with its endpoint, as one region for each allocation.

The layers of a cache are often views that interleave in one allocation, and several parts may share that
allocation. A region for each view would register the same bytes again and again, and RDMA pins each region.
"""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

import crossdock
from crossdock._runtime.storages import set_source
from crossdock._runtime.tensors import TensorInfo


class Tensor:
    """One of a user's tensors, and the memory that it had when its cache was described."""

    def __init__(self, source: Any, info: TensorInfo) -> None:
        self.info = info
        self._source = source
        self.is_torch = not isinstance(source, np.ndarray)
        # A flat view of the bytes from the first to the last, gaps included, in the tensor's library.
        self.bytes: Any
        count = info.extent // info.itemsize
        if self.is_torch:
            self.bytes = source.detach().as_strided((count,), (1,)).view(sys.modules["torch"].uint8)
        else:
            self.bytes = np.lib.stride_tricks.as_strided(source, (count,), (info.itemsize,)).view(np.uint8)

    @property
    def allocation(self) -> object:
        """A value that is equal for tensors whose bytes, and all bytes between them, have one owner."""
        if self.is_torch:
            storage = self.bytes.untyped_storage()
            return self.info.device, storage.data_ptr(), storage.nbytes()
        owner = self._source
        while (
            base := owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)
        ) is not None:
            owner = base
        return id(owner), self._source.flags.writeable

    def extended(self, nbytes: int) -> Any:
        """A flat view of `nbytes` of the allocation, from this tensor's first byte."""
        if not self.is_torch:
            return np.lib.stride_tricks.as_strided(self.bytes, (nbytes,), (1,))
        view = self.bytes.as_strided((nbytes,), (1,))
        set_source(view, self._source)
        return view

    def require_in_place(self) -> None:
        """The engine checks this only for the first tensor of a region."""
        if self.is_torch and self._source.data_ptr() != self.info.address:
            raise ValueError(
                "a tensor of the cache now has other memory, as after module.to(), set_() or an assignment "
                "to .data; describe the cache again"
            )


class Registrations:
    """The regions of all parts of one worker."""

    def __init__(self, endpoint: crossdock.Endpoint, tensors: Iterable[Tensor]) -> None:
        by_allocation: dict[object, list[Tensor]] = {}
        for tensor in tensors:
            tensor.require_in_place()
            by_allocation.setdefault(tensor.allocation, []).append(tensor)
        self._regions: list[crossdock.Region] = []
        self._spans: dict[Tensor, crossdock.Span] = {}
        for group in by_allocation.values():
            first = min(group, key=lambda tensor: tensor.info.address)
            starts = {tensor: tensor.info.address - first.info.address for tensor in group}
            stops = {tensor: start + tensor.info.extent for tensor, start in starts.items()}
            self._regions.append(region := endpoint.register(first.extended(max(stops.values()))))
            self._spans.update((tensor, region[start : stops[tensor]]) for tensor, start in starts.items())

    def span(self, tensor: Tensor) -> crossdock.Span:
        return self._spans[tensor]

    def close(self) -> None:
        """Returns once no peer can touch the tensors."""
        for region in self._regions:
            region.close()
        self._regions, self._spans = [], {}
