"""Sends a client's requests to the server. Every request is safe to repeat, so a lost one is sent again."""

import itertools
import math
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar, cast

import zmq

import crossdock
from crossdock._native import WIRE_VERSION
from crossdock._runtime.fork import ForkGuard
from crossdock._runtime.messages import encode
from crossdock.directory import _key_file, _libzmq
from crossdock.directory._address import Address
from crossdock.directory._curve import CurveKeys
from crossdock.directory._messages import (
    DEFAULT_PORT,
    HEARTBEATS_PER_TIMEOUT,
    MAX_REPLY_BYTES,
    MAX_TIMEOUT,
    MIN_TIMEOUT,
    REPLIES,
    REPLY_ENVELOPE,
    Full,
    ListRequest,
    Refused,
    Reply,
    Request,
)

MAX_IDLE_SOCKETS = 4
DEFAULT_HEARTBEAT_INTERVAL = 0.5  # This applies until a reply gives the server's timeout.
MIN_SOCKET_SECONDS = 2.0  # A socket gets time for its handshake, however short the interval is.

_Reply = TypeVar("_Reply", bound=Reply)


class Connection:
    """A pool of sockets to one server. Any thread may use it: each request has a socket to itself."""

    def __init__(self, address: str, key: str | None) -> None:
        self.address = Address.parse(address, DEFAULT_PORT)
        self.heartbeat_interval = DEFAULT_HEARTBEAT_INTERVAL
        self.closed = False
        # Check this first, because an error from opening the key file would hide the cause.
        _libzmq.require_descriptors()
        self._hint = "is it running, and has it the same key?"
        if key is None:
            path = self._default_key_file()
            key = _key_file.read_key(path)
            self._hint += (
                f" This client uses {path}; if the server is another host's or user's, "
                f"copy the server's {_key_file.DEFAULT_PATH} there, or give both a key"
            )
        self._keys = CurveKeys(key)
        self._fork_guard = ForkGuard()
        self._ids = itertools.count(1)
        # The lock is reentrant, because a signal handler may close the client.
        self._lock = threading.RLock()
        self._active_calls = 0
        self._idle: list[zmq.Socket[bytes]] = []
        self._context = _libzmq.start_context()
        self._closing = open(os.eventfd(0), "wb", buffering=0)  # noqa: SIM115

    @property
    def inherited(self) -> bool:
        """Whether this process is a forked child of the one that made the connection."""
        return self._fork_guard.in_child

    def require_open(self) -> None:
        """Call this before taking any lock, since a forked child may inherit a lock that stays held."""
        if self.inherited:
            raise crossdock.Error("this directory client is the parent process's; make another after a fork")
        if self.closed:
            raise ValueError("this directory client is closed")

    def call(self, request: Request, expected: type[_Reply], deadline: float) -> _Reply:
        """Returns a request's reply. Raises Timeout at the deadline, and ValueError for a malformed reply."""
        request.id = next(self._ids)
        hint = self._hint
        with self._in_use():
            while time.monotonic() < deadline:
                # The server may hold a long poll for one and a half heartbeat intervals.
                resend_seconds = self.heartbeat_interval * (2 if isinstance(request, ListRequest) else 1)
                try:
                    socket = self._acquire_socket()
                except OSError as error:  # The host's name may resolve only once the server has started.
                    hint = str(error)
                    self._wait_readable(None, min(deadline, time.monotonic() + self.heartbeat_interval))
                    continue
                # A socket that stays silent is replaced. ZeroMQ gives up for good after some failed
                # handshakes, and does not notice that a host has vanished.
                replace_at = min(deadline, time.monotonic() + max(2 * resend_seconds, MIN_SOCKET_SECONDS))
                reply = None
                try:
                    reply = self._send_and_wait(socket, request, resend_seconds, replace_at)
                finally:
                    self._release_socket(socket, reusable=reply is not None)
                if reply is not None:
                    return self._decode(reply, expected)
        try:
            # ZeroMQ reports nothing when it has no descriptor to connect with.
            _libzmq.require_descriptors(2)
        except OSError as error:
            hint = str(error)
        raise crossdock.Timeout(f"the directory at {self.address} did not answer; {hint}")

    def close(self) -> None:
        """Ends the requests of other threads. The last request to end frees the sockets."""
        with self._lock:
            if not self.closed:
                with self._in_use():
                    self.closed = True
                    os.eventfd_write(self._closing.fileno(), 1)

    def _default_key_file(self) -> Path:
        """Finds the user's key file. Makes one only for a local server, as no other would have that key."""
        if found := _key_file.find_default_key_file():
            return found
        if not self.address.is_loopback():
            raise ValueError(
                f"the directory at {self.address} needs a key: copy the file {_key_file.DEFAULT_PATH} "
                "from the server's host to this one, or give both sides a key"
            )
        return _key_file.make_default_key_file()

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        self.require_open()
        with self._lock:
            self.require_open()
            self._active_calls += 1
        try:
            yield
        finally:
            with self._lock:
                self._active_calls -= 1
                if self.closed and not self._active_calls:
                    self._context.destroy()
                    self._closing.close()

    def _acquire_socket(self) -> "zmq.Socket[bytes]":
        with self._lock:
            if self._idle:
                return self._idle.pop()
        address = self.address.resolve()
        try:
            with self._lock:
                socket = self._context.socket(zmq.DEALER)
        except zmq.ZMQError as error:
            raise OSError(f"cannot make a socket: {error}") from None
        socket.linger = 0
        socket.maxmsgsize = MAX_REPLY_BYTES
        socket.ipv6 = address.is_ipv6
        self._keys.secure_client(socket)
        socket.connect(f"tcp://{address}")
        return socket

    def _release_socket(self, socket: "zmq.Socket[bytes]", reusable: bool) -> None:
        with self._lock:
            if reusable and len(self._idle) < MAX_IDLE_SOCKETS:
                self._idle.append(socket)
            else:
                socket.close()

    def _send_and_wait(
        self, socket: "zmq.Socket[bytes]", request: Request, resend_seconds: float, deadline: float
    ) -> bytes | None:
        """Sends the request at intervals until its reply comes. Returns None if no reply comes in time."""
        data = encode(request)
        while (now := time.monotonic()) < deadline:
            resend_at = min(deadline, now + resend_seconds)
            try:
                socket.send(data, zmq.NOBLOCK)
            except zmq.Again:
                self._wait_readable(None, resend_at)
                return None
            while self._wait_readable(socket, resend_at):
                reply = socket.recv_multipart()[0]
                # A request that was sent twice earlier may have left a second reply on this socket.
                if (envelope := REPLY_ENVELOPE.decode(reply)).id == request.id:
                    self._check_version(envelope.version)
                    return reply
        return None

    def _wait_readable(self, socket: "zmq.Socket[bytes] | None", until: float) -> bool:
        """Returns whether the socket has a message by `until`. With no socket, only sleeps."""
        if (seconds := until - time.monotonic()) <= 0:
            return False
        poller = zmq.Poller()
        poller.register(self._closing.fileno(), zmq.POLLIN)
        if socket is not None:
            poller.register(socket, zmq.POLLIN)
        ready = poller.poll(math.ceil(1000 * seconds))
        self.require_open()
        return bool(ready)

    def _check_version(self, version: int) -> None:
        if version != WIRE_VERSION:
            raise crossdock.Error(
                f"the directory at {self.address} speaks version {version} of the protocol, "
                f"and this crossdock version {WIRE_VERSION}; install the same release on both"
            )

    def _decode(self, data: bytes, expected: type[_Reply]) -> _Reply:
        reply = REPLIES[expected].decode(data)
        if isinstance(reply, Refused):
            error_type = crossdock.LimitExceeded if isinstance(reply, Full) else crossdock.Error
            raise error_type(f"the directory at {self.address} refused the request: {reply.reason!r}")
        self.heartbeat_interval = min(max(reply.timeout, MIN_TIMEOUT), MAX_TIMEOUT) / HEARTBEATS_PER_TIMEOUT
        return cast(_Reply, reply)
