"""A process that has run out of descriptors neither crashes nor spins."""

import re
import resource
import socket
import sys
import threading
from pathlib import Path

import pytest
from crossdock.directory import Client
from harness.waiting import MAX_WAIT, eventually

from directory.conftest import names

WITH_FEW_DESCRIPTORS = """
import contextlib, os, resource, sys
from crossdock.directory import Client, Server

def use_client():
    with Client(sys.argv[1], timeout=20) as client:
        client.find(count=0, timeout=20)

def use_server():
    Server().close()

use_client(), use_server()  # so that nothing is left to import
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
for use in (use_client, use_server):
    for spare in range(20):
        taken = []
        with contextlib.suppress(OSError):
            while True:
                taken.append(os.eventfd(0))
        for _ in range(spare):
            os.close(taken.pop())
        try:
            use()
            print("works")
        except OSError as error:
            print("explained" if "ulimit -n" in str(error) else repr(error))
        for descriptor in taken:
            os.close(descriptor)
"""


def test_a_client_or_a_server_with_few_descriptors_works_or_says_why_not(serve, spawn):
    process = spawn(sys.executable, "-c", WITH_FEW_DESCRIPTORS, serve().address)
    output, errors = process.communicate(timeout=MAX_WAIT)
    assert (process.returncode, set(output.splitlines())) == (0, {"works", "explained"}), errors


def test_a_client_that_can_start_no_thread_says_so(serve, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    address = serve().address
    monkeypatch.setattr(threading.Thread, "start", refuse)
    with pytest.raises(OSError, match="can't start more threads"):
        Client(address)


def sleeps_of_zeromq(process):
    """Counts the times that ZeroMQ's I/O thread has gone to sleep."""
    tasks = Path(f"/proc/{process.pid}/task").iterdir()
    (task,) = (task for task in tasks if (task / "comm").read_text().startswith("ZMQbg/IO"))
    return int(re.search(r"^voluntary_ctxt_switches:\s*(\d+)", (task / "status").read_text(), re.M)[1])


@pytest.mark.parametrize("ending", ["recovers", "closes"])
def test_a_server_out_of_descriptors_sleeps_and_keeps_its_clients(stack, connect, server_process, ending):
    server = server_process()
    client = connect(server.address)
    client.register("a", role="decode")
    limits = resource.prlimit(server.pid, resource.RLIMIT_NOFILE)
    in_use = max(int(path.name) for path in Path(f"/proc/{server.pid}/fd").iterdir())
    resource.prlimit(server.pid, resource.RLIMIT_NOFILE, (in_use + 1, limits[1]))
    host, _, port = server.address.rpartition(":")
    for _ in range(8):
        stack.enter_context(socket.create_connection((host, int(port))))
    assert "joined" in server.stderr.readline()
    assert "out of descriptors; raise `ulimit -n`" in server.stderr.readline()
    before = sleeps_of_zeromq(server)
    assert eventually(lambda: sleeps_of_zeromq(server) > before + 2)
    assert names(client.find(timeout=MAX_WAIT)) == ["a"]
    if ending == "recovers":
        resource.prlimit(server.pid, resource.RLIMIT_NOFILE, limits)
        assert names(connect(server.address).find(timeout=MAX_WAIT)) == ["a"]
    client.close()
    server.terminate()
    assert server.wait(MAX_WAIT) == 0
