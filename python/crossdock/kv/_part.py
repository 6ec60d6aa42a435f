"""A cache, registered with an endpoint."""

from typing import Any, NamedTuple

import crossdock
from crossdock.kv._cache import Blocks, Cache, place
from crossdock.kv._plan import Cut, Table


class Part:
    def __init__(self, endpoint: crossdock.Endpoint, name: str, cache: Cache) -> None:
        self.name = name
        self.layout = layout = cache._layout
        self.device = cache._device
        self.blocks = cache._blocks
        self._cache = cache
        # For each layer and plane, the bytes from its first on.
        starts = [index * layout.plane_stride for index in range(len(layout.planes))]
        together = len(starts) if layout.plane_stride else 1
        self._raw = [
            [array.raw[start:] for array, start in zip(layer * together, starts, strict=True)]
            for layer in cache._arrays
        ]
        self._regions = [[endpoint.register(array.raw) for array in layer] for layer in cache._arrays]
        self._spans = [
            [region[start:] for region, start in zip(layer * together, starts, strict=True)]
            for layer in self._regions
        ]

    def place(self, blocks: Blocks) -> "Placement":
        return Placement(self, *place(self._cache, blocks, self.name))

    def spans(self, layers: range, cuts: list[Cut]) -> list[crossdock.Span]:
        first = self.layout.layers.start
        return [
            planes[plane].blocks(offsets, size, 1, axes=axes)
            for planes in self._spans[layers.start - first : layers.stop - first]
            for plane, offsets, size, axes in cuts
        ]

    def raw(self, layer: int, plane: int) -> Any:
        return self._raw[layer - self.layout.layers.start][plane]

    def close(self) -> None:
        for layer in self._regions:
            for region in layer:
                region.close()
        self._regions = []


class Placement(NamedTuple):
    """Where one request lies in a part."""

    part: Part
    table: Table
    tokens: range
