"""Altered tickets with valid checksums, which only the owner's own checks can refuse."""

import hmac
import os
import struct

from crossdock._native import WIRE_VERSION

PREAMBLE = b"XDCK" + struct.pack("<I", WIRE_VERSION)


def with_checksum(body):
    checksum = 0xCBF29CE484222325
    for byte in body:
        checksum = (checksum ^ byte) * 0x100000001B3 % 2**64
    return bytes(body) + struct.pack("<Q", checksum)


def _body_and_access(ticket):
    """Returns the ticket without its checksum, and the offset of its access byte."""
    offset = 16
    for _ in ("name", "address"):
        offset += 4 + struct.unpack_from("<I", ticket, offset)[0]
    return bytearray(ticket[:-8]), offset + 24


def key_of(ticket):
    body, access = _body_and_access(ticket)
    return bytes(body[access - 16 : access])


def hello_for(ticket):
    """Returns the first bytes with which a new holder of the ticket opens a connection."""
    body, access = _body_and_access(ticket)
    public_key, nonce = os.urandom(32), os.urandom(16)
    proof = body[access - 24 : access - 16] + hmac.digest(key_of(ticket), b"\x01" + nonce, "sha256")[:16]
    hello = public_key + body[8:16] + nonce + bytes(16) + struct.pack("<I", 1) + proof
    return PREAMBLE + struct.pack("<IHH", len(hello), 1, 0) + hello


def with_wrong_key(ticket):
    body, access = _body_and_access(ticket)
    body[access - 1] ^= 1
    return with_checksum(body)


def with_write_access(ticket):
    body, access = _body_and_access(ticket)
    assert body[access] == 1
    body[access] = 3
    return with_checksum(body)


def with_more_bytes(ticket):
    """Doubles the length. The ticket must have one unnamed span."""
    body, access = _body_and_access(ticket)
    length = access + 10
    struct.pack_into("<Q", body, length, 2 * struct.unpack_from("<Q", body, length)[0])
    return with_checksum(body)


def with_description(ticket, description):
    """Sets the tensor's description. The ticket must have one unnamed span, with no description yet."""
    return with_checksum(ticket[:-12] + struct.pack("<I", len(description)) + description)
