"""Promise 4: no call hangs when a peer dies, freezes, restarts or forks, or when the network fails."""

import contextlib
import os
import sys
import time

import crossdock
import pytest
from harness import in_helper
from harness.cluster import connect_peers, grant, succeeds
from harness.in_helper import run_short_lived_peers, time_out_a_write
from harness.memory import KIB, MIB, RandomBytes, bare_tensor
from harness.routes import (
    LIBFABRIC,
    RDMA,
    TCP,
    TCP_NAMESPACES,
    UCX,
    on_main_host_routes,
    on_main_routes,
    on_route,
    on_routes,
)
from harness.waiting import eventually


@on_main_routes
def test_a_dead_peer_fails_its_transfers_and_no_others(cluster):
    holder = cluster.holder()
    failing, other = grant(holder, cluster.owner(), 4 * MIB), grant(holder, cluster.owner("other"), MIB)
    traffic, bystander = failing.keep_writing(), other.keep_reading()
    failing.owner.process.kill()

    error = traffic.outcome()
    assert isinstance(error, crossdock.PeerLost)
    assert "decode" in str(error)
    for post in (failing.read, failing.write, lambda: holder.notify(failing.remote.peer, b"")):
        with pytest.raises(crossdock.PeerLost):
            post().wait()
    assert bystander.stop() is None


@on_main_routes
def test_a_frozen_peer_times_out_delays_no_other_and_works_once_thawed(cluster):
    holder = cluster.holder(timeout=cluster.short_timeout)
    other = grant(holder, cluster.owner("other"), 4 * MIB, local=RandomBytes(1))
    other.write().wait()
    slow = grant(holder, cluster.owner(), 4 * MIB, local=RandomBytes(2), freeze_owner=True)
    stuck = [slow.write(), holder.fetch_add(slow.remote[:8], 1), holder.notify(slow.remote.peer, b"late")]

    other.write().wait()
    assert not any(transfer.done() for transfer in stuck)
    for transfer in stuck:
        with pytest.raises(crossdock.Timeout, match=r"decode.*no progress"):
            transfer.wait()

    slow.owner.process.thaw()
    slow.write().wait()
    assert not slow.owned.differs_from(RandomBytes(2))
    assert slow.owner.notifications() == []


@on_route(TCP)
def test_posting_more_to_a_frozen_peer_does_not_delay_the_timeout(cluster):
    holder = cluster.holder(timeout=cluster.short_timeout, environment={"CROSSDOCK_QUEUE_DEPTH": "64"})
    pair = grant(holder, cluster.owner(), 8)
    pair.write().wait()
    with pair.owner.process.frozen():
        posted = [pair.write()]
        while not posted[0].done() and len(posted) < 60:
            time.sleep(cluster.short_timeout / 4)
            posted.append(pair.write())
        assert isinstance(posted[0].error, crossdock.Timeout)


@on_route(TCP_NAMESPACES)
def test_a_write_on_a_dead_data_connection_ends_though_the_control_connection_works(cluster):
    holder = cluster.holder(timeout=cluster.short_timeout)
    owner, relay = cluster.relayed_owner(holder)
    pair = grant(holder, owner, MIB)
    pair.write().wait()
    relay.hold("listener", busiest_only=True)
    with pytest.raises(crossdock.Timeout):
        holder.run(time_out_a_write, holder, pair.local.span, pair.remote)
    behind = pair.write()
    assert eventually(lambda: succeeds(holder.notify(pair.remote.peer, b"alive")) and behind.done())
    pair.write().wait()


@on_main_host_routes
def test_the_time_that_a_holder_was_frozen_does_not_count_against_its_peer(cluster):
    pair = grant(cluster.holder(timeout=cluster.short_timeout), cluster.owner(), 8 * MIB)
    traffic = pair.keep_writing()
    with pair.holder.process.frozen():
        time.sleep(1.3 * cluster.short_timeout)
    assert traffic.stop() is None


@on_main_routes
def test_a_ticket_from_before_a_restart_is_refused(cluster):
    holder, first = cluster.holder(), cluster.owner()
    old = grant(holder, first, MIB, local=1)
    old.write().wait()
    address = first.address
    first.process.kill()

    new = grant(holder, cluster.owner(listen=address), MIB, local=RandomBytes(1))
    assert new.owner.address == address
    for remote in (old.remote, holder.open(old.ticket)):
        with pytest.raises(crossdock.AccessDenied, match="restart"):
            holder.write(old.local.span, remote).wait()
    assert not new.owned.differs_from(0)
    new.write().wait()
    assert not new.owned.differs_from(RandomBytes(1))


