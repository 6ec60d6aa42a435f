"""The RDMA transport on Soft-RoCE. The holder has the NICs rxe0 and rxe1, and the owner rxe2 and rxe3."""

import contextlib
import ctypes
import mmap
import os
import resource
import struct
import subprocess
import tempfile
import time
from pathlib import Path

import crossdock
import numpy as np
import pytest
from harness import in_helper
from harness.cluster import grant
from harness.memory import KIB, MIB, Memory, RandomBytes
from harness.routes import RDMA, on_route
from harness.softroce import impaired, ip, unplugged
from harness.waiting import eventually

pytestmark = on_route(RDMA)

WITH_TCP = ["rdma", "tcp"]


def rails_up(pair):
    pair.write().wait()
    return pair.remote.peer.explain().count("rdma: up from")


def written_by_nic(side):
    return np.array([traffic["bytes_written"] for traffic in side.stats()["rdma_ports"].values()])


def test_one_endpoint_serves_shm_rdma_and_tcp_at_once_and_their_counter_is_exact(cluster):
    owner = cluster.owner(transports=None)
    counter = owner.buffer(8, memory=Memory.SHARED)
    ticket = owner.export(counter.span)
    holders = {
        "shm": cluster.holder("near", transports=None),
        "rdma": cluster.holder("far", transports=WITH_TCP),
        "tcp": cluster.holder("plain", transports=["tcp"]),
    }
    pairs = [grant(holder, owner, MIB, local=RandomBytes(n)) for n, holder in enumerate(holders.values())]
    words = [pair.holder.open(ticket) for pair in pairs]
    traffic = [pair.keep_writing() for pair in pairs]
    runs = [
        word.process.start(in_helper.add_ones, pair.holder, word, 200)
        for pair, word in zip(pairs, words, strict=True)
    ]
    assert sorted(old for run in runs for old in run.result()) == list(range(600))

    for n, (transport, pair) in enumerate(zip(holders, pairs, strict=True)):
        assert traffic[n].stop() is None
        transfer = pair.write(signal=words[n])
        transfer.wait()
        assert transfer.transport == transport
        assert f"{transport}: chosen" in pair.remote.peer.explain()
        assert not pair.owned.differs_from(RandomBytes(n))
    assert counter.word() == 603
    assert "rdma: available; no transfer has needed it" in pairs[0].remote.peer.explain()
    assert "rdma: not used: not among this endpoint's transports" in pairs[2].remote.peer.explain()


def test_both_nics_carry_a_transfer_and_a_slow_one_carries_less(cluster):
    pair = grant(cluster.holder(), cluster.owner(), 24 * MIB, local=RandomBytes(1))
    assert eventually(lambda: rails_up(pair) == 2)
    assert written_by_nic(pair.holder).all()
    pair.local.fill(RandomBytes(2))
    before = written_by_nic(pair.holder)
    with impaired(2, "rate", "16mbit"):
        pair.write().wait()
    slow, fast = written_by_nic(pair.holder) - before
    assert 2 * slow < fast
    assert not pair.owned.differs_from(RandomBytes(2))


def test_a_transfer_survives_the_loss_of_one_rail_and_of_both_and_rdma_recovers(cluster):
    pair = grant(cluster.holder(transports=WITH_TCP), cluster.owner(transports=WITH_TCP), 16 * MIB)
    counter = pair.owner.buffer(8)
    signal = pair.holder.open(pair.owner.export(counter.span))
    assert eventually(lambda: rails_up(pair) == 2)

    with contextlib.ExitStack() as cuts:
        for count, (device, transports) in enumerate([(2, "rdma"), (3, "rdma+tcp")], 1):
            pair.local.fill(RandomBytes(count))
            before = written_by_nic(pair.holder).sum()
            # Slow both rails down, so that the cut comes in the middle of the transfer.
            with impaired(2, "rate", "40mbit"), impaired(3, "rate", "40mbit"):
                transfer = pair.write(notify=b"once", signal=signal)
                assert eventually(lambda before=before: written_by_nic(pair.holder).sum() > before + MIB)
                cuts.enter_context(unplugged(device))
            transfer.wait()
            assert transfer.transport == transports
            assert not pair.owned.differs_from(RandomBytes(count))
            assert (pair.owner.collect(1), counter.word()) == ([b"once"], count)
            assert pair.holder.stats()["failovers"] >= count
        assert pair.remote.peer.explain().count("rdma: down from") == 2
        assert any("rdma to decode is down" in line for line in pair.holder.warnings())

    assert eventually(lambda: rails_up(pair) == 2)
    pair.owned.fill(RandomBytes(3))
    transfer = pair.read()
    transfer.wait()
    assert transfer.transport == "rdma"
    assert not pair.local.differs_from(RandomBytes(3))
    assert pair.owner.notifications() == []


