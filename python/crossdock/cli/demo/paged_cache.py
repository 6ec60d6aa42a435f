"""One rank's paged KV cache. As in a real server, a request's blocks lie in shuffled slots."""

import math
from dataclasses import dataclass

import numpy as np
import torch

import crossdock
from crossdock import kv
from crossdock.cli.demo.config import DemoConfig, Side

# One layer's keys and values, each shaped [heads, tokens, width].
Layer = list[torch.Tensor]

# Each side's axes and tokens per block. They differ, so that the hand-off must convert the layout.
PAGE_LAYOUTS: dict[Side, tuple[str, int]] = {
    "prefill": ("block head token dim", 16),
    "decode": ("block token head dim", 24),
}
SLOTS_PER_BLOCK = 4


@dataclass(frozen=True)
class CacheShape:
    """The shape of a prompt's whole KV cache, before sharding."""

    layers: int
    heads: int
    tokens: int
    widths: tuple[int, int]
    dtype: torch.dtype

    @staticmethod
    def of(layers: list[Layer]) -> "CacheShape":
        keys, values = layers[0]
        alike = all([plane.shape for plane in layer] == [keys.shape, values.shape] for layer in layers)
        if not alike or keys.shape[:2] != values.shape[:2]:
            raise ValueError(
                "the demo takes models whose layers all have the same number and size of KV heads"
            )
        heads, tokens, width = keys.shape
        return CacheShape(len(layers), heads, tokens, (width, values.shape[2]), keys.dtype)


class Shard:
    """The KV heads of one tensor-parallel rank, and the block table of the demo's one request."""

    def __init__(
        self, endpoint: crossdock.Endpoint, config: DemoConfig, side: Side, rank: int, shape: CacheShape
    ) -> None:
        axes, block_tokens = PAGE_LAYOUTS[side]
        names, device, tp_size = axes.split(), config.model.device, config.tp_sizes[side]
        used = math.ceil(shape.tokens / block_tokens)
        sizes = {
            "block": SLOTS_PER_BLOCK * used,
            "token": block_tokens,
            "head": len(kv.heads_of(shape.heads, rank, tp_size)),
        }
        planes = [
            _zeros(endpoint, [shape.layers, *(sizes.get(name, width) for name in names)], shape.dtype, device)
            for width in shape.widths
        ]
        layers = list(zip(*planes, strict=True))
        self.cache = kv.Cache(layers, axes, model="demo", kv_heads=shape.heads, tp_rank=rank, tp_size=tp_size)

        table = np.random.default_rng().permutation(sizes["block"])[:used]
        self.blocks = kv.Blocks(table, shape.tokens)
        self.block_count = used * shape.layers * len(planes)

        order = [names.index(name) for name in ("head", "block", "token", "dim")]
        self._layers = [[plane.permute(order) for plane in layer] for layer in layers]
        blocks, within = np.divmod(np.arange(shape.tokens), block_tokens)
        self._slots, self._within = (torch.from_numpy(ids).to(device) for ids in (table[blocks], within))

    def store(self, index: int, layer: Layer) -> None:
        for paged, plane in zip(self._layers[index], layer, strict=True):
            paged[:, self._slots, self._within] = plane.to(paged.device)

    def load(self) -> list[Layer]:
        """Returns a copy, on the CPU."""
        return [[paged[:, self._slots, self._within].cpu() for paged in layer] for layer in self._layers]


def _zeros(endpoint: crossdock.Endpoint, sizes: list[int], dtype: torch.dtype, device: str) -> torch.Tensor:
    if device != "cpu":
        return torch.zeros(sizes, dtype=dtype, device=device)
    # Peers can map memory from `allocate`, which is the fastest path on the host.
    return torch.from_dlpack(endpoint.allocate(math.prod(sizes) * dtype.itemsize)).view(dtype).view(sizes)
