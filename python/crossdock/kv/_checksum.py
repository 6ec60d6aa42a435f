"""A checksum of a shard's values that doesn't depend on their layout or device.

The values are found by plain indexing and not through `Plan.patterns`, so a checksum tests the re-sharding as
well as the transfer.
"""

import contextlib
import hashlib
import sys
import time
from typing import Any

import numpy as np

from crossdock._runtime.latch import Latch
from crossdock.kv._layout import Layout
from crossdock.kv._part import After, Placement
from crossdock.kv._plan import Plan

# Both are odd. Both are below 2 ** 63 because torch has only signed words, which wrap like unsigned ones.
_SALT, _MULTIPLIER = 0x1E3779B97F4A7C15, 0x5851F42D4C957F2D


def checksum(placement: Placement, plan: Plan, tokens: range, after: list[After], cancelled: Latch) -> bytes:
    """Sums what `plan` moves, once the GPU work in `after` is done.

    Once `cancelled` is set, it returns early with a value that means nothing.
    """
    part, layout = placement.part, placement.part.layout
    for work in after:
        while work and not work.done():
            if cancelled.is_set:
                return b""
            time.sleep(1e-4)
    torch: Any = None if part.device == "cpu" else sys.modules["torch"]
    blocks, within = np.divmod(_positions(layout, plan, tokens), layout.block_tokens)
    rows = [placement.table[blocks], within]
    planes = sorted(
        (layer, index, heads)
        for group in plan.groups
        for layer in group.layers
        for index, heads in enumerate(group.heads)
        if heads
    )
    with torch.cuda.stream(torch.cuda.Stream(part.device)) if torch else contextlib.nullcontext():
        if torch:
            rows = [torch.from_numpy(index).to(part.device) for index in rows]
        sums: list[Any] = []
        for layer, index, heads in planes:
            if cancelled.is_set and sums:
                break
            plane = layout.shape(layer).planes[index]
            held = layout.heads(plane)
            shape, strides = zip(
                (part.num_blocks, plane.block_stride),
                (layout.block_tokens, plane.token_stride),
                (len(held), plane.head_stride),
                (plane.rows, plane.row_stride),
                (plane.head_size, plane.dim_stride),
                (plane.itemsize, 1),
                strict=True,
            )
            raw = part.byte_view(layer, index)
            view = (
                raw.as_strided(shape, strides)
                if torch
                else np.lib.stride_tricks.as_strided(np.asarray(raw), shape, strides)
            )
            values = view[rows[0], rows[1], heads.start - held.start : heads.stop - held.start]
            sums.append(_mixed_sum(values.reshape(-1), torch or np))
        words = torch.stack(sums).cpu().numpy() if torch else np.array(sums)
    return hashlib.blake2b(words.tobytes(), digest_size=8).digest()


def _positions(own: Layout, plan: Plan, tokens: range) -> Any:
    """The positions at `own` of those tokens that both ranks hold."""
    held = np.arange(tokens.start, tokens.stop)
    held = held[own.tokens.holds(held)]
    shared = plan.source.tokens.holds(held) & plan.target.tokens.holds(held)
    return own.tokens.position(tokens.start) + np.flatnonzero(shared)


def _mixed_sum(values: Any, library: Any) -> Any:
    """Hashes each 8 bytes with their position, and adds the results. `library` is numpy or torch."""
    where = {} if library is np else {"device": values.device}
    padded = library.zeros(-(-len(values) // 8) * 8, dtype=library.uint8, **where)
    padded[: len(values)] = values
    words = padded.view(library.int64)
    words += library.arange(len(words), dtype=library.int64, **where) * _SALT
    words ^= (words >> 32) & 0xFFFFFFFF
    words *= _MULTIPLIER
    words ^= (words >> 32) & 0xFFFFFFFF
    return words.sum()
