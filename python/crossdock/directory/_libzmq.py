"""Keeps libzmq from aborting or spinning in a process that has run out of descriptors or threads."""

import errno
import logging
import math
import os
import threading
import time
from contextlib import ExitStack, suppress

import zmq
from zmq.utils.monitor import parse_monitor_message

# A context takes five descriptors. The rest are for its sockets, and for what other threads open meanwhile.
_SPARE_DESCRIPTORS = 16
_CONTEXT_THREADS = 2
_THREAD_EXIT_SECONDS = 1.0

# A monitor's pipe holds about 1,000 events. libzmq wakes its blocked writer once half have been read.
_EVENTS_PER_READ = 501
_WARNING_SECONDS = 60.0

log = logging.getLogger("crossdock.directory")
_starting = threading.Lock()


def _renew_lock() -> None:
    global _starting
    _starting = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)


def require_descriptors(count: int = _SPARE_DESCRIPTORS) -> None:
    """Raises OSError unless this process can open `count` more descriptors."""
    try:
        with ExitStack() as probes:
            for _ in range(count):
                probes.callback(os.close, os.eventfd(0))
    except OSError as error:
        raise OSError(
            error.errno, f"this process can't open {count} more descriptors; raise `ulimit -n`"
        ) from None


def _require_threads() -> None:
    release = threading.Event()
    probes = [threading.Thread(target=release.wait, daemon=True) for _ in range(_CONTEXT_THREADS)]
    try:
        for probe in probes:
            probe.start()
    except RuntimeError:
        raise OSError(errno.EAGAIN, "this process can't start more threads; raise `ulimit -u`") from None
    finally:
        release.set()
    # A thread counts against the limit until it has left the kernel, which is later than `join` returns.
    deadline = time.monotonic() + _THREAD_EXIT_SECONDS
    for probe in probes:
        probe.join()
        while os.path.exists(f"/proc/self/task/{probe.native_id}") and time.monotonic() < deadline:
            time.sleep(1e-4)


def start_context() -> "zmq.Context[zmq.Socket[bytes]]":
    """Returns a running context. Raises OSError where libzmq would abort for lack of resources."""
    with _starting:
        _require_threads()
        require_descriptors()
        context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        context.socket(zmq.DEALER).close()  # A context starts its threads with its first socket.
    return context


class AcceptThrottle:
    """Keeps libzmq from spinning on an incoming connection for which there is no descriptor.

    libzmq retries `accept` at once, and reports each failure to a monitor socket. libzmq's thread sleeps
    while the monitor's pipe is full, so reading the pipe only at intervals slows the retries. After each
    read, that thread also serves its existing connections.
    """

    def __init__(self, listener: "zmq.Socket[bytes]", pause: float) -> None:
        listener.monitor("inproc://accept-failures", zmq.EVENT_ACCEPT_FAILED)
        self.failures: zmq.Socket[bytes] = listener.context.socket(zmq.PAIR)
        self.failures.rcvhwm = 1
        self.failures.connect("inproc://accept-failures")
        self._pause = pause
        self._resume = self._warned = -math.inf

    def pause_left(self) -> float:
        """Seconds until `failures` may be polled again."""
        return max(self._resume - time.monotonic(), 0)

    def read(self) -> None:
        """Lets libzmq's thread run again. Call this when `failures` is readable."""
        cause = parse_monitor_message(self.failures.recv_multipart())["value"]
        with suppress(zmq.Again):
            for _ in range(2 * (_EVENTS_PER_READ - 1)):  # Each event has two frames.
                self.failures.recv(zmq.NOBLOCK)
        now = time.monotonic()
        self._resume = now + self._pause
        if cause in (errno.EMFILE, errno.ENFILE) and now > self._warned + _WARNING_SECONDS:
            self._warned = now
            log.warning("new clients must wait, since the server is out of descriptors; raise `ulimit -n`")
