"""The memory that `bench` and `check` move. It needs no torch, even on a GPU."""

import numpy as np
from numpy.typing import NDArray

import crossdock

Bytes = NDArray[np.uint8]


def noise(seed: int | None, nbytes: int) -> Bytes:
    return np.random.SFC64(seed).random_raw(nbytes // 8 + 1).view(np.uint8)[:nbytes]


class Pool:
    """One side's memory on one device. `store` and `load` reach any device's, through the host's."""

    def __init__(
        self, endpoint: crossdock.Endpoint, nbytes: int, device: str, ordinary: bool = False
    ) -> None:
        self.endpoint = endpoint
        self.region = (
            endpoint.register(np.ones(nbytes, np.uint8)) if ordinary else endpoint.allocate(nbytes, device)
        )
        self._staging: crossdock.Region | None = None

    def _host_side(self, nbytes: int) -> crossdock.Span:
        """Host memory that every transport of this pool's can reach."""
        if self._staging is None:
            self._staging = self.endpoint.allocate(
                self.region.nbytes, "cpu" if self.region.device == "cpu" else "pinned"
            )
        return self._staging[:nbytes]

    def store(self, target: crossdock.RemoteSpan, contents: Bytes) -> None:
        span = self._host_side(target.nbytes)
        np.asarray(self._staging)[: target.nbytes] = contents
        self.endpoint.write(span, target).wait()

    def load(self, source: crossdock.RemoteSpan) -> Bytes:
        self.endpoint.read(source, self._host_side(source.nbytes)).wait()
        return np.asarray(self._staging)[: source.nbytes]
