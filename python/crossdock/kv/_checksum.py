"""A checksum of values by their meaning, whatever their layout or device.

It finds them by plain indexing, so it checks the plan as well as the transfer.
"""

import contextlib
import hashlib
import sys
import time
from typing import Any

import numpy as np

from crossdock._runtime.latch import Latch
from crossdock.kv._part import Placement
from crossdock.kv._plan import Plan

# Odd, and below 2 ** 63: torch has only signed words, which wrap like unsigned ones.
_SALT, _MULTIPLIER = 0x1E3779B97F4A7C15, 0x5851F42D4C957F2D


def checksum(placement: Placement, plan: Plan, tokens: range, after: list[Any], needless: Latch) -> bytes:
    """Of what `plan` moves, once the events in `after` have fired. Gives up once it is `needless`."""
    part, layout = placement.part, placement.part.layout
    for event in filter(None, after):
        while not event.done():
            if needless.is_set:
                return b""
            time.sleep(1e-4)
    torch: Any = None if part.device == "cpu" else sys.modules["torch"]
    blocks, within = np.divmod(np.arange(tokens.start, tokens.stop), layout.block_tokens)
    rows = [placement.table[blocks], within]
    heads = slice(plan.heads.start - layout.heads.start, plan.heads.stop - layout.heads.start)
    with torch.cuda.stream(torch.cuda.Stream(part.device)) if torch else contextlib.nullcontext():
        if torch:
            rows = [torch.from_numpy(index).to(part.device) for index in rows]
        sums: list[Any] = []
        for layer in plan.layers:
            if needless.is_set and sums:
                break
            for index, plane in enumerate(layout.planes):
                shape = part.blocks, layout.block_tokens, len(layout.heads), plane.head_size, plane.itemsize
                strides = plane.block_stride, plane.token_stride, plane.head_stride, plane.dim_stride, 1
                raw = part.raw(layer, index)
                view = (
                    raw.as_strided(shape, strides)
                    if torch
                    else np.lib.stride_tricks.as_strided(np.asarray(raw), shape, strides)
                )
                sums.append(_mixed_sum(view[rows[0], rows[1], heads].reshape(-1), torch or np))
        words = torch.stack(sums).cpu().numpy() if torch else np.array(sums)
    return hashlib.blake2b(words.tobytes(), digest_size=8).digest()


def _mixed_sum(values: Any, library: Any) -> Any:
    where = {} if library is np else {"device": values.device}
    padded = library.zeros(-(-len(values) // 8) * 8, dtype=library.uint8, **where)
    padded[: len(values)] = values
    words = padded.view(library.int64)
    words += library.arange(len(words), dtype=library.int64, **where) * _SALT
    words ^= (words >> 32) & 0xFFFFFFFF
    words *= _MULTIPLIER
    words ^= (words >> 32) & 0xFFFFFFFF
    return words.sum()