def test_with_no_other_transport_an_outage_ends_in_a_timeout_that_names_the_rail(cluster):
    pair = grant(cluster.holder(timeout=2), cluster.owner(), MIB, local=RandomBytes(1))
    assert eventually(lambda: rails_up(pair) == 2)
    with unplugged(2, 3), pytest.raises(crossdock.Timeout, match=r"rxe\d to rxe\d"):
        pair.write().wait()


@pytest.mark.parametrize(
    ("seconds", "setting"),
    [(1, {"CROSSDOCK_RDMA_DEVICES": "rxe0"}), (3, {"CROSSDOCK_RDMA_RETRY_TIMEOUT": "8"})],
)
def test_a_rail_waits_out_a_short_loss_of_all_packets(cluster, seconds, setting):
    holder = cluster.holder(transports=WITH_TCP, environment=setting)
    owner = cluster.owner(transports=WITH_TCP, environment={"CROSSDOCK_RDMA_DEVICES": "rxe2"})
    pair = grant(holder, owner, MIB)
    assert eventually(lambda: rails_up(pair) == len(written_by_nic(holder)))
    pair.local.fill(RandomBytes(1))
    with unplugged(2):
        transfer = pair.write()
        time.sleep(seconds)
        assert not transfer.done()
    transfer.wait()
    assert (transfer.transport, holder.stats()["failovers"]) == ("rdma", 0)
    assert not pair.owned.differs_from(RandomBytes(1))


def gid_index_of_rxe0():
    (gid,) = (
        path
        for path in Path("/sys/class/infiniband/rxe0/ports/1/gids").glob("?")
        if "ffff:c000" in path.read_text()
    )
    return int(gid.name)


def test_a_gid_that_has_moved_is_found_at_the_next_connection(cluster):
    holder, before = cluster.holder(environment={"CROSSDOCK_RDMA_DEVICES": "rxe0"}), gid_index_of_rxe0()
    pair = grant(holder, cluster.owner(), MIB, local=RandomBytes(1))
    ip(
        "address del 192.0.2.1/24 dev eth0",
        "address add 169.254.0.1/24 dev eth0",
        "address add 192.0.2.1/24 dev eth0",
    )
    try:
        pair.write().wait()
        assert gid_index_of_rxe0() != before
        assert not pair.owned.differs_from(RandomBytes(1))
    finally:
        holder.close()
        ip(
            "address del 169.254.0.1/24 dev eth0",
            "address del 192.0.2.1/24 dev eth0",
            "address add 192.0.2.1/24 dev eth0",
        )


def test_ports_that_come_up_later_are_used(cluster):
    ip("link set sw0 down", "link set sw3 down")
    try:
        assert eventually(
            lambda: all(
                "DOWN" in Path(f"/sys/class/infiniband/rxe{n}/ports/1/state").read_text() for n in (0, 3)
            )
        )
        pair = grant(cluster.holder(timeout=6), cluster.owner(), MIB, local=RandomBytes(1))
        assert rails_up(pair) == 1
    finally:
        ip("link set sw0 up", "link set sw3 up")
    wanted = "up from rxe0 to rxe2", "up from rxe1 to rxe3"
    assert eventually(lambda: rails_up(pair) and all(rail in pair.remote.peer.explain() for rail in wanted))
    assert not pair.owned.differs_from(RandomBytes(1))


