"""What someone sees who reads the network, or who listens at the owner's address."""

import socket
import struct

import crossdock
import pytest
from harness import tickets
from harness.cluster import grant
from harness.memory import KIB, MIB, RandomBytes
from harness.network import split_address
from harness.routes import TCP, TCP_NAMESPACES, UCX, on_route

OFF = {"CROSSDOCK_ENCRYPT": "off"}
PROMPT = b"a prompt that nobody else may read"
PAYLOAD_BYTE = 0x5A


@on_route(TCP_NAMESPACES)
@pytest.mark.parametrize(
    ("holders", "owners", "data_shows"),
    [({}, {}, False), (OFF, {}, False), ({}, OFF, False), (OFF, OFF, True)],
    ids=["default", "off at the holder", "off at the owner", "off at both"],
)
def test_the_network_shows_no_key_or_notification_and_data_only_if_both_ends_allow(
    cluster, holders, owners, data_shows
):
    holder = cluster.holder(environment=holders)
    owner, relay = cluster.relayed_owner(holder, environment=owners)
    pair = grant(holder, owner, 256 * KIB, local=PAYLOAD_BYTE)
    counter_ticket = owner.export(owner.buffer(8).span)
    pair.write(signal=holder.open(counter_ticket), notify=PROMPT).wait()
    holder.write(pair.local.span[:KIB], pair.remote[:KIB]).wait()
    pair.read().wait()
    assert owner.collect(1) == [PROMPT]
    assert not pair.owned.differs_from(PAYLOAD_BYTE)

    seen = relay.recorded()
    assert len(seen) > 512 * KIB
    for secret in (PROMPT, b"prefill", tickets.key_of(pair.ticket), tickets.key_of(counter_ticket)):
        assert secret not in seen
    assert (bytes([PAYLOAD_BYTE]) * 32 in seen) == data_shows


@on_route(TCP_NAMESPACES)
@pytest.mark.parametrize("action", ["write", "read"])
def test_a_bit_that_the_network_flips_is_sent_again(cluster, action):
    holder = cluster.holder(environment={"CROSSDOCK_TCP_STREAMS": "1"})
    owner, relay = cluster.relayed_owner(holder)
    pair = grant(holder, owner, MIB)
    source, target = (pair.local, pair.owned) if action == "write" else (pair.owned, pair.local)
    getattr(pair, action)().wait()
    source.fill(RandomBytes(1))
    relay.damage("listener" if action == "write" else "dialler")
    getattr(pair, action)().wait()
    assert not target.differs_from(RandomBytes(1))
    assert holder.stats()["failovers"] == 1


@on_route(TCP)
def test_an_impostor_at_the_owners_address_gets_no_key_and_is_named(cluster):
    holder, owner = cluster.holder(), cluster.owner()
    ticket, address = owner.export({}), split_address(owner.address)
    owner.close()
    with socket.create_server(address) as server:
        transfer = holder.notify(holder.open(ticket).peer, PROMPT)
        with server.accept()[0] as connection, connection.makefile("rb") as incoming:
            proceed = bytes([9]) + bytes(31) + struct.pack("<I", 1)
            connection.sendall(tickets.PREAMBLE + struct.pack("<IHH", len(proceed), 13, 0) + proceed)
            with pytest.raises(crossdock.PeerLost, match="not the endpoint that issued the ticket"):
                transfer.wait()
            seen = incoming.read()
    assert seen.startswith(tickets.PREAMBLE)
    assert tickets.key_of(ticket) not in seen
    assert PROMPT not in seen


@on_route(TCP)
def test_a_peer_of_the_last_release_is_refused_with_both_versions(cluster):
    owner = cluster.owner()
    with socket.create_connection(split_address(owner.address), timeout=20) as older:
        older.sendall(b"XDCK" + struct.pack("<I", 1) + bytes(100))
        assert older.recv(100) == tickets.PREAMBLE
    assert any(
        f"version 1, and this crossdock speaks version {tickets.WIRE_VERSION}" in line
        for line in owner.warnings()
    )


@on_route(UCX)
@pytest.mark.parametrize(("environment", "is_fallback"), [({}, False), (OFF, True)], ids=["default", "off"])
def test_encrypted_tcp_has_no_fallback_to_sockets_in_the_clear(cluster, environment, is_fallback):
    options = {"transports": ["tcp", "ucx"], "environment": environment}
    pair = grant(cluster.holder(**options), cluster.owner(**options), KIB)
    pair.write().wait()
    (line,) = (line for line in pair.remote.peer.explain().splitlines() if line.startswith("  ucx:"))
    assert ("not used: it ranks below tcp, which is encrypted" not in line) == is_fallback
