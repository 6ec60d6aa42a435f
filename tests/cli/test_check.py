"""`crossdock check`."""

import base64
import json
import os
import socket
import struct
import subprocess
import sys

import crossdock
import pytest
from crossdock._runtime.messages import encode
from crossdock.cli.check.machine import HIDDEN, describe_machine
from crossdock.cli.check.messages import Digest, MessageStream, Refill
from crossdock.cli.check.verification import ScratchBuffer, digest, verify_transport
from harness import tickets
from harness.routes import LIBFABRIC, NCCL, RDMA, TCP_NAMESPACES, UCX, on_route, on_routes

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
    for wanted, status in (([], 0), (["--transport=TCP,shm"], 1)):
        with server_on(there, "check", *options) as address:
            arguments = "check", "--json", f"--connect={address}", *options, *wanted
            done = run(*arguments, status=status, launcher=here.launcher)
        verdicts = verdicts_of(done)
        assert (verdicts["shm", "cpu"], verdicts["tcp", "cpu"]) == ("unavailable", "ok")


@on_routes(lambda route: route in (RDMA, LIBFABRIC, UCX, NCCL))
def test_check_passes_on_each_fabric(route, hosts, monkeypatch):
    for name, value in route.environment.items():
        monkeypatch.setenv(name, value)
    done = run(
        "check",
        "--json",
        "--pool-mib=2",
        f"--transport={route.transport}",
        launcher=(*hosts[0].launcher, *route.launcher) if route in (LIBFABRIC, UCX) else (),
    )
    assert set(verdicts_of(done).values()) == {"ok"}


# Runs the command, and then writes every ticket that its client was given to stderr.
RECORDING_TICKETS = """
import atexit, sys
from crossdock.cli import main
from crossdock.cli.check import sides
tickets, verify = set(), sides.verify_transport
sides.verify_transport = lambda *arguments: tickets.add(arguments[3].hex()) or verify(*arguments)
atexit.register(lambda: print("tickets", *tickets, file=sys.stderr))
main()
"""


def key_of(ticket):
    """`with_wrong_key` changes the last of the key's 16 bytes."""
    last = next(at for at, byte in enumerate(tickets.with_wrong_key(ticket)) if byte != ticket[at])
    return ticket[last - 15 : last + 1]


def spellings_of(secret):
    """Yields the ways in which a program would print 8 bytes of a key."""
    for data in secret, secret[::-1]:
        yield from (data.hex(), data.hex().upper(), str(int.from_bytes(data, "big")))
    yield base64.b64encode(secret[:6]).decode()
    yield json.dumps(repr(secret)[2:-1])[1:-1]


@on_route(LIBFABRIC)
def test_the_report_has_both_machines_and_each_test_but_no_key(route, hosts, tmp_path):
    secrets = {"FI_CXI_DEFAULT_VNI": "40961", "NCCL_AUTH_TOKEN": "s3cr3t", "AWS_SECRET_ACCESS_KEY": "s3cr3t"}
    options = [
        "--pool-mib=2",
        "--device=cpu",
        "--transport=libfabric",
        f"--report={tmp_path / 'report.json'}",
    ]
    done = subprocess.run(
        [*hosts[0].launcher, sys.executable, "-c", RECORDING_TICKETS, "check", *options],
        env=os.environ | secrets | {"FI_LOG_LEVEL": "warn"},
        capture_output=True,
        text=True,
        check=True,
    )
    text = (tmp_path / "report.json").read_text()
    report = json.loads(text)
    (result,) = report["results"]
    assert [(test["operation"], test["block_size"], test["path"]) for test in result["tests"]] == [
        (operation, size, path)
        for size, path in ((32768, "one-sided"), (4096, "one-sided"), (64, "packed"))
        for operation in ("read", "write")
    ]
    assert all(test["bytes_per_second"] > 0 for test in result["tests"])
    assert "libfabric: up from tcp/" in result["explanation"]
    for side in report["client"], report["server"]:
        assert side["versions"]["crossdock"] == crossdock.__version__
        assert any(name.startswith("libfabric.so") for name in side["versions"]["libraries"])
        assert side["environment"]["FI_LOG_LEVEL"] == "warn"
        assert side["environment"]["FI_CXI_DEFAULT_VNI"] == HIDDEN

    assert "s3cr3t" not in text
    (ticket,) = map(bytes.fromhex, done.stderr.rpartition("tickets")[2].split())
    key = key_of(ticket)
    assert not [found for at in range(9) for found in spellings_of(key[at : at + 8]) if found in text]


def test_the_report_places_each_gpu_and_nic_in_the_pcie_tree(tmp_path):
    switch = tmp_path / "sys/devices/pci0000:40/0000:40:01.0"
    (tmp_path / "sys/bus/pci/devices").mkdir(parents=True)
    for address, code in (
        ("0000:41:00.0", "0x030200"),
        ("0000:42:00.0", "0x020000"),
        ("0000:43:00.0", "0x010802"),
    ):
        (switch / address).mkdir(parents=True)
        (switch / address / "class").write_text(f"{code}\n")
        (switch / address / "numa_node").write_text("1\n")
        (tmp_path / "sys/bus/pci/devices" / address).symlink_to(switch / address)
    (switch / "0000:42:00.0/infiniband/rdmap66s0").mkdir(parents=True)
    rows = describe_machine(tmp_path)["topology"]
    assert [(row["kind"], row["names"], row["pci_path"], row["numa_node"]) for row in rows] == [
        ("gpu", [], "pci0000:40/0000:40:01.0/0000:41:00.0", "1"),
        ("nic", ["rdmap66s0"], "pci0000:40/0000:40:01.0/0000:42:00.0", "1"),
    ]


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
