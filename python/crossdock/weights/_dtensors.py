"""Which parts of the whole tensor a DTensor's rank holds. This module never imports torch."""

import itertools
import sys
from typing import Any

import numpy as np

from crossdock.weights._arrays import Integers


def is_dtensor(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local_parts(tensor: Any, what: str) -> list[tuple[tuple[slice, ...], tuple[int, ...]]]:
    """Returns the index of each box in the local tensor, and the box's offset in the whole tensor.

    A rank has one box, unless its shard is empty or strided.
    """
    mesh = tensor.device_mesh
    if (coordinate := mesh.get_coordinate()) is None:
        return []
    indices = [np.arange(size, dtype=np.int64) for size in tensor.shape]
    for placement, ranks, rank in zip(tensor.placements, mesh.shape, coordinate, strict=True):
        if placement.is_replicate():
            continue
        if type(placement).__name__ not in ("Shard", "_StridedShard"):
            raise ValueError(f"{what} has the placement {placement}; redistribute it to Shard or Replicate")
        # A strided shard has one chunk from each of `split_factor` groups.
        groups = int(getattr(placement, "split_factor", 1))
        indices[placement.dim] = np.concatenate(
            [_chunk(_chunk(indices[placement.dim], groups, group), ranks, rank) for group in range(groups)]
        )
    expected, found = [len(each) for each in indices], list(tensor.to_local().shape)
    if expected != found and not (0 in expected and 0 in found):
        raise ValueError(
            f"{what} has a local shape of {found}, but its placements give {expected}; pass a weights.Shard"
        )
    boxes = itertools.product(*map(_runs, indices))
    return [(tuple(index for index, _ in box), tuple(offset for _, offset in box)) for box in boxes]


def _chunk(indices: Integers, count: int, index: int) -> Integers:
    """Splits as `torch.chunk` does: the last chunks may be short or empty."""
    size = -(-len(indices) // count)
    return indices[index * size : (index + 1) * size]


def _runs(indices: Integers) -> list[tuple[slice, int]]:
    """Where each run of consecutive indices lies, and its first index."""
    edges = [0, *(np.flatnonzero(np.diff(indices) != 1) + 1).tolist(), len(indices)]
    return [(slice(start, stop), int(indices[start])) for start, stop in itertools.pairwise(edges) if stop]
