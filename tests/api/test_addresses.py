"""Which address an endpoint listens on. It must open no port on any other address."""

import contextlib
import ipaddress
import socket
import struct
from pathlib import Path

import crossdock
import numpy as np
import pytest
from harness import network
from harness.process import Process, ProcessSpec

ETH0_V4, ETH0_V6 = "address add 192.0.2.1/24 dev eth0", "address add 2001:db8::1/64 dev eth0 nodad"
ETH1_V4 = "address add 198.51.100.1/24 dev eth1"
CNI0 = "address add 10.244.0.1/24 dev cni0"
ROUTE_V6 = "-6 route add default via 2001:db8::fe dev eth0"
# UCX lists devices from sysfs, and sysfs shows the devices of the network namespace that mounted it.
WITH_OWN_SYSFS = "unshare", "--mount", "sh", "-c", 'mount -t sysfs sysfs /sys && exec "$@"', "sh"


@pytest.fixture(scope="module")
def machine():
    """Yields a namespace whose interfaces lead only to each other, and a helper process in it."""
    with contextlib.ExitStack() as stack:
        try:
            host = stack.enter_context(contextlib.closing(network.Host(None)))
            for name, other in ("cni0", "spare"), ("eth0", "eth1"):
                host.ip("link", "add", "name", other, "type", "veth", "peer", "name", name)
            for name in "lo", "cni0", "spare", "eth0", "eth1":
                host.ip("link", "set", name, "up")
        except network.Unavailable as reason:
            pytest.skip(f"cannot make network namespaces: {reason}")
        process = Process(ProcessSpec(launcher=(*host.launcher, *WITH_OWN_SYSFS)))
        stack.callback(process.kill)
        yield host, process


@pytest.fixture
def configured(machine):
    """Yields a function that runs `ip` commands in the namespace, and returns the helper."""
    host, process = machine

    def configure(*commands):
        for command in commands:
            host.ip(*command.split())
        return process

    yield configure
    host.ip("-6", "route", "flush", "default")
    for name in "cni0", "eth0", "eth1":
        host.ip("address", "flush", "dev", name)


def default_host():
    with crossdock.Endpoint() as endpoint:
        return network.split_address(endpoint.address)[0]


@pytest.mark.parametrize(
    ("commands", "expected"),
    [
        ([CNI0, ETH0_V6, ROUTE_V6], "2001:db8::1"),
        ([CNI0, ETH0_V6], "2001:db8::1"),
        ([CNI0, ETH1_V4, ETH0_V6, ROUTE_V6], "2001:db8::1"),
        ([ETH0_V6, ROUTE_V6, ETH1_V4, "route add default dev eth1"], "198.51.100.1"),
        (
            [ETH0_V6, ROUTE_V6, "address add 169.254.172.2/22 dev eth1", "route add default dev eth1"],
            "2001:db8::1",
        ),
        (
            [ETH0_V4, ETH1_V4, "route add default dev eth0 metric 9", "route add default dev eth1 metric 10"],
            "192.0.2.1",
        ),
        ([CNI0, ETH0_V4, "route add 0.0.0.0/1 dev cni0"], "192.0.2.1"),
    ],
)
def test_the_default_address_is_the_one_that_other_hosts_are_routed_to(configured, commands, expected):
    assert configured(*commands).run(default_host) == expected


def listening_hosts():
    hosts = set()
    for table in "tcp", "tcp6":
        for line in Path("/proc/net", table).read_text().splitlines()[1:]:
            _, local, _, state, *_ = line.split()
            if state == "0A":  # TCP_LISTEN
                words = bytes.fromhex(local.partition(":")[0])
                packed = b"".join(struct.pack("I", *word) for word in struct.iter_unpack(">I", words))
                hosts.add(str(ipaddress.ip_address(packed)))
    return hosts


def write_over_ucx(listen):
    """Returns the transfer's error, and the hosts with an open port."""
    options = {"listen": listen, "transports": ["ucx"]}
    with crossdock.Endpoint(**options) as owner, crossdock.Endpoint(**options) as holder:
        target = np.zeros(1 << 17)
        transfer = holder.write(np.ones_like(target), holder.open(owner.export(target)))
        crossdock.wait([transfer])
        assert transfer.error or target.all()
        return transfer.error, sorted(listening_hosts())


@pytest.mark.ucx
@pytest.mark.parametrize("listen", ["127.0.0.1", "192.0.2.1", "2001:db8::1", None])
def test_ucx_opens_ports_only_on_the_endpoints_address(configured, listen):
    process = configured(ETH0_V4, ETH0_V6, ETH1_V4, "route add default dev eth1")
    assert process.run(write_over_ucx, listen) == (None, [listen or "198.51.100.1"])


@pytest.mark.ucx
@pytest.mark.parametrize("listen", ["127.0.0.2", "192.0.2.9"])
def test_ucx_is_refused_where_it_would_take_another_address_of_the_interface(configured, listen):
    error, hosts = configured(ETH0_V4, "address add 192.0.2.9/24 dev eth0").run(write_over_ucx, listen)
    assert isinstance(error, crossdock.NoRoute)
    assert f"listens only on {listen}" in str(error)
    assert hosts == [listen]


def test_the_error_for_an_address_in_use_names_the_setting():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(crossdock.Error) as raised:
        crossdock.Endpoint(listen=f"127.0.0.1:{taken.getsockname()[1]}")
    assert "CROSSDOCK_LISTEN" in str(raised.value)