@pytest.mark.parametrize("revoked", [True, False])
def test_a_frozen_holders_write_in_the_network_arrives_unless_it_was_revoked(cluster, revoked):
    holder, owner = cluster.holder(), cluster.owner(timeout=0.5)
    pair, other = grant(holder, owner, 128 * KIB, local=1), grant(holder, owner, MIB, local=RandomBytes(1))
    assert eventually(lambda: rails_up(pair) == 2)
    pair.owned.fill(0)
    delay = 3
    with impaired(2, "delay", f"{delay}s"), impaired(3, "delay", f"{delay}s"):
        transfer = holder.run(post_and_pause, holder, pair.local.span, pair.remote)
        with holder.process.frozen():
            if revoked:
                owner.revoke(pair.ticket)
            pair.owned.fill(7)
            time.sleep(delay + 0.5)
            assert pair.owned.contains(1) != revoked
    holder.run(crossdock.wait, [transfer])
    assert isinstance(transfer.error, crossdock.AccessDenied) == revoked
    other.write().wait()
    assert not other.owned.differs_from(RandomBytes(1))


def test_a_close_with_a_short_timeout_fences_a_frozen_holder_in_time(cluster):
    pair = grant(cluster.holder(), cluster.owner(), 128 * KIB)
    assert eventually(lambda: rails_up(pair) == 2)
    with pair.holder.process.frozen():
        pair.owner.close(0.9)


def post_and_pause(endpoint, local, remote):
    transfer = endpoint.write(local, remote)
    time.sleep(0.1)  # The engine needs this long to post the write, and the NIC retries for longer.
    return transfer


def queue_pairs_in_use():
    return subprocess.check_output(["rdma", "resource", "show", "qp"], text=True).count("type RC")


def test_peers_that_die_leave_no_queue_pair_behind(cluster):
    owner, parent = cluster.owner(), cluster.holder()
    ticket, before = owner.export(owner.buffer(KIB).span), queue_pairs_in_use()
    parent.run(in_helper.run_short_lived_peers, ticket, cluster.options(), 10)
    assert eventually(lambda: queue_pairs_in_use() <= before)
    grant(parent, owner, KIB).write().wait()
    assert queue_pairs_in_use() > before


