"""A thousand idle peers cost no threads and little memory. benchmarks/scale.py measures their speed."""

import os

import crossdock
import pytest
from harness.cluster import grant
from harness.in_helper import raise_descriptor_limit
from harness.memory import KIB, MIB, Memory, RandomBytes
from harness.process import Process, ProcessSpec
from harness.routes import TCP, on_routes
from harness.waiting import eventually

PEERS = 1000
PEER_PROCESSES = 4  # An endpoint takes about twenty descriptors, so the peers are spread over processes.
BULK_PEERS = 40
MOST_IDLE_BYTES = 256 * KIB
SMALL, LARGEST_SMALL, BULK = KIB, 64 * KIB, 5 * MIB
BLOCK = 16 * KIB


class EndpointGroup:
    """The endpoints of one process. Each exports one small block many times, so data takes no memory."""

    def __init__(self, count, memory, environment, options):
        os.environ.update(environment)
        self.endpoints = [crossdock.Endpoint(**options) for _ in range(count)]
        regions = [
            endpoint.allocate(BLOCK) if memory is Memory.SHARED else endpoint.register(bytearray(BLOCK))
            for endpoint in self.endpoints
        ]
        self.spans = [region.blocks([0] * (BULK // BLOCK), BLOCK) for region in regions]
        self.opened = []

    def tickets(self):
        return [endpoint.export(span) for endpoint, span in zip(self.endpoints, self.spans, strict=True)]

    def open(self, tickets):
        self.opened = [
            (endpoint, span, endpoint.open(ticket))
            for endpoint, span in zip(self.endpoints, self.spans, strict=True)
            for ticket in tickets
        ]

    def move(self, nbytes, count=None):
        """Writes and reads through the first `count` tickets. Returns the paths that the transfers took."""
        paths = set()
        for endpoint, local, remote in self.opened[:count]:
            transfers = [endpoint.write(local[:nbytes], remote[:nbytes])]
            transfers.append(endpoint.read(remote[:nbytes], local[:nbytes]))
            for transfer in transfers:
                transfer.wait()
                paths.add(transfer.path)
        return sorted(paths)

    def peers(self):
        return sum(endpoint.stats()["peers"] for endpoint in self.endpoints)


@pytest.fixture
def fresh_processes():
    """A reused helper holds memory that earlier tests freed, which would hide this test's growth."""
    processes = [Process(ProcessSpec()) for _ in range(2 + PEER_PROCESSES)]
    yield iter(processes)
    for process in processes:
        process.kill()


@on_routes(lambda route: route is TCP or route.name.startswith("shm-"))
@pytest.mark.slow
def test_a_thousand_idle_peers_take_no_threads_and_little_memory(cluster, route, fresh_processes):
    def endpoint_group(count, settings):
        process = next(fresh_processes)
        if process.run(raise_descriptor_limit) < 10 * PEERS:
            pytest.skip(f"the hard limit on descriptors is below {10 * PEERS}")
        return process.run(
            EndpointGroup, count, route.remote, route.environment | settings, cluster.options()
        )

    settings = {"CROSSDOCK_TCP_STREAMS": "4"}
    owner, holder = endpoint_group(1, settings), endpoint_group(1, settings)
    peer_groups = [
        endpoint_group(PEERS // PEER_PROCESSES, settings | {"CROSSDOCK_THREADS": "1"})
        for _ in range(PEER_PROCESSES)
    ]

    def usage():
        return {"owner": owner.process.resources(), "holder": holder.process.resources()}

    def assert_cheap(before, peers):
        def each():
            return {role: (now["bytes"] - before[role]["bytes"]) // peers for role, now in usage().items()}

        assert eventually(lambda: max(each().values()) < MOST_IDLE_BYTES / 2), each()
        assert all(now["threads"] == before[role]["threads"] for role, now in usage().items())

    # Small and bulk data each get half of the allowance. Only a few peers move bulk data, and an average
    # over all peers would hide their cost.
    alone = usage()
    holder.open([ticket for peer_group in peer_groups for ticket in peer_group.tickets()])
    for peer_group in peer_groups:
        peer_group.open(owner.tickets())
    for holders in (holder, *peer_groups):
        assert holders.move(SMALL) == [route.path]
    assert owner.peers() == holder.peers() == PEERS
    assert_cheap(alone, PEERS)

    after_small = usage()
    for holders in (holder, peer_groups[0]):
        for nbytes in (LARGEST_SMALL, BULK):
            assert holders.move(nbytes, BULK_PEERS) == [route.path]
    assert_cheap(after_small, BULK_PEERS)


@on_routes(lambda route: route.name == "shm-ring")
def test_a_ring_that_has_released_its_memory_carries_data_again(cluster):
    pair = grant(cluster.holder(), cluster.owner(), BULK + 1)
    for seed in range(2):
        pair.local.fill(RandomBytes(seed))
        pair.write().wait()
        assert not pair.owned.differs_from(RandomBytes(seed))
        pair.owned.fill(RandomBytes(seed + 10))
        pair.read().wait()
        assert not pair.local.differs_from(RandomBytes(seed + 10))
        assert eventually(lambda: pair.owner.process.status_bytes("RssShmem") < MOST_IDLE_BYTES)
