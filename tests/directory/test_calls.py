"""The client's calls, against a server in the same process."""

import math
import os
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import crossdock
import numpy as np
import pytest
from conftest import require_ipv6
from crossdock.directory import Change, Client, Entry, Server, _table
from crossdock.directory._client import FIRST_REPLY_SECONDS
from harness.waiting import MAX_WAIT, eventually, pause_briefly

from directory.conftest import changes_of, names


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "[::1]"])
def test_workers_are_found_by_role_and_by_name(serve, connect, host):
    if "::" in host:
        require_ipv6()
    address = serve(host).address
    worker, finder = connect(address), connect(f"{host}:{address.rpartition(':')[2]}")
    for name, role in [("d1", "decode"), ("p0", "prefill"), ("d0", "decode")]:
        worker.register(name, role=role, manifest=name.encode())
    assert finder.find(role="decode") == [Entry("d0", "decode", b"d0"), Entry("d1", "decode", b"d1")]
    assert names(finder.find(name="p0")) == ["p0"]
    assert names(finder.find()) == ["d0", "d1", "p0"]
    assert finder.find(role="decode", name="p0", count=0) == []
    worker.unregister("d0")
    finder.unregister("d1")
    assert names(finder.find()) == ["d1", "p0"]
    worker.close()
    assert finder.find(count=0) == []


def test_find_without_a_timeout_outlasts_the_clients(serve, connect):
    address = serve().address
    with ThreadPoolExecutor() as threads, Client(address, timeout=0.01) as client:
        found = threads.submit(client.find, timeout=None)
        assert not wait([found], FIRST_REPLY_SECONDS + 0.2).done
        connect(address).register("a", role="decode")
        assert names(found.result(MAX_WAIT)) == ["a"]


def test_find_waits_for_the_count(serve, connect):
    client = connect(serve().address)
    client.register("a", role="decode")
    with pytest.raises(crossdock.Timeout, match="found 1 of 2 workers with role 'decode'"):
        client.find(role="decode", count=2, timeout=0.05)
    with ThreadPoolExecutor() as threads:
        found = threads.submit(client.find, role="decode", count=2, timeout=math.inf)
        client.register("b", role="decode")
        assert names(found.result(MAX_WAIT)) == ["a", "b"]


def test_a_watch_starts_from_those_present(serve, connect):
    client = connect(serve().address)
    client.register("a", role="decode", manifest=b"old")
    with client.watch(role="decode") as watch:
        assert changes_of(watch, 0) == ["+a"]
        client.register("other", role="prefill")
        assert changes_of(watch, 0.05) == []
        client.register("a", role="decode", manifest=b"new")
        assert watch.changes(MAX_WAIT) == [
            Change(Entry("a", "decode", b"old"), joined=False),
            Change(Entry("a", "decode", b"new"), joined=True),
        ]
        client.unregister("a")
        assert changes_of(watch) == ["-a"]
    with pytest.raises(ValueError, match="closed"):
        watch.changes()


def test_a_slow_reader_gets_the_net_change(serve, connect):
    client = connect(serve().address)
    watch = client.watch()
    for index in range(100):
        client.register(f"brief-{index}", role="decode")
        client.unregister(f"brief-{index}")
    client.register("last", role="decode")
    assert eventually(lambda: "last" in watch._present)
    assert changes_of(watch) == ["+last"]


def test_a_listing_may_be_larger_than_a_message(serve, connect):
    client = connect(serve().address)
    entries = [Entry(f"{index:0255}", "r" * 255, os.urandom(65536)) for index in range(40)]
    for entry in entries:
        client.register(entry.name, role=entry.role, manifest=entry.manifest)
    assert client.find() == entries


def test_threads_share_a_client(serve, connect):
    client = connect(serve().address)

    def work(name):
        client.register(name, role="decode", manifest=name.encode())
        return client.find(name=name)[0].manifest.decode(), len(client.find(count=16))

    with ThreadPoolExecutor(16) as threads:
        assert list(threads.map(work, map(str, range(16)))) == [(str(index), 16) for index in range(16)]


def test_closing_ends_waiting_calls_and_frees_everything():
    def resources():
        return set(os.listdir("/proc/self/fd")), set(threading.enumerate())

    before = resources()
    with Server() as server, ThreadPoolExecutor() as threads, Client(server.address) as client:
        client.register("a", role="decode")
        calls = [
            threads.submit(client.find, name="nobody", timeout=math.inf),
            threads.submit(client.watch(name="nobody").changes, None),
        ]
        pause_briefly()
    for call in calls:
        with pytest.raises(ValueError, match="closed"):
            call.result()
    with pytest.raises(ValueError, match="closed"):
        client.register("b", role="decode")
    client.close()
    server.close()
    assert eventually(lambda: all(now <= then for now, then in zip(resources(), before, strict=True)))


def test_a_full_directory_refuses_only_new_names(serve, connect, monkeypatch):
    monkeypatch.setattr(_table, "MAX_ENTRIES", 1)
    client = connect(serve().address)
    client.register("a", role="decode")
    with pytest.raises(crossdock.LimitExceeded):
        client.register("b", role="decode")
    client.register("a", role="prefill")


def test_a_timeout_may_be_numpys(serve, connect):
    client = connect(serve(timeout=np.float32(10)).address, timeout=np.float16(MAX_WAIT))
    client.register("a", role="decode")
    assert names(client.find(timeout=np.float16(MAX_WAIT))) == ["a"]
    assert changes_of(client.watch(), np.float32(1)) == ["+a"]


def test_a_name_or_a_role_may_be_numpys(serve, connect):
    client = connect(serve().address)
    client.register(np.str_("a"), role=np.str_("decode"))
    assert client.find(name=np.str_("a"), role=np.str_("decode")) == [Entry("a", "decode", b"")]


def test_bad_arguments_are_refused(serve, connect):
    address = serve().address
    client = connect(address)
    for error, call in [
        (ValueError, lambda: client.register("", role="decode")),
        (ValueError, lambda: client.register("é" * 128, role="decode")),
        (ValueError, lambda: client.register("a", role="decode", manifest=bytes(65537))),
        (TypeError, lambda: client.register("a", role=None)),
        (TypeError, lambda: client.register("a", role="decode", manifest=7)),
        (ValueError, lambda: client.find(name="a", count=2)),
        (ValueError, lambda: client.find(timeout=math.nan)),
        (ValueError, lambda: client.watch(role="")),
        (ValueError, lambda: Client(f"tcp://{address}")),
        (ValueError, lambda: Client(address, timeout=0)),
        (ValueError, lambda: Server("::1")),
        (ValueError, lambda: Server("127.0.0.1:65536")),
        (ValueError, lambda: Server(timeout=math.nan)),
        (OSError, lambda: Server(address)),
    ]:
        with pytest.raises(error):
            call()
