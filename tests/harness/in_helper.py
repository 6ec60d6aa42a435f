"""Pieces that several tests run inside a helper process."""

import contextlib
import ctypes
import os
import platform
import socket
import struct
import threading
from concurrent.futures import Future

import crossdock

from harness.waiting import MAX_WAIT


class Background(Future):
    """A call in a thread of its own, which can't keep the process from exiting."""

    def __init__(self, function, /, *args, **kwargs):
        super().__init__()
        threading.Thread(target=self._run, args=(function, args, kwargs), daemon=True).start()

    def _run(self, function, args, kwargs):
        try:
            self.set_result(function(*args, **kwargs))
        except BaseException as error:
            self.set_exception(error)


class Traffic:
    """Keeps a few copies of one transfer in flight, until one fails or `stop` is called.

    The constructor returns once the first has succeeded.
    """

    def __init__(self, post, *args):
        self._stopping = False
        post(*args).wait()
        self.succeeded = 1
        in_flight = [post(*args) for _ in range(4)]
        self._thread = Background(self._repeat, in_flight, post, args)

    def _repeat(self, in_flight, post, args):
        try:
            while in_flight:
                in_flight.pop(0).wait()
                self.succeeded += 1
                if not self._stopping:
                    in_flight.append(post(*args))
        except crossdock.Error as error:
            crossdock.wait(in_flight)
            return error
        return None

    def outcome(self):
        """The first error, or None, once every transfer has ended."""
        return self._thread.result(MAX_WAIT)

    def stop(self):
        self._stopping = True
        return self.outcome()


def collect(endpoint, count, prefix=b""):
    """The payloads of the next `count` notifications, and of any that came with them."""
    payloads = []
    while len(payloads) < count and (notes := endpoint.notifications(MAX_WAIT, prefix)):
        payloads += [note.payload for note in notes]
    return payloads


def time_out_a_write(endpoint, span, remote):
    """In one call, so that a busy machine gives the engine no time to replace a silent connection."""
    endpoint.write(span, remote).wait(timeout=0.1)


def wait_for_all(transfers):
    return [transfer.wait() for transfer in transfers]


def add_ones(endpoint, word, count):
    """Returns the old values. Posts in bursts, so that additions are both queued and interleaved."""
    olds = []
    while len(olds) < count:
        olds += wait_for_all([endpoint.fetch_add(word, 1) for _ in range(min(10, count - len(olds)))])
    return olds


def hold_gil_while_open(fifo):
    libc = ctypes.PyDLL(None)  # unlike CDLL, keeps the GIL during a call
    descriptor = libc.open(os.fsencode(fifo), os.O_RDONLY)
    libc.read(descriptor, ctypes.create_string_buffer(1), 1)
    libc.close(descriptor)


def cut_connections():
    """Shuts down this process's own TCP connections, under the engine's feet. Returns how many."""
    cut = 0
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # closed meanwhile, or not connected
            if not os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                continue
            with socket.socket(fileno=os.dup(int(name))) as connection:
                if connection.family in (socket.AF_INET, socket.AF_INET6) and connection.getpeername():
                    connection.shutdown(socket.SHUT_RDWR)
                    cut += 1
    return cut


def forbid_cross_memory_calls():
    """As a container's seccomp profile does: process_vm_readv fails here, and in later threads."""
    number = {"x86_64": 310, "aarch64": 270}[platform.machine()]
    rules = [(0x20, 0, 0, 0), (0x15, 0, 1, number), (0x06, 0, 0, 0x50001), (0x06, 0, 0, 0x7FFF0000)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    program = ctypes.create_string_buffer(struct.pack("HP", len(rules), ctypes.addressof(code)))
    prctl, word = ctypes.CDLL(None).prctl, ctypes.c_ulong
    no_new_privileges, set_seccomp, by_filter = 38, 22, 2
    assert prctl(no_new_privileges, word(1), word(0), word(0), word(0)) == 0
    assert prctl(set_seccomp, word(by_filter), program, word(0), word(0)) == 0
