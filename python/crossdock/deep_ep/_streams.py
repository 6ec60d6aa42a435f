"""Runs an asynchronous call on a buffer's communication stream, as DeepEP does."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from crossdock.deep_ep.utils import EventHandle, EventOverlap
from crossdock.ep._lowlevel import outside_modes, stream_of

Result = TypeVar("Result")
PreviousEvent = EventHandle | EventOverlap | None


class CommStreams:
    """A buffer's communication stream on each GPU, made at first use."""

    def __init__(self) -> None:
        self._comm: dict[torch.device, torch.cuda.Stream] = {}

    def comm(self, device: torch.device) -> torch.cuda.Stream:
        if device not in self._comm:
            self._comm[device] = torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]
        return self._comm[device]

    @outside_modes
    def run(
        self,
        call: Callable[[], tuple[Result, Iterable[Any]]],
        device: torch.device,
        inputs: Iterable[Any],
        previous: PreviousEvent = None,
        asynchronous: bool = False,
    ) -> tuple[Result, EventOverlap]:
        """Runs `call` after `previous`, and returns its result and its event.

        `call` returns a pair: its result, and the tensors that it has allocated. Those and the `inputs` are
        recorded on each other's streams, so that torch doesn't reuse their memory too early.
        """
        if not isinstance(previous, EventHandle | EventOverlap | None):
            raise TypeError(f"previous_event must come from capture(), not be a {type(previous).__name__}")
        earlier = previous.event if isinstance(previous, EventOverlap) else previous
        if device.type != "cuda":
            return call()[0], EventOverlap(EventHandle() if asynchronous else None)
        if not asynchronous:
            if earlier is not None:
                earlier.current_stream_wait()
            return call()[0], EventOverlap()

        caller, comm = stream_of(device), self.comm(device)
        with torch.cuda.stream(comm):
            comm.wait_stream(caller) if earlier is None else earlier.current_stream_wait()
            result, outputs = call()
            event = EventHandle()
        for tensors, stream in ((inputs, comm), (outputs, caller)):
            for tensor in tensors:
                if isinstance(tensor, torch.Tensor):
                    tensor.record_stream(stream)
        return result, EventOverlap(event)
