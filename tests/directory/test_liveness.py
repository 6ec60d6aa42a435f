"""Workers and servers that die, stall, restart or fork."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import crossdock
import pytest
from harness.waiting import MAX_WAIT

from directory.conftest import SHORT_TIMEOUT, changes_of, freeze, names

FORKING_PROGRAM = """
import os, sys
import crossdock
from crossdock.directory import Client, Server
with Server() as server, Client(server.address) as client:
    client.register("parent", role="decode")
    watch = client.watch()
    if os.fork() == 0:
        for call in (client.find, watch.changes, lambda: client.unregister("parent")):
            try:
                call()
            except crossdock.Error as error:
                print("fork" in str(error), flush=True)
        with Client(server.address) as own:
            print(own.find()[0].name, flush=True)
        sys.exit()  # closes the parent's client and server on its way
    print(os.wait()[1], client.find()[0].name, flush=True)
    held, release = os.pipe()
    if os.fork() == 0:
        os.close(release)
        os.read(held, 1)
        os._exit(0)
Server(server.address).close()
"""


def test_a_killed_worker_drops_out_and_a_live_one_stays(serve, connect, worker_process):
    address = serve(timeout=SHORT_TIMEOUT).address
    client = connect(address)
    client.register("live", role="decode")
    worker = worker_process(address, "doomed")
    watch = client.watch()
    assert changes_of(watch) == ["+doomed", "+live"]
    worker.kill()
    assert changes_of(watch) == ["-doomed"]
    assert names(client.find()) == ["live"]


def test_a_name_is_kept_for_a_live_worker_and_passes_to_a_restarted_one(serve, connect, worker_process):
    address = serve(timeout=SHORT_TIMEOUT).address
    worker, client = worker_process(address, "a", "first"), connect(address)
    with pytest.raises(crossdock.Error, match="'a' belongs to a live worker"):
        client.register("a", role="decode", manifest=b"second")
    assert client.find()[0].manifest == b"first"
    worker.kill()
    client.register("a", role="decode", manifest=b"second")
    assert client.find()[0].manifest == b"second"


def test_a_worker_that_stalled_gets_its_name_back_only_when_it_is_free(serve, connect, worker_process):
    address = serve(timeout=SHORT_TIMEOUT).address
    worker, client = worker_process(address, "a", "first"), connect(address)
    freeze(worker)
    client.register("a", role="decode", manifest=b"second")
    worker.send_signal(signal.SIGCONT)
    assert "another worker has taken the name 'a'" in worker.stderr.readline()
    assert client.find()[0].manifest == b"second"
    client.unregister("a")
    assert client.find()[0].manifest == b"first"


def test_after_a_restart_workers_return_and_only_the_dead_depart(
    serve, connect, server_process, worker_process
):
    server = server_process(f"--timeout={SHORT_TIMEOUT}")
    client = connect(server.address)
    doomed = worker_process(server.address, "doomed")
    live = connect(server.address)
    live.register("live", role="decode", manifest=b"kept")
    watch = client.watch()
    assert changes_of(watch) == ["+doomed", "+live"]
    with ThreadPoolExecutor() as threads:
        found = threads.submit(client.find, name="late")
        for process in (server, doomed):
            process.kill()
            process.wait()
        registered = threads.submit(client.register, "late", role="decode")
        serve(server.address, timeout=SHORT_TIMEOUT)
        registered.result(MAX_WAIT)
        assert names(found.result(MAX_WAIT)) == ["late"]
    seen = changes_of(watch)
    while "-doomed" not in seen and (more := changes_of(watch)):
        seen += more
    assert sorted(seen) == ["+late", "-doomed"]
    assert [entry.manifest for entry in client.find()] == [b"", b"kept"]
    live.close()
    assert changes_of(watch) == ["-live"]
    client.close()


def test_a_stalled_server_expires_nobody(connect, server_process):
    server = server_process(f"--timeout={SHORT_TIMEOUT}")
    client = connect(server.address)
    client.register("a", role="decode")
    watch = client.watch()
    assert changes_of(watch) == ["+a"]
    freeze(server)
    assert changes_of(watch, 1.5 * SHORT_TIMEOUT) == []
    server.send_signal(signal.SIGCONT)
    client.register("b", role="decode")
    assert changes_of(watch) == ["+b"]
    client.close()
    server.terminate()
    assert "dropped out" not in server.stderr.read()


def test_leaving_does_not_need_the_server(serve, connect):
    server = serve()
    client = connect(server.address, timeout=0.5)
    client.register("a", role="decode")
    server.close()
    client.close()


def test_a_forked_child_leaves_its_parents_client_and_server_alone(spawn):
    process = spawn(sys.executable, "-c", FORKING_PROGRAM)
    output, errors = process.communicate(timeout=MAX_WAIT)
    assert (process.returncode, output.split()) == (0, ["True"] * 3 + ["parent", "0", "parent"]), errors
