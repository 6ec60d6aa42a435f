"""A client's requests. Each is safe to repeat, so one that gets no answer is sent again."""

import itertools
import math
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import zmq

import crossdock
from crossdock._messages import Fields, pack, unpack
from crossdock._native import WIRE_VERSION
from crossdock.directory import _key_file, _libzmq, _messages
from crossdock.directory._address import Address
from crossdock.directory._curve import CurveKeys

IDLE_SOCKETS = 4
FIRST_BEAT = 0.5  # until the server has given its own
MIN_SOCKET_SECONDS = 2.0  # time for a handshake, however short a beat is


class Connection:
    """Safe from any thread: each request has a socket to itself while it lasts."""

    def __init__(self, address: str, key: str | None) -> None:
        self.address = Address.parse(address, _messages.DEFAULT_PORT)
        self.beat = FIRST_BEAT
        self.closed = False
        _libzmq.require_descriptors()  # first, since a key file that can't be opened would hide the cause
        self._hint = "is it running, and has it the same key?"
        if key is None:
            path = self._own_key_file()
            key = _key_file.read_key(path)
            self._hint += (
                f" This client uses {path}; if the server is another host's or user's, "
                f"copy the server's {_key_file.DEFAULT_PATH} there, or give both a key"
            )
        self._keys = CurveKeys(key)
        self._pid = os.getpid()
        self._ids = itertools.count(1)
        self._lock = threading.RLock()  # a signal handler may close the client
        self._users = 0
        self._idle: list[zmq.Socket[bytes]] = []
        self._context = _libzmq.start_context()
        self._closing = open(os.eventfd(0), "wb", buffering=0)  # noqa: SIM115

    @property
    def inherited(self) -> bool:
        return os.getpid() != self._pid

    def require_open(self) -> None:
        """Call it before taking any lock: in a forked child, one may be held for ever."""
        if self.inherited:
            raise crossdock.Error("this directory client is the parent process's; make another after a fork")
        if self.closed:
            raise ValueError("this directory client is closed")

    def ask(self, op: str, fields: dict[str, Any], deadline: float) -> Fields:
        """Raises Timeout at the deadline, and ValueError for a malformed reply."""
        request_id = next(self._ids)
        request = pack({"version": WIRE_VERSION, "id": request_id, "op": op} | fields)
        hint = self._hint
        with self._in_use():
            while time.monotonic() < deadline:
                # The server may hold a `list` for a beat and a half.
                patience = self.beat * (2 if op == "list" else 1)
                try:
                    socket = self._take()
                except OSError as error:  # a name may come to resolve once the server has started
                    hint = str(error)
                    self._readable(None, min(deadline, time.monotonic() + self.beat))
                    continue
                # ZeroMQ gives up for good on some failed handshakes, and can't see a host vanish.
                # So a socket that stays silent is replaced.
                give_up = min(deadline, time.monotonic() + max(2 * patience, MIN_SOCKET_SECONDS))
                reply = None
                try:
                    reply = self._exchange(socket, request, request_id, patience, give_up)
                finally:
                    self._give_back(socket, sound=reply is not None)
                if reply is not None:
                    return self._accept(op, reply)
        try:
            _libzmq.require_descriptors(2)  # ZeroMQ says nothing when it has none to connect with
        except OSError as error:
            hint = str(error)
        raise crossdock.Timeout(f"the directory at {self.address} did not answer; {hint}")

    def close(self) -> None:
        """Ends the requests of other threads. The last of them frees the sockets."""
        with self._lock:
            if not self.closed:
                with self._in_use():
                    self.closed = True
                    os.eventfd_write(self._closing.fileno(), 1)

    def _own_key_file(self) -> Path:
        """A key made here would be of no use with a server elsewhere."""
        if found := _key_file.find_own_key():
            return found
        if not self.address.is_loopback():
            raise ValueError(
                f"the directory at {self.address} needs a key: copy the file {_key_file.DEFAULT_PATH} "
                "from the server's host to this one, or give both sides a key"
            )
        return _key_file.make_own_key()

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        self.require_open()
        with self._lock:
            self.require_open()
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if self.closed and not self._users:
                    self._context.destroy()
                    self._closing.close()

    def _take(self) -> "zmq.Socket[bytes]":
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
        socket.maxmsgsize = _messages.MAX_REPLY
        socket.ipv6 = address.is_ipv6
        self._keys.secure_client(socket)
        socket.connect(f"tcp://{address}")
        return socket

    def _give_back(self, socket: "zmq.Socket[bytes]", sound: bool) -> None:
        with self._lock:
            if sound and len(self._idle) < IDLE_SOCKETS:
                self._idle.append(socket)
            else:
                socket.close()

    def _exchange(
        self, socket: "zmq.Socket[bytes]", request: bytes, request_id: int, patience: float, give_up: float
    ) -> Fields | None:
        while (now := time.monotonic()) < give_up:
            try:
                socket.send(request, zmq.NOBLOCK)
            except zmq.Again:
                self._readable(None, min(give_up, now + patience))
                return None
            while self._readable(socket, min(give_up, now + patience)):
                reply = unpack(socket.recv_multipart()[0], "the directory's reply", _messages.MAX_REPLY)
                if reply.integer("id") == request_id:
                    return reply
        return None

    def _readable(self, socket: "zmq.Socket[bytes] | None", until: float) -> bool:
        if (seconds := until - time.monotonic()) <= 0:
            return False
        poller = zmq.Poller()
        poller.register(self._closing.fileno(), zmq.POLLIN)
        if socket is not None:
            poller.register(socket, zmq.POLLIN)
        ready = poller.poll(math.ceil(1000 * seconds))
        self.require_open()
        return bool(ready)

    def _accept(self, op: str, reply: Fields) -> Fields:
        if (version := reply.integer("version")) != WIRE_VERSION:
            raise crossdock.Error(
                f"the directory at {self.address} speaks version {version} of the protocol, "
                f"and this crossdock version {WIRE_VERSION}; install the same release on both"
            )
        if (status := reply.text("status")) != "ok":
            kind = crossdock.LimitExceeded if status == "full" else crossdock.Error
            raise kind(f"the directory at {self.address} refused the request: {reply.text('reason', 1024)!r}")
        reply.only(*_messages.REPLY_HEADER, *_messages.REPLY_FIELDS[op])
        timeout = min(max(reply.number("timeout"), _messages.MIN_TIMEOUT), _messages.MAX_TIMEOUT)
        self.beat = timeout / _messages.BEATS_PER_TIMEOUT
        return reply
