"""If a target names a byte twice or overlaps its source, the result is that of numpy's assignment."""

import numpy as np
import pytest
from harness.cluster import grant
from harness.memory import KIB, MIB, RandomBytes
from harness.routes import on_main_routes, on_routes

on_routes_within_a_process = on_routes(lambda route: not route.variant and route.transport != "nccl")


def padded_ids(count, slots):
    """Returns a block table in which a few ids repeat far apart, and padding points at block 0."""
    ids = np.random.default_rng(count).permutation(np.arange(1, slots))[:count]
    ids[count // 2 :: 7] = ids[: len(ids[count // 2 :: 7])]
    ids[1::5] = 0
    return ids


def scattered(values, ids, slots):
    expected = np.zeros((slots, len(values) // len(ids)), np.uint8)
    for block, row in zip(ids, values.reshape(len(ids), -1), strict=True):
        expected[block] = row
    return expected.reshape(-1)


@on_main_routes
@pytest.mark.parametrize("named_by", ["write", "ticket", "read"])
def test_the_last_value_wins_where_a_target_repeats_a_block(cluster, named_by):
    holder, owner = cluster.holder(), cluster.owner()
    for count, size in [(12, 512), (700, 4 * KIB), (5000, 256)]:
        slots, values = 2 * count, RandomBytes(count).take(count * size)
        ids = padded_ids(count, slots)
        counter = grant(holder, owner, 8)
        if named_by == "read":
            target, source = holder.buffer(slots * size), owner.buffer(len(values), values)
            remote = holder.open(owner.export(source.span, "r"))
            transfer = holder.read(remote, target.span.blocks(ids, size), signal=counter.remote)
        else:
            target, source = owner.buffer(slots * size), holder.buffer(len(values), values)
            if named_by == "ticket":
                remote = holder.open(owner.export(target.span.blocks(ids, size), "w"))
            else:
                remote = holder.open(owner.export(target.span, "w")).blocks(ids, size)
            transfer = holder.write(source.span, remote, signal=counter.remote)
        owner.wait_signal(counter.owned.span, 1, timeout=20)
        assert not target.differs_from(scattered(values, ids, slots))
        transfer.wait()


@on_main_routes
def test_the_last_value_wins_across_segments_and_tickets(cluster):
    holder, owner = cluster.holder(), cluster.owner()
    values = RandomBytes(1).take(7 * MIB)
    target, source = owner.buffer(4 * MIB), holder.buffer(len(values), values)
    whole, tail = (holder.open(owner.export(span)) for span in (target.span, target.span[MIB + 3 :]))
    holder.write(source.span, [whole, tail.segments([MIB - 3, 0], [2 * MIB, MIB])]).wait()

    expected = values[: 4 * MIB].copy()
    expected[2 * MIB :] = values[4 * MIB : 6 * MIB]
    expected[MIB + 3 : 2 * MIB + 3] = values[6 * MIB :]
    assert not target.differs_from(expected)


@on_routes_within_a_process
@pytest.mark.parametrize("action", ["write", "read"])
def test_a_source_that_overlaps_its_target_is_read_first(cluster, action):
    side = cluster.holder()
    for nbytes, shift in [(16 * KIB, 24), (4 * MIB, 4 * KIB), (4 * MIB, -4 * KIB)]:
        values = RandomBytes(1).take(nbytes)
        buffer = side.buffer(nbytes, values)
        remote = side.open(side.export(buffer.span))
        source, target = slice(0, nbytes - abs(shift)), slice(abs(shift), nbytes)
        if shift < 0:
            source, target = target, source
        if action == "write":
            side.write(buffer.span[source], remote[target]).wait()
        else:
            side.read(remote[source], buffer.span[target]).wait()
        expected = values.copy()
        expected[target] = values[source]
        assert not buffer.differs_from(expected)


@on_routes_within_a_process
def test_blocks_can_be_permuted_in_place_through_another_endpoint_of_the_process(cluster):
    first = cluster.holder()
    second = cluster.holder("second", process=first.process)
    count, size = 600, 4 * KIB
    values = RandomBytes(1).take(count * size)
    buffer = first.buffer(len(values), values)
    ids = padded_ids(count - 1, count)
    remote = first.open(second.export(buffer.tensor))
    first.read(remote[: len(ids) * size], buffer.span.blocks(ids, size)).wait()

    expected = values.reshape(count, size).copy()
    for block, row in zip(ids, values.reshape(count, size), strict=False):
        expected[block] = row
    assert not buffer.differs_from(expected.reshape(-1))
