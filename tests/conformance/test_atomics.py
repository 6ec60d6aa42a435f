"""Promise 6: atomics and signals are atomic across transports, and are applied exactly once."""

import crossdock
import pytest
from harness import in_helper
from harness.cluster import grant
from harness.memory import KIB
from harness.routes import TCP, on_every_route, on_main_routes, on_route

UINT64_MAX = 2**64 - 1


@on_every_route
def test_atomics_return_the_old_word_and_wrap(cluster):
    pair = grant(cluster.holder(), cluster.owner(), 24)
    holder, word = pair.holder, pair.remote[8:16]
    pair.owned.set_word(UINT64_MAX - 1, 1)
    assert holder.fetch_add(word, 1).wait() == UINT64_MAX - 1
    assert holder.fetch_add(word, 3).wait() == UINT64_MAX
    assert holder.fetch_add(word, -1).wait() == 2
    assert holder.compare_swap(word, 5, 9).wait() == 1
    assert holder.compare_swap(word, 1, UINT64_MAX).wait() == 1
    assert [pair.owned.word(index) for index in range(3)] == [0, UINT64_MAX, 0]


@on_main_routes
def test_atomics_are_atomic_across_transports(cluster):
    # Without a fabric, an endpoint has libfabric only if it names it.
    named = ["shm", "libfabric", "tcp"] if cluster.route.transport == "libfabric" else None
    owner = cluster.owner(transports=named)
    counter = owner.buffer(8)
    ticket = owner.export(counter.span)
    adders = [cluster.holder(), cluster.holder("far", transports=["tcp"]), owner]
    adders[0].buffer(8)  # A holder maps a GPU word only once it has GPU memory of its own.
    runs = [side.start(in_helper.add_ones, side, side.open(ticket), 500) for side in adders]
    assert sorted(old for run in runs for old in run.result()) == list(range(1500))
    assert counter.word() == 1500


@on_route(TCP)
def test_atomics_signals_and_notifications_apply_once_however_often_they_are_resent(cluster):
    pair = grant(cluster.holder(), cluster.owner(), 8 + KIB)
    pair.holder.fetch_add(pair.remote[:8], 0).wait()
    run = pair.holder.start(add_signal_and_notify, pair.holder, pair.local.span[8:], pair.remote, 3000)
    cuts = 0
    while not run.done():
        cuts += (pair.owner if cuts % 2 else pair.holder).run(in_helper.cut_connections) > 0
        pair.owner.notifications(0.01, b"never")
    run.result()
    assert cuts > 1
    assert pair.owned.word() == 6000
    assert pair.owner.collect(3000) == [b"%d" % n for n in range(3000)]


def add_signal_and_notify(endpoint, local, remote, count):
    for first in range(0, count, 20):
        burst = []
        for n in range(first, first + 20):
            burst.append(endpoint.fetch_add(remote[:8], 1))
            burst.append(endpoint.write(local, remote[8:], signal=remote[:8]))
            burst.append(endpoint.notify(remote.peer, b"%d" % n))
        in_helper.wait_for_all(burst)


@on_every_route
def test_signals_count_transfers(cluster):
    pair = grant(cluster.holder(), cluster.owner(), 8 + KIB)
    with pytest.raises(crossdock.Timeout, match="still 0, not 1"):
        pair.owner.wait_signal(pair.owned.span[:8], 1, timeout=0.01)
    waiter = pair.owner.start(pair.owner.wait_signal, pair.owned.span[:8], 10)
    for _ in range(5):
        pair.holder.write(pair.local.span[8:], pair.remote[8:], signal=pair.remote[:8])
        pair.holder.read(pair.remote[8:8], [], signal=pair.remote[:8])
    assert waiter.result() == 10


@on_main_routes
def test_a_misaligned_word_is_refused(cluster):
    holder, owner = cluster.holder(), cluster.owner()
    owned = owner.buffer(64)
    shifted = holder.open(owner.export(owned.span[4:]))
    with pytest.raises(ValueError, match="aligned"):
        holder.fetch_add(shifted[:8], 1)
    # Only the owner knows where a scattered ticket's bytes lie.
    scattered = holder.open(owner.export(owned.span.segments([4, 32, 48], [8, 4, 4])))
    for word in (scattered[:8], scattered[8:16]):
        with pytest.raises(crossdock.Error, match="aligned"):
            holder.fetch_add(word, 1).wait()
    assert not owned.differs_from(0)
    assert holder.fetch_add(shifted[4:12], 1).wait() == 0
    assert owned.word(1) == 1
