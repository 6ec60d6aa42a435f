"""One process of the soak: an endpoint, and for each peer a thread that borrows and one that lends."""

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
from crossdock import kv
from harness.memory import Buffer, Memory

from system.soak.kv_cache import Pages
from system.soak.rounds import KINDS, Gone, Holder, Owner

TIMEOUT = 2.0
HANG_SECONDS = 60.0
WEIGHTS = [0.15 if kind == "storm" else 1 for kind in KINDS]


class _MallocInfo(ctypes.Structure):
    _fields_ = (("fields", ctypes.c_size_t * 10),)


def footprint():
    """What this process holds, once the allocator has given back what it can."""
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


@dataclass
class Peer:
    index: int
    last_ticket: bytes | None = None
    provoked: bool = False
    served_at: float = 0.0  # when the last round began in which everything succeeded
    wake: threading.Event = field(default_factory=threading.Event)
    storming: threading.Event = field(default_factory=threading.Event)
    lending: threading.Lock = field(default_factory=threading.Lock)


class Member:
    def __init__(self, index, size, folder, seed, pause, environment, **options):
        os.environ.update(environment)
        self.index, self.size = index, size
        self._folder, self._seed, self._pause = folder, seed, pause
        self._lock = threading.Lock()
        self._counts, self._problems, self._threads = Counter(), [], {}
        self._stopping = False
        self._local = threading.local()
        self.peers = {other: Peer(other) for other in range(size) if other != index}
        self.endpoint = crossdock.Endpoint(f"member-{index}", timeout=TIMEOUT, **options)

    def start(self):
        self.pages = Pages(self.index, 2 * self.size)
        self.worker = kv.Worker(self.endpoint, self.pages.cache)
        # Each holder adds to its own byte of this word, by whatever transport it has.
        self.common = Buffer(self.endpoint, Memory.SHARED, 8)
        self._listener = socket.socket(socket.AF_UNIX)
        self._path(self.index).unlink(missing_ok=True)
        self._listener.bind(str(self._path(self.index)))
        self._listener.listen()
        self._spawn("accepting", self._accept)
        for peer in self.peers.values():
            self._spawn(f"holding from {peer.index}", self._hold, peer)

    def count(self, what, amount=1):
        with self._lock:
            self._counts[what] += amount

    def rest(self, seconds):
        if seconds:
            self._local.peer.wake.wait(seconds)

    def subtract(self, value):
        ticket = self.endpoint.export(self.common.span)
        with self.endpoint.open(ticket) as word:
            self.endpoint.fetch_add(word, -value % 2**64).wait()
        self.endpoint.revoke(ticket)

    def provoke(self, other):
        """Returns whether bulk transfers with that peer are now in flight."""
        peer = self.peers[other]
        peer.storming.clear()
        peer.provoked = True
        peer.wake.set()
        return peer.storming.wait(TIMEOUT)

    def report(self):
        """The counts since the last report, and all that has gone wrong."""
        with self._lock:
            counts, self._counts = dict(self._counts), Counter()
            problems, frames = list(self._problems), sys._current_frames()
            for thread, since in self._threads.items():
                if since and time.monotonic() - since > HANG_SECONDS:
                    problems.append(
                        f"hang: {thread.name}\n{''.join(traceback.format_stack(frames[thread.ident]))}"
                    )
        return counts, problems

    def unserved(self, since):
        return [peer.index for peer in self.peers.values() if peer.served_at < since]

    def stop(self):
        self._stopping = True
        for peer in self.peers.values():
            peer.wake.set()
        self._listener.shutdown(socket.SHUT_RDWR)

    def stopped(self):
        return not self._threads

    def release(self):
        """Gives up everything but the endpoint."""
        self.worker.close()
        self.common.region.close()
        self._listener.close()
        del self.worker, self.common, self.pages
        self.endpoint.notifications()  # failed ones, and those of holders that were killed

    def holdings(self):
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
        return self._local.side.plan if hasattr(self._local, "side") else None

    def _beat(self, watched=True):
        with self._lock:
            self._threads[threading.current_thread()] = time.monotonic() if watched else None

    def _converse(self, side, talk):
        self._local.side = side
        self._beat()
        with contextlib.suppress(Gone):
            side.greet()
            talk(side)
        side.close()
        self._beat(watched=False)
        del self._local.side

    def _accept(self):
        while True:
            try:
                connection, _ = self._listener.accept()
            except OSError:
                if self._stopping:
                    return
                raise
            self._spawn("lending", self._lend, Connection(connection.detach()))

    def _lend(self, line):
        def serve(owner):
            while True:
                self._beat()
                owner.serve()

        with line, contextlib.suppress(EOFError, ConnectionError):
            index, seed = line.recv()
            with self.peers[index].lending:  # the thread of its previous life may still be fencing
                self._converse(Owner(self, line, random.Random(seed), index), serve)

    def _hold(self, peer):
        def play(holder):
            if peer.last_ticket:
                holder.try_stale_ticket(peer.last_ticket)
            while not self._stopping:
                self._beat()
                began, kind, pause = (
                    time.monotonic(),
                    *rng.choices(KINDS, WEIGHTS),
                    rng.uniform(0, self._pause),
                )
                peer.wake.clear()
                if peer.provoked:
                    peer.provoked, kind, pause = False, "storm", 0
                if holder.play(kind, pause) and kind != "cancel":
                    peer.served_at = began
                self.count("rounds")

        rng = random.Random(f"{self._seed} {peer.index}")
        self._local.peer = peer
        while not self._stopping:
            with socket.socket(socket.AF_UNIX) as connection:
                try:
                    connection.connect(str(self._path(peer.index)))
                    line = Connection(connection.detach())
                    line.send((self.index, rng.getrandbits(63)))
                except (FileNotFoundError, ConnectionError):
                    time.sleep(0.1)
                    continue
            self._converse(Holder(self, line, rng, peer), play)
