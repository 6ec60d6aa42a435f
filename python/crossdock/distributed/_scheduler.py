"""Runs the rounds of a group's operations: sends their messages, and matches those that arrive.

A small tensor travels eagerly. For any other the sender sends a ticket, and the receiver reads the tensor and
acknowledges. No rank ever writes to another rank's tensors, so failing an operation never has to wait for a
peer.
"""

import contextlib
import time
from collections import deque
from collections.abc import Mapping
from itertools import count, islice

import torch

import crossdock
from crossdock import _native
from crossdock.distributed._call_stack import matches
from crossdock.distributed._eager import SHORT_WAIT_SECONDS, EagerProtocol
from crossdock.distributed._errors import GroupError, Mismatch, RankTimeout
from crossdock.distributed._matching import MatchQueues
from crossdock.distributed._membership import Membership
from crossdock.distributed._messages import Ack, Credit, DataMessage, GroupMessage, Offer, ReadyToSend
from crossdock.distributed._messenger import Messenger
from crossdock.distributed._operation import ANY_RANK, Operation, Round
from crossdock.distributed._ordering import ADVICE, CollectiveOrder
from crossdock.distributed._routing import routing_for
from crossdock.distributed._tensors import empty_like

_CHECK_SECONDS = 0.02
_DEVICE_POLL_SECONDS = 50e-6
# Most reads between the GPUs of a host end within this time.
_GPU_READ_SECONDS = 1e-3


