"""The messages of a hand-off. docs/internals/hand-offs.md shows the order in which they are sent."""

from typing import Annotated, NamedTuple

from msgspec import Meta

import crossdock
from crossdock._runtime.messages import Count, Decoder, Header, Message, Name, Positive, Seconds
from crossdock._runtime.text import escaped
from crossdock.kv._errors import Aborted, Corrupted, Expired, Gone, Mismatch
from crossdock.kv._layout import MAX_LAYERS
from crossdock.kv._manifest import MAX_BYTES, MAX_PARTS, Ticket, WorkerId

# An endpoint gives notifications with this prefix only to a caller who asks for the prefix.
PREFIX = b"\0crossdock.kv"
MAX_REASON_BYTES = 1024
# A claim holds a manifest.
MAX_PACKET_BYTES = 2 * MAX_BYTES

Reason = Annotated[str, Meta(max_length=MAX_REASON_BYTES)]

# The errors that keep their type at the peer. A subclass must come before its base.
_ERROR_BY_FAULT: dict[str, type[crossdock.Error]] = {
    "expired": Expired,
    "mismatch": Mismatch,
    "corrupted": Corrupted,
    "peer_lost": crossdock.PeerLost,
    "timeout": crossdock.Timeout,
}


class SessionKey(NamedTuple):
    """Names one hand-off's session with one remote worker."""

    worker_id: bytes  # the remote worker's
    request: str
    sending: bool  # whether this side is the sender


class _Body(Message, tag_field="kind", tag=str.lower):
    """The base of the messages. Each is tagged with its class's name, in lower case."""


class OfferedPart(Message):
    name: Name
    start: Count
    stop: Count
    checksum: bool


class Offer(_Body):
    """From the sender: the parts and tokens of one chunk, and the mode."""

    pull: bool
    parts: Annotated[list[OfferedPart], Meta(max_length=MAX_PARTS)]
    last: bool | None = None  # Whether this is the request's last chunk, if the sender has said.

    def overlaps(self, earlier: "Offer") -> bool:
        """Whether this chunk starts before the end of an earlier one, in some part."""
        stops = {part.name: part.stop for part in earlier.parts}
        return any(part.start < stops.get(part.name, 0) for part in self.parts)

    def follows(self, earlier: "Offer") -> bool:
        """Whether this can be a later chunk of the same request."""
        return not earlier.last and not self.overlaps(earlier)


class AcceptedPart(Message):
    name: Name
    start: Count
    stop: Count
    # For a push, one ticket for each of `ShardTransfer.layer_groups`. For a pull, none.
    tickets: Annotated[list[Ticket], Meta(max_length=MAX_LAYERS)]


class Accept(_Body):
    """From the receiver: the tokens that it needs of each part, and where a push may write."""

    parts: Annotated[list[AcceptedPart], Meta(max_length=MAX_PARTS)]


class Skip(_Body):
    """From the receiver, in place of `Accept`: the earlier chunks had all that it needs."""


class Written(_Body):
    """From the sender of a push: all of its writes have succeeded."""


class Grant(_Body):
    """From the sender of a pull: some layers are ready, and the ticket reads them."""

    part: Name
    first_layer: Count
    layers: Positive
    ticket: Ticket


class Checksum(_Body):
    """From the sender: the checksum of what it has sent of one part."""

    part: Name
    value: Annotated[bytes, Meta(max_length=64)]


class Commit(_Body):
    """From the receiver: it has the chunk. For the last chunk, it has every part from every sender."""


class Renew(_Body):
    """From either side: the lease must last at least this long from now."""

    seconds: Seconds


class Abort(_Body):
    """From either side: the hand-off has failed there."""

    fault: Name
    reason: Reason

    @staticmethod
    def of(error: Exception) -> "Abort":
        fault = next((name for name, kind in _ERROR_BY_FAULT.items() if isinstance(error, kind)), "aborted")
        return Abort(fault, reason_of(error))

    def error(self, peer_name: str) -> crossdock.Error:
        return _ERROR_BY_FAULT.get(self.fault, Aborted)(f"at {peer_name!r}: {escaped(self.reason)}")


# The messages below are about a request as a whole, since their author knows no serial of the sender's.
# Those about a claim carry the receiver's serial, and the others carry 0.


class Claim(_Body):
    """From a receiver: it asks for a request that is, or will be, offered to any holder of the manifest."""

    manifest: bytes  # The receiver's own.
    within: Seconds | None  # How long the sender may take to make the offer.


class Refuse(_Body):
    """From the sender: the claim has failed."""

    reason: Reason

    def error(self, peer_name: str) -> Gone:
        return Gone(f"at {peer_name!r}: {escaped(self.reason)}")


class Unclaim(_Body):
    """From a receiver: the hand-off that made the claim has failed."""

    cause: Abort


class Hold(_Body):
    """From a receiver that has yet to claim: the offer's leases must last at least this long from now."""

    seconds: Seconds


class Decline(_Body):
    """From a receiver: it will never claim the request."""


ToOffers = Claim | Unclaim | Hold | Decline
Body = Offer | Accept | Skip | Written | Grant | Checksum | Commit | Renew | Abort | Refuse | ToOffers


def reason_of(error: Exception) -> str:
    return str(error).encode(errors="replace")[:MAX_REASON_BYTES].decode(errors="ignore")


class PacketHeader(Header):
    """Says which hand-off a message belongs to, from its author's point of view."""

    worker: WorkerId
    request: Name
    sending: bool
    # The sender's number for the hand-off. It tells one chunk, or one use of a name, from another.
    serial: Count

    @property
    def key(self) -> SessionKey:
        """The session's key at the worker that has received the message."""
        return SessionKey(self.worker, self.request, not self.sending)


class Packet(PacketHeader, forbid_unknown_fields=True):
    """What a notification holds, after `PREFIX` and the id of the worker that it is for."""

    body: Body


decode_packet = Decoder(Packet, "a hand-off's message", MAX_PACKET_BYTES).decode
decode_header = Decoder(PacketHeader, "a hand-off's message", MAX_PACKET_BYTES).decode
