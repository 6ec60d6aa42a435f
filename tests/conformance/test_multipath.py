"""TCP spreads over every path, closes idle connections, and stays within the descriptor limit."""

import contextlib
import resource

import crossdock
import numpy as np
import pytest
from harness import in_helper
from harness.cluster import Cluster, grant
from harness.ecmp import PATHS
from harness.memory import KIB, MIB, RandomBytes, difference
from harness.routes import TCP, TCP_NAMESPACES, on_route
from harness.waiting import eventually

CONTROL = 1  # The connection that a peer always keeps.
MOST_AT_FIRST = 4  # The bulk connections to a peer before any trial.


@pytest.fixture
def on_rig(pool, rig):
    with contextlib.closing(Cluster(pool, TCP_NAMESPACES, rig.hosts)) as cluster:
        yield cluster


def connections(endpoint):
    return endpoint.stats()["connections"]


def test_a_transfer_spreads_over_every_path(rig, on_rig):
    pair = grant(on_rig.holder(), on_rig.owner(), 16 * MIB, local=RandomBytes(1))

    def uses_every_path(post):
        carried = rig.counter()
        post().wait()
        return min(carried()) > MIB and connections(pair.owner) >= CONTROL + len(PATHS)

    assert eventually(lambda: uses_every_path(pair.write))
    assert not pair.owned.differs_from(RandomBytes(1))
    pair.owned.fill(RandomBytes(2))
    assert eventually(lambda: uses_every_path(pair.read))
    assert not pair.local.differs_from(RandomBytes(2))
    assert pair.holder.stats()["failovers"] == 0


@pytest.mark.parametrize("cap", [1, 5])
def test_tcp_streams_caps_a_peers_connections(on_rig, cap):
    holder = on_rig.holder(environment={"CROSSDOCK_TCP_STREAMS": str(cap)})
    pair = grant(holder, on_rig.owner(), 4 * MIB)
    traffic, seen = pair.keep_writing(), set()

    def has_run_at_the_cap():
        seen.add(connections(holder) - CONTROL)
        return cap in seen and traffic.succeeded > 8

    assert eventually(has_run_at_the_cap)
    assert traffic.stop() is None
    assert max(seen) == cap


def test_a_cut_connection_among_many_loses_no_byte(on_rig):
    pair = grant(on_rig.holder(), on_rig.owner(), 32 * MIB)

    def cut_during_a_write(seed):
        pair.local.fill(RandomBytes(seed))
        transfer = pair.write()
        assert eventually(lambda: transfer.done() or connections(pair.owner) > CONTROL + MOST_AT_FIRST)
        pair.owner.run(in_helper.cut_connections, busiest_only=True)
        transfer.wait()
        assert not pair.owned.differs_from(RandomBytes(seed))
        return pair.holder.stats()["failovers"] > 0

    assert any(cut_during_a_write(seed) for seed in range(10))


@on_route(TCP)
@pytest.mark.parametrize("closer", ["holder", "owner"])
def test_either_end_closes_idle_connections_while_the_other_is_frozen(cluster, closer):
    timeouts = {"holder": {}, "owner": {}, closer: {"timeout": cluster.short_timeout}}
    holder, owner = cluster.holder(**timeouts["holder"]), cluster.owner(**timeouts["owner"])
    closing, frozen = (holder, owner) if closer == "holder" else (owner, holder)
    pair = grant(holder, owner, 8 * MIB)
    holder.write(pair.local.span[:8], pair.remote[:8]).wait()
    pair.write().wait()
    assert connections(closing) >= CONTROL + 2
    with frozen.process.frozen():
        assert eventually(lambda: connections(closing) == CONTROL)
    assert eventually(lambda: connections(frozen) == CONTROL)

    pair.local.fill(RandomBytes(1))
    pair.write().wait()
    assert not pair.owned.differs_from(RandomBytes(1))
    assert holder.stats()["failovers"] == 0


class Side:
    """The endpoints of one process. Each has one block for each of its peers."""

    BLOCK = 2 * MIB + KIB  # A transfer of more than one slice asks for several connections.

    def __init__(self, options, endpoints, peers_each):
        self.blocks = np.zeros((endpoints * peers_each, self.BLOCK), np.uint8)
        self.endpoints = [crossdock.Endpoint(**options) for _ in range(endpoints)]
        self.users = [endpoint for endpoint in self.endpoints for _ in range(peers_each)]
        self.regions = [user.register(block) for user, block in zip(self.users, self.blocks, strict=True)]

    def tickets(self):
        return [user.export(region) for user, region in zip(self.users, self.regions, strict=True)]

    def open(self, tickets):
        self.remotes = [user.open(ticket) for user, ticket in zip(self.users, tickets, strict=True)]

    def write(self, byte, nbytes, at_once):
        self.blocks[:] = byte
        transfers = []
        for user, region, remote in zip(self.users, self.regions, self.remotes, strict=True):
            transfers.append(user.write(region[:nbytes], remote[:nbytes]))
            if not at_once:
                transfers[-1].wait()
        in_helper.wait_for_all(transfers)

    def differs_from(self, byte, nbytes):
        return difference(self.blocks[:, :nbytes].ravel(), byte)

    def total(self, name):
        return sum(endpoint.stats()[name] for endpoint in self.endpoints)

    def close(self):
        for endpoint in self.endpoints:
            endpoint.close()


@on_route(TCP)
@pytest.mark.parametrize("role", ["holder", "owner"])
def test_every_peer_is_served_under_a_low_descriptor_limit(cluster, role):
    # Each peer asks for a control connection, one for small transfers, and at least two for bulk data.
    peers, limit = 32, 128
    with contextlib.ExitStack() as stack:
        one = stack.enter_context(
            contextlib.closing(cluster.process().run(Side, cluster.options(), 1, peers))
        )
        many = stack.enter_context(
            contextlib.closing(cluster.process().run(Side, cluster.options(), peers, 1))
        )
        before = resource.prlimit(one.process.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(one.process.pid, resource.RLIMIT_NOFILE, (limit, before[1]))
        stack.callback(resource.prlimit, one.process.pid, resource.RLIMIT_NOFILE, before)
        holders, owners = (one, many) if role == "holder" else (many, one)
        holders.open(owners.tickets())

        rounds = [(Side.BLOCK, False), (KIB, False), (Side.BLOCK, True), (KIB, True), (Side.BLOCK, True)]
        for byte, (nbytes, at_once) in enumerate(rounds, 1):
            holders.write(byte, nbytes, at_once)
            assert not owners.differs_from(byte, nbytes)
            assert eventually(lambda: one.total("connections") <= peers * CONTROL + limit // 2)
            assert eventually(lambda: one.process.resources()["descriptors"] < limit * 7 // 8)
            # A burst may exhaust the descriptors for a moment, but making room in turn breaks no connection.
            assert at_once or holders.total("failovers") == 0