class Scheduler:
    """One thread at a time may use a scheduler. If a method raises, the caller must call `abandon`."""

    def __init__(self, membership: Membership, order: CollectiveOrder) -> None:
        self.membership, self._endpoint, self._ordering = membership, membership.endpoint, order
        self.messenger = Messenger(membership)
        self.eager = EagerProtocol(membership, self.messenger)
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
        self._unacked: dict[tuple[int, int], Operation] = {}  # The key is a serial number and a reader.
        self._serials = count()
        self._unsent: list[deque[tuple[Operation, DataMessage]]] = [deque() for _ in range(membership.size)]
        self._received_until = self._check_at = 0.0

    def add(self, operation: Operation) -> None:
        self.operations[operation] = None
        queue = self._queues.setdefault(operation.tag, deque())
        overtaken = self._ordering.take_overtaken(operation) if operation.overtakes else None
        queue.insert(queue.index(overtaken) if overtaken else len(queue), operation)
        if queue[0] is operation:
            self._start(operation)

    def step(self, may_wait: bool, may_poll: bool) -> None:
        """Handles the messages that have arrived, and advances every operation as far as it can go.

        With `may_poll`, a wait for a message begins by polling, which takes the processor.
        """
        self._received_until = now = time.monotonic()
        timeout = 0.0
        if may_wait and not self._runnable:
            timeout = _DEVICE_POLL_SECONDS if self._polling else max(self._check_at - now, 0.0)
        # Polling would only take time from the threads that move large tensors.
        polls = may_poll and not (self._unacked or self._awaiting_wakeup or self._polling)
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
                self._release_round(operation)
        for stream in {operation.stream for operation in self.operations if operation.stream}:
            with contextlib.suppress(RuntimeError):  # A GPU that has failed runs nothing more.
                stream.synchronize()
        self.eager.close()
        for operation in self.operations:
            operation.rounds.close()
            operation.end(error)
        for collection in (self._queues, self._runnable, self._awaiting_wakeup, self._polling, self._unacked):
            collection.clear()
        for unsent in self._unsent:
            unsent.clear()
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
        if self._ordering.is_blocked(operation):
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
                    self._acknowledge(operation)
                if operation.pending_senders or operation.pending_readers:
                    return
                if operation.transfers and not self._transfers_have_ended(operation):
                    return
                if operation.transfers or operation.tickets:
                    self._release_round(operation)
                with operation.on_stream():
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

    def _acknowledge(self, operation: Operation) -> None:
        """Sends the `Ack` of each read that has been posted, or has the endpoint send it after the read.

        The second way wakes threads in both processes, which takes longer than a GPU does to read.
        """
        owed, operation.acks_owed, membership = operation.acks_owed, [], self.membership
        if operation.stream and not operation.pending_senders:
            crossdock.wait([read for rank, _, read in owed if membership.is_local(rank)], _GPU_READ_SECONDS)
        for rank, serial, read in owed:
            after = None if read.done() and not read.error else read
            if transfer := self.messenger.post(rank, Ack(membership.rank, serial), after):
                operation.acks.append((rank, transfer))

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

    def _release_round(self, operation: Operation) -> None:
        for remote in operation.remotes:
            remote.close()  # Closing the remote cancels an unfinished read.
        for ticket in operation.tickets:
            operation.revocations.append(self.membership.revoke(ticket))
        operation.remotes, operation.tickets, operation.transfers, operation.acks = [], [], [], []
        operation.acks_owed, operation.wakeup_armed = [], False

    def _begin_round(self, operation: Operation, round_: Round) -> None:
        self.membership.check_alive(round_.sends, operation.call, self._received_until)
        tickets: dict[int, bytes] = {}
        eager, tag = {}, operation.tag
        for rank, tensor in round_.sends.items():
            # A collective with a fingerprint always waits for an `Ack`, so that it can't succeed when the
            # other rank refuses the fingerprint.
            if not operation.fingerprint and self.eager.can_send(rank, tensor):
                eager[rank] = tensor
            else:
                self._send_ticket(operation, rank, tensor, tickets)
        if eager:
            operation.transfers += self.eager.send(eager, tag, operation.call)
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

    def _send_ticket(
        self, operation: Operation, rank: int, tensor: torch.Tensor | None, tickets: dict[int, bytes]
    ) -> None:
        """Sends one message of a round. `tickets` has the round's tickets so far, by the id of the tensor."""
        sender, tag, call = self.membership.rank, operation.tag, operation.call
        nbytes = 0 if tensor is None else tensor.nbytes
        ticket = self._export(operation, tensor, tickets) if tensor is not None and nbytes else b""
        serial = next(self._serials)
        self._unacked[serial, rank] = operation
        operation.pending_readers.add(rank)
        message = ReadyToSend(sender, tag, call, serial, nbytes, ticket, operation.fingerprint)
        self._unsent[rank].append((operation, message))
        self._flush(rank)

    def _export(self, operation: Operation, tensor: torch.Tensor, tickets: dict[int, bytes]) -> bytes:
        if id(tensor) not in tickets:
            # Export a flat view, because the receiver's tensor may have another shape.
            tickets[id(tensor)] = self._endpoint.export(tensor.view(-1), "r", after=operation.stream)
            operation.tickets.append(tickets[id(tensor)])
        return tickets[id(tensor)]

    def _flush(self, rank: int) -> None:
        """Sends the messages that are queued for a rank, as far as the credit allows.

        Each is a `ReadyToSend`. Its operation waits for the `Ack`, and so can't end early.
        """
        unsent = self._unsent[rank]
        while unsent and self.eager.has_room(rank):
            operation, message = unsent.popleft()
            if transfer := self.eager.post(rank, message):
                operation.transfers.append((rank, transfer))

    def _handle(self, message: GroupMessage) -> None:
        sender = message.sender
        if isinstance(message, DataMessage):
            # Return the credit before the message is matched, or one tag could block another for good.
            if isinstance(message, ReadyToSend):
                self.eager.return_credit(message)
            self._match(message)
        elif isinstance(message, Ack):
            if (operation := self._unacked.pop((message.serial, sender), None)) is None:
                raise GroupError("a message of the group has an unknown serial number")
            operation.pending_readers.remove(sender)
            self._runnable.append(operation)
        elif isinstance(message, Credit):
            self.membership.open(sender)  # This rank will then tell the sender when it leaves.
            self.eager.add_credit(message)
            self._flush(sender)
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
        membership, sender = self.membership, message.sender
        nbytes = 0 if tensor is None else tensor.nbytes
        fingerprint = message.fingerprint if isinstance(message, ReadyToSend) else b""
        if fingerprint and not matches(fingerprint, operation.call_stack):
            raise Mismatch(
                f"{membership.describe([sender])} called {message.call} from a future's callback, and "
                f"{membership.describe([membership.rank])} called {operation.call} from elsewhere, "
                f"so the ranks may disagree on their order. {ADVICE}"
            )
        if message.call != operation.call or message.nbytes != nbytes:
            raise self._mismatch_error(operation, message, nbytes)
        operation.source = sender
        if fingerprint and not operation.fingerprint:
            operation.fingerprint = fingerprint  # Later rounds pass it on to ranks that have not seen it.
        borrowed = operation.borrowed
        if not isinstance(message, ReadyToSend):
            with operation.on_stream():
                tensor = self.eager.receive(message, tensor, borrowed is not None, operation.slots)
            if borrowed is not None:
                borrowed[sender] = tensor
            return
        if tensor is None or not nbytes:
            membership.send(sender, Ack(membership.rank, message.serial))
            return
        self.eager.expect_more(message, tensor)
        if borrowed is not None:
            with operation.on_stream():
                borrowed[sender] = tensor = empty_like(tensor)
        remote = self._endpoint.open(message.ticket)
        operation.remotes.append(remote)
        # A sender that fails revokes its liveness word, and its caller may then change the tensor. The read
        # ends by signalling that word, so a read that overlapped such a change fails.
        word = membership.open(sender).liveness_word
        read = self._endpoint.read(remote, tensor, signal=word, after=operation.stream)
        operation.transfers.append((sender, membership.track(read)))
        operation.acks_owed.append((sender, message.serial, read))

    def _mismatch_error(self, operation: Operation, message: DataMessage, nbytes: int) -> Mismatch:
        theirs = self.membership.describe([message.sender])
        ours = self.membership.describe([self.membership.rank])
        if message.call != operation.call:
            return Mismatch(
                f"the calls differ: {theirs} is in {message.call}, and {ours} in {operation.call}"
            )
        return Mismatch(
            f"in {operation.call}, {theirs} sends {message.nbytes:,} bytes where {ours} expects {nbytes:,}"
        )

    def _check_failures(self, now: float) -> None:
        """Raises if an operation has timed out or needs a lost rank. Probes the ranks that are late."""
        membership = self.membership
        if collectives := self._queues.get(None):
            self._ordering.break_deadlock(collectives[0])
        for operation in self.operations:
            if operation.started_at is None:
                continue
            for rank, transfer in operation.transfers:
                if error := transfer.error:
                    membership.mark_failed(rank, error)
            needed = self._expand_any_rank(operation.required_ranks())
            membership.check_alive(needed, operation.call, self._received_until)
            if operation.is_overdue(now):
                raise self._timeout_error(operation)
            if now - operation.started_at >= _CHECK_SECONDS:
                for rank in needed:
                    membership.heartbeat(rank, now)

    def _expand_any_rank(self, ranks: set[int]) -> set[int]:
        return self.membership.possible_senders() if ANY_RANK in ranks else ranks

    def _timeout_error(self, operation: Operation) -> RankTimeout:
        running = self._queues[None][0] if operation.tag is None else operation
        # Prefer to name the ranks that sent nothing, since the others may be waiting for them too.
        ranks = self._expand_any_rank(running.pending_senders or running.awaited_ranks())
        awaited = self.membership.describe(ranks) if ranks else "this rank's own work"
        if ANY_RANK in running.pending_senders and self.membership.size > 2:
            awaited = "any rank"
        if self._ordering.is_blocked(running):
            awaited = "the callback of an earlier future"
        elif ranks and running is operation and operation.call == "monitored_barrier":
            # These are Gloo's words, which tools look for in logs.
            own = self.membership.describe([self.membership.rank]).capitalize()
            return RankTimeout(
                f"{own} timed out in monitoredBarrier after {operation.timeout:g} s. "
                f"{awaited.capitalize()} failed to pass monitoredBarrier"
            )
        return RankTimeout(
            f"{operation.call} reached its timeout after {operation.timeout:g} s, waiting for {awaited}"
        )
