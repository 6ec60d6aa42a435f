"""Endpoints that listen on several addresses. Three networks join two hosts, and `listen` names two."""

import contextlib
import json
import subprocess

import crossdock
import pytest
from harness import network
from harness.cluster import Cluster, grant
from harness.memory import MIB, RandomBytes
from harness.routes import TCP_NAMESPACES

# The hosts' own network, `wire`, is the one that is not named.
NAMED = {"left": "198.51.100", "right": "203.0.113"}


@pytest.fixture
def cluster(pool):
    with contextlib.ExitStack() as stack:
        try:
            first, second = hosts = network.connected_hosts(stack)
        except network.Unavailable as reason:
            pytest.skip(f"cannot make network namespaces: {reason}")
        for name, prefix in NAMED.items():
            first.ip("link", "add", name, "type", "veth", "peer", "name", name, "netns", str(second.pid))
            for number, host in enumerate(hosts, 1):
                host.ip("address", "add", f"{prefix}.{number}/24", "dev", name)
                host.ip("link", "set", name, "up")
        yield stack.enter_context(contextlib.closing(Cluster(pool, TCP_NAMESPACES, hosts)))


def addresses(number):
    return [f"{prefix}.{number}" for prefix in NAMED.values()]


def bytes_sent(host):
    report = subprocess.check_output([*host.launcher, network.program("ip"), "-json", "-stats", "link"])
    return {link["ifname"]: link["stats64"]["tx"]["bytes"] for link in json.loads(report)}


def connected_pair(cluster):
    # The orders differ, so the addresses must be paired by their networks.
    holder, owner = cluster.holder(listen=addresses(1)[::-1]), cluster.owner(listen=", ".join(addresses(2)))
    return grant(holder, owner, 32 * MIB, local=RandomBytes(1))


def test_all_named_addresses_carry_data_and_no_other_does(cluster):
    pair = connected_pair(cluster)
    assert pair.owner.address == pair.remote.peer.address
    assert pair.owner.address.startswith(addresses(2)[0] + ":")
    for _ in range(4):
        pair.write().wait()
    assert not pair.owned.differs_from(RandomBytes(1))
    sent = bytes_sent(cluster.hosts[0])
    assert min(sent["left"], sent["right"]) > MIB
    assert sent["wire"] < 4096  # The kernel sends a few packets of its own.


@pytest.mark.parametrize("cut", NAMED)
@pytest.mark.parametrize("connected", [False, True], ids=["from the start", "later"])
def test_one_address_that_drops_packets_is_passed_over(cluster, cut, connected):
    def drop_packets():
        cluster.hosts[1].ip("route", "add", "blackhole", f"{NAMED[cut]}.1")

    if not connected:
        drop_packets()
    holder = cluster.holder(listen=addresses(1), timeout=3)
    pair = grant(holder, cluster.owner(listen=addresses(2)), 8 * MIB)
    if connected:
        pair.write().wait()
        drop_packets()
    pair.local.fill(RandomBytes(2))
    pair.write(notify=b"done").wait()
    assert pair.owner.collect(1) == [b"done"]
    assert not pair.owned.differs_from(RandomBytes(2))


def test_an_address_that_every_host_has_is_not_dialled_from_another(cluster):
    holder = cluster.holder(listen=["127.0.0.1:7000", addresses(1)[0]])
    pair = grant(
        holder, cluster.owner(listen=["127.0.0.1:7000", addresses(2)[0]]), 8 * MIB, local=RandomBytes(1)
    )
    pair.write().wait()
    assert not pair.owned.differs_from(RandomBytes(1))
    assert holder.stats()["failovers"] == 0


@pytest.mark.parametrize("other", ["refuses", "is silent", "has no route"])
def test_a_peer_that_has_closed_is_lost_whatever_its_other_address_does(cluster, other):
    holder, owner = cluster.holder(listen=addresses(1)), cluster.owner(listen=addresses(2))
    ticket = owner.export({})
    owner.close()
    if other == "is silent":
        cluster.hosts[1].ip("route", "add", "blackhole", addresses(1)[1])
    elif other == "has no route":
        cluster.hosts[0].ip("route", "add", "unreachable", addresses(2)[1])
    with pytest.raises(crossdock.PeerLost, match="nothing listens"):
        holder.notify(holder.open(ticket).peer, b"").wait()
