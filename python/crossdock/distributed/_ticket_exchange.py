"""Runs a round of large tensors between the ranks of one host in native code, for as long as nobody is late.

The messages are those of any rendezvous. So the ranks need not agree on who runs a round this way, and the
scheduler can go on from wherever native code stops.
"""

import functools
from typing import Any

from crossdock import _native
from crossdock.distributed._matching import MatchQueues
from crossdock.distributed._membership import Membership
from crossdock.distributed._messages import (
    EXCHANGE_SERIAL,
    SLOT_BYTES,
    Ack,
    DataMessage,
    ReadyToSend,
    blank_ready_to_send,
    pack,
)
from crossdock.distributed._messenger import Messenger
from crossdock.distributed._operation import Operation, Round
from crossdock.distributed._rendezvous import RendezvousProtocol
from crossdock.distributed._tensors import CPU, nbytes_of

# A round polls for so long for the neighbours' tickets, and as long for their acknowledgements.
_PATIENCE_SECONDS = 1e-3
# Beyond these sizes the messages hardly count. On the host, polling would then slow the threads that copy.
_MOST_HOST_BYTES, _MOST_GPU_BYTES = 4 << 20, 256 << 20

_blank = functools.lru_cache(1024)(blank_ready_to_send)


@functools.lru_cache(256)
def _ack(sender: int, serial: int = EXCHANGE_SERIAL) -> bytes:
    return pack(Ack(sender, serial))


class TicketExchanges:
    """Only the thread that has the scheduler may use it, and only while there is one operation."""

    def __init__(
        self,
        membership: Membership,
        messenger: Messenger,
        rendezvous: RendezvousProtocol,
        unexpected: MatchQueues[DataMessage],
    ) -> None:
        self._membership, self._messenger = membership, messenger
        self._rendezvous, self._unexpected = rendezvous, unexpected

    def run(self, operation: Operation, round_: Round) -> Round:
        """Does what it can of a round, and returns the rest."""
        if not self._suits(operation, round_) or (receives := self._receives(operation, round_)) is None:
            return round_
        own, rings, tag, text = self._membership.rank, self._membership.rings, operation.tag, operation.text
        sends = []
        for rank, tensor in round_.sends.items():
            blank = _blank(own, tag, text, nbytes := nbytes_of(tensor))
            sends.append((rings[rank], rank, tensor if nbytes else None, blank, _ack(rank)))
        exchange = _native.TicketExchange(self._membership.mailbox, sends, receives)
        try:
            if not exchange.send():
                return round_
            if round_.while_in_flight:
                round_.while_in_flight()
            has_read, acks = exchange.finish(_PATIENCE_SECONDS)
        finally:
            operation.tickets += exchange.tickets()
        for _, rank, *_ in sends[acks:]:
            self._rendezvous.expect_ack(operation, rank, EXCHANGE_SERIAL)
        operation.transfers += self._messenger.unconfirmed({*round_.sends, *round_.receives})
        if not has_read:
            return Round({}, round_.receives)
        for rank in round_.receives:
            operation.source = rank
            self._unexpected.take((rank, tag))
        return Round({}, {})

    def _suits(self, operation: Operation, round_: Round) -> bool:
        received = [*map(nbytes_of, round_.receives.values())]
        largest = max([0, *received, *map(nbytes_of, round_.sends.values())])
        most = _MOST_GPU_BYTES if operation.stream else _MOST_HOST_BYTES
        return (
            SLOT_BYTES < largest <= most
            and sum(received) <= most
            and not (operation.after or operation.fingerprint or self._membership.has_losses())
            and round_.borrowed is None
            and self._membership.rings.keys() >= {*round_.sends, *round_.receives}
            and self._messenger.holds_no_message()
        )

    def _receives(self, operation: Operation, round_: Round) -> list[Any] | None:
        """Describes the receives. Returns None if a message has come that is not the expected ticket."""
        own, rings, tag, text = self._membership.rank, self._membership.rings, operation.tag, operation.text
        receives = []
        for rank, tensor in round_.receives.items():
            nbytes, message = nbytes_of(tensor), self._unexpected.peek((rank, tag))
            if message is None:
                known = _blank(rank, tag, text, nbytes), _ack(own), b""
            elif isinstance(message, ReadyToSend) and (message.call, message.nbytes, message.fingerprint) == (
                text,
                nbytes,
                b"",
            ):
                known = b"", _ack(own, message.serial), message.ticket
            else:
                return None
            place = (CPU, 0) if tensor is None else (tensor.get_device(), tensor.data_ptr())
            receives.append((rings[rank], rank, *place, nbytes, *known))
        return receives
