"""Carries out a group's operations. One thread at a time uses it.

A small tensor on the host travels inside a notification. Any other is offered by a ticket, and its receiver
reads it. So no rank ever writes to another's memory, and giving up never waits for a peer.
"""

import contextlib
import itertools
import time
from collections import deque

import torch

import crossdock
from crossdock import _native
from crossdock.distributed._call_stack import matches
from crossdock.distributed._errors import GroupError, Mismatch, RankTimeout
from crossdock.distributed._matching import MatchQueues
from crossdock.distributed._membership import Membership
from crossdock.distributed._messages import ACK, CREDIT, DATA, OFFER, PREFIX, Message, malformed, unpack
from crossdock.distributed._operation import ANY_RANK, Operation, Round
from crossdock.distributed._ordering import ADVICE, CollectiveOrder
from crossdock.distributed._tensors import bytes_of, fill

INLINE_BYTES = 64 << 10
# Unreceived DATA for one rank may fill a window, and offers that it has yet to hear may overdraw it by as
# much again. With each counted as a little longer, that stays well inside an endpoint's limits.
_WINDOW_BYTES = 4 << 20
_MESSAGE_BYTES = 256

_TICK_SECONDS = 0.02
_DEVICE_POLL_SECONDS = 50e-6
# Most notifications are acknowledged within this, and waiting for that in place saves two thread switches.
_MOMENT_SECONDS = 200e-6


def _cost(message: Message) -> int:
    return _MESSAGE_BYTES + len(message.body)