def test_many_tiny_blocks_are_packed(cluster):
    pair = grant(cluster.holder(), cluster.owner(), MIB, local=RandomBytes(1))
    for size, path in ((64, "packed"), (4 * KIB, "one-sided")):
        pair.owned.fill(0)
        ids = np.random.default_rng(0).permutation(MIB // size)
        transfer = pair.holder.write(pair.local.span.blocks(ids, size), pair.remote.blocks(ids, size))
        transfer.wait()
        assert (transfer.transport, transfer.path) == ("rdma", path)
        assert not pair.owned.differs_from(RandomBytes(1))


def read_only_pages(contents):
    with tempfile.TemporaryFile() as file:
        file.write(contents.take(MIB))
        file.flush()
        return mmap.mmap(file.fileno(), MIB, mmap.MAP_PRIVATE, mmap.PROT_READ)


def test_pages_that_cannot_be_written_are_a_source_on_either_side(cluster):
    pair = grant(cluster.holder(), cluster.owner(), MIB)
    holder, owner = pair.holder, pair.owner
    holder.write(holder.run(read_only_pages, RandomBytes(1)), pair.remote).wait()
    holder.read(
        holder.open(owner.export(owner.run(read_only_pages, RandomBytes(2)), "r")), pair.local.span
    ).wait()
    assert not pair.owned.differs_from(RandomBytes(1))
    assert not pair.local.differs_from(RandomBytes(2))


def registrations():
    return len(subprocess.check_output(["rdma", "resource", "show", "mr"], text=True).splitlines())


def test_read_only_tickets_share_a_key_of_their_own_that_sees_later_stores(cluster):
    pair = grant(cluster.holder(), cluster.owner(), MIB)
    holder, owner = pair.holder, pair.owner
    assert eventually(lambda: rails_up(pair) == 2)
    before = registrations()
    for round_ in range(1, 4):
        pair.owned.fill(RandomBytes(round_))
        holder.read(holder.open(owner.export(pair.owned.span, "r")), pair.local.span).wait()
        assert not pair.local.differs_from(RandomBytes(round_))
        assert registrations() == before + 2  # Each NIC has one more.
    pair.local.fill(7)
    pair.write().wait()
    assert not pair.owned.differs_from(7)


def fork_child_that_waits(pipe):
    if os.fork() == 0:
        os.read(os.open(pipe, os.O_RDONLY), 1)
        os._exit(0)


def test_a_forked_child_keeps_no_queue_pair_or_registration_of_a_dead_parent(cluster, tmp_path):
    queue_pairs, regions = queue_pairs_in_use(), registrations()
    pair = grant(cluster.holder(), cluster.owner(), MIB, local=RandomBytes(1))
    assert eventually(lambda: rails_up(pair) == 2)
    os.mkfifo(tmp_path / "pipe")
    pair.owner.run(fork_child_that_waits, str(tmp_path / "pipe"))
    with open(tmp_path / "pipe", "wb"):
        pair.local.fill(RandomBytes(2))
        pair.write().wait()
        assert not pair.owned.differs_from(RandomBytes(2))
        assert queue_pairs_in_use() > queue_pairs
        pair.holder.close()
        pair.owner.process.kill()
        assert eventually(lambda: queue_pairs_in_use() <= queue_pairs and registrations() <= regions)


def limit_locked_memory(nbytes):
    """Also drops CAP_IPC_LOCK, which exempts root, from this thread and from those that it starts."""
    libc, header = ctypes.CDLL(None), ctypes.create_string_buffer(struct.pack("Ii", 0x20080522, 0))
    sets = (ctypes.c_uint32 * 6)()
    assert libc.capget(header, sets) == 0
    sets[0] &= ~(1 << 14)
    assert libc.capset(header, sets) == 0
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (nbytes, nbytes))


def test_a_low_memlock_limit_is_named_with_its_remedy(cluster):
    process = cluster.process()
    process.reusable = False
    process.run(limit_locked_memory, 2 * MIB)
    other = cluster.owner(transports=WITH_TCP)
    limited = cluster.holder(process=process)
    for holder, owner in ((limited, other), (other, limited)):
        with pytest.raises(crossdock.NoRoute, match="2,097,152 bytes: raise it with `ulimit -l unlimited`"):
            grant(holder, owner, 4 * MIB).write().wait()

    limited = cluster.holder(process=process, transports=WITH_TCP)
    pair = grant(limited, other, 4 * MIB, local=RandomBytes(1))
    transfer = pair.write()
    transfer.wait()
    assert transfer.transport == "tcp"
    assert not pair.owned.differs_from(RandomBytes(1))


def test_devices_gids_and_classes_can_be_set(cluster):
    def settings(device, gid):
        named = {"DEVICES": device, "GID_INDEX": gid, "QUEUE_PAIRS": "1", "SERVICE_LEVEL": "3"}
        named |= {"TRAFFIC_CLASS": "104", "RELAXED_ORDERING": "off"}
        return {f"CROSSDOCK_RDMA_{name}": value for name, value in named.items()}

    holder = cluster.holder(environment=settings("rxe1", "1"))
    pair = grant(holder, cluster.owner(environment=settings("rxe2:1", "1")), MIB, local=RandomBytes(1))
    pair.write().wait()
    assert not pair.owned.differs_from(RandomBytes(1))
    assert "rdma: up from rxe1 to rxe2" in pair.remote.peer.explain()
    assert list(holder.stats()["rdma_ports"]) == ["rxe1"]
    with pytest.raises(crossdock.NoRoute, match="no GID at index 99"):
        cluster.holder(process=holder.process, environment=settings("rxe1", "99"))
