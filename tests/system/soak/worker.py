"""One process of the soak. For each peer, one thread acts as the holder and another as the owner."""

import contextlib
import ctypes
import gc
import os
import random
import socket
import sys
import threading
import time
import traceback
from collections import Counter
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

import crossdock
import numpy as np
from crossdock import kv
from harness.memory import Buffer, Memory

from system.soak.kv_cache import SoakCache
from system.soak.rounds import KINDS, Holder, Owner, PeerGone

TIMEOUT = 2.0
HANG_SECONDS = 60.0
WEIGHTS = [0.15 if kind == "burst" else 1 for kind in KINDS]


class _MallocInfo(ctypes.Structure):
    _fields_ = (("fields", ctypes.c_size_t * 10),)


def footprint():
    """Returns this process's resources, after malloc has returned all the memory that it can."""
    gc.collect()
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)
    libc.mallinfo2.restype = _MallocInfo
    _, _, _, _, mapped, _, _, in_use, _, _ = libc.mallinfo2().fields
    return {
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
        "shared mappings": Path("/proc/self/maps").read_text().count("/memfd:"),
        "heap bytes": mapped + in_use,
        "resident bytes": int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"),
    }


def net_endpoints():
    """Only a process that has the libfabric shim can tell."""
    return ctypes.CDLL(None).libfabric_shim_net_endpoints()


def warm_up():
    """Makes a process allocate what it keeps for life, so that growth from here on is a leak."""
    np.random.default_rng(0)
    with crossdock.Endpoint(listen="127.0.0.1", transports=["tcp"]) as endpoint:
        # The engine keeps four spare arrays of block ids for each power of two from 2**13 to 2**17.
        region = endpoint.allocate(2**18)
        ids = np.arange(2**17)[::-1] * 2
        spans = [region.blocks(ids[: 2**bits], 1) for bits in range(13, 18) for _ in range(4)]
        endpoint.write(spans[0], endpoint.open(endpoint.export(np.zeros(2**13, np.uint8)))).wait()


@dataclass
class Peer:
    index: int
    last_ticket: bytes | None = None
    burst_requested: bool = False
    succeeded_at: float = 0.0  # The start of the last round in which everything succeeded.
    wake: threading.Event = field(default_factory=threading.Event)
    bursting: threading.Event = field(default_factory=threading.Event)
    owner_lock: threading.Lock = field(default_factory=threading.Lock)