class Scheduler:
    """Any error that it raises is the group's: `abandon` must follow."""

    def __init__(self, membership: Membership, order: CollectiveOrder) -> None:
        self._membership, self._endpoint, self._order = membership, membership.endpoint, order
        self.operations: dict[Operation, None] = {}  # until they have ended, oldest first
        # By tag. Only the first may advance; a collective leaves when it ends, any other as it begins.
        self._lines: dict[int | None, deque[Operation]] = {}
        self._stirred: deque[Operation] = deque()
        self._moving: set[Operation] = set()  # they wait only for transfers, or for callbacks
        self._polled: set[Operation] = set()  # they wait only for the device or a revocation
        self._early: MatchQueues[Message] = MatchQueues()
        self._posted: MatchQueues[tuple[Operation, int, torch.Tensor | None]] = MatchQueues()
        self._offers: dict[tuple[int, int], Operation] = {}  # by serial and reader
        self._serials = itertools.count()
        self._window = [_WINDOW_BYTES] * membership.size
        self._owed = [0] * membership.size
        self._unsent: list[deque[tuple[Operation, Message]]] = [deque() for _ in range(membership.size)]
        self._heard_at = self._tick_at = 0.0

    def add(self, operation: Operation) -> None:
        self.operations[operation] = None
        line = self._lines.setdefault(operation.tag, deque())
        overtaken = self._order.take_overtaken(operation) if operation.overtakes else None
        line.insert(line.index(overtaken) if overtaken else len(line), operation)
        if line[0] is operation:
            self._start(operation)

    def step(self, may_wait: bool) -> None:
        """Takes the messages that have come, and does all that can be done."""
        self._heard_at = now = time.monotonic()
        patience = 0.0
        if may_wait and not self._stirred:
            patience = _DEVICE_POLL_SECONDS if self._polled else max(self._tick_at - now, 0.0)
        notes = self._endpoint.notifications(patience, PREFIX)
        ticks = now >= self._tick_at
        rung = ticks
        for note in notes:
            if (payload := note.payload) == PREFIX:
                rung = True
            else:
                self._hear(unpack(payload, self._membership.size))
        if rung:
            self._stirred.extend(self._moving)
        self._stirred.extend(self._polled)
        while self._stirred:
            self._advance(self._stirred.popleft())
        if ticks:
            self._tick(now)
            self._tick_at = time.monotonic() + _TICK_SECONDS  # among many operations a tick is slow

    def abandon(self, error: GroupError) -> None:
        """Ends every operation, once nothing can touch its tensors. It may be repeated if interrupted."""
        for operation in self.operations:
            with contextlib.suppress(ValueError):  # closing the endpoint has done the same
                self._release(operation)
        for stream in {operation.stream for operation in self.operations if operation.stream}:
            with contextlib.suppress(RuntimeError):  # a device that has failed runs nothing more
                stream.synchronize()
        for operation in self.operations:
            operation.rounds.close()
            operation.end(error)
        for held in (self._lines, self._stirred, self._moving, self._polled, self._offers):
            held.clear()
        for unsent in self._unsent:
            unsent.clear()
        self._early.clear()
        self._posted.clear()
        self.operations.clear()

    def _start(self, operation: Operation) -> None:
        operation.start()
        self._stirred.append(operation)

    def _leave_line(self, operation: Operation) -> None:
        line = self._lines[operation.tag]
        line.popleft()
        if line:
            self._start(line[0])
        else:
            del self._lines[operation.tag]

    def _may_begin(self, operation: Operation) -> bool:
        if self._lines[operation.tag][0] is not operation:  # it has been overtaken
            self._moving.discard(operation)
            return False
        if self._order.holds(operation):
            self._moving.add(operation)
            return False
        self._moving.discard(operation)
        if not operation.inputs_are_ready():
            self._polled.add(operation)
            return False
        self._polled.discard(operation)
        return True

    def _advance(self, operation: Operation) -> None:
        if operation.ended.is_set:
            return
        if not operation.has_begun:
            if not self._may_begin(operation):
                return
            operation.has_begun = True
            if operation.tag is not None:
                self._leave_line(operation)
        if operation not in self._polled:
            with operation.on_stream():
                while True:
                    if not self._round_is_over(operation):
                        return
                    self._release(operation)
                    if (following := next(operation.rounds, None)) is None:
                        break
                    self._begin(operation, following)
        if not (operation.device_has_finished() and all(each.done() for each in operation.revocations)):
            self._polled.add(operation)
            return
        self._polled.discard(operation)
        _native.catch_up()  # the caller may free the storage as soon as its wait returns
        operation.end()
        del self.operations[operation]
        if operation.tag is None:
            self._leave_line(operation)

    def _round_is_over(self, operation: Operation) -> bool:
        if operation.missing or operation.readers:
            return False
        if not operation.transfers:
            return True
        pending = [
            transfer for _, transfer in operation.transfers + operation.receipts if not transfer.done()
        ]
        if pending and not operation.rings:
            _, pending = crossdock.wait(pending, _MOMENT_SECONDS)
            if pending:
                operation.rings = True
                self._membership.ring(pending)
        # A receipt may fail: its rank needs nothing more from us if it has gone.
        if pending or any(transfer.error for _, transfer in operation.transfers):
            self._moving.add(operation)
            return False
        self._moving.discard(operation)
        return True

    def _release(self, operation: Operation) -> None:
        for remote in operation.remotes:
            remote.close()  # cancels a read
        for ticket in operation.tickets:
            operation.revocations.append(self._membership.revoke(ticket))
        operation.remotes, operation.tickets, operation.transfers, operation.receipts = [], [], [], []
        operation.rings = False

    def _begin(self, operation: Operation, step: Round) -> None:
        self._membership.require(step.sends, operation.call, self._heard_at)
        tickets: dict[int, bytes] = {}
        for rank, tensor in step.sends.items():
            self._send(operation, rank, tensor, tickets)
        tag = operation.tag
        for rank, tensor in step.receives.items():
            senders = range(self._membership.size) if rank == ANY_RANK else (rank,)
            if message := self._early.take([(sender, tag) for sender in senders]):
                self._receive(operation, message, tensor)
            else:
                operation.missing.add(rank)
                self._posted.put((rank, tag), (operation, rank, tensor))
        if step.meanwhile:
            step.meanwhile()

    def _send(
        self, operation: Operation, rank: int, tensor: torch.Tensor | None, tickets: dict[int, bytes]
    ) -> None:
        nbytes = 0 if tensor is None else tensor.nbytes
        # An offer needs a receipt, so it can't succeed with a rank that refuses its fingerprint.
        is_eager = self._window[rank] > 0 and not operation.fingerprint
        kind, serial, body = DATA if is_eager else OFFER, 0, b""
        if tensor is None or not nbytes:
            pass
        elif kind == DATA and tensor.is_cpu and nbytes <= INLINE_BYTES:
            body = bytes_of(tensor)
        else:
            if id(tensor) not in tickets:
                # Flat, since the receiver need only have as many elements.
                tickets[id(tensor)] = self._endpoint.export(tensor.view(-1), "r", after=operation.stream)
                operation.tickets.append(tickets[id(tensor)])
            kind, body = OFFER, tickets[id(tensor)]
        if kind == OFFER:
            serial = next(self._serials)
            self._offers[serial, rank] = operation
            operation.readers.add(rank)
        message = Message(
            kind,
            self._membership.rank,
            serial,
            nbytes,
            operation.tag,
            operation.call,
            body,
            operation.fingerprint,
        )
        self._unsent[rank].append((operation, message))
        self._flush(rank)

    def _flush(self, rank: int) -> None:
        """Only offers are ever left unsent, so their operations wait."""
        unsent = self._unsent[rank]
        while unsent and self._window[rank] > -_WINDOW_BYTES:
            operation, message = unsent.popleft()
            self._window[rank] -= _cost(message)
            operation.transfers.append((rank, self._membership.notify(rank, message.pack())))

    def _repay(self, message: Message) -> None:
        sender = message.sender
        self._owed[sender] += _cost(message)
        if self._owed[sender] >= _WINDOW_BYTES // 4:
            credit = Message(CREDIT, self._membership.rank, nbytes=self._owed[sender])
            self._membership.notify(sender, credit.pack())
            self._owed[sender] = 0

    def _hear(self, message: Message) -> None:
        sender = message.sender
        if message.kind == OFFER:
            self._repay(message)  # before it is matched, or one tag could hold up another for good
        if message.kind in (DATA, OFFER):
            if posted := self._posted.take([(sender, message.tag), (ANY_RANK, message.tag)]):
                operation, rank, tensor = posted
                self._receive(operation, message, tensor)
                operation.missing.remove(rank)
                self._stirred.append(operation)
            else:
                self._early.put((sender, message.tag), message)
        elif message.kind == ACK:
            if (message.number, sender) not in self._offers:
                raise malformed("an unknown serial")
            operation = self._offers.pop((message.number, sender))
            operation.readers.remove(sender)
            self._stirred.append(operation)
        elif message.kind == CREDIT:
            self._window[sender] += message.nbytes
            self._flush(sender)
        else:
            self._membership.hear_farewell(message)

    def _receive(self, operation: Operation, message: Message, tensor: torch.Tensor | None) -> None:
        membership, sender = self._membership, message.sender
        nbytes = 0 if tensor is None else tensor.nbytes
        if message.fingerprint and not matches(message.fingerprint, operation.callers):
            raise Mismatch(
                f"{membership.name([sender])} called {message.call} from a future's callback, and "
                f"{membership.name([membership.rank])} called {operation.call} from elsewhere, "
                f"so the ranks may disagree on their order. {ADVICE}"
            )
        if message.call != operation.call or message.nbytes != nbytes:
            raise self._mismatch(operation, message, nbytes)
        operation.source = sender
        if message.kind == DATA:
            if tensor is not None and nbytes:
                with operation.on_stream():
                    fill(tensor, message.body)
            self._repay(message)
            return
        receipt = Message(ACK, membership.rank, message.number).pack()
        if not nbytes:
            membership.notify(sender, receipt)
            return
        remote = self._endpoint.open(message.body)
        operation.remotes.append(remote)
        # The signal fails if the sender gave up before the last byte was copied, and may have changed some.
        read = self._endpoint.read(remote, tensor, signal=membership.words[sender], after=operation.stream)
        operation.transfers.append((sender, membership.hold(read)))
        operation.receipts.append((sender, membership.notify(sender, receipt, after=[read])))

    def _mismatch(self, operation: Operation, message: Message, nbytes: int) -> Mismatch:
        theirs, ours = self._membership.name([message.sender]), self._membership.name([self._membership.rank])
        if message.call != operation.call:
            return Mismatch(
                f"the calls differ: {theirs} is in {message.call}, and {ours} in {operation.call}"
            )
        return Mismatch(
            f"in {operation.call}, {theirs} sends {message.nbytes:,} bytes where {ours} expects {nbytes:,}"
        )

    def _tick(self, now: float) -> None:
        membership = self._membership
        if collectives := self._lines.get(None):
            self._order.break_deadlock(collectives[0])
        for operation in self.operations:
            if operation.since is None:
                continue
            for rank, transfer in operation.transfers:
                if error := transfer.error:
                    membership.blame(rank, error)
            needed = self._ranks(operation.stuck_on())
            membership.require(needed, operation.call, self._heard_at)
            if operation.is_overdue(now):
                raise self._timeout(operation)
            if now - operation.since >= _TICK_SECONDS:
                for rank in needed:
                    membership.take_pulse(rank, now)

    def _ranks(self, ranks: set[int]) -> set[int]:
        return self._membership.possible_senders() if ANY_RANK in ranks else ranks

    def _timeout(self, operation: Operation) -> RankTimeout:
        under_way = self._lines[None][0] if operation.tag is None else operation
        # A rank that has come may well be waiting for one that has not.
        ranks = self._ranks(under_way.missing or under_way.awaited())
        awaited = self._membership.name(ranks) if ranks else "this rank's own work"
        if self._order.holds(under_way):
            awaited = "the callback of an earlier future"
        return RankTimeout(f"{operation.call} timed out after {operation.timeout:g} s, waiting for {awaited}")
