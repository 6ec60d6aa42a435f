"""Eager sends, which do not wait for their receives, and the flow control that bounds them.

A small CPU tensor travels inside its message. A larger one, or a CUDA tensor, goes to a slot of the receiver.
"""

from collections.abc import Mapping
from typing import Any

import torch

import crossdock
from crossdock._native import Mailbox
from crossdock.distributed._membership import Membership
from crossdock.distributed._messages import (
    EXCHANGE_SERIAL,
    SLOT_BYTES,
    Credit,
    DataMessage,
    Eager,
    InSlot,
    ReadyToSend,
)
from crossdock.distributed._messenger import Messenger
from crossdock.distributed._operation import Slot, Transfers
from crossdock.distributed._slots import OwnSlots, PeerSlots
from crossdock.distributed._tensors import empty_like, fill_from, fill_from_bytes, to_bytes

_INLINE_BYTES = 64 << 10
# Up to this size a message fits a mailbox, with its description, and is then quicker than a slot.
_MAILBOX_BYTES = Mailbox.MAX_PAYLOAD_BYTES - 256
# Eager messages that a rank has not yet received may fill one window. `ReadyToSend` messages that the rank
# has not yet seen may fill a second. With a fixed overhead counted for each message, the total stays well
# inside the limits of an endpoint's notification queue.
_WINDOW_BYTES = 4 << 20
_MESSAGE_OVERHEAD_BYTES = 256
# Most small transfers end within this time, and waiting in place saves two thread switches.
SHORT_WAIT_SECONDS = 200e-6


def _cost(message: DataMessage) -> int:
    """The flow-control credit that a message takes. Messages that are bounded otherwise take none."""
    if isinstance(message, InSlot) or (
        isinstance(message, ReadyToSend) and message.serial == EXCHANGE_SERIAL
    ):
        return 0
    return _MESSAGE_OVERHEAD_BYTES + len(message.data if isinstance(message, Eager) else message.ticket)


class EagerProtocol:
    """One thread at a time may use it. Its work on CUDA tensors goes to the current stream."""

    def __init__(self, membership: Membership, messenger: Messenger) -> None:
        self._membership, self._messenger = membership, messenger
        self.own_slots, self.peer_slots = OwnSlots(membership), PeerSlots(membership)
        self._credit = [_WINDOW_BYTES] * membership.size
        self._credit_owed = [0] * membership.size

    def can_send(self, rank: int, tensor: torch.Tensor | None) -> bool:
        return self._credit[rank] > 0 and (
            tensor is None
            or tensor.nbytes <= (_INLINE_BYTES if tensor.is_cpu else 0)
            or self.peer_slots.has_room(rank, tensor)
        )

    def send(self, tensors: Mapping[int, torch.Tensor | None], tag: int | None, call: str) -> Transfers:
        """Sends tensors that `can_send` has allowed. Returns the transfers that have yet to succeed."""
        sender = self._membership.rank
        unfinished: Transfers = []
        in_slots, writes = [], []
        for rank, tensor in tensors.items():
            if tensor is None or not (nbytes := tensor.nbytes):
                data = b""
            elif (nbytes > _MAILBOX_BYTES or tensor.is_cuda) and self.peer_slots.has_room(rank, tensor):
                number, write = self.peer_slots.write(rank, tensor)
                in_slots.append((rank, InSlot(sender, tag, call, nbytes, number), write))
                writes.append(write)
                continue
            else:
                data = to_bytes(tensor)
            if transfer := self.post(rank, Eager(sender, tag, call, data)):
                unfinished.append((rank, transfer))
        if writes:
            crossdock.wait(writes, SHORT_WAIT_SECONDS)
        for rank, message, write in in_slots:
            has_arrived = write.done() and not write.error
            if not has_arrived:
                unfinished.append((rank, write))
            if transfer := self.post(rank, message, None if has_arrived else write):
                unfinished.append((rank, transfer))
        return unfinished

    def has_room(self, rank: int) -> bool:
        """Whether a `ReadyToSend` may be posted."""
        return self._credit[rank] > -_WINDOW_BYTES

    def post(
        self, rank: int, message: DataMessage, after: crossdock.Transfer | None = None
    ) -> crossdock.Transfer | None:
        """`Messenger.send`, which also takes the message's credit."""
        self._credit[rank] -= _cost(message)
        return self._messenger.send(rank, message, after)

    def add_credit(self, credit: Credit) -> None:
        self._credit[credit.sender] += credit.nbytes

    def receive(
        self,
        message: Eager | InSlot,
        tensor: torch.Tensor | None,
        borrowed: list[Any] | None,
        held: list[Slot],
    ) -> None:
        """Fills a tensor of the message's size, or sets the sender's item of `Round.borrowed`.

        A slot that may still be read is added to `held`. The caller releases those.
        """
        self.return_credit(message)
        if tensor is not None and message.nbytes:
            if isinstance(message, InSlot):
                tensor = self._read_slot(
                    Slot(message.sender, message.slot), tensor, borrowed is not None, held
                )
            else:
                self.expect_more(message, tensor)
                tensor = tensor if borrowed is None else empty_like(tensor)
                fill_from_bytes(tensor, message.data)
        if borrowed is not None:
            borrowed[message.sender] = tensor

    def _read_slot(self, slot: Slot, tensor: torch.Tensor, borrows: bool, held: list[Slot]) -> torch.Tensor:
        """Fills and returns the tensor. With `borrows`, returns another like it."""
        view = self.own_slots.view(slot, tensor.dtype, tensor.shape)
        if borrows and view.get_device() == tensor.get_device():
            held.append(slot)
            return view
        tensor = empty_like(tensor) if borrows else tensor
        fill_from(tensor, view)
        if tensor.is_cpu:
            self.own_slots.release([slot])
        else:
            held.append(slot)
        return tensor

    def expect_more(self, message: DataMessage, tensor: torch.Tensor) -> None:
        """Offers the sender slots, if one could have carried this message's tensor."""
        if message.nbytes <= SLOT_BYTES:
            self.own_slots.offer(message.sender, tensor.get_device())

    def return_credit(self, message: DataMessage) -> None:
        sender = message.sender
        self._credit_owed[sender] += _cost(message)
        if self._credit_owed[sender] >= _WINDOW_BYTES // 4:
            self._membership.send(sender, Credit(self._membership.rank, self._credit_owed[sender]))
            self._credit_owed[sender] = 0

    def close(self) -> None:
        """Cancels the writes to peers' slots, and drops this rank's own. No stream may still read those."""
        self.peer_slots.close()
        self.own_slots.close()
