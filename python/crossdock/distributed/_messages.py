"""The notifications between ranks. Only holders of a member's ticket can send one."""

import struct
from typing import NamedTuple

from crossdock.distributed._errors import ERROR_TYPES, GroupError

PREFIX = b"\0crossdock.distributed"

# DATA holds a tensor's bytes, and OFFER a ticket to read them by. A ACK says that an offer has been read.
# CREDIT returns room for more of both. A LEAVE says why a rank will send nothing more.
DATA, OFFER, ACK, CREDIT, LEAVE = range(5)
LEFT = len(ERROR_TYPES)  # a farewell with no error

_HEADER = struct.Struct(f"<{len(PREFIX)}sBI?qQQHI")


class Message(NamedTuple):
    kind: int
    sender: int
    number: int = 0  # an offer's serial, or the kind of error in a farewell
    nbytes: int = 0
    tag: int | None = None
    call: str = ""
    body: bytes = b""
    fingerprint: bytes = b""

    def pack(self) -> bytes:
        kind, sender, number, nbytes, tag, call, body, fingerprint = self
        text = call.encode()
        header = _HEADER.pack(
            PREFIX, kind, sender, tag is not None, tag or 0, number, nbytes, len(text), len(fingerprint)
        )
        return b"".join((header, text, fingerprint, body))


def malformed(what: str) -> GroupError:
    return GroupError(f"a message of the group has {what}")


def unpack(payload: bytes, group_size: int) -> Message:
    if len(payload) < _HEADER.size:
        raise malformed("a short header")
    _, kind, sender, tagged, tag, number, nbytes, length, fingerprint_length = _HEADER.unpack_from(payload)
    call_end = _HEADER.size + length
    end = call_end + fingerprint_length
    if sender >= group_size:
        raise malformed("an unknown sender")
    if kind > LEAVE or (kind == LEAVE and number > LEFT):
        raise malformed("an unknown kind")
    if len(payload) < end or (kind == DATA and len(payload) != end + nbytes):
        raise malformed("the wrong length")
    call = payload[_HEADER.size : call_end].decode(errors="replace")
    return Message(
        kind, sender, number, nbytes, tag if tagged else None, call, payload[end:], payload[call_end:end]
    )
