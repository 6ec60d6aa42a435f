"""Promise 5: transfers make progress with no call from the owner or the holder."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import in_helper
from harness.cluster import grant
from harness.memory import KIB, MIB, RandomBytes
from harness.routes import (
    MAPPED,
    RDMA,
    TCP_NAMESPACES,
    on_every_route,
    on_main_host_routes,
    on_main_routes,
    on_route,
    on_routes,
)
from harness.waiting import eventually, pause_briefly


@on_every_route
def test_memory_is_served_while_the_owner_holds_the_gil(cluster):
    holder, owner = cluster.holder(), cluster.owner()
    local, owned = holder.buffer(4 * MIB, RandomBytes(1)), owner.buffer(4 * MIB + 8)
    ticket = owner.export(owned.span)
    with owner.process.gil_held():
        remote = holder.open(ticket)
        holder.write(local.span, remote[8:], signal=remote[:8], notify=b"done").wait()
        assert holder.fetch_add(remote[:8], 1).wait() == 1
    assert not owned.differs_from(RandomBytes(1), 8)


@on_main_routes
def test_a_posted_transfer_advances_while_the_holder_holds_the_gil(cluster):
    pair = grant(cluster.holder(), cluster.owner(), 16 * MIB, local=RandomBytes(1), freeze_owner=True)
    pair.write(notify=b"done")
    with pair.holder.process.gil_held():
        pair.owner.process.thaw()
        assert pair.owner.collect(1) == [b"done"]
    assert not pair.owned.differs_from(RandomBytes(1))


@on_routes(lambda route: route.one_sided)
def test_one_sided_routes_need_nothing_of_the_owner(cluster):
    pair = grant(cluster.holder(), cluster.owner(), 4 * MIB)
    pair.write().wait()
    pair.local.fill(RandomBytes(1))
    with pair.owner.process.frozen():
        pair.write().wait()
    assert not pair.owned.differs_from(RandomBytes(1))


def work_in_threads(endpoint, local, ticket, threads):
    def work(index):
        part = slice(index * 256 * KIB, (index + 1) * 256 * KIB)
        for _ in range(25):
            with endpoint.open(ticket) as remote:
                endpoint.write(local[part][:64], remote[part][:64]).wait()
                endpoint.write(local[part], remote[part]).wait()
                endpoint.revoke(endpoint.export(local[part]))

    with ThreadPoolExecutor(threads) as executor:
        list(executor.map(work, range(threads)))


@on_main_routes
def test_threads_may_share_an_endpoint(cluster):
    pair = grant(cluster.holder(), cluster.owner(), 6 * 256 * KIB, local=RandomBytes(1))
    pair.holder.run(work_in_threads, pair.holder, pair.local.span, pair.ticket, 6)
    assert not pair.owned.differs_from(RandomBytes(1))


@on_main_routes
def test_an_idle_endpoint_sleeps(cluster):
    pair = grant(cluster.holder(), cluster.owner(), 4 * MIB)
    pair.write(notify=b"").wait()
    pair.holder.read(pair.remote[:8], pair.local.span[:8]).wait()

    def asleep():
        before = [side.process.engine_wakeups() for side in (pair.holder, pair.owner)]
        pause_briefly()
        pause_briefly()
        return before == [side.process.engine_wakeups() for side in (pair.holder, pair.owner)]

    assert eventually(asleep)


@on_route(TCP_NAMESPACES)
def test_small_messages_do_not_queue_behind_bulk_data(cluster):
    # With several bulk connections, the second write could avoid the one that the relay holds.
    holder = cluster.holder(environment={"CROSSDOCK_TCP_STREAMS": "1"})
    owner, relay = cluster.relayed_owner(holder)
    pair = grant(holder, owner, 8 * MIB)
    pair.write().wait()
    relay.hold("listener", busiest_only=True)

    bulk = pair.write()
    holder.write(pair.local.span[:KIB], pair.remote[:KIB], notify=b"small").wait()
    holder.fetch_add(pair.remote[:8], 0).wait()
    assert not bulk.done()
    relay.release("listener")
    bulk.wait()


def post_short_behind_long(endpoint, action, local, remote, nbytes):
    """Each transfer sends a notification as it ends, so the owner sees the order in which they ended."""

    def post(size, name):
        sides = (local[:size], remote[:size]) if action == "write" else (remote[:size], local[:size])
        return getattr(endpoint, action)(*sides, notify=name)

    long = [post(local.nbytes, b"%d" % index) for index in range(40)]
    return long, post(nbytes, b"short")


def cancel_after(short, long):
    short.wait()
    for transfer in reversed(long):
        transfer.cancel()


# Soft-RoCE would take minutes for this, so tests/engine covers RDMA.
@on_routes(lambda route: not route.variant and route is not RDMA)
@pytest.mark.parametrize("action", ["write", "read"])
def test_a_short_transfer_overtakes_gigabytes_of_long_ones(cluster, route, action):
    pair = grant(cluster.holder(), cluster.owner(), 64 * MIB, freeze_owner=True)
    holder = pair.holder
    long, short = holder.run(post_short_behind_long, holder, action, pair.local.span, pair.remote, 128 * KIB)
    pair.owner.process.thaw()
    holder.run(cancel_after, short, long)
    ended = pair.owner.collect(1)
    # On a GPU, the first few long transfers finish while the others are still being queued.
    assert ended.index(b"short") < (16 if route.path == "kernel" else 4)


@on_main_host_routes
def test_the_engines_own_memory_does_not_grow_with_the_transfer(cluster):
    pair = grant(cluster.holder(), cluster.owner(), 256 * MIB, local=1, owned=2)
    processes = (pair.holder.process, pair.owner.process)
    before = [process.reset_peak_bytes() for process in processes]
    pair.holder.run(in_helper.wait_for_all, [pair.write(), pair.read()])
    # The owner's pages count as resident in a holder that maps them.
    mapped = 256 * MIB if cluster.route is MAPPED else 0
    assert processes[0].peak_bytes() - before[0] - mapped < 32 * MIB
    assert processes[1].peak_bytes() - before[1] < 32 * MIB
