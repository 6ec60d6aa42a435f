"""The messages between the ranks of a group.

Each message is `PREFIX`, and then a msgpack map. It travels as one notification, or through a mailbox.
Only a process that holds a rank's ticket can reach either. A notification of `PREFIX` alone is a wake-up.
"""

from typing import Annotated

from msgspec import Meta

from crossdock._native import Mailbox
from crossdock._runtime.messages import MAX_INTEGER, Count, Decoder, Message, encode
from crossdock.distributed._errors import ERROR_TYPES, GroupError

PREFIX = b"\0crossdock.distributed"
MAX_REASON_CHARACTERS = 4096
SLOT_BYTES, SLOTS_OF_A_KIND = Mailbox.SLOT_BYTES, Mailbox.SLOTS_OF_A_KIND
# The serial number of every `ReadyToSend` of a `TicketExchange`. A rank sends another only after the `Ack`.
EXCHANGE_SERIAL = MAX_INTEGER
_MAX_NOTIFICATION_BYTES = 1 << 20
_BLANK_SLOT, _BLANK_NUMBER = 2**8 - 1, 2**64 - 1

# A collective's tag is None.
_Tag = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None
_Call = Annotated[str, Meta(max_length=1024)]


class _FromRank(Message, tag_field="kind", gc=False):
    sender: Count


class Eager(_FromRank, tag="eager"):
    """Carries a tensor's bytes. `call` must equal the receiver's `Call.text`.

    `number` counts the data messages that the sender has sent to this rank before.
    """

    tag: _Tag
    call: _Call
    data: bytes
    number: Count = 0

    @property
    def nbytes(self) -> int:
        return len(self.data)


class InSlot(_FromRank, tag="slot"):
    """Says that a tensor's bytes lie in one of the slots that this rank has offered to the sender.

    With no bytes, it names no slot. `SlotExchange` relies on the order of the last two fields.
    """

    tag: _Tag
    call: _Call
    nbytes: Annotated[int, Meta(ge=0, le=SLOT_BYTES)]
    slot: Annotated[int, Meta(ge=0, lt=2 * SLOTS_OF_A_KIND)]
    number: Count = 0


class ReadyToSend(_FromRank, tag="ready"):
    """Carries a ticket through which the receiver reads a tensor. With no bytes to read, `ticket` is empty.

    `fingerprint` is empty unless some rank's collective has overtaken another: see `CollectiveOrder`.
    `TicketExchange` relies on the order of the last two fields.
    """

    tag: _Tag
    call: _Call
    serial: Count
    nbytes: Count
    fingerprint: bytes
    ticket: bytes
    number: Count = 0


class Ack(_FromRank, tag="ack"):
    """Says that the sender has finished reading the tensor of the `ReadyToSend` with this serial number."""

    serial: Count


class Credit(_FromRank, tag="credit"):
    """Returns flow-control credit for messages that the sender has consumed. With none, it is a greeting."""

    nbytes: Count


class Offer(_FromRank, tag="offer"):
    """Carries the ticket of slots that the sender has set aside for this rank."""

    on_gpu: bool
    ticket: bytes


class Leave(_FromRank, tag="leave"):
    """Says that the sender will send nothing more. If it failed, `error` indexes `ERROR_TYPES`."""

    error: Annotated[int, Meta(ge=0, lt=len(ERROR_TYPES))] | None
    reason: Annotated[str, Meta(max_length=MAX_REASON_CHARACTERS)]


DataMessage = Eager | InSlot | ReadyToSend
GroupMessage = DataMessage | Ack | Credit | Offer | Leave

_DECODER: Decoder[GroupMessage] = Decoder(GroupMessage, "a message of the group", _MAX_NOTIFICATION_BYTES)


def pack(message: GroupMessage) -> bytes:
    return PREFIX + encode(message)


def blank_in_slot(sender: int, tag: int | None, call: str, nbytes: int) -> bytes:
    """Packs an `InSlot` for a `SlotExchange`, which fills in the slot and the number."""
    return pack(InSlot(sender, tag, call, nbytes, _BLANK_SLOT, _BLANK_NUMBER))


def blank_ready_to_send(sender: int, tag: int | None, call: str, nbytes: int) -> bytes:
    """Packs a `ReadyToSend` for a `TicketExchange`, which fills in its ticket and number."""
    return pack(ReadyToSend(sender, tag, call, EXCHANGE_SERIAL, nbytes, b"", b"", _BLANK_NUMBER))


def unpack(payload: bytes, group_size: int) -> GroupMessage:
    """Raises GroupError unless the payload is a well-formed message from a rank of the group."""
    try:
        message = _DECODER.decode(memoryview(payload)[len(PREFIX) :])
    except ValueError as error:
        raise GroupError(str(error)) from None
    if message.sender >= group_size:
        raise GroupError("a message of the group has an unknown sender")
    return message
