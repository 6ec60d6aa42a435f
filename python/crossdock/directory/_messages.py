"""The messages between the server and its clients, and their limits. See docs/internals/directory.md."""

from dataclasses import dataclass, field
from typing import Annotated

from msgspec import Meta

from crossdock._native import WIRE_VERSION
from crossdock._runtime.arguments import check_name
from crossdock._runtime.messages import Count, Decoder, Header, Message, Name, Seconds

DEFAULT_PORT = 18521

MAX_MANIFEST_BYTES = 64 << 10
MAX_ENTRIES = 8192
MAX_REQUEST_BYTES = 128 << 10
MAX_REPLY_BYTES = 1 << 20
MAX_REASON_CHARACTERS = 1024
CLIENT_ID_BYTES = 16

MIN_TIMEOUT = 0.1
MAX_TIMEOUT = 3600.0
HEARTBEATS_PER_TIMEOUT = 4

_ClientId = Annotated[bytes, Meta(max_length=CLIENT_ID_BYTES)]
_Manifest = Annotated[bytes, Meta(max_length=MAX_MANIFEST_BYTES)]
_Ids = Annotated[list[Count], Meta(max_length=MAX_ENTRIES)]


@dataclass(frozen=True)
class Entry:
    """A registered worker. The manifest may hold a secret, so the repr leaves it out."""

    name: str
    role: str
    manifest: bytes = field(repr=False)


def check_name_or_role(what: str, value: str) -> str:
    """Refuses an empty name or role, because in a `ListRequest` the empty string matches any."""
    return check_name(f"the {what}", value, least=1)


def checked_entry(name: str, role: str, manifest: bytes) -> Entry:
    return Entry(check_name_or_role("name", name), check_name_or_role("role", role), manifest)


class Envelope(Header):
    """The fields that are read first, so that a message of another version can be refused clearly."""

    version: Count
    id: Count


class _Request(Message, tag_field="op", kw_only=True):
    version: Count = WIRE_VERSION
    id: Count = 0  # `Connection.call` numbers each request.


class RegisterRequest(_Request, tag="register"):
    """Adds or replaces an entry. A client gives each of its registrations a higher id than the last."""

    client_id: _ClientId
    registration_id: Count
    name: Name
    role: Name
    manifest: _Manifest


class HeartbeatRequest(_Request, tag="heartbeat"):
    client_id: _ClientId
    registration_ids: _Ids


class UnregisterRequest(_Request, tag="unregister"):
    client_id: _ClientId
    registration_ids: _Ids


class ListRequest(_Request, tag="list"):
    """Asks for the entries that match `role` and `name`. The other fields say what the client has already."""

    role: Name
    name: Name
    server_id: Count
    newest_serial: Count
    count: Count

    def __post_init__(self) -> None:
        check_name("the role", self.role)
        check_name("the name", self.name)


Request = RegisterRequest | HeartbeatRequest | UnregisterRequest | ListRequest


class Reply(Message, tag_field="status", tag="ok"):
    """The fields of every reply, and the whole reply to an `UnregisterRequest`."""

    version: Count
    id: Count
    server_id: Count  # The server picks a random id each time it starts.
    uptime: Seconds
    timeout: Seconds


class RegisterReply(Reply):
    taken: bool  # Whether another client has the name.
    last_heartbeat: Seconds  # The server's uptime at the last heartbeat for the name.


class HeartbeatReply(Reply):
    unknown: _Ids  # The registrations that the server does not have.


class ListedEntry(Message):
    serial: Count
    name: Name
    role: Name
    manifest: _Manifest


class ListReply(Reply):
    serials: _Ids  # The serial number of every matching entry.
    entries: Annotated[list[ListedEntry], Meta(max_length=MAX_ENTRIES)]  # One page of the new entries.


class Refused(Reply, tag="refused"):
    reason: Annotated[str, Meta(max_length=MAX_REASON_CHARACTERS)]


class Full(Refused, tag="full"):
    """Refuses a valid request because the server has reached a limit."""


REQUEST_ENVELOPE = Decoder(Envelope, "the request", MAX_REQUEST_BYTES)
REQUEST: Decoder[Request] = Decoder(Request, "the request", MAX_REQUEST_BYTES)
REPLY_ENVELOPE = Decoder(Envelope, "the directory's reply", MAX_REPLY_BYTES)
# A reply does not name its operation, so the client picks the decoder by the reply that it expects.
REPLIES: dict[type[Reply], Decoder[Reply]] = {
    expected: Decoder(expected | Refused | Full, "the directory's reply", MAX_REPLY_BYTES)
    for expected in (Reply, RegisterReply, HeartbeatReply, ListReply)
}
