"""Functions and classes that several tests run inside a helper process."""

import contextlib
import ctypes
import os
import platform
import resource
import socket
import struct
import threading
from concurrent.futures import Future

import crossdock

from harness.memory import KIB
from harness.waiting import MAX_WAIT


class Background(Future):
    """Runs a call in a daemon thread, so that a call that hangs cannot keep the process from exiting."""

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

    The constructor returns once the first transfer has succeeded.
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
        """Waits until every transfer has ended. Returns the first error, or None."""
        return self._thread.result(MAX_WAIT)

    def stop(self):
        self._stopping = True
        return self.outcome()


def collect(endpoint, count, prefix=b""):
    """Returns the payloads of the next `count` notifications, and of any more that came with them."""
    payloads = []
    while len(payloads) < count and (notifications := endpoint.notifications(MAX_WAIT, prefix)):
        payloads += [notification.payload for notification in notifications]
    return payloads


def time_out_a_write(endpoint, span, remote):
    """Posts and waits in one call. Between two calls, the engine might replace the silent connection."""
    endpoint.write(span, remote).wait(timeout=0.1)


def wait_for_all(transfers):
    return [transfer.wait() for transfer in transfers]


def add_ones(endpoint, word, count):
    """Returns the old values. The additions go in bursts, so they both queue up and mix with others'."""
    old_values = []
    while len(old_values) < count:
        old_values += wait_for_all(
            [endpoint.fetch_add(word, 1) for _ in range(min(10, count - len(old_values)))]
        )
    return old_values


def hold_gil_while_open(fifo):
    libc = ctypes.PyDLL(None)  # Unlike CDLL, PyDLL keeps the GIL during a call.
    descriptor = libc.open(os.fsencode(fifo), os.O_RDONLY)
    libc.read(descriptor, ctypes.create_string_buffer(1), 1)
    libc.close(descriptor)


def _bytes_received(connection):
    tcpi_bytes_received = 128
    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, tcpi_bytes_received + 8)
    return struct.unpack_from("Q", info, tcpi_bytes_received)[0]


def cut_connections(busiest_only=False):
    """Shuts down this process's TCP connections without telling the engine. Returns how many there were.

    `busiest_only` picks the connection that has received the most bytes.
    """
    with contextlib.ExitStack() as stack:
        connections = []
        for name in os.listdir("/proc/self/fd"):
            with contextlib.suppress(OSError):  # The socket may have been closed, or may not be connected.
                if not os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                    continue
                connection = stack.enter_context(socket.socket(fileno=os.dup(int(name))))
                if connection.family in (socket.AF_INET, socket.AF_INET6) and connection.getpeername():
                    connections.append(connection)
        chosen = [max(connections, key=_bytes_received)] if busiest_only else connections
        for connection in chosen:
            with contextlib.suppress(OSError):  # The peer may have reset it on losing an earlier one.
                connection.shutdown(socket.SHUT_RDWR)
    return len(chosen)


def forbid_cross_memory_calls():
    """Makes process_vm_readv fail here and in later threads, as a container's seccomp profile may."""
    number = {"x86_64": 310, "aarch64": 270}[platform.machine()]
    rules = [
        (0x20, 0, 0, 0),  # Load the system call's number.
        (0x15, 0, 1, number),  # Skip the next rule unless the numbers are equal.
        (0x06, 0, 0, 0x50001),  # Fail with EPERM.
        (0x06, 0, 0, 0x7FFF0000),  # Allow the call.
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    program = ctypes.create_string_buffer(struct.pack("HP", len(rules), ctypes.addressof(code)))
    prctl, word = ctypes.CDLL(None).prctl, ctypes.c_ulong
    no_new_privileges, set_seccomp, by_filter = 38, 22, 2
    assert prctl(no_new_privileges, word(1), word(0), word(0), word(0)) == 0
    assert prctl(set_seccomp, word(by_filter), program, word(0), word(0)) == 0


def raise_descriptor_limit():
    """Raises the soft limit on descriptors to the hard limit, and returns that limit."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    return hard_limit


def run_short_lived_peers(ticket, options, count):
    """Each peer is a forked process that writes through the ticket, and exits without closing anything."""
    for _ in range(count):
        if pid := os.fork():
            assert os.waitpid(pid, 0)[1] == 0
            continue
        try:
            endpoint = crossdock.Endpoint(**options)
            endpoint.write(bytes(KIB), endpoint.open(ticket)).wait()
            os._exit(0)
        finally:
            os._exit(1)