def exec_sleeper():
    os.execv(sys.executable, [sys.executable, "-c", "import time; time.sleep(60)"])


@on_main_host_routes
def test_an_owner_that_has_called_exec_is_dead(cluster):
    pair = grant(cluster.holder(), cluster.owner(), MIB)
    traffic = pair.keep_writing()
    pair.owner.process.send(exec_sleeper)
    assert isinstance(traffic.outcome(), crossdock.PeerLost)


@on_main_routes
def test_a_closed_peer_is_lost(cluster):
    pair = grant(cluster.holder(), cluster.owner(), MIB)
    pair.write().wait()
    pair.owner.close()
    with pytest.raises(crossdock.PeerLost):
        pair.write().wait()


@on_main_host_routes
def test_both_sides_may_connect_at_once(cluster):
    left, right = cluster.holder(), cluster.owner()
    buffers = [
        side.buffer(2 * MIB, RandomBytes(n), cluster.route.remote) for n, side in enumerate((left, right))
    ]
    tickets = [side.export(buffer.span[MIB:]) for side, buffer in zip((left, right), buffers, strict=True)]
    with right.process.frozen():
        first = left.write(buffers[0].span[:MIB], left.open(tickets[1]), notify=b"from left")
        left.process.freeze()
    second = right.write(buffers[1].span[:MIB], right.open(tickets[0]), notify=b"from right")
    left.process.thaw()

    first.wait()
    second.wait()
    assert (left.collect(1), right.collect(1)) == ([b"from right"], [b"from left"])
    assert not buffers[0].differs_from(RandomBytes(1), MIB)
    assert not buffers[1].differs_from(RandomBytes(0), MIB)


@on_route(TCP)
@pytest.mark.parametrize("side", ["holder", "owner"])
def test_transfers_survive_broken_connections(cluster, side):
    pair = grant(cluster.holder(), cluster.owner(), 8 * MIB, local=RandomBytes(1))
    traffic = pair.keep_writing()
    for _ in range(3):
        before = traffic.succeeded
        assert getattr(pair, side).run(in_helper.cut_connections) > 0
        assert eventually(lambda before=before: traffic.succeeded > before + 4)
    assert traffic.stop() is None
    assert not pair.owned.differs_from(RandomBytes(1))
    assert pair.holder.stats()["reconnects"] > 0


@on_route(TCP_NAMESPACES)
@pytest.mark.parametrize("end", ["dialler", "listener"])
def test_transfers_work_again_after_one_side_alone_loses_its_connections(cluster, end):
    holder = cluster.holder(timeout=cluster.short_timeout)
    owner, relay = cluster.relayed_owner(holder)
    pair = grant(holder, owner, MIB)
    pair.write().wait()
    relay.reset(end)
    pair.local.fill(RandomBytes(1))
    assert eventually(lambda: succeeds(pair.write(notify=b"again")))
    assert not pair.owned.differs_from(RandomBytes(1))
    assert owner.collect(1) == [b"again"]


@on_route(TCP_NAMESPACES)
def test_a_link_cut_for_a_second_fails_nothing(cluster):
    pair = grant(cluster.holder(), cluster.owner(), 4 * MIB, local=RandomBytes(1))
    traffic = pair.keep_writing()
    cluster.hosts[1].set_link("down")
    try:
        time.sleep(1)
    finally:
        cluster.hosts[1].set_link("up")
    assert traffic.stop() is None
    assert not pair.owned.differs_from(RandomBytes(1))


@on_route(TCP_NAMESPACES)
def test_transfers_go_on_after_a_cut_that_ends_while_tcp_is_backing_off(cluster):
    pair = grant(cluster.holder(timeout=6), cluster.owner(), 4 * MIB)
    pair.write().wait()
    pair.local.fill(RandomBytes(1))
    with cluster.hosts[1].unreachable():
        waiting = [pair.write(), pair.holder.notify(pair.remote.peer, b"once")]
        time.sleep(3.7)  # TCP retransmits after about 3.3 s, and not again until 6.6 s.
    pair.holder.run(in_helper.wait_for_all, waiting)
    assert not pair.owned.differs_from(RandomBytes(1))
    assert pair.owner.collect(1) == [b"once"]


