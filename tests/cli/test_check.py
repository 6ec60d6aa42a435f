"""`crossdock check`."""

import json
import socket
import struct

import crossdock
import pytest
from crossdock._runtime.messages import encode
from crossdock.cli.check.messages import Digest, MessageStream, Refill
from crossdock.cli.check.verification import ScratchBuffer, digest, verify_transport
from harness.routes import NCCL, RDMA, TCP_NAMESPACES, UCX, on_route, on_routes

from cli import reports
from cli.running import run, server_on


def verdicts_of(done):
    report = json.loads(done.stdout)
    assert not reports.CHECK.missing_from(report)
    return {(row["transport"], row["device"]): row["verdict"] for row in report["results"]}


@on_route(TCP_NAMESPACES)
def test_check_tries_every_transport_between_two_hosts(cluster):
    here, there = cluster.hosts
    options = ["--pool-mib=2", "--device=cpu"]
    for wanted, status in (([], 0), (["--transport=tcp", "--transport=shm"], 1)):
        with server_on(there, "check", *options) as address:
            arguments = "check", "--json", f"--connect={address}", *options, *wanted
            done = run(*arguments, status=status, launcher=here.launcher)
        verdicts = verdicts_of(done)
        assert (verdicts["shm", "cpu"], verdicts["tcp", "cpu"]) == ("unavailable", "ok")


@on_routes(lambda route: route in (RDMA, UCX, NCCL))
def test_check_passes_on_each_fabric(route, hosts, monkeypatch):
    for name, value in route.environment.items():
        monkeypatch.setenv(name, value)
    done = run(
        "check",
        "--json",
        "--pool-mib=2",
        f"--transport={route.transport}",
        launcher=hosts[0].launcher if route is UCX else (),
    )
    assert set(verdicts_of(done).values()) == {"ok"}


def test_check_fails_if_one_remote_byte_is_wrong(endpoint):
    ours, theirs = (ScratchBuffer(endpoint, 1 << 20, "cpu") for _ in range(2))

    def refill_remote(seed):
        before = theirs.load().copy()
        before[-1] ^= 1
        theirs.fill(seed)
        return digest(before)

    result = verify_transport("tcp", "127.0.0.1", ours, endpoint.export(theirs.region), refill_remote)
    assert result.verdict == "failed"
    assert "wrong bytes after a write" in result.detail


def framed(message):
    data = encode(message)
    return struct.pack("<I", len(data)) + data


@pytest.mark.parametrize(
    ("data", "error"),
    [
        (b"GET / HTTP/1.1\r\n\r\n", crossdock.Error),
        (framed(Digest("of another type")), crossdock.Error),
        (framed(Refill("cpu", -1)), crossdock.Error),
        (framed(Refill("cpu", 1))[:-1], EOFError),
    ],
    ids=["another protocol", "another message", "negative seed", "cut short"],
)
def test_check_refuses_a_message_that_it_does_not_expect(data, error):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(framed(Refill("cuda", 7)) + data)
        theirs.shutdown(socket.SHUT_WR)
        stream = MessageStream(ours)
        assert stream.receive(Refill) == Refill("cuda", 7)
        with pytest.raises(error):
            stream.receive(Refill)
