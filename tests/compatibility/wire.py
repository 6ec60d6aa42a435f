"""What the recorder and the replays share: the scenes, and just enough of the formats to re-address them.

A recorded port may be anyone's by now, so nothing is replayed until its address is one of the test's own.
"""

import socket
import struct

import crossdock
import msgpack
import numpy as np
import zmq
from crossdock import kv
from harness.waiting import PATIENCE

PREAMBLE_BYTES, FRAME_HEADER_BYTES = 8, 8
KV_PREFIX = b"\0crossdock.kv"

DATA = bytes(range(1, 33))
LANDED = DATA[16:] + bytes(32) + DATA[:16]


def tcp_endpoint(name):
    return crossdock.Endpoint(name, listen="127.0.0.1", transports=["tcp"], timeout=PATIENCE)


def export_cache(owner):
    cache = np.zeros(64, np.uint8)
    return cache, owner.export({"cache": cache, "signal": np.zeros(1, np.uint64)}, access="rw")


def write_blocks(holder, remote):
    return holder.write(np.frombuffer(DATA, np.uint8).copy(), remote["cache"].blocks([3, 0], 16))


def prefill_cache():
    layers = np.arange(2 * 2 * 2 * 2 * 4 * 2, dtype=np.float16).reshape(2, 2, 2, 2, 4, 2)
    return layers, kv.Cache(list(layers), "kv block head token dim", model="toy")


def decode_cache():
    layers = np.zeros((2, 3, 2, 2, 2, 2), np.float16)
    return layers, kv.Cache(list(layers), "block kv token head dim", model="toy")


PREFILL_BLOCKS, DECODE_BLOCKS = kv.Blocks([1], 4), kv.Blocks([2, 0], 4)


def text(value):
    return struct.pack("<I", len(value)) + value


def end_of_text(data, start):
    return start + 4 + struct.unpack_from("<I", data, start)[0]


class Ticket:
    def __init__(self, data):
        address_at = end_of_text(data, 16)
        credential_at = end_of_text(data, address_at)
        self._head, self._tail = data[:address_at], data[credential_at:-8]
        self.incarnation = data[8:16]
        self.address = data[address_at + 4 : credential_at].decode()
        self.credential = self._tail[:24]

    def at(self, address):
        body = self._head + text(address.encode()) + self._tail
        checksum = 0xCBF29CE484222325
        for byte in body:
            checksum = (checksum ^ byte) * 0x100000001B3 % 2**64
        return body + struct.pack("<Q", checksum)


class Greeting:
    """A hello or a welcome, with its preamble. The attributes are what differs from one run to the next."""

    def __init__(self, data):
        self._preamble, self._kind, body = data[:8], data[12:16], data[16:]
        card_at = 56 if self._kind[0] == 1 else 0
        self.source, self.target = body[:card_at][:8], body[:card_at][8:16]
        self._pairing, self.credential = body[:card_at][16:32], body[:card_at][32:]
        address_at = end_of_text(body, card_at)
        boot_at = end_of_text(body, address_at)
        key_at = end_of_text(body, boot_at)
        self._name = body[card_at:address_at]
        self.address, self.boot_id = body[address_at + 4 : boot_at].decode(), body[boot_at + 4 : key_at]
        self.key, self._transports = body[key_at : key_at + 16], body[key_at + 16 :]

    def encode(self, **changes):
        vars(self).update(changes)
        body = self.source + self.target + self._pairing + self.credential + self._name
        body += text(self.address.encode()) + text(self.boot_id) + self.key + self._transports
        return self._preamble + struct.pack("<I", len(body)) + self._kind + body


class Stream:
    def __init__(self, stack, connection):
        connection.settimeout(PATIENCE)
        self.send = stack.enter_context(connection).sendall
        self.read = stack.enter_context(connection.makefile("rb")).read

    def frame(self):
        header = self.read(FRAME_HEADER_BYTES)
        return header + self.read(struct.unpack_from("<I", header)[0])

    def greeting(self):
        return self.read(PREAMBLE_BYTES) + self.frame()

    def write_request(self):
        header = self.read(40)
        return header + self.read(sum(struct.unpack("<4xI24xQ", header)))


def dial(stack, address):
    host, _, port = address.rpartition(":")
    return Stream(stack, socket.create_connection((host, int(port))))


class Listener:
    def __init__(self, stack):
        self._stack = stack
        self._socket = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self._socket.settimeout(PATIENCE)
        self.address = f"127.0.0.1:{self._socket.getsockname()[1]}"

    def accept(self):
        return Stream(self._stack, self._socket.accept()[0])


def changed(packed, **changes):
    return msgpack.packb(msgpack.unpackb(packed) | changes)


class StandIn:
    """A plain endpoint that takes the place of a kv.Worker."""

    HEADER_BYTES = len(KV_PREFIX) + 16

    def __init__(self, endpoint):
        self.endpoint = endpoint
        self._word = endpoint.export(np.zeros(1, np.uint64))

    def adopt(self, manifest):
        return changed(manifest, ticket=self._word)

    def tell(self, worker, message):
        manifest = msgpack.unpackb(worker.manifest)
        payload = KV_PREFIX + manifest["worker"] + message[self.HEADER_BYTES :]
        self.endpoint.notify(self.endpoint.open(manifest["ticket"]).peer, payload).wait()

    def hear(self):
        (note,) = self.endpoint.notifications(PATIENCE, prefix=KV_PREFIX)
        return note.payload

    @classmethod
    def fields(cls, message):
        return msgpack.unpackb(message[cls.HEADER_BYTES :])

    @classmethod
    def edited(cls, message, **changes):
        return message[: cls.HEADER_BYTES] + changed(message[cls.HEADER_BYTES :], **changes)

    @classmethod
    def ticket_in(cls, accept):
        return cls.fields(accept)["parts"][0]["groups"][0]["ticket"]

    @classmethod
    def with_ticket(cls, accept, ticket):
        parts = cls.fields(accept)["parts"]
        parts[0]["groups"][0]["ticket"] = ticket
        return cls.edited(accept, parts=parts)


def zmq_socket(stack, kind):
    made = stack.enter_context(stack.enter_context(zmq.Context()).socket(kind))
    made.linger, made.rcvtimeo = 0, int(1000 * PATIENCE)
    return made