@on_route(TCP_NAMESPACES)
@pytest.mark.parametrize("end", ["dialler", "listener"])
def test_silent_connections_are_replaced_before_their_transfers_time_out(cluster, end):
    holder = cluster.holder(timeout=2)
    owner, relay = cluster.relayed_owner(holder)
    pair, counter = grant(holder, owner, 4 * MIB), grant(holder, owner, 8)
    holder.run(in_helper.wait_for_all, [pair.write(), counter.write()])

    pair.local.fill(RandomBytes(1))
    relay.hold(end)
    pair.write().wait()
    assert not pair.owned.differs_from(RandomBytes(1))
    relay.hold(end)
    assert holder.fetch_add(counter.remote, 1).wait() == 0
    relay.hold(end)
    counter.read(notify=b"once").wait()
    relay.release(end)
    assert (counter.local.word(), counter.owned.word(), owner.collect(1)) == (1, 1, [b"once"])


@on_route(TCP)
def test_a_peer_that_is_frozen_for_a_while_keeps_its_connection(cluster):
    pair = grant(cluster.holder(timeout=3), cluster.owner(), 4 * MIB)
    pair.write().wait()
    with pair.owner.process.frozen():
        waiting = [pair.write(), pair.holder.notify(pair.remote.peer, b"")]
        time.sleep(1.5)
    pair.holder.run(in_helper.wait_for_all, waiting)
    assert pair.holder.stats()["reconnects"] == 0


@on_route(TCP_NAMESPACES)
@pytest.mark.parametrize("kind", ["write", "read", "notification"])
def test_a_slow_link_causes_no_timeout(cluster, kind):
    holder = cluster.holder(timeout=cluster.short_timeout)
    owner, relay = cluster.relayed_owner(holder)
    pair = grant(holder, owner, MIB)
    pair.write().wait()
    pair.local.fill(RandomBytes(1))
    relay.slow_down("dialler" if kind == "read" else "listener", cluster.short_timeout / 10)
    if kind == "notification":
        holder.notify(pair.remote.peer, bytes(MIB)).wait()
        assert owner.collect(1) == [bytes(MIB)]
    else:
        getattr(pair, kind)().wait()
        assert not pair.owned.differs_from(pair.local.read())


@on_route(UCX)
def test_a_slow_fabric_that_delivers_only_whole_messages_causes_no_timeout(cluster):
    pair = grant(cluster.holder(timeout=2), cluster.owner(), 3 * MIB, local=RandomBytes(1))
    pair.holder.write(pair.local.span[:8], pair.remote[:8]).wait()
    with cluster.hosts[0].throttled("lo", "8mbit"):
        pair.write().wait()
    assert not pair.owned.differs_from(RandomBytes(1))


