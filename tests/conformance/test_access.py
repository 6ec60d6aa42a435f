"""Promise 8: only a valid ticket gives access. tests/engine has the cases that need hand-made frames."""

import os
import socket
import struct

import crossdock
import pytest
from crossdock._native import WIRE_VERSION
from harness import tickets
from harness.cluster import connect_peers, grant
from harness.in_helper import raise_descriptor_limit
from harness.memory import KIB, RandomBytes
from harness.network import split_address
from harness.routes import MAPPED, TCP, on_every_route, on_main_routes, on_route, on_routes
from harness.tickets import PREAMBLE
from harness.waiting import eventually


def permissions_of_shared_regions():
    with open("/proc/self/maps") as lines:
        return sorted({line.split()[1] for line in lines if "crossdock-region" in line})


@on_route(MAPPED)
def test_a_read_only_ticket_maps_its_memory_read_only(cluster):
    pair = grant(cluster.holder(), cluster.owner(), KIB, owned=RandomBytes(1), access="r")
    holder = pair.holder
    assert eventually(lambda: holder.run(permissions_of_shared_regions) == [])
    pair.read().wait()
    assert not pair.local.differs_from(RandomBytes(1))
    assert holder.run(permissions_of_shared_regions) == ["r--s"]
    pair.local.fill(7)
    holder.write(pair.local.span, holder.open(pair.owner.export(pair.owned.span, "w"))).wait()
    assert not pair.owned.differs_from(7)


@on_every_route
def test_access_is_enforced_before_anything_moves(cluster):
    holder, owner = cluster.holder(), cluster.owner()
    readable, writable = (grant(holder, owner, KIB, local=1, owned=2, access=access) for access in "rw")
    refused = [
        readable.write(),
        writable.read(),
        writable.write(signal=readable.remote[:8]),
        holder.fetch_add(readable.remote[:8], 1),
        holder.compare_swap(writable.remote[:8], 0, 1),
    ]
    for transfer in refused:
        with pytest.raises(crossdock.AccessDenied, match="allows only"):
            transfer.wait()
    for pair in (readable, writable):
        assert not pair.local.differs_from(1)
        assert not pair.owned.differs_from(2)
    readable.read().wait()
    writable.write().wait()


@on_main_routes
@pytest.mark.parametrize("connected", [False, True])
@pytest.mark.parametrize(
    "alter", [tickets.with_wrong_key, tickets.with_write_access, tickets.with_more_bytes]
)
def test_an_altered_ticket_is_refused(cluster, connected, alter):
    holder, owner = cluster.holder(), cluster.owner()
    owned = owner.buffer(2 * KIB, 2)
    if connected:
        connect_peers(holder, owner)
    remote = holder.open(alter(owner.export(owned.span[:KIB], "r")))
    with pytest.raises(crossdock.AccessDenied):
        holder.write(holder.buffer(remote.nbytes, 1).span, remote).wait()
    assert not owned.differs_from(2)


@on_routes(lambda route: route in (MAPPED, TCP))
def test_a_revoked_or_altered_ticket_admits_no_notification(cluster):
    holder, owner = cluster.holder(), cluster.owner()
    revoked = owner.export({})
    owner.revoke(revoked)
    for ticket in (revoked, tickets.with_wrong_key(owner.export({}))):
        with pytest.raises(crossdock.AccessDenied):
            holder.notify(holder.open(ticket).peer, b"let me in").wait()
    assert owner.notifications() == []


@on_routes(lambda route: route in (MAPPED, TCP))
def test_a_valid_ticket_works_when_opened_together_with_revoked_ones(cluster):
    holder, owner = cluster.holder(), cluster.owner()
    owned = owner.buffer(KIB)
    valid, revoked = owner.export(owned.span), owner.export(owned.span)
    owner.revoke(revoked)
    with owner.process.frozen():
        remotes = [holder.open(ticket) for ticket in (revoked, valid, revoked)]
        transfers = [holder.write(holder.buffer(KIB, n).span, remote) for n, remote in enumerate(remotes)]
    transfers.pop(1).wait()
    for transfer in transfers:
        with pytest.raises(crossdock.AccessDenied):
            transfer.wait()
    assert not owned.differs_from(1)


@on_route(TCP)
def test_junk_on_the_port_is_dropped_and_the_owner_keeps_serving(cluster):
    pair = grant(cluster.holder(), cluster.owner(), KIB, local=RandomBytes(1))
    hello = PREAMBLE + struct.pack("<IHH", 64, 1, 0)
    for junk in (b"GET / HTTP/1.1\r\n\r\n", os.urandom(4096), hello + b"\xff" * 64, PREAMBLE + b"\xff" * 8):
        with socket.create_connection(split_address(pair.owner.address), timeout=20) as client:
            client.sendall(junk)
            assert client.recv(100) == b""
    pair.write().wait()
    assert not pair.owned.differs_from(RandomBytes(1))


