"""The calls that are between their halves, so that a later call can make room by receiving them early.

A call can't start until the last but one has been received. A user sees to that for the calls that they make,
but not for those that autograd makes, nor for the rounds of a large batch.
"""

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

from crossdock.ep._communicator import Communicator

Result = TypeVar("Result")


class Flight(Generic[Result]):
    """The second half of a call. Calling it gives the result, whether or not that was received early."""

    def __init__(self, communicator: Communicator, receive: Callable[[], Result], is_gradient: bool) -> None:
        self._communicator, self.is_gradient = communicator, is_gradient
        self._receive: Callable[[], Result] | None = receive
        self._early: list[Result] = []

    def receive_early(self) -> None:
        if self._receive is not None:
            self._early.append(self())
            self._stream = self._communicator.use_current_stream()

    def __call__(self) -> Result:
        if self._receive is not None:
            result = self._receive()
            self._receive = None
            return result
        if not self._early:
            raise ValueError("this call is over: it has been waited for, or its wait has raised before")
        result = self._early.pop()
        if self._communicator.use_current_stream() != self._stream:
            values = [result] if isinstance(result, torch.Tensor) else vars(result).values()
            self._communicator.record_stream(*(value for value in values if isinstance(value, torch.Tensor)))
        return result


def _no_flight() -> None:
    return None


class Flights:
    """Holds the calls weakly, since a call that is dropped must fail the group."""

    def __init__(self, communicator: Communicator) -> None:
        self._communicator = communicator
        self._latest: deque[Callable[[], Flight[Any] | None]] = deque(maxlen=2)
        self.has_gradients = False

    def add(
        self, receive: Callable[[], Result], is_gradient: bool = False, received: bool = False
    ) -> Flight[Result]:
        """With `received`, the call is over once this returns."""
        flight = Flight(self._communicator, receive, is_gradient)
        if received:
            flight.receive_early()
        self._latest.append(weakref.ref(flight))
        self.has_gradients |= is_gradient
        return flight

    def add_forward(self, receive: Callable[[], Result], wait: bool) -> Callable[[], Result]:
        """With `wait`, the caller receives at once, so only the call's place in the order is kept."""
        if not wait:
            return self.add(receive)
        self._latest.append(_no_flight)
        return receive

    def before_forward_call(self) -> None:
        if self.has_gradients:
            self.receive_all(only_gradients=True)
        if torch._C._current_graph_task_id() != -1:  # A checkpoint is recomputing.
            self.make_room()

    def make_room(self) -> None:
        """Receives all but the last call that was added."""
        if len(self._latest) == 2 and (flight := self._latest[0]()):
            flight.receive_early()

    def receive_all(self, only_gradients: bool = False) -> None:
        for reference in self._latest:
            if (flight := reference()) and (flight.is_gradient or not only_gradients):
                flight.receive_early()
        self.has_gradients = False