def use_endpoint_in_forked_child(endpoint, region, ticket, transport):
    """Returns 0 if the child was refused the parent's endpoint, and could make one of its own."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    status = 1
    try:
        with pytest.raises(crossdock.Error, match="forked child"):
            endpoint.export(region)
        region.close()
        endpoint.close()
        with crossdock.Endpoint("child", listen="127.0.0.1") as own:
            if transport in ("libfabric", "ucx"):
                # These libraries have threads and locks for the whole process, which a fork does not copy.
                assert transport not in own.transports
            else:
                own.read(own.open(ticket)[:8], bytearray(8)).wait()
        status = 0
    finally:
        sys.exit(status)


@on_main_host_routes
def test_a_forked_child_that_exits_leaves_its_parent_unharmed(cluster):
    pair = grant(cluster.holder(), cluster.owner(), MIB, local=RandomBytes(1))
    traffic = pair.keep_writing()
    for side, buffer in ((pair.owner, pair.owned), (pair.holder, pair.local)):
        arguments = side, buffer.region, pair.ticket, cluster.route.transport
        assert side.run(use_endpoint_in_forked_child, *arguments) == 0
    assert traffic.stop() is None
    assert not pair.owned.differs_from(RandomBytes(1))


def fork_child_that_outlives_parent(pipe):
    if os.fork() == 0:
        os.read(os.open(pipe, os.O_RDONLY), 1)
        os._exit(0)


@on_main_host_routes
def test_a_forked_child_does_not_keep_a_dead_parent_alive(cluster, tmp_path):
    pair = grant(cluster.holder(), cluster.owner(), MIB)
    traffic = pair.keep_writing()
    os.mkfifo(tmp_path / "pipe")
    pair.owner.run(fork_child_that_outlives_parent, str(tmp_path / "pipe"))
    with open(tmp_path / "pipe", "wb"):
        pair.owner.process.kill()
        assert isinstance(traffic.outcome(), crossdock.PeerLost)


@on_main_routes
@pytest.mark.parametrize("side", ["holder", "owner"])
def test_a_process_may_exit_with_transfers_in_flight_and_nothing_closed(cluster, side):
    pair = grant(cluster.holder(), cluster.owner(), 8 * MIB)
    pair.keep_writing()
    exiting = getattr(pair, side)
    exiting.start(exiting.notifications, None)
    exiting.process.send(sys.exit, 3)
    assert exiting.process.exit_status() == 3


def assert_no_leak(processes, step):
    """Calls `step(50)` to warm the pools up. Then `step(None)`, the full run, must leave almost nothing."""
    step(50)
    slack = {"descriptors": 2, "threads": 0, "mappings": 20, "bytes": 8 * MIB}
    before = {process: process.resources() for process in processes}
    step(None)

    def growth():
        return [
            (kind, before[process][kind], used)
            for process in processes
            for kind, used in process.resources().items()
            if used > before[process][kind] + slack[kind]
        ]

    assert eventually(lambda: not growth()), growth()


@on_routes(lambda route: route.name in ("shm-mapped", "shm-ring", "tcp-ipv4"))
@pytest.mark.slow
def test_a_thousand_peers_that_connect_and_die_leak_nothing(cluster):
    owner, parent = cluster.owner(), cluster.holder()
    ticket = owner.export(owner.buffer(KIB).span)
    assert_no_leak(
        [owner.process],
        lambda count: parent.run(run_short_lived_peers, ticket, cluster.options(), count or 1000),
    )
    assert eventually(lambda: owner.stats()["connections"] == 0)


def export_buffers(endpoint, peer, memory, count):
    """Host buffers go ten at a time, because on a busy machine each round trip takes milliseconds."""
    batch = 1 if memory.needs_gpu else 10
    for first in range(0, count, batch):
        with contextlib.ExitStack() as regions:
            for n in range(first, first + batch):
                nbytes = 4 * KIB * (1 + n % 7)
                device = memory.allocated_on
                region = regions.enter_context(
                    endpoint.allocate(nbytes, device)
                    if device
                    else endpoint.register(bare_tensor(memory, nbytes))
                )
                endpoint.notify(peer, endpoint.export(region))
            assert in_helper.collect(endpoint, batch) == [b"written"] * batch


def write_to_buffers(endpoint, local, count):
    while count > 0:
        tickets = in_helper.collect(endpoint, 1)
        assert tickets
        remotes = (endpoint.open(ticket)[: local.nbytes] for ticket in tickets)
        in_helper.wait_for_all([endpoint.write(local, remote, notify=b"written") for remote in remotes])
        count -= len(tickets)


# The buffers are too small to be compressed.
@on_routes(lambda route: not route.variant and "CROSSDOCK_COMPRESS" not in route.environment)
def test_ten_thousand_buffers_that_are_exported_and_freed_leak_nothing(cluster, route):
    holder, owner = cluster.holder(), cluster.owner()
    peer, local = connect_peers(owner, holder), holder.buffer(KIB)

    def step(count):
        # A buffer costs milliseconds on a GPU and in the virtual machine, so those routes use fewer.
        # On libfabric it costs a further round trip, through a shim that holds each message back.
        count = count or (300 if route.gpu or route is RDMA else 2000 if route is LIBFABRIC else 10_000)
        writer = holder.start(write_to_buffers, holder, local.span, count)
        owner.run(export_buffers, owner, peer, route.remote, count)
        writer.result()

    assert_no_leak([holder.process, owner.process], step)
    assert owner.stats()["registration_cache"]["entries"] == owner.stats()["tickets"] == 0
