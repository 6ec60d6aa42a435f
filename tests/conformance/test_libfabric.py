"""The libfabric transport. tests/shims/libfabric.cc shuffles its operations."""

import ctypes
import re
from dataclasses import replace
from pathlib import Path

import crossdock
import numpy as np
import pytest
from harness import in_helper
from harness.cluster import grant
from harness.memory import KIB, MIB, RandomBytes
from harness.routes import LIBFABRIC, Network, on_route, on_routes, with_libfabric_shim
from harness.waiting import eventually, pause_briefly

on_libfabric = on_routes(lambda route: route.transport == "libfabric")


def on_variant(name, *marks, **changes):
    route = replace(LIBFABRIC, name=name, **changes)
    return pytest.mark.parametrize("route", [pytest.param(route, id=name, marks=[*route.marks, *marks])])


# Soft-RoCE has room for no larger completion queue, and libfabric's cache would keep a closed key working.
over_verbs = on_variant(
    "over-verbs",
    pytest.mark.rdma,
    network=Network.IPV4,
    launcher=with_libfabric_shim(
        LIBFABRIC_SHIM="efa", LIBFABRIC_SHIM_OVER="verbs", FI_UNIVERSE_SIZE=16, FI_MR_CACHE_MAX_COUNT=0
    ),
)


def overtaken():
    return ctypes.CDLL(None).libfabric_shim_overtaken()


@on_libfabric
@pytest.mark.parametrize(("block", "path"), [(4 * KIB, "one-sided"), (64, "packed")])
def test_a_signal_follows_blocks_that_arrive_out_of_order(cluster, block, path):
    holder, owner = cluster.holder(), cluster.owner()
    pair, counter = grant(holder, owner, 4 * MIB), grant(holder, owner, 8)
    ids = np.random.default_rng(1).permutation(4 * MIB // block)
    before = holder.run(overtaken)
    for number in range(1, 4):
        pair.local.fill(RandomBytes(number))
        sides = pair.local.span.blocks(ids, block), pair.remote.blocks(ids, block)
        transfer = holder.write(*sides, signal=counter.remote)
        assert eventually(lambda number=number: counter.owned.word() == number)
        assert not pair.owned.differs_from(RandomBytes(number))
        transfer.wait()
        assert transfer.path == path
    assert holder.run(overtaken) > before


@on_libfabric
def test_a_write_that_is_still_in_the_network_lands_nothing_after_the_revoke(cluster):
    pair = grant(cluster.holder(), cluster.owner(timeout=0.4), 8 * MIB)
    pair.write().wait()
    pair.local.fill(1)
    # The holder's kernel goes on sending what it has queued, though the holder is frozen.
    with cluster.hosts[0].throttled("lo", "8mbit"):
        transfer = pair.write()
        assert eventually(lambda: pair.owned.contains(1))
        with pair.holder.process.frozen():
            pair.owner.revoke(pair.ticket)
            pair.owned.fill(7)
            pause_briefly()
            pause_briefly()
    with pytest.raises(crossdock.AccessDenied):
        transfer.wait()
    assert not pair.owned.differs_from(7)


@on_libfabric
def test_a_transfer_survives_the_loss_of_its_connections(cluster):
    pair = grant(cluster.holder(), cluster.owner(), 4 * MIB, local=RandomBytes(1))
    pair.write().wait()
    traffic = pair.keep_writing()
    assert pair.owner.run(in_helper.cut_connections) > 1
    assert traffic.stop() is None
    pair.local.fill(RandomBytes(2))
    pair.write().wait()
    assert not pair.owned.differs_from(RandomBytes(2))


@on_routes(lambda route: route.name == "libfabric-as-efa")
def test_a_transfer_is_striped_over_the_nics(cluster):
    pair = grant(cluster.holder(), cluster.owner(), 16 * MIB)

    def both_have_written():
        pair.write().wait()
        ports = pair.holder.stats()["rdma_ports"]
        return ports["efa0"]["bytes_written"] and ports["efa1"]["bytes_written"]

    assert eventually(both_have_written)


def is_loaded():
    return "libfabric.so" in Path("/proc/self/maps").read_text()


def caught_signals():
    """Returns the address of the handler of each standard signal."""
    action = (ctypes.c_void_p * 32)()
    return [ctypes.CDLL(None).sigaction(number, None, action) or action[0] for number in range(1, 32)]


@on_variant("new-process", launcher=("env", "HAS_NOT_LOADED=libfabric"))
def test_without_a_fabric_it_is_loaded_only_if_named_and_leaves_the_signal_handlers(cluster):
    process = cluster.process()
    process.reusable = False
    handlers = process.run(caught_signals)
    assert "libfabric" not in cluster.holder(process=process, transports=None).transports
    assert not process.run(is_loaded)
    assert list(cluster.holder(process=process).transports) == ["libfabric"]
    assert process.run(is_loaded)
    assert process.run(caught_signals) == handlers


def listening_hosts():
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    return [row[1].partition(":")[0] for row in rows if row[3] == "0A"]


@on_route(LIBFABRIC)
def test_its_ports_are_on_the_endpoints_address(cluster):
    pair = grant(cluster.holder(listen="127.0.0.2"), cluster.owner(listen="127.0.0.2"), MIB)
    pair.write().wait()
    hosts = pair.owner.run(listening_hosts)
    assert len(hosts) >= 4  # Each side has its listener, and one for the rail.
    assert set(hosts) == {"0200007F"}
    assert re.search("libfabric: up from tcp/.* to tcp/", pair.remote.peer.explain())


@on_variant("shm", launcher=("env", "FI_PROVIDER=shm"))
def test_a_provider_that_cannot_fence_is_refused(cluster):
    with pytest.raises(crossdock.NoRoute, match="offers shm, which can't fence"):
        cluster.holder()


def pinned_bytes(side):
    return side.process.status_bytes("VmPin")


@over_verbs
def test_a_devices_keys_and_descriptors_carry_reads_writes_and_messages(cluster):
    holder, owner = cluster.holder(), cluster.owner()
    pair = grant(holder, owner, MIB, local=RandomBytes(1))
    pair.write().wait()
    assert not pair.owned.differs_from(RandomBytes(1))

    read_only = grant(holder, owner, MIB, owned=RandomBytes(2), access="r")
    read = read_only.read()
    read.wait()
    assert (read.transport, read.path) == ("libfabric", "one-sided")
    assert not read_only.local.differs_from(RandomBytes(2))

    ids = np.random.default_rng(1).permutation(MIB // 256)
    packed = holder.write(read_only.local.span.blocks(ids, 256), pair.remote.blocks(ids, 256))
    packed.wait()
    assert packed.path == "packed"
    assert not pair.owned.differs_from(RandomBytes(2))

    with_both = pinned_bytes(owner)
    pair.owned.region.close()
    assert eventually(lambda: pinned_bytes(owner) <= with_both - MIB)
    with pytest.raises(crossdock.AccessDenied):
        pair.write().wait()
    read_only.read().wait()
