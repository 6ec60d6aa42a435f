"""Runs a small call on its caller's thread without an operation, for as long as no round has to wait.

An operation costs several times as much as a small message does. A shortcut sends the same messages as the
scheduler would. At the first round that it can't finish at once, it hands the rest of the call to the
scheduler.

Each shortcut returns False if it has not begun the call, True if the call has succeeded, and otherwise the
operation that goes on with it.
"""

import contextlib
import inspect
import math
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from crossdock import _native
from crossdock.distributed._call_stack import current_stack
from crossdock.distributed._messages import Eager, InSlot, ReadyToSend
from crossdock.distributed._operation import ANY_RANK, Call, Operation, Round, Rounds, Slot, Transfers
from crossdock.distributed._plans import Plan
from crossdock.distributed._scheduler import Scheduler
from crossdock.distributed._streams import current_handle, drain, using
from crossdock.distributed._tensors import CPU, ignoring_modes, nbytes_of

_SEND, _RECV = (inspect.unwrap(function).__code__ for function in (dist.send, dist.recv))
_TORCHS_FUNCTIONS = vars(dist.distributed_c10d)
# A blocking call polls for so long, first for its stream and then for the other ranks. That outlasts what an
# operation adds to a call, so two ranks that answer each other both get back to their shortcuts.
BLOCKING_SECONDS = 1e-3
# An asynchronous collective polls for about as long as making an operation would keep its caller.
_ASYNCHRONOUS_SECONDS = 200e-6


def caller_waits(is_async: bool | None) -> bool:
    """Whether the group's method, whose helper asks, was called by a function of torch's that waits at once.

    `dist.send` and `dist.recv` call `isend` and `irecv`, so only the stack tells them from those.
    """
    try:
        if is_async is None:
            return (code := sys._getframe(4).f_code) is _SEND or code is _RECV
        return not is_async and sys._getframe(3).f_globals is _TORCHS_FUNCTIONS
    except ValueError:  # The stack is not that deep.
        return False


class Shortcuts:
    """Only the thread that has the scheduler may take a shortcut, and only while there is no operation."""

    def __init__(
        self,
        scheduler: Scheduler,
        stream_for: Callable[[int], torch.cuda.Stream],
        timeout_of: Callable[[Any], float],
    ) -> None:
        """`timeout_of` takes torch's options of a call."""
        self._scheduler, self._stream_for, self._timeout_of = scheduler, stream_for, timeout_of

    def run_plan(
        self, plan: Plan, output: Any, source: Tensor, blocks: bool, options: Any
    ) -> Operation | bool:
        """The plan's own GPU work goes to the caller's stream, which has none left by then."""
        scheduler, device = self._scheduler, source.get_device()
        if scheduler.membership.has_losses():
            return False
        stream = 0 if device == CPU else current_handle(device)
        patience = BLOCKING_SECONDS if blocks else _ASYNCHRONOUS_SECONDS * plan.is_collective
        until = time.monotonic() + patience
        outputs, may_receive = plan.addresses_of(output), scheduler.holds_no_message()
        slots = plan.exchange.run(source.data_ptr(), outputs, stream, patience, may_receive)
        if slots is True:  # Native code has made the output.
            return True
        if slots is None:  # Nothing has been sent.
            return False
        if slots is False:  # The messages have been sent, and none has been taken.
            call, timeout = ignoring_modes(plan.call, output, source), self._timeout_of(options)
            pending = scheduler.messenger.unconfirmed(plan.sends)
            return ignoring_modes(self._run, call, device, timeout, until - time.monotonic(), pending)
        try:
            ignoring_modes(plan.read_slots, slots, output, source)
        finally:
            if device != CPU:
                torch.cuda.current_stream(device).synchronize()
        plan.exchange.release()
        return True

    def run_call(self, call: Call, device: int, timeout: float) -> Operation | bool:
        """Runs any blocking call."""
        if device != CPU and not _native.await_stream(current_handle(device), device, BLOCKING_SECONDS):
            return False
        self._scheduler.handle_arrivals()
        return ignoring_modes(self._run, call, device, timeout, BLOCKING_SECONDS, None)

    def _run(
        self, call: Call, device: int, timeout: float, patience: float, sent: Transfers | None
    ) -> Operation | bool:
        """If the first round's messages have been sent already, `sent` has those that are on their way."""
        stream = None if device == CPU else self._stream_for(device)
        try:
            with using(stream):
                return self._run_rounds(call, stream, timeout, patience, sent)
        except BaseException:
            # The group fails, and nothing may touch the tensors once the error has reached the caller.
            self._scheduler.eager.peer_slots.close()
            drain(stream)
            raise

    def _run_rounds(
        self,
        call: Call,
        stream: torch.cuda.Stream | None,
        timeout: float,
        patience: float,
        sent: Transfers | None,
    ) -> Operation | bool:
        scheduler, eager = self._scheduler, self._scheduler.eager
        held: list[Slot] = []
        for round_ in call.rounds:
            sends, receives, while_in_flight, borrowed = round_
            if sent is None and scheduler.can_send_eagerly(sends):
                sent = eager.send(sends, call.tag, call.text)
            if sent is not None:
                if while_in_flight:
                    while_in_flight()
                round_ = Round({}, receives, None, borrowed)
            if sent != [] or (messages := self._await_messages(call, round_, patience)) is None:
                operation = Operation(call._replace(rounds=_resume(round_, call.rounds)), timeout, stream)
                operation.transfers, operation.slots = sent or [], held
                if call.tag is None:
                    operation.call_stack = current_stack()
                scheduler.add(operation)
                return operation
            for message in messages:
                scheduler.unexpected.take((message.sender, call.tag))
                eager.receive(message, receives[message.sender], borrowed, held)
            sent = None
        if stream:
            stream.synchronize()
        eager.own_slots.release(held)
        _native.run_deferred()  # The caller may free the storage as soon as the call returns.
        return True

    def _await_messages(self, call: Call, round_: Round, patience: float) -> list[Eager | InSlot] | None:
        """Returns the round's messages if all come soon, are eager and match. They stay in their queues."""
        scheduler, until = self._scheduler, time.monotonic() + patience
        messages = []
        for rank, tensor in round_.receives.items():
            # Messages for other calls must not keep this one from its scheduler, which keeps its timeout.
            left = math.inf
            while (message := scheduler.unexpected.peek((rank, call.tag))) is None:
                if rank == ANY_RANK or left <= 0:
                    return None
                left = until - time.monotonic()
                if not scheduler.handle_arrivals(max(left, 0.0)):
                    return None
            if isinstance(message, ReadyToSend) or (message.call, message.nbytes) != (
                call.text,
                nbytes_of(tensor),
            ):
                return None
            messages.append(message)
        return messages


def _resume(first: Round, rest: Rounds) -> Rounds:
    with contextlib.closing(rest):
        yield first
        yield from rest
