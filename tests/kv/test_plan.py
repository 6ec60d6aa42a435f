"""The shape of the spans that a plan gives the engine. tests/kv/test_resharding.py checks their bytes."""

import numpy as np
from crossdock import kv
from crossdock.kv._plan import make_plan


def layout_of(heads, **sharding):
    layers = [np.zeros((2, 10, 16, heads, 8), np.float16)]
    return kv.Cache(layers, "kv block token head dim", model="toy", **sharding)._layout


def test_whole_blocks_are_named_by_their_ids_so_that_the_engine_need_not_examine_each_run():
    source, target = layout_of(2, kv_heads=4, tp_rank=1, tp_size=2), layout_of(4)
    (pattern,) = make_plan(source, target).patterns(target, np.array([7, 3, 4]), range(48))
    assert (list(pattern.ids), pattern.stride, pattern.offset) == ([7, 3, 4], 16 * 4 * 8 * 2, 2 * 8 * 2)