class Worker:
    def __init__(self, index, size, folder, seed, pause, environment, **options):
        os.environ.update(environment)
        self.index, self.size = index, size
        self._folder, self._seed, self._pause = folder, seed, pause
        self._lock = threading.Lock()
        self._counts, self._problems, self._threads = Counter(), [], {}
        self._stopping = False
        self._local = threading.local()
        self.peers = {other: Peer(other) for other in range(size) if other != index}
        self.endpoint = crossdock.Endpoint(f"worker-{index}", timeout=TIMEOUT, **options)

    def start(self):
        self.kv_cache = SoakCache(self.index, 2 * self.size)
        self.kv_worker = kv.Worker(self.endpoint, self.kv_cache.cache)
        # Each holder adds to its own byte of this word, so atomics from all transports mix in one word.
        self.shared_counter = Buffer(self.endpoint, Memory.SHARED, 8)
        self._listener = socket.socket(socket.AF_UNIX)
        self._path(self.index).unlink(missing_ok=True)
        self._listener.bind(str(self._path(self.index)))
        self._listener.listen()
        self._spawn("listener", self._accept)
        for peer in self.peers.values():
            self._spawn(f"holder for worker {peer.index}", self._run_holder, peer)

    def count(self, what, amount=1):
        with self._lock:
            self._counts[what] += amount

    def idle(self, seconds):
        if seconds:
            self._local.peer.wake.wait(seconds)

    def subtract(self, value):
        ticket = self.endpoint.export(self.shared_counter.span)
        with self.endpoint.open(ticket) as word:
            self.endpoint.fetch_add(word, -value % 2**64).wait()
        self.endpoint.revoke(ticket)

    def start_burst(self, other):
        """Starts a burst of bulk transfers with that peer. Returns whether they are now in flight."""
        peer = self.peers[other]
        peer.bursting.clear()
        peer.burst_requested = True
        peer.wake.set()
        return peer.bursting.wait(TIMEOUT)

    def report(self):
        """Returns the counts since the last report, and every problem so far."""
        with self._lock:
            counts, self._counts = dict(self._counts), Counter()
            problems, frames = list(self._problems), sys._current_frames()
            for thread, since in self._threads.items():
                if since and time.monotonic() - since > HANG_SECONDS:
                    problems.append(
                        f"hang: {thread.name}\n{''.join(traceback.format_stack(frames[thread.ident]))}"
                    )
        return counts, problems

    def unrecovered(self, since):
        return [peer.index for peer in self.peers.values() if peer.succeeded_at < since]

    def stop(self):
        self._stopping = True
        for peer in self.peers.values():
            peer.wake.set()
        self._listener.shutdown(socket.SHUT_RDWR)

    def stopped(self):
        return not self._threads

    def release(self):
        """Closes everything but the endpoint."""
        self.kv_worker.close()
        self.shared_counter.region.close()
        self._listener.close()
        del self.kv_worker, self.shared_counter, self.kv_cache
        self.endpoint.notifications()  # Drop those that came late, or from holders that were killed.

    def open_resources(self):
        gc.collect()
        stats = self.endpoint.stats()
        return {key: stats[key] for key in ("regions", "tickets", "mappings")} | {
            "active transfers": stats["transfers"]["active"],
            "cache entries": stats["registration_cache"]["entries"],
        }

    def close(self):
        self.endpoint.close()
        del self.endpoint

    def _path(self, index):
        return Path(self._folder, str(index))

    def _spawn(self, name, function, *args):
        def run():
            try:
                function(*args)
            except BaseException:
                with self._lock:
                    self._problems.append(f"{name}, in {self._plan()}\n{traceback.format_exc()}")
            with self._lock:
                del self._threads[thread]

        thread = threading.Thread(target=run, name=name, daemon=True)
        with self._lock:
            self._threads[thread] = None
        thread.start()

    def _plan(self):
        return self._local.session.plan if hasattr(self._local, "session") else None

    def _mark_progress(self, watched=True):
        """A watched thread counts as hung unless it calls this again within HANG_SECONDS."""
        with self._lock:
            self._threads[threading.current_thread()] = time.monotonic() if watched else None

    def _run_session(self, session, run_rounds):
        self._local.session = session
        self._mark_progress()
        with contextlib.suppress(PeerGone):
            session.exchange_manifests()
            run_rounds(session)
        session.close()
        self._mark_progress(watched=False)
        del self._local.session

    def _accept(self):
        while True:
            try:
                connection, _ = self._listener.accept()
            except OSError:
                if self._stopping:
                    return
                raise
            self._spawn("owner", self._run_owner, Connection(connection.detach()))

    def _run_owner(self, pipe):
        def serve(owner):
            while True:
                self._mark_progress()
                owner.serve()

        with pipe, contextlib.suppress(EOFError, ConnectionError):
            index, seed = pipe.recv()
            # The thread that served the peer before its restart may still be revoking.
            with self.peers[index].owner_lock:
                self._run_session(Owner(self, pipe, random.Random(seed), index), serve)

    def _run_holder(self, peer):
        def run_rounds(holder):
            if peer.last_ticket:
                holder.try_stale_ticket(peer.last_ticket)
            while not self._stopping:
                self._mark_progress()
                began = time.monotonic()
                (kind,), pause = rng.choices(KINDS, WEIGHTS), rng.uniform(0, self._pause)
                peer.wake.clear()
                if peer.burst_requested:
                    peer.burst_requested, kind, pause = False, "burst", 0
                if holder.run_round(kind, pause) and kind != "cancel":
                    peer.succeeded_at = began
                self.count("rounds")

        rng = random.Random(f"{self._seed} {peer.index}")
        self._local.peer = peer
        while not self._stopping:
            with socket.socket(socket.AF_UNIX) as connection:
                try:
                    connection.connect(str(self._path(peer.index)))
                    pipe = Connection(connection.detach())
                    pipe.send((self.index, rng.getrandbits(63)))
                except (FileNotFoundError, ConnectionError):
                    time.sleep(0.1)
                    continue
            self._run_session(Holder(self, pipe, rng, peer), run_rounds)
