"""The memory that `bench` and `check` transfer. Neither command needs torch, even on a GPU."""

import numpy as np
from numpy.typing import NDArray

import crossdock

Bytes = NDArray[np.uint8]


def random_bytes(seed: int | None, nbytes: int) -> Bytes:
    """Any process that is given the same seed makes the same bytes."""
    return np.random.SFC64(seed).random_raw(nbytes // 8 + 1).view(np.uint8)[:nbytes]


class MemoryPool:
    """One side's memory on one device.

    numpy cannot see GPU memory, so `store` and `load` go through a staging buffer on the host.
    """

    def __init__(
        self, endpoint: crossdock.Endpoint, nbytes: int, device: str, ordinary: bool = False
    ) -> None:
        self.endpoint = endpoint
        self.region = (
            endpoint.register(np.ones(nbytes, np.uint8)) if ordinary else endpoint.allocate(nbytes, device)
        )
        self._staging: crossdock.Region | None = None

    def store(self, target: crossdock.RemoteSpan, contents: Bytes) -> None:
        span = self._staging_span(target.nbytes)
        np.asarray(self._staging)[: target.nbytes] = contents
        self.endpoint.write(span, target).wait()

    def load(self, source: crossdock.RemoteSpan) -> Bytes:
        """Returns a view of the staging buffer, which the next `store` or `load` overwrites."""
        self.endpoint.read(source, self._staging_span(source.nbytes)).wait()
        return np.asarray(self._staging)[: source.nbytes]

    def _staging_span(self, nbytes: int) -> crossdock.Span:
        if self._staging is None:
            # `cuda_ipc` can reach host memory only if that memory is pinned.
            device = "cpu" if self.region.device == "cpu" else "pinned"
            self._staging = self.endpoint.allocate(self.region.nbytes, device)
        return self._staging[:nbytes]
