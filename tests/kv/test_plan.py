"""The shape of the spans that a plan gives the engine. tests/kv/test_resharding.py checks their bytes."""

import itertools

import numpy as np
from crossdock import kv
from crossdock.kv._layout import TokenShare
from crossdock.kv._plan import make_plan


def layout_of(heads, **sharding):
    layers = [np.zeros((2, 10, 16, heads, 8), np.float16)]
    return kv.Cache(layers, "kv block token head dim", model="toy", **sharding)._layout


def test_whole_blocks_are_named_by_their_ids_so_that_the_engine_need_not_examine_each_run():
    source, target = layout_of(2, kv_heads=4, tp_rank=1, tp_size=2), layout_of(4)
    (pattern,) = make_plan(source, target).patterns(target, np.array([7, 3, 4]), range(48))[0]
    assert (list(pattern.ids), pattern.stride, pattern.offset) == ([7, 3, 4], 16 * 4 * 8 * 2, 2 * 8 * 2)


def test_two_shares_overlap_exactly_if_some_token_is_in_both():
    shares = [
        TokenShare(rank, size, run) for size in (1, 2, 3, 4) for rank in range(size) for run in (1, 2, 3, 4)
    ]
    tokens = np.arange(16 * 15)
    for one, other in itertools.product(shares, repeat=2):
        assert one.overlaps(other) == (one.holds(tokens) & other.holds(tokens)).any()


def test_ranks_that_hold_the_same_tokens_move_whole_blocks():
    layout = layout_of(2, cp_rank=1, cp_size=2)
    (pattern,) = make_plan(layout, layout).patterns(layout, np.array([7, 3, 4]), range(96))[0]
    assert list(pattern.ids) == [7, 3, 4]
