"""What holds between the two halves of a call: it is never dropped unnoticed, and its input stays as sent.

A later call runs an earlier call's second half in two cases, and the result is then kept until asked for:

- Peers may be waiting for that half, and the later call is about to wait for them in turn.
- A call can't start until the last but one has been received. A user sees to that for their own calls, but
  not for those that autograd makes, nor for the rounds of a large batch.
"""

import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar

import torch

from crossdock import _native
from crossdock._runtime.tensors import check_tensor
from crossdock.ep._communicator import Communicator
from crossdock.ep._torch_modes import outside_modes

Result = TypeVar("Result")


class CallGuard:
    """Wraps each half of a call, and fails the group if the call is interrupted or dropped midway.

    Otherwise the other ranks would wait for a second half that never comes.
    """

    in_flight = False

    def __init__(self, communicator: Communicator) -> None:
        self.communicator, self._membership = communicator, communicator.membership

    def half(self, second: bool) -> "CallGuard":
        if self._membership is not self.communicator.membership:
            raise ValueError("this call is stale: it was sent before rejoin()")
        if second and not self.in_flight:
            raise ValueError("this call is over: it has been waited for, or its wait has raised before")
        self._second = second
        return self

    def __enter__(self) -> None:
        self.in_flight = True

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            self.in_flight = not self._second
            return
        if issubclass(kind, ValueError | _native.Error):
            # Either the engine has refused the half before starting it, or the group has failed already.
            self.in_flight = self._second
        else:
            self.abandon()
        self.communicator.finish_close()

    def abandon(self) -> None:
        if self.in_flight and self._membership is self.communicator.membership:
            self.in_flight = False
            with suppress(_native.Error):
                self.communicator.native.abandon(self.communicator.use_current_stream())

    __del__ = abandon


class CallInFlight(Generic[Result]):
    """A call that has run its first half. `Unsent` in engine/ep/group.h says what is left for the second."""

    is_gradient = False
    holds_up_peers = False
    _guard: CallGuard
    _previous: "weakref.ref[CallInFlight[Any]] | None" = None
    _held: Sequence[tuple[torch.Tensor, int]] = ()
    _early_result: Result | None = None

    def _run_second_half(self) -> Result:
        raise NotImplementedError

    def _note_sent(self, slot: int, single_phase: bool, *inputs: torch.Tensor | None) -> None:
        """Call this after the first half."""
        communicator = self._guard.communicator
        if single_phase:
            communicator.last_calls.append(None)
            return
        holds_input, self.holds_up_peers = communicator.native.unsent(slot)
        if holds_input:
            self._held = [(tensor, _version_of(tensor)) for tensor in inputs if tensor is not None]
        self._previous = communicator.last_calls[-1]
        communicator.last_calls.append(weakref.ref(self))

    def receive_early(self) -> None:
        """Runs the second half, unless it has run, and keeps the result for `receive`."""
        if self._guard.in_flight:
            self._guard.communicator.check()
            self._early_result = self.receive()

    @outside_modes
    def receive(self) -> Result:
        if (result := self._early_result) is not None:
            self._early_result = None
            return on_current_stream(self._guard.communicator, result)
        if self._previous is not None:
            receive_if_awaited(self._previous)
        if not self._held:
            return self._run_second_half()
        self._guard.half(second=True)
        for tensor, version in self._held:
            check_tensor(tensor, "the input of the call")
            if _version_of(tensor) != version:
                self._guard.abandon()
                raise ValueError(
                    "the input was changed in place before wait(), when part of it had yet to be sent: "
                    "leave it as it is until then, or give the group more buffer_bytes"
                )
        result = self._run_second_half()
        self._guard.communicator.record_stream(*(tensor for tensor, _ in self._held))
        self._held = ()
        return result


def receive_if_awaited(reference: "weakref.ref[CallInFlight[Any]] | None") -> None:
    """Receives a call early if peers may be waiting for its second half."""
    if reference and (call := reference()) and call.holds_up_peers:
        call.receive_early()


def free_call_slot(communicator: Communicator) -> None:
    """Receives the last call but one, so that another can start."""
    if (reference := communicator.last_calls[0]) and (call := reference()):
        call.receive_early()


def receive_all(communicator: Communicator, only_gradients: bool = False) -> None:
    for reference in communicator.last_calls:
        if reference and (call := reference()) and (call.is_gradient or not only_gradients):
            call.receive_early()


def on_current_stream(communicator: Communicator, result: Result) -> Result:
    """Makes an earlier call's result safe to use on the current stream. It is a tensor, or holds tensors."""
    communicator.use_current_stream()
    values = [result] if isinstance(result, torch.Tensor) else vars(result).values()
    communicator.record_stream(*(value for value in values if isinstance(value, torch.Tensor)))
    return result


def is_part_of_base(tensor: torch.Tensor) -> bool:
    """Whether the tensor is a slice, whose version then changes with any other part of its base."""
    return tensor._base is not None and tensor._base.numel() > tensor.numel()


def _version_of(tensor: torch.Tensor) -> int:
    """An inference tensor has no version."""
    return 0 if is_part_of_base(tensor) or tensor.is_inference() else tensor._version
