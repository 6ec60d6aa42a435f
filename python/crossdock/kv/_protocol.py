"""The messages of a hand-off, which travel as notifications. docs/protocol.md describes the exchange."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import crossdock
from crossdock._messages import Fields, pack, unpack
from crossdock._runtime.text import escaped
from crossdock.kv._errors import Aborted, Corrupted, Expired, Mismatch
from crossdock.kv._manifest import ID_BYTES, MAX_BYTES, MAX_PARTS

# The endpoint gives such notifications only to those who ask for them by prefix.
PREFIX = b"\0crossdock.kv"
MAX_REASON_BYTES = 1024

_HEADER = "kind", "worker", "request", "sending", "serial"
_FURTHER_FIELDS = {
    "offer": ("pull", "parts"),
    "accept": ("parts",),
    "grant": ("part", "first_layer", "layers", "ticket"),
    "checksum": ("part", "value"),
    "renew": ("seconds",),
    "abort": ("fault", "reason"),
}

# Subclasses come first.
_FAULTS: dict[str, type[crossdock.Error]] = {
    "expired": Expired,
    "mismatch": Mismatch,
    "corrupted": Corrupted,
    "peer_lost": crossdock.PeerLost,
    "timeout": crossdock.Timeout,
}


class Key(NamedTuple):
    """One request's dealings with one other worker."""

    worker: bytes
    request: str
    sending: bool  # whether this side sends


@dataclass(frozen=True)
class Message:
    kind: str
    key: Key
    serial: int  # the sender's number for this hand-off, which tells it from an earlier one of the same name
    fields: Fields

    @staticmethod
    def encode(worker: bytes, request: str, sending: bool, serial: int, kind: str, **fields: Any) -> bytes:
        """`worker` and `sending` are its author's."""
        header = {"kind": kind, "worker": worker, "request": request, "sending": sending, "serial": serial}
        return pack(header | fields)

    @staticmethod
    def decode(body: bytes) -> "Message":
        fields = unpack(body, "a hand-off's message", MAX_BYTES)
        key = Key(fields.binary("worker", ID_BYTES), fields.text("request"), not fields.flag("sending"))
        return Message(fields.text("kind"), key, fields.integer("serial"), fields)

    def refuse_unknown_fields(self) -> None:
        self.fields.only(*_HEADER, *_FURTHER_FIELDS.get(self.kind, ()))


@dataclass(frozen=True)
class Offer:
    serial: int
    pull: bool
    tokens: dict[str, range]
    checksums: frozenset[str]

    @staticmethod
    def of(message: Message) -> "Offer":
        message.refuse_unknown_fields()
        parts = {
            part.text("name"): part.only("name", "start", "stop", "checksum")
            for part in message.fields.records("parts", MAX_PARTS)
        }
        return Offer(
            message.serial,
            message.fields.flag("pull"),
            {name: range(part.integer("start"), part.integer("stop")) for name, part in parts.items()},
            frozenset(name for name, part in parts.items() if part.flag("checksum")),
        )


def describe_failure(error: Exception) -> dict[str, Any]:
    fault = next((name for name, kind in _FAULTS.items() if isinstance(error, kind)), "aborted")
    reason = str(error).encode(errors="replace")[:MAX_REASON_BYTES].decode(errors="ignore")
    return {"fault": fault, "reason": reason}


def read_failure(message: Message, peer: str) -> crossdock.Error:
    message.refuse_unknown_fields()
    reason = message.fields.text("reason", MAX_REASON_BYTES)
    return _FAULTS.get(message.fields.text("fault"), Aborted)(f"at {peer!r}: {escaped(reason)}")
