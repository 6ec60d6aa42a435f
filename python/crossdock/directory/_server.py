"""The server's sockets and thread."""

import ipaddress
import math
import os
import socket
import threading
from contextlib import ExitStack, suppress

import zmq

from crossdock._runtime.arguments import as_seconds
from crossdock.directory import _key_file, _libzmq, _messages
from crossdock.directory._address import Address
from crossdock.directory._curve import CurveKeys
from crossdock.directory._service import Service

QUEUED_MESSAGES = 16  # for each connection, each way
BATCH = 256  # requests between two looks at the clock
THROTTLE_SECONDS = 0.25  # between ZeroMQ's turns, while it can't accept a connection


class Server:
    """Serves a directory from a thread of this process. It keeps nothing on disk.

    `listen` is "host", for a free port, or "host:port". With no `key`, it uses the user's key file.
    A worker drops out after `timeout` seconds without a heartbeat.
    """

    def __init__(self, listen: str = "127.0.0.1", *, key: str | None = None, timeout: float = 10.0) -> None:
        timeout = as_seconds(timeout, "the timeout")
        if not _messages.MIN_TIMEOUT <= timeout <= _messages.MAX_TIMEOUT:
            raise ValueError(
                f"the timeout must be {_messages.MIN_TIMEOUT:g} to {_messages.MAX_TIMEOUT:g} seconds, "
                f"not {timeout}"
            )
        address = Address.parse(listen, 0)
        _libzmq.require_descriptors()  # first, since a key file that can't be opened would hide the cause
        self._keys = CurveKeys(_key_file.read_key(_key_file.make_own_key()) if key is None else key)
        self._pause = min(THROTTLE_SECONDS, timeout / _messages.BEATS_PER_TIMEOUT / 2)
        self._pid = os.getpid()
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
        """The "host:port" for clients. A server on every interface gives its host's name."""
        return self._address

    def close(self) -> None:
        """Returns once the port is free. In a forked child it does nothing."""
        if os.getpid() != self._pid:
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
        # Closing alone would leave the port taken for as long as a forked child lives.
        resources.callback(listener.shutdown, socket.SHUT_RDWR)
        bound = Address(address.host, listener.getsockname()[1])
        everywhere = ipaddress.ip_address(bound.host).is_unspecified
        self._address = str(Address(socket.gethostname(), bound.port) if everywhere else bound)

        context = _libzmq.start_context()
        resources.callback(context.destroy, linger=0)
        self._router = context.socket(zmq.ROUTER)
        self._router.maxmsgsize = _messages.MAX_REQUEST
        self._router.sndhwm = self._router.rcvhwm = QUEUED_MESSAGES
        self._router.tcp_keepalive = 1  # frees the connections of hosts that vanish
        self._router.ipv6 = bound.is_ipv6
        self._gate = self._keys.secure_server(self._router)
        self._throttle = _libzmq.AcceptThrottle(self._router, self._pause)
        self._router.use_fd = os.dup(listener.fileno())
        self._router.bind(f"tcp://{bound}")

    def _serve(self) -> None:
        poller = zmq.Poller()
        for source in (self._stop.fileno(), self._router, self._gate):
            poller.register(source, zmq.POLLIN)
        while True:
            pause = self._throttle.pause_left()
            poller.register(self._throttle.failures, 0 if pause else zmq.POLLIN)
            ready = dict(poller.poll(math.ceil(1000 * min(self._service.tick(), pause or math.inf))))
            if self._stop.fileno() in ready:
                return
            self._service.tick()  # so that what follows is stamped with the time it came
            if self._throttle.failures in ready:
                self._throttle.read()
            if self._gate in ready:
                self._keys.judge(self._gate)
            with suppress(zmq.Again):
                for _ in range(BATCH):
                    peer, *frames = self._router.recv_multipart(zmq.NOBLOCK)
                    if len(frames) == 1:
                        self._service.handle(peer, frames[0])

    def _send(self, peer: bytes, data: bytes) -> None:
        """Never blocks: a ROUTER drops what a slow or departed peer can't take."""
        # A send alone may go by a stale count of what is queued, and drop a reply to a peer that is quick.
        self._router.getsockopt(zmq.EVENTS)
        self._router.send_multipart([peer, data])
