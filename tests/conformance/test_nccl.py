"""When NCCL is used, and how many communicators an endpoint keeps."""

import time

from harness.cluster import connect_peers, grant
from harness.memory import MIB, RandomBytes
from harness.routes import NCCL, on_route
from harness.waiting import eventually

LIMIT = 2
# A communicator counts as idle after one second without use.
IDLE_SECONDS = 1.5


def connections(side):
    return side.stats()["connections"]


def threads(side):
    return side.process.resources()["threads"]


class Peers:
    """A holder with a limit on its communicators, and owners that share one other process."""

    def __init__(self, cluster, count):
        self.holder = cluster.holder(environment={"CROSSDOCK_NCCL_COMMUNICATORS": str(LIMIT)})
        process = cluster.process(NCCL.remote, side=1)
        self.owners = [cluster.owner(f"decode-{index}", process=process) for index in range(count)]
        for owner in self.owners:
            connect_peers(self.holder, owner)
        # A communicator adds a connection, so the counts from before the first transfer are the baseline.
        self._baseline = [connections(owner) for owner in self.owners]
        self.pairs = [grant(self.holder, owner, 8 * MIB) for owner in self.owners]

    def write(self, index, seed):
        pair = self.pairs[index]
        pair.local.fill(RandomBytes(seed))
        transfer = pair.write()
        transfer.wait()
        assert transfer.transport == "nccl"
        assert not pair.owned.differs_from(RandomBytes(seed))

    def with_communicators(self):
        return [
            index for index, owner in enumerate(self.owners) if connections(owner) > self._baseline[index]
        ]


@on_route(NCCL)
def test_the_least_recently_used_communicator_is_closed_and_can_be_made_again(cluster):
    peers = Peers(cluster, 5)
    for seed, index in enumerate([0, 1, 0]):
        peers.write(index, seed)
    time.sleep(IDLE_SECONDS)
    assert peers.with_communicators() == [0, 1]
    at_the_limit = threads(peers.holder)

    peers.write(2, seed=3)
    assert eventually(lambda: peers.with_communicators() == [0, 2])
    peers.write(3, seed=4)
    peers.write(4, seed=5)
    assert eventually(lambda: peers.with_communicators() == [3, 4])
    # Each of the three closed communicators had one engine thread, and at least one thread of NCCL's.
    assert eventually(lambda: threads(peers.holder) < at_the_limit + 3)

    failovers = peers.holder.stats()["failovers"]
    peers.write(1, seed=6)
    assert peers.holder.stats()["failovers"] == failovers


@on_route(NCCL)
def test_busy_communicators_may_exceed_the_limit_until_they_are_idle(cluster):
    peers = Peers(cluster, LIMIT + 1)
    for index, pair in enumerate(peers.pairs):
        peers.write(index, seed=index)
        pair.local.fill(RandomBytes(10 + index))
    for _ in range(20):
        for transfer in [pair.write() for pair in peers.pairs]:
            transfer.wait()
            assert transfer.transport == "nccl"
    for index, pair in enumerate(peers.pairs):
        assert not pair.owned.differs_from(RandomBytes(10 + index))
    assert eventually(lambda: len(peers.with_communicators()) == LIMIT)


@on_route(NCCL)
def test_nccl_is_used_only_where_it_is_named(cluster):
    holder, owner = cluster.holder(transports=None), cluster.owner()
    assert "nccl" not in holder.transports
    assert "nccl" in owner.transports
    assert "only if `transports` names it" in connect_peers(holder, owner).explain()