@on_route(TCP)
@pytest.mark.parametrize("replayed", [False, True], ids=["silent", "a replayed hello"])
def test_unfinished_handshakes_are_bounded_and_keep_no_peer_out(cluster, replayed):
    holder, owner = cluster.holder(), cluster.owner()
    most = crossdock.info()["limits"]["handshakes"]
    before = owner.process.resources()["descriptors"]
    opening = tickets.hello_for(owner.export({})) if replayed else b""
    clients = []
    for _ in range(most + 200):
        clients.append(socket.create_connection(split_address(owner.address)))
        clients[-1].sendall(opening)
    try:
        connect_peers(holder, owner)
        assert eventually(lambda: owner.process.resources()["descriptors"] <= before + most + 2 + replayed)
    finally:
        for client in clients:
            client.close()


class RawConnections:
    """Many sockets that have each proved a ticket. They cost far less than as many endpoints."""

    def __init__(self, address, ticket, count):
        self.sockets = [None] * count
        for index in range(count):
            self.sockets[index] = socket.create_connection(address)
            self.sockets[index].sendall(tickets.hello_for(ticket))
            assert self.sockets[index].recv(1000)[12] == 13, "not told to proceed"

    def close(self):
        for connection in self.sockets:
            connection.close()


@on_route(TCP)
@pytest.mark.slow
def test_connections_past_the_limit_are_refused_until_some_close(cluster):
    holder, owner, others = cluster.holder(), cluster.owner(), cluster.process()
    most = crossdock.info()["limits"]["connections"]
    if not all(process.run(raise_descriptor_limit) >= most + 100 for process in (owner.process, others)):
        pytest.skip(f"the hard limit on descriptors is below {most}")
    connections = others.run(RawConnections, split_address(owner.address), owner.export({}), most)
    with pytest.raises(crossdock.LimitExceeded, match="16,384 connections"):
        connect_peers(holder, owner)
    connections.close()
    assert eventually(lambda: owner.stats()["connections"] == 0)
    connect_peers(holder, owner)


@on_route(TCP)
def test_a_peer_of_another_protocol_version_is_told_ours(cluster):
    owner = cluster.owner()
    with socket.create_connection(split_address(owner.address), timeout=20) as newer:
        newer.sendall(b"XDCK" + struct.pack("<I", 7) + bytes(100))
        assert newer.recv(100) == PREAMBLE
    assert eventually(lambda: any("version 7" in line for line in owner.warnings()))


@on_route(TCP)
@pytest.mark.parametrize(
    ("answer", "error", "words"),
    [
        (b"XDCK" + struct.pack("<I", 7), crossdock.NoRoute, f"version 7.*version {WIRE_VERSION}"),
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", crossdock.PeerLost, "not crossdock"),
    ],
    ids=["newer", "foreign"],
)
def test_connecting_to_another_version_or_protocol_names_the_cause(cluster, answer, error, words):
    holder, owner = cluster.holder(), cluster.owner()
    ticket, address = owner.export({}), split_address(owner.address)
    owner.close()
    with socket.create_server(address) as server:
        transfer = holder.notify(holder.open(ticket).peer, b"")
        with server.accept()[0] as connection:
            connection.sendall(answer)
            with pytest.raises(error, match=words):
                transfer.wait()


def send_notifications(endpoint, peer, payload, count):
    transfers = [endpoint.notify(peer, payload) for _ in range(count)]
    crossdock.wait(transfers)
    return [type(transfer.error).__name__ for transfer in transfers[-2:]]


@on_route(MAPPED)
@pytest.mark.parametrize("limit", ["queued_notifications", "queued_notification_bytes"])
def test_unread_notifications_are_bounded_for_each_peer(cluster, limit):
    sender, other, owner = cluster.holder(), cluster.holder("other"), cluster.owner()
    peer, limits = connect_peers(sender, owner), crossdock.info()["limits"]
    payload = b"x" if limit == "queued_notifications" else b"x" * limits["notification_bytes"]
    most = limits[limit] // len(payload)
    assert sender.run(send_notifications, sender, peer, payload, most + 1) == ["NoneType", "LimitExceeded"]
    connect_peers(other, owner)
    assert len(owner.collect(most)) == most
    sender.notify(peer, payload).wait()
