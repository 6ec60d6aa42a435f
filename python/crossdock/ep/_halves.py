"""What holds between the two halves of a call: it is never dropped unnoticed, and its input stays as sent."""

import weakref
from collections.abc import Iterable, Sequence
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
    """A call that has run its first half. `Unsent` in engine/ep/group.h says what may be left for the second.

    If peers may be waiting for the second half, the next call runs it before waiting for them in turn. The
    result is then kept until it is asked for.
    """

    _guard: CallGuard
    _earlier: "weakref.ref[CallInFlight[Any]] | None" = None
    _held: Sequence[tuple[torch.Tensor, int]] = ()
    _early_result: Result | None = None

    def _run_second_half(self) -> Result:
        raise NotImplementedError

    def _tensors_of(self, result: Result) -> Iterable[object]:
        raise NotImplementedError

    def _await_second_half(self, slot: int, *inputs: torch.Tensor | None) -> None:
        """Call this after the first half, unless the call is single-phase."""
        communicator = self._guard.communicator
        holds_input, holds_up_peers = communicator.native.unsent(slot)
        if holds_input:
            self._held = [(tensor, _version_of(tensor)) for tensor in inputs if tensor is not None]
        self._earlier, communicator.awaited_call = (
            communicator.awaited_call,
            weakref.ref(self) if holds_up_peers else None,
        )

    @outside_modes
    def receive(self) -> Result:
        if (result := self._early_result) is not None:
            self._early_result, communicator = None, self._guard.communicator
            communicator.use_current_stream()
            communicator.record_stream(
                *(one for one in self._tensors_of(result) if isinstance(one, torch.Tensor))
            )
            return result
        if self._earlier is not None:
            receive_early(self._earlier)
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


def receive_early(awaited: "weakref.ref[CallInFlight[Any]]") -> None:
    """Runs the second half of a call that peers may be waiting for, unless it has run."""
    call = awaited()
    if call is not None and call._guard.in_flight:
        call._guard.communicator.check()
        call._early_result = call.receive()


def is_part_of_base(tensor: torch.Tensor) -> bool:
    """Whether the tensor is a slice, whose version then changes with any other part of its base."""
    return tensor._base is not None and tensor._base.numel() > tensor.numel()


def _version_of(tensor: torch.Tensor) -> int:
    """An inference tensor has no version."""
    return 0 if is_part_of_base(tensor) or tensor.is_inference() else tensor._version
