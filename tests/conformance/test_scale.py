"""A thousand peers cost no threads, and little memory when idle. benchmarks/scale.py has the speeds."""

import os
import re
import resource
from pathlib import Path

import crossdock
import pytest
from harness.cluster import grant
from harness.memory import KIB, MIB, Memory, RandomBytes
from harness.process import Process, ProcessSpec
from harness.routes import TCP, on_routes
from harness.waiting import eventually

PEERS = 1000
CROWDS = 4  # an endpoint takes about twenty descriptors
BULK_PEERS = 40
MOST_IDLE_BYTES = 256 * KIB
SMALL, LARGEST_SMALL, BULK = KIB, 64 * KIB, 5 * MIB
RUN = 16 * KIB


def allow_descriptors():
    _, ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (ceiling, ceiling))
    return ceiling


class Side:
    """Each endpoint lends one run of memory, many times over: an owner's data is not a cost of the peer."""

    def __init__(self, count, memory, environment, options):
        os.environ.update(environment)
        self.endpoints = [crossdock.Endpoint(**options) for _ in range(count)]
        regions = [
            endpoint.allocate(RUN) if memory is Memory.SHARED else endpoint.register(bytearray(RUN))
            for endpoint in self.endpoints
        ]
        self.spans = [region.blocks([0] * (BULK // RUN), RUN) for region in regions]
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
        """Returns the paths taken."""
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
    """Not the pool's: memory that an earlier test freed would hide what this one takes."""
    processes = [Process(ProcessSpec()) for _ in range(2 + CROWDS)]
    yield iter(processes)
    for process in processes:
        process.kill()


@on_routes(lambda route: route is TCP or route.name.startswith("shm-"))
@pytest.mark.slow
def test_a_thousand_idle_peers_take_no_threads_and_little_memory(cluster, route, fresh_processes):
    def side(count, settings):
        process = next(fresh_processes)
        if process.run(allow_descriptors) < 10 * PEERS:
            pytest.skip(f"the hard limit on descriptors is below {10 * PEERS}")
        return process.run(Side, count, route.remote, route.environment | settings, cluster.options())

    settings = {"CROSSDOCK_TCP_STREAMS": "4"}
    owner, holder = side(1, settings), side(1, settings)
    crowds = [side(PEERS // CROWDS, settings | {"CROSSDOCK_THREADS": "1"}) for _ in range(CROWDS)]

    def usage():
        return {"owner": owner.process.resources(), "holder": holder.process.resources()}

    def assert_cheap(before, peers):
        def each():
            return {role: (now["bytes"] - before[role]["bytes"]) // peers for role, now in usage().items()}

        assert eventually(lambda: max(each().values()) < MOST_IDLE_BYTES / 2), each()
        assert all(now["threads"] == before[role]["threads"] for role, now in usage().items())

    # Each step has half of the allowance, so that the few peers with bulk data can't hide among the rest.
    alone = usage()
    holder.open([ticket for crowd in crowds for ticket in crowd.tickets()])
    for crowd in crowds:
        crowd.open(owner.tickets())
    for holders in (holder, *crowds):
        assert holders.move(SMALL) == [route.path]
    assert owner.peers() == holder.peers() == PEERS
    assert_cheap(alone, PEERS)

    after_small = usage()
    for holders in (holder, crowds[0]):
        for nbytes in (LARGEST_SMALL, BULK):
            assert holders.move(nbytes, BULK_PEERS) == [route.path]
    assert_cheap(after_small, BULK_PEERS)


@on_routes(lambda route: route.name == "shm-ring")
def test_a_ring_that_has_given_its_memory_back_carries_data_again(cluster):
    pair = grant(cluster.holder(), cluster.owner(), BULK + 1)
    for seed in range(2):
        pair.local.fill(RandomBytes(seed))
        pair.write().wait()
        assert not pair.owned.differs_from(RandomBytes(seed))
        pair.owned.fill(RandomBytes(seed + 10))
        pair.read().wait()
        assert not pair.local.differs_from(RandomBytes(seed + 10))
        assert eventually(lambda: shared_bytes(pair.owner.process) < MOST_IDLE_BYTES)


def shared_bytes(process):
    return KIB * int(re.search(r"RssShmem:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])
