"""Input past a limit is refused in little memory and time, and a flood of input starves no good peer."""

import collections
import contextlib
import itertools
import math
import os
import re
import resource
import socket
import struct
import threading
import time
from pathlib import Path

import crossdock
import numpy as np
import pytest
from crossdock import _native, kv
from harness import in_helper, tickets
from harness.cluster import connect_peers, grant
from harness.memory import GIB, KIB, MIB, RandomBytes
from harness.network import split_address
from harness.routes import MAPPED, TCP, on_route, on_routes
from harness.waiting import MAX_WAIT, eventually

LIMITS = crossdock.info()["limits"]
EMULATOR_SLOWDOWN = int(os.environ.get("EMULATOR_SLOWDOWN", "1"))  # Scales the caps on processor time.
MOST_SEGMENTS = LIMITS["segments"]


def processor_seconds(process):
    ticks = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


@contextlib.contextmanager
def capped(process, nbytes, seconds, descriptors=None):
    """Limits what the process may use from now on. The kernel kills it after `seconds` of processor time."""
    data = process.status_bytes("VmData")
    caps = {
        resource.RLIMIT_DATA: data + nbytes,
        resource.RLIMIT_CPU: math.ceil(processor_seconds(process) + seconds * EMULATOR_SLOWDOWN),
    }
    if descriptors:
        caps[resource.RLIMIT_NOFILE] = process.resources()["descriptors"] + descriptors
    before = {kind: resource.prlimit(process.pid, kind) for kind in caps}
    for kind, cap in caps.items():
        resource.prlimit(process.pid, kind, (cap, before[kind][1]))
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            for kind, limits in before.items():
                resource.prlimit(process.pid, kind, limits)


def form_group(ranks=1, **numbers):
    options = _native.ExpertOptions()
    for name, value in ({"num_experts": 4096, "hidden": 8, "top_k": 1, "max_tokens": 1} | numbers).items():
        setattr(options, name, value)
    _native.ExpertGroup(options, lambda ours: [ours] * ranks)


