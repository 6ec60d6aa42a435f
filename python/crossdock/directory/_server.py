"""The directory server's sockets and thread. `Service` decides what to reply."""

import ipaddress
import math
import os
import socket
import threading
from contextlib import ExitStack, suppress

import zmq

from crossdock._runtime.arguments import as_seconds
from crossdock._runtime.fork import ForkGuard
from crossdock.directory import _key_file, _libzmq
from crossdock.directory._address import Address
from crossdock.directory._curve import CurveKeys
from crossdock.directory._messages import HEARTBEATS_PER_TIMEOUT, MAX_REQUEST_BYTES, MAX_TIMEOUT, MIN_TIMEOUT
from crossdock.directory._service import Service

QUEUED_MESSAGES = 16  # The limit applies to each connection, in each direction.
REQUESTS_PER_TICK = 256
THROTTLE_SECONDS = 0.25  # libzmq's thread sleeps this long at a time while it can't accept a connection.


class Server:
    """Serves a directory from a thread of this process, and keeps nothing on disk.

    `listen` is "host:port", or "host" for a free port. With no `key`, the server uses the user's key file. A
    worker's entry expires after `timeout` seconds without a heartbeat.
    """

    def __init__(self, listen: str = "127.0.0.1", *, key: str | None = None, timeout: float = 10.0) -> None:
        timeout = as_seconds(timeout, "the timeout")
        if not MIN_TIMEOUT <= timeout <= MAX_TIMEOUT:
            raise ValueError(f"the timeout must be {MIN_TIMEOUT:g} to {MAX_TIMEOUT:g} seconds, not {timeout}")
        address = Address.parse(listen, 0)
        # Check this first, because an error from opening the key file would hide the cause.
        _libzmq.require_descriptors()
        self._keys = CurveKeys(_key_file.read_key(_key_file.make_default_key_file()) if key is None else key)
        self._pause = min(THROTTLE_SECONDS, timeout / HEARTBEATS_PER_TIMEOUT / 2)
        self._fork_guard = ForkGuard()
        self._service = Service(timeout, self._send)
        with ExitStack() as resources:
            self._listen(address.resolve(), resources)
            self._stop = resources.enter_context(open(os.eventfd(0), "wb", buffering=0))
            self._thread = threading.Thread(target=self._serve, name="crossdock-directory", daemon=True)
            self._thread.start()
            self._resources = resources.pop_all()
        self._closing = threading.RLock()

    @property
    def address(self) -> str:
        """The "host:port" for clients. A server that listens on every interface gives its host's name."""
        return self._address

    def close(self) -> None:
        """Stops serving, and returns once the port is free. Does nothing in a forked child."""
        if self._fork_guard.in_child:
            return
        with self._closing:
            if not self._stop.closed:
                os.eventfd_write(self._stop.fileno(), 1)
                self._thread.join()
                self._resources.close()

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _listen(self, address: Address, resources: ExitStack) -> None:
        family = socket.AF_INET6 if address.is_ipv6 else socket.AF_INET
        try:
            listener = socket.create_server(
                (address.host, address.port), family=family, backlog=socket.SOMAXCONN
            )
        except OSError as error:
            raise OSError(
                error.errno, f"cannot listen on {address}: {os.strerror(error.errno or 0)}"
            ) from None
        resources.enter_context(listener).setblocking(False)
        # Closing the socket would not free the port while a forked child lives, but a shutdown does.
        resources.callback(listener.shutdown, socket.SHUT_RDWR)
        bound = Address(address.host, listener.getsockname()[1])
        everywhere = ipaddress.ip_address(bound.host).is_unspecified
        self._address = str(Address(socket.gethostname(), bound.port) if everywhere else bound)

        context = _libzmq.start_context()
        resources.callback(context.destroy, linger=0)
        self._router = context.socket(zmq.ROUTER)
        self._router.maxmsgsize = MAX_REQUEST_BYTES
        self._router.sndhwm = self._router.rcvhwm = QUEUED_MESSAGES
        self._router.tcp_keepalive = 1  # Keepalives free the connections of hosts that vanish.
        self._router.ipv6 = bound.is_ipv6
        self._zap = self._keys.secure_server(self._router)
        self._throttle = _libzmq.AcceptThrottle(self._router, self._pause)
        self._router.use_fd = os.dup(listener.fileno())
        self._router.bind(f"tcp://{bound}")

    def _serve(self) -> None:
        poller = zmq.Poller()
        for source in (self._stop.fileno(), self._router, self._zap):
            poller.register(source, zmq.POLLIN)
        while True:
            pause = self._throttle.pause_left()
            poller.register(self._throttle.failures, 0 if pause else zmq.POLLIN)
            ready = dict(poller.poll(math.ceil(1000 * min(self._service.tick(), pause or math.inf))))
            if self._stop.fileno() in ready:
                return
            # Update the clock, so that the requests below get the time at which they arrived.
            self._service.tick()
            if self._throttle.failures in ready:
                self._throttle.read()
            if self._zap in ready:
                self._keys.authenticate(self._zap)
            with suppress(zmq.Again):
                for _ in range(REQUESTS_PER_TICK):
                    routing_id, *frames = self._router.recv_multipart(zmq.NOBLOCK)
                    if len(frames) == 1:
                        self._service.handle(routing_id, frames[0])

    def _send(self, routing_id: bytes, data: bytes) -> None:
        """Never blocks, because a ROUTER socket drops what a slow or departed client can't take."""
        # Reading EVENTS refreshes ZeroMQ's count of queued messages. With a stale count, the send could drop
        # a reply to a client that keeps up.
        self._router.getsockopt(zmq.EVENTS)
        self._router.send_multipart([routing_id, data])
