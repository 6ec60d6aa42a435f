"""Which route a transfer takes, and how `explain` and the log report the choice."""

import crossdock
import pytest
from harness.cluster import grant
from harness.in_helper import forbid_cross_memory_calls
from harness.memory import MIB, Memory, RandomBytes, address_of, bare_tensor, store
from harness.routes import CROSS_MEMORY, MAPPED, TCP_NAMESPACES, on_main_routes, on_route


@on_route(MAPPED)
def test_one_endpoint_uses_shm_and_tcp_at_once(cluster):
    holder = cluster.holder()
    near = grant(holder, cluster.owner("near"), 8 * MIB, local=RandomBytes(1))
    far = grant(holder, cluster.owner("far", transports=["tcp"]), 8 * MIB, local=RandomBytes(2))
    transfers = [near.write(), far.write()]
    holder.run(crossdock.wait, transfers)
    assert [transfer.transport for transfer in transfers] == ["shm", "tcp"]
    assert not near.owned.differs_from(RandomBytes(1))
    assert not far.owned.differs_from(RandomBytes(2))
    assert "shm: not used: the peer has only tcp" in far.remote.peer.explain()
    traffic = holder.stats()["transports"]
    for name in ("shm", "tcp"):
        assert (traffic[name]["bytes_written"], traffic[name]["bytes_read"]) == (8 * MIB, 0)


@on_route(MAPPED)
def test_the_list_of_transports_sets_their_order(cluster):
    transfer = grant(cluster.holder(transports=["tcp", "shm"]), cluster.owner(), MIB).write()
    transfer.wait()
    assert transfer.transport == "tcp"


@on_route(TCP_NAMESPACES)
def test_nothing_falls_back_outside_the_list(cluster):
    pair = grant(cluster.holder(transports=["shm"]), cluster.owner(), MIB, local=1)
    for transfer in (pair.write(), pair.holder.notify(pair.remote.peer, b"")):
        with pytest.raises(crossdock.NoRoute, match="shm: the peer is on another host"):
            transfer.wait()
    assert not pair.owned.differs_from(0)
    assert pair.owner.notifications() == []


@on_route(CROSS_MEMORY)
def test_without_permission_for_cross_memory_calls_the_ring_is_used_and_logged_once(cluster):
    process = cluster.process()
    process.reusable = False
    process.run(forbid_cross_memory_calls)
    holder, owner = cluster.holder(process=process), cluster.owner()
    for seed in range(2):
        pair = grant(holder, owner, MIB, local=RandomBytes(seed))
        transfer = pair.write()
        transfer.wait()
        assert transfer.path == "ring"
        assert not pair.owned.differs_from(RandomBytes(seed))
    (warning,) = holder.warnings()
    assert "decode" in warning
    assert "not permitted" in warning
    assert "not permitted" in pair.remote.peer.explain()


@on_route(MAPPED)
def test_a_view_of_allocated_memory_is_still_mapped(cluster):
    holder, owner = cluster.holder(), cluster.owner()
    owned = owner.buffer(MIB, memory=Memory.SHARED)
    transfer = holder.write(holder.buffer(MIB, RandomBytes(1)).span, holder.open(owner.export(owned.tensor)))
    transfer.wait()
    assert transfer.path == "mapped"
    assert not owned.differs_from(RandomBytes(1))
    assert holder.warnings() == []


class Reallocator:
    """Returns its tensor's memory to the system and makes a new tensor, usually at the same address."""

    def __init__(self, endpoint, memory):
        self.endpoint, self.memory, self.tensor = endpoint, memory, None

    def reallocate(self, nbytes, contents):
        self.tensor = None
        self.endpoint.stats()  # Any call releases the tensors of transfers that have ended.
        if self.memory.on_device:
            import torch

            torch.cuda.empty_cache()
        self.tensor = bare_tensor(self.memory, nbytes)
        store(self.tensor, contents)
        return address_of(self.tensor)

    def export(self):
        return self.endpoint.export(self.tensor)

    def write_to(self, remote):
        self.endpoint.write(self.tensor, remote).wait()


@on_main_routes
def test_an_address_that_is_reused_at_another_size_moves_the_right_bytes(cluster, route):
    holder, owner = cluster.holder(), cluster.owner()
    source, exported = (
        holder.run(Reallocator, holder, route.local),
        owner.run(Reallocator, owner, route.remote),
    )
    pair = grant(holder, owner, 32 * MIB)
    for seed, nbytes in enumerate([24 * MIB, 22 * MIB, 32 * MIB, 32 * MIB]):
        source.reallocate(nbytes, RandomBytes(seed))
        source.write_to(pair.remote[:nbytes])
        assert not pair.owned.differs_from(RandomBytes(seed), 0, nbytes)

        exported.reallocate(nbytes, RandomBytes(seed + 10))
        ticket = exported.export()
        holder.read(holder.open(ticket), pair.local.span[:nbytes]).wait()
        owner.revoke(ticket)
        assert not pair.local.differs_from(RandomBytes(seed + 10), 0, nbytes)
