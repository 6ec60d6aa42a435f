"""The messages of `crossdock check`. On the bootstrap connection, each follows its length.

The server sends `Tickets` and `Machine`, and then answers each `Refill` with a `Digest` until the client
hangs up.
"""

import socket
import struct
from contextlib import suppress
from typing import TypeVar

import crossdock
from crossdock._runtime.messages import Count, Decoder, Message, Name, encode

MAX_MESSAGE_BYTES = 1 << 20
_LENGTH = struct.Struct("<I")

_M = TypeVar("_M", bound=Message)


class Tickets(Message):
    """The server's buffers, by device type: "cpu", and "cuda" if the server uses a GPU."""

    by_device_type: dict[Name, bytes]


class Machine(Message):
    """The server's part of the report, as JSON."""

    description: str


class Refill(Message):
    """Asks the server to hash one of its buffers, and then to fill that buffer from the seed."""

    device_type: Name
    seed: Count


class Digest(Message):
    """The hash of the buffer, as it was before the `Refill`."""

    sha256: Name


class MessageStream:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection

    def send(self, message: Message) -> None:
        data = encode(message)
        self._connection.sendall(_LENGTH.pack(len(data)) + data)

    def receive(self, expected: type[_M]) -> _M:
        """Raises EOFError once the other side has hung up."""
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        if length <= MAX_MESSAGE_BYTES:
            with suppress(ValueError):
                return Decoder(expected, "the message", MAX_MESSAGE_BYTES).decode(self._read(length))
        raise crossdock.Error("the other side is not `crossdock check` of this version")

    def _read(self, nbytes: int) -> bytes:
        data = b""
        while len(data) < nbytes:
            if not (more := self._connection.recv(nbytes - len(data))):
                raise EOFError
            data += more
        return data
