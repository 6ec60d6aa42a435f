"""Running a call on the communication stream, and keeping the pool safe while streams overlap."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from crossdock.deep_ep.utils import EventHandle, EventOverlap
from crossdock.ep._rank import stream_of

Result = TypeVar("Result")
Previous = EventHandle | EventOverlap | None


class Streams:
    def __init__(self) -> None:
        self._comm: dict[torch.device, torch.cuda.Stream] = {}
        self._caller: torch.cuda.Stream | None = None
        # Blocks of the pool: those in use, with their callers' streams; and those that may still be read.
        self._lent: list[tuple[StorageWeakRef, torch.Tensor, torch.cuda.Stream]] = []
        self._cooling: list[tuple[torch.Tensor, torch.cuda.Event]] = []

    def comm(self, device: torch.device) -> torch.cuda.Stream:
        if device not in self._comm:
            self._comm[device] = torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]
        return self._comm[device]

    def run(
        self,
        call: Callable[[], tuple[Result, Iterable[Any]]],
        device: torch.device,
        inputs: Iterable[Any],
        previous: Previous = None,
        asynchronous: bool = False,
        uses_pool: bool = False,
    ) -> tuple[Result, EventOverlap]:
        """`call` returns its result, and the tensors in it."""
        if not isinstance(previous, EventHandle | EventOverlap | None):
            raise TypeError(f"previous_event must come from capture(), not be a {type(previous).__name__}")
        earlier = previous.event if isinstance(previous, EventOverlap) else previous
        if device.type != "cuda":
            return call()[0], EventOverlap(EventHandle() if asynchronous else None)
        self._caller = caller = stream_of(device)
        if uses_pool and not torch.cuda.is_current_stream_capturing():
            self._take_back(follows=caller if earlier is None or not asynchronous else None)
        if not asynchronous:
            if earlier is not None:
                earlier.current_stream_wait()
            return call()[0], EventOverlap()

        comm = self.comm(device)
        with torch.cuda.stream(comm):
            comm.wait_stream(caller) if earlier is None else earlier.current_stream_wait()
            result, outputs = call()
            event = EventHandle()
        for tensors, stream in ((inputs, comm), (outputs, caller)):
            for tensor in tensors:
                if isinstance(tensor, torch.Tensor):
                    tensor.record_stream(stream)
        return result, EventOverlap(event)

    def lend(self, block: torch.Tensor) -> torch.Tensor:
        """`record_stream` does nothing for the pool, so this keeps a block until its stream is past it."""
        if self._caller is None or not block.is_cuda:
            return block
        lent = torch.from_dlpack(to_dlpack(block))
        self._lent.append((StorageWeakRef(lent.untyped_storage()), block, self._caller))  # type: ignore[no-untyped-call]
        return lent

    def forget(self) -> None:
        """Once the device is idle."""
        self._lent, self._cooling = [], []

    def _take_back(self, follows: torch.cuda.Stream | None) -> None:
        """`follows` is a stream whose work so far the coming call waits for anyway."""
        self._cooling = [(block, event) for block, event in self._cooling if not event.query()]  # type: ignore[no-untyped-call]
        lent, self._lent = self._lent, []
        for user, block, stream in lent:
            if not user.expired():  # type: ignore[no-untyped-call]
                self._lent.append((user, block, stream))
            elif stream is not follows:
                self._cooling.append((block, stream.record_event()))