class OversizedInputs:
    """The names that REFUSALS uses. The inputs are far larger than the cap, so a copy of one would fail."""

    def __init__(self, e):
        layers = [np.zeros((8, 4), np.uint8)]
        cache = kv.Cache(layers, "block dim", model="m")
        worker = kv.Worker(e, cache)
        local = e.register(bytearray(100))
        self.names = {
            "e": e,
            "local": local,
            "remote": e.open(e.export(local)),
            "most": local.blocks(np.zeros(MOST_SEGMENTS, int), 1, 2),
            "ids": np.zeros(GIB // 8, np.int64),
            "narrow_ids": np.zeros(GIB // 4, np.int32),
            "listed": [0] * (MOST_SEGMENTS + 1),
            "blob": bytes(GIB),
            "text": "n" * MIB,
            "layers": layers,
            "cache": cache,
            "other": worker.connect(worker.manifest),
        }

    def run(self, call):
        eval(call, globals() | self.names)


SEGMENTS, NOTIFICATION = "4,194,304 segments", "1,048,576"
REFUSALS = [
    ("local.blocks(ids, 1)", SEGMENTS),
    ("local.blocks(narrow_ids, 1)", SEGMENTS),
    ("local.blocks(listed, 1)", SEGMENTS),
    ("local.blocks(range(2**40), 1)", SEGMENTS),
    ("remote.blocks(np.broadcast_to(0, 2**40), 1)", SEGMENTS),
    ("local.segments(ids, ids)", SEGMENTS),
    ("remote.segments(narrow_ids, narrow_ids)", SEGMENTS),
    ("e.write([most] * 1000, remote)", SEGMENTS),
    ("e.export([most] * 1000)", SEGMENTS),
    ("e.export({str(n): most for n in range(1000)})", SEGMENTS),
    ("local.blocks([0], 1, 1, axes=[(2**31 + 1, 0)])", "2,147,483,648 runs"),
    ("local.blocks([0, 0], 1, 1, axes=[(2**15, 0)] * 4)", "runs|overflows"),
    ("e.notify(remote.peer, blob)", NOTIFICATION),
    ("e.write(local, remote, notify=blob)", NOTIFICATION),
    ("e.read(remote, local, notify=memoryview(blob))", NOTIFICATION),
    ("e.open(blob)", "not a crossdock ticket"),
    ("crossdock.Endpoint('é' * 128)", "255 bytes"),
    ("crossdock.Endpoint(text)", "255 bytes"),
    ("e.export({text: local})", "255"),
    ("kv.Worker(e, {str(n): cache for n in range(65)})", "1 to 64 parts"),
    ("kv.Cache(layers, 'block dim', model=text)", "255 bytes"),
    ("other.send(text, kv.Blocks([0]))", "255 bytes"),
    ("form_group(ranks=2048)", "ranks must be from 1 to 1,024"),
    ("form_group(num_experts=2**40)", "num_experts must be from 1 to 4,096"),
    ("form_group(top_k=2**40)", "top_k must be from 1 to 32"),
]


@on_route(MAPPED)
def test_input_far_past_a_limit_is_refused_in_little_memory_and_time(cluster):
    side = cluster.holder()
    inputs = side.run(OversizedInputs, side)
    missed = {}
    for call, words in REFUSALS:
        with capped(side.process, 16 * MIB, seconds=1), pytest.raises((ValueError, MemoryError)) as raised:
            inputs.run(call)
        if not re.search(words, str(raised.value)) or len(str(raised.value)) > KIB:
            missed[call] = f"{raised.value!r:.200}"
    assert not missed


def repeat_until_refused(kept, function, *args):
    try:
        while True:
            kept.append(function(*args))
    except crossdock.LimitExceeded as error:
        return len(kept), str(error)


@on_route(MAPPED)
@pytest.mark.slow
def test_exported_tickets_are_bounded_and_a_revoked_one_makes_room(cluster):
    owner = cluster.owner()
    first, kept = owner.export({}), owner.run(collections.deque)
    with capped(owner.process, GIB, seconds=15):
        count, why = owner.run(repeat_until_refused, kept, owner.export, {})
        assert count + 1 == LIMITS["tickets"]
        assert "1,048,576 tickets are exported" in why
        owner.revoke(first)
        connect_peers(cluster.holder(), owner)
    owner.process.kill()


@on_route(MAPPED)
@pytest.mark.slow
def test_opened_tickets_are_bounded_and_a_closed_one_makes_room(cluster):
    pair = grant(cluster.holder(), cluster.owner(), KIB)
    holder, kept = pair.holder, pair.holder.run(collections.deque)
    pair.write().wait()
    with capped(holder.process, 2 * GIB, seconds=20), capped(pair.owner.process, 256 * MIB, seconds=10):
        count, why = holder.run(repeat_until_refused, kept, holder.open, pair.ticket)
        assert count + 1 == LIMITS["tickets"]
        assert "1,048,576 tickets are open" in why
        holder.write(pair.local.span, kept[-1]).wait()
        pair.remote.close()
        holder.write(pair.local.span, holder.open(pair.ticket)).wait()
    for side in (holder, pair.owner):
        side.process.kill()


class Flood:
    """Repeats a step in a thread, until it is stopped."""

    def __init__(self, step):
        self.steps = 0
        self._stopping = threading.Event()
        self._thread = in_helper.Background(self._repeat, step)

    def _repeat(self, step):
        while not self._stopping.is_set():
            step()
            self.steps += 1

    def stop(self):
        self._stopping.set()
        self._thread.result(MAX_WAIT)


def flood_of_bad_handshakes(address, wrong_hello):
    """Opens more connections than the limit allows. They send nothing, stop halfway or are refused."""
    preamble = tickets.PREAMBLE
    openings = itertools.cycle(
        [
            b"",
            preamble + struct.pack("<IHH", 4096, 1, 0) + bytes(4000),
            preamble + struct.pack("<IHH", 2**32 - 1, 1, 0),
            b"XDCK" + struct.pack("<I", 7),
            b"",
            wrong_hello,
        ]
    )
    clients = collections.deque()

    def step():
        client = socket.create_connection(address, MAX_WAIT)
        # Closing with a reset frees the local port at once.
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        clients.append(client)
        with contextlib.suppress(ConnectionError):
            client.sendall(next(openings))
        if len(clients) > 3 * LIMITS["handshakes"]:
            clients.popleft().close()

    return Flood(step)


def exchange(pair, seed):
    """Checks a small write, a bulk write and a notification."""
    pair.local.fill(RandomBytes(seed))
    pair.holder.write(pair.local.span[:KIB], pair.remote[:KIB]).wait()
    pair.write(notify=b"good").wait()
    assert pair.owner.collect(1, b"good") == [b"good"]
    assert not pair.owned.differs_from(RandomBytes(seed))


def assert_served_throughout(cluster, old, flood, steps):
    """Asserts that an existing peer and new ones always succeed, while the flood takes `steps` more steps."""
    process, goal, deadline = cluster.process(), flood.steps + steps, time.monotonic() + MAX_WAIT
    for seed in itertools.count():
        new = cluster.holder(f"new-{seed}", process=process)
        exchange(grant(new, old.owner, 128 * KIB), seed)
        new.close()
        exchange(old, seed)
        if seed >= 10 and flood.steps >= goal:
            break
        assert time.monotonic() < deadline, "the flood has stalled"
    flood.stop()


@on_route(TCP)
@pytest.mark.parametrize("descriptors", [None, 64], ids=["many descriptors", "few descriptors"])
def test_a_flood_of_bad_handshakes_starves_no_peer(cluster, descriptors):
    old = grant(cluster.holder(), cluster.owner(), 128 * KIB)
    exchange(old, 0)
    owner, clients = old.owner, cluster.process()
    wrong_hello = tickets.hello_for(tickets.with_wrong_key(owner.export({})))
    with capped(owner.process, 64 * MIB, seconds=10, descriptors=descriptors):
        flood = clients.run(flood_of_bad_handshakes, split_address(owner.address), wrong_hello)
        assert eventually(lambda: flood.steps > 3 * LIMITS["handshakes"])
        assert_served_throughout(cluster, old, flood, 5000)
    clients.kill()


def flood_of_notifications(endpoint, peer):
    return Flood(lambda: crossdock.wait([endpoint.notify(peer, b"unread" * 8) for _ in range(1000)]))


def seconds_to_read_nothing(endpoint):
    began = time.thread_time()
    for _ in range(1000):
        assert not endpoint.notifications(0, b"good")
    return time.thread_time() - began


@on_routes(lambda route: route in (MAPPED, TCP))
def test_a_flood_of_unread_notifications_starves_no_peer(cluster):
    old, sender = grant(cluster.holder(), cluster.owner(), 128 * KIB), cluster.holder("flooder")
    owner, most = old.owner, LIMITS["queued_notifications"]
    exchange(old, 0)
    peer = connect_peers(sender, owner)
    with capped(owner.process, 64 * MIB, seconds=5):
        # A reader that waits for another prefix must not scan the whole notification queue at each arrival.
        reader = owner.start(in_helper.collect, owner, 1, b"last")
        flood = sender.run(flood_of_notifications, sender, peer)
        assert eventually(lambda: owner.stats()["queued_notifications"] == most)
        assert_served_throughout(cluster, old, flood, 20)
        assert owner.run(seconds_to_read_nothing, owner) < 0.1
        old.holder.notify(old.remote.peer, b"last").wait()
        assert reader.result() == [b"last"]
    assert owner.stats()["queued_notifications"] == most
