"""Runs the rounds of a group's operations: sends their messages, and matches those that arrive.

A small tensor travels eagerly, and any other by rendezvous.
"""

import contextlib
import time
from collections import deque
from collections.abc import Mapping
from itertools import islice

import torch

import crossdock
from crossdock import _native
from crossdock.distributed._diagnostics import require_match, timeout_error
from crossdock.distributed._eager import SHORT_WAIT_SECONDS, EagerProtocol
from crossdock.distributed._errors import GroupError
from crossdock.distributed._matching import MatchQueues
from crossdock.distributed._membership import Membership
from crossdock.distributed._messages import Ack, Credit, DataMessage, GroupMessage, Offer, ReadyToSend
from crossdock.distributed._messenger import Messenger
from crossdock.distributed._operation import ANY_RANK, Operation, Round
from crossdock.distributed._ordering import CollectiveOrder
from crossdock.distributed._rendezvous import RendezvousProtocol
from crossdock.distributed._routing import routing_for
from crossdock.distributed._streams import drain, still_busy, using
from crossdock.distributed._tensors import nbytes_of
from crossdock.distributed._ticket_exchange import TicketExchanges

_CHECK_SECONDS = 0.02
_DEVICE_POLL_SECONDS = 50e-6


class Scheduler:
    """One thread at a time may use a scheduler. If a method raises, the caller must call `abandon`."""

    def __init__(self, membership: Membership, order: CollectiveOrder) -> None:
        self.membership, self._order = membership, order
        self.messenger = Messenger(membership)
        self.eager = EagerProtocol(membership, self.messenger)
        self._rendezvous = RendezvousProtocol(membership, self.messenger, self.eager)
        self._barrier = routing_for(membership.rank, membership.size).barrier
        self.operations: dict[Operation, None] = {}  # The unfinished operations, oldest first.
        # There is one queue for each tag, and only its first operation may begin. A collective leaves its
        # queue when it ends. A send or a receive leaves its queue when it begins.
        self._queues: dict[int | None, deque[Operation]] = {}
        self._runnable: deque[Operation] = deque()
        # The operations that wait only for transfers or for callbacks.
        self._awaiting_wakeup: set[Operation] = set()
        # The operations that wait only for the GPU or for a revocation.
        self._polling: set[Operation] = set()
        # Messages that arrived before their receive, and receives that were posted before their message.
        self.unexpected: MatchQueues[DataMessage] = MatchQueues()
        self._posted: MatchQueues[tuple[Operation, int, torch.Tensor | None]] = MatchQueues()
        self._received_until = self._check_at = 0.0
        self._exchanges = TicketExchanges(membership, self.messenger, self._rendezvous, self.unexpected)
        self._may_exchange = False

    def add(self, operation: Operation) -> None:
        self.operations[operation] = None
        queue = self._queues.setdefault(operation.tag, deque())
        overtaken = self._order.take_overtaken(operation) if operation.overtakes else None
        queue.insert(queue.index(overtaken) if overtaken else len(queue), operation)
        if queue[0] is operation:
            self._start(operation)

    def step(self, may_block: bool, may_wait: bool, may_poll: bool) -> None:
        """Handles the messages that have arrived, and advances every operation as far as it can go.

        With `may_block`, a round may keep this thread for a while. With `may_wait`, so may the wait for a
        message. With `may_poll`, that wait begins by polling, which takes the processor.
        """
        self._may_exchange = may_block and len(self.operations) == 1
        first = self._runnable[0] if self._may_exchange and self._runnable else None
        if first and not first.has_begun and first.is_large():
            # Native code takes a large call's messages in less time than the rest of this step would.
            self._advance(self._runnable.popleft())
            if not self.operations:
                return
        self._received_until = now = time.monotonic()
        timeout = 0.0
        if may_wait and not self._runnable:
            timeout = _DEVICE_POLL_SECONDS if self._polling else max(self._check_at - now, 0.0)
        # Polling would only take time from the threads that move large tensors.
        polls = may_poll and not (self._rendezvous.awaits_acks() or self._awaiting_wakeup or self._polling)
        # A GPU moves its tensors by itself, in less time than waking this thread would take.
        on_gpu = not self._polling and any(each.stream for each in islice(self.operations, 1))
        messages, woken = self.messenger.receive(timeout, polls, on_gpu)
        check_is_due = now >= self._check_at
        for message in messages:
            self._handle(message)
        if woken or check_is_due:
            self._runnable.extend(self._awaiting_wakeup)
        self._runnable.extend(self._polling)
        while self._runnable:
            self._advance(self._runnable.popleft())
        if check_is_due:
            self._check_failures(now)
            # Count from the end of the check, which is slow when there are many operations.
            self._check_at = time.monotonic() + _CHECK_SECONDS

    def handle_arrivals(self, poll_seconds: float = 0.0) -> bool:
        """Handles the messages that have arrived, and returns whether there were any. It may poll for one."""
        messages = self.messenger.poll(poll_seconds)
        for message in messages:
            self._handle(message)
        return bool(messages)

    def holds_no_message(self) -> bool:
        """Whether every message that has been taken from the mailbox has met its receive."""
        return not self.unexpected and self.messenger.holds_no_message()

    def can_send_eagerly(self, tensors: Mapping[int, torch.Tensor | None]) -> bool:
        for rank, tensor in tensors.items():
            if not self.eager.can_send(rank, tensor) or self.membership.is_lost(rank):
                return False
        return True

    def abandon(self, error: GroupError) -> None:
        """Fails every operation, once nothing can touch its tensors. An interrupted call may be repeated."""
        for operation in self.operations:
            # If the endpoint has closed, its tickets are revoked already.
            with contextlib.suppress(ValueError):
                self._rendezvous.end_round(operation)
        for stream in {operation.stream for operation in self.operations}:
            drain(stream)
        self.eager.close()
        for operation in self.operations:
            operation.rounds.close()
            operation.end(error)
        for collection in (self._queues, self._runnable, self._awaiting_wakeup, self._polling):
            collection.clear()
        self._rendezvous.clear()
        self.unexpected.clear()
        self._posted.clear()
        self.operations.clear()

    def _start(self, operation: Operation) -> None:
        operation.start()
        self._runnable.append(operation)

    def _dequeue(self, operation: Operation) -> None:
        queue = self._queues[operation.tag]
        queue.popleft()
        if queue:
            self._start(queue[0])
        else:
            del self._queues[operation.tag]

    def _may_begin(self, operation: Operation) -> bool:
        if self._queues[operation.tag][0] is not operation:  # Another collective has overtaken this one.
            self._awaiting_wakeup.discard(operation)
            return False
        if self._order.is_blocked(operation):
            self._awaiting_wakeup.add(operation)
            return False
        self._awaiting_wakeup.discard(operation)
        if not operation.inputs_are_ready():
            self._polling.add(operation)
            return False
        self._polling.discard(operation)
        return True

    def _advance(self, operation: Operation) -> None:
        """Runs an operation's rounds until one has to wait. After the last round, ends the operation."""
        if operation.ended.is_set:
            return
        if not operation.has_begun:
            if not self._may_begin(operation):
                return
            operation.has_begun = True
            if operation.tag is not None:
                self._dequeue(operation)
        if operation not in self._polling:
            while True:
                if operation.acks_owed:
                    self._rendezvous.acknowledge(operation)
                if operation.pending_senders or operation.pending_readers:
                    return
                if operation.transfers and not self._transfers_have_ended(operation):
                    return
                if operation.transfers or operation.tickets:
                    self._rendezvous.end_round(operation)
                with using(operation.stream):
                    if (next_round := next(operation.rounds, None) or self._confirm(operation)) is None:
                        break
                    self._begin_round(operation, next_round)
            if operation.revocations:
                operation.revocations = crossdock.wait(operation.revocations, SHORT_WAIT_SECONDS)[1]
        if not operation.device_has_finished() or not all(each.done() for each in operation.revocations):
            self._polling.add(operation)
            return
        self._polling.discard(operation)
        self.eager.own_slots.release(operation.slots)
        _native.run_deferred()  # The caller may free the storage as soon as its wait returns.
        operation.end()
        del self.operations[operation]
        if operation.tag is None:
            self._dequeue(operation)

    def _confirm(self, operation: Operation) -> Round | None:
        """Begins a last barrier if a fingerprint has been sent, so that no rank succeeds if one refuses it.

        By the end of its algorithm, every rank has heard of the fingerprint. Two ranks need only its `Ack`.
        """
        if not operation.fingerprint or operation.is_confirming or self.membership.size == 2:
            return None
        operation.rounds, operation.is_confirming = self._barrier(), True
        return next(operation.rounds)

    def _transfers_have_ended(self, operation: Operation) -> bool:
        pending = [transfer for _, transfer in operation.transfers + operation.acks if not transfer.done()]
        if pending and not operation.wakeup_armed:
            _, pending = crossdock.wait(pending, SHORT_WAIT_SECONDS)
            if pending:
                operation.wakeup_armed = True
                self.membership.wake(pending)
        # A failed `Ack` is no error, because a rank that has gone needs nothing more from this one.
        if pending or any(transfer.error for _, transfer in operation.transfers):
            self._awaiting_wakeup.add(operation)
            return False
        self._awaiting_wakeup.discard(operation)
        return True

    def _begin_round(self, operation: Operation, round_: Round) -> None:
        self.membership.check_alive(round_.sends, operation.text, self._received_until)
        # A transfer that must follow a stream is handed from thread to thread, which outlasts most kernels.
        operation.after = still_busy(operation.stream) or False
        if self._may_exchange:
            round_ = self._exchanges.run(operation, round_)
        eager, by_ticket, tag = {}, {}, operation.tag
        for rank, tensor in round_.sends.items():
            # A collective with a fingerprint always waits for an `Ack`, so that it can't succeed when the
            # other rank refuses the fingerprint.
            if not operation.fingerprint and self.eager.can_send(rank, tensor):
                eager[rank] = tensor
            else:
                by_ticket[rank] = tensor
        if by_ticket:
            self._rendezvous.send(operation, by_ticket)
        if eager:
            operation.transfers += self.eager.send(eager, tag, operation.text)
        operation.borrowed = round_.borrowed
        for rank, tensor in round_.receives.items():
            if rank == ANY_RANK:
                message = self.unexpected.take_oldest((sender, tag) for sender in range(self.membership.size))
            else:
                message = self.unexpected.take((rank, tag))
            if message:
                self._receive(operation, message, tensor)
            else:
                operation.pending_senders.add(rank)
                self._posted.put((rank, tag), (operation, rank, tensor))
        if round_.while_in_flight:
            round_.while_in_flight()

    def _handle(self, message: GroupMessage) -> None:
        sender = message.sender
        if isinstance(message, DataMessage):
            # Return the credit before the message is matched, or one tag could block another for good.
            if isinstance(message, ReadyToSend):
                self.eager.return_credit(message)
            self._match(message)
        elif isinstance(message, Ack):
            self._runnable.append(self._rendezvous.take_ack(message))
        elif isinstance(message, Credit):
            self.membership.open(sender)  # This rank will then tell the sender when it leaves.
            self.eager.add_credit(message)
            self._rendezvous.flush(sender)
        elif isinstance(message, Offer):
            self.eager.peer_slots.accept(message)
        else:
            self.membership.mark_left(message)

    def _match(self, message: DataMessage) -> None:
        keys = (message.sender, message.tag), (ANY_RANK, message.tag)
        if self.operations and (posted := self._posted.take_oldest(keys)):
            operation, rank, tensor = posted
            self._receive(operation, message, tensor)
            operation.pending_senders.remove(rank)
            self._runnable.append(operation)
        else:
            self.unexpected.put(keys[0], message)

    def _receive(self, operation: Operation, message: DataMessage, tensor: torch.Tensor | None) -> None:
        """Fills a tensor from the message that it was matched with, or starts the read that will."""
        require_match(self.membership, operation, message, nbytes_of(tensor))
        operation.source = message.sender
        if isinstance(message, ReadyToSend):
            # Later rounds pass a fingerprint on to the ranks that have not seen it.
            operation.fingerprint = operation.fingerprint or message.fingerprint
            self._rendezvous.receive(operation, message, tensor)
        else:
            with using(operation.stream):
                self.eager.receive(message, tensor, operation.borrowed, operation.slots)

    def _check_failures(self, now: float) -> None:
        """Raises if an operation has timed out or needs a lost rank. Probes the ranks that are late."""
        membership = self.membership
        if collectives := self._queues.get(None):
            self._order.break_deadlock(collectives[0])
        for operation in self.operations:
            if operation.started_at is None:
                continue
            for rank, transfer in operation.transfers:
                if error := transfer.error:
                    membership.mark_failed(rank, error)
            if ANY_RANK in (needed := operation.required_ranks()):
                needed = membership.possible_senders()
            membership.check_alive(needed, operation.text, self._received_until)
            if operation.is_overdue(now):
                running = self._queues[None][0] if operation.tag is None else operation
                raise timeout_error(membership, operation, running, self._order.is_blocked(running))
            if now - operation.started_at >= _CHECK_SECONDS:
                for rank in needed:
                    membership.heartbeat(rank, now)
