"""Rendezvous: the sender sends a ticket, and the receiver reads the tensor and acknowledges.

No rank ever writes to another rank's tensors, so failing an operation never has to wait for a peer.
"""

from collections import deque
from collections.abc import Mapping
from itertools import count

import torch

import crossdock
from crossdock.distributed._eager import EagerProtocol
from crossdock.distributed._errors import GroupError
from crossdock.distributed._membership import Membership
from crossdock.distributed._messages import Ack, ReadyToSend
from crossdock.distributed._messenger import Messenger
from crossdock.distributed._operation import Operation
from crossdock.distributed._streams import using
from crossdock.distributed._tensors import empty_like, nbytes_of

# Most reads between the GPUs of a host end within this time.
_GPU_READ_SECONDS = 1e-3


class RendezvousProtocol:
    """One thread at a time may use it. Each operation keeps its own tickets, remotes and transfers."""

    def __init__(self, membership: Membership, messenger: Messenger, eager: EagerProtocol) -> None:
        self._membership, self._endpoint = membership, membership.endpoint
        self._messenger, self._eager = messenger, eager
        self._serials = count()
        self._unacked: dict[tuple[int, int], Operation] = {}  # The key is a serial number and a reader.
        self._unsent: list[deque[tuple[Operation, ReadyToSend]]] = [deque() for _ in range(membership.size)]

    def awaits_acks(self) -> bool:
        return bool(self._unacked)

    def send(self, operation: Operation, tensors: Mapping[int, torch.Tensor | None]) -> None:
        """Sends each rank a ticket for its tensor. Ranks that get the same tensor share a ticket."""
        sender, tag, text = self._membership.rank, operation.tag, operation.text
        tickets: dict[int, bytes] = {}  # The key is a tensor's id.
        for rank, tensor in tensors.items():
            if (ticket := tickets.get(id(tensor))) is None:
                ticket = tickets[id(tensor)] = self._export(operation, tensor)
            self.expect_ack(operation, rank, serial := next(self._serials))
            message = ReadyToSend(sender, tag, text, serial, nbytes_of(tensor), operation.fingerprint, ticket)
            self._unsent[rank].append((operation, message))
            self.flush(rank)

    def expect_ack(self, operation: Operation, rank: int, serial: int) -> None:
        self._unacked[serial, rank] = operation
        operation.pending_readers.add(rank)

    def _export(self, operation: Operation, tensor: torch.Tensor | None) -> bytes:
        if tensor is None or not tensor.nbytes:
            return b""
        # Export a flat view, because the receiver's tensor may have another shape.
        operation.tickets.append(self._endpoint.export(tensor.view(-1), "r", after=operation.after))
        return operation.tickets[-1]

    def flush(self, rank: int) -> None:
        """Sends the messages that are queued for a rank, as far as the credit allows.

        A message's operation waits for the `Ack`, and so can't end early.
        """
        unsent = self._unsent[rank]
        while unsent and self._eager.has_room(rank):
            operation, message = unsent.popleft()
            if transfer := self._eager.post(rank, message):
                operation.transfers.append((rank, transfer))

    def receive(self, operation: Operation, message: ReadyToSend, tensor: torch.Tensor | None) -> None:
        """Starts to read into a tensor of the message's size. `acknowledge` must follow."""
        membership, sender = self._membership, message.sender
        if tensor is None or not message.nbytes:
            self._messenger.post(sender, Ack(membership.rank, message.serial), None)
            return
        self._eager.expect_more(message, tensor)
        after = operation.after
        if operation.borrowed is not None:
            with using(operation.stream):
                operation.borrowed[sender] = tensor = empty_like(tensor)
            after = operation.stream or False  # Work on that stream may still use the new tensor's memory.
        remote = self._endpoint.open(message.ticket)
        operation.remotes.append(remote)
        # A sender that fails revokes the signal's word, and its caller may then change the tensor. So a read
        # that overlapped such a change fails.
        read = self._endpoint.read(remote, tensor, signal=membership.read_signal(sender), after=after)
        operation.transfers.append((sender, membership.track(read)))
        operation.acks_owed.append((sender, message.serial, read))

    def acknowledge(self, operation: Operation) -> None:
        """Sends the `Ack` of each read that has been posted, or has the endpoint send it after the read.

        The second way wakes threads in both processes, which takes longer than a GPU does to read.
        """
        owed, operation.acks_owed, membership = operation.acks_owed, [], self._membership
        if operation.stream and not operation.pending_senders:
            crossdock.wait([read for rank, _, read in owed if membership.is_local(rank)], _GPU_READ_SECONDS)
        for rank, serial, read in owed:
            after = None if read.done() and not read.error else read
            if transfer := self._messenger.post(rank, Ack(membership.rank, serial), after):
                operation.acks.append((rank, transfer))

    def take_ack(self, ack: Ack) -> Operation:
        """Returns the operation whose tensor has been read."""
        if (operation := self._unacked.pop((ack.serial, ack.sender), None)) is None:
            raise GroupError("a message of the group has an unknown serial number")
        operation.pending_readers.remove(ack.sender)
        return operation

    def end_round(self, operation: Operation) -> None:
        """Closes the round's remotes, and starts to revoke its tickets."""
        for remote in operation.remotes:
            remote.close()  # Closing the remote cancels an unfinished read.
        for ticket in operation.tickets:
            operation.revocations.append(self._membership.revoke(ticket))
        operation.remotes, operation.tickets, operation.transfers, operation.acks = [], [], [], []
        operation.acks_owed, operation.wakeup_armed = [], False

    def clear(self) -> None:
        self._unacked.clear()
        for unsent in self._unsent:
            unsent.clear()
