"""Starts each call of a group in the quickest way that suits it: by a plan, a shortcut or an operation."""

import functools
import itertools
from collections.abc import Hashable
from typing import Any

import torch

from crossdock import _native
from crossdock._runtime.copies import outside_dispatch_modes
from crossdock.distributed._calls import Calls
from crossdock.distributed._membership import Membership
from crossdock.distributed._messages import SLOT_BYTES
from crossdock.distributed._operation import Call, Operation
from crossdock.distributed._plans import Plan, Plans
from crossdock.distributed._progress import ProgressEngine
from crossdock.distributed._shortcuts import BLOCKING_SECONDS, Shortcuts, caller_waits
from crossdock.distributed._streams import current_handle
from crossdock.distributed._tensors import CPU
from crossdock.distributed._tracing import is_profiling, profiled
from crossdock.distributed._work import KeptHandles, Work


class Dispatcher:
    """Any thread may call it. `timeout` is in seconds, and serves the calls whose options give none."""

    def __init__(
        self, calls: Calls, membership: Membership, progress: ProgressEngine, timeout: float
    ) -> None:
        self._endpoint, self._progress, self.timeout = membership.endpoint, progress, timeout
        self._stream_for = functools.cache(functools.partial(torch.cuda.Stream, priority=-1))
        self._plans = Plans(calls, membership, progress.scheduler.eager.own_slots)
        self._shortcuts = Shortcuts(progress.scheduler, self._stream_for, self._timeout_of)
        self._most_small_bytes = membership.size * SLOT_BYTES
        self._kept = KeptHandles()
        self._finished = Work(progress, [], self._kept)
        self._batch: list[Operation] | None = None
        with outside_dispatch_modes():
            self.no_tensor = torch.empty(0, device="cpu")  # It stands for the tensor of a barrier.
        self.reset_sequence_number()

    def reset_sequence_number(self) -> None:
        """The sequence number counts the collectives that are called from now on."""
        self.sequence_number, self._sequence_numbers = 0, itertools.count(1)

    def begin_batch(self) -> None:
        self._batch = []

    def end_batch(self) -> Work:
        """Returns one handle for all calls since `begin_batch`."""
        batch, self._batch = self._batch or [], None
        return Work(self._progress, batch, self._kept)

    def clear(self) -> None:
        self._plans.clear()
        self._kept.clear()

    def _timeout_of(self, options: Any) -> float:
        given = getattr(options, "timeout", None)
        return given.total_seconds() if given and given.days >= 0 else self.timeout

    # Only a method that torch has called may call the next two, because `caller_waits` counts frames.

    def run_plan(
        self, kind: type[Plan], output: Any, source: Any, detail: Hashable, options: Any = None
    ) -> Work | None:
        """Makes a call by its plan. Returns None, having changed nothing, if it must be posted instead."""
        if is_profiling() or (plan := self._plans.find(kind, output, source, detail)) is None:
            return None
        blocks = caller_waits(getattr(options, "asyncOp", None))
        arguments = plan, output, source, blocks, options
        outcome = self._progress.run_if_idle(self._shortcuts.run_plan, arguments, plan.is_collective, blocks)
        if outcome is False:
            return None
        if not blocks:
            if outcome is True:
                stream = self._stream_for(source.get_device()) if source.is_cuda else None
                outcome = Operation.finished(plan.finished_call(output), stream)
                outcome.source = next(iter(plan.receives), outcome.source)
            else:
                outcome.hold_storages(self._endpoint)
        return self._work_for(outcome, plan.is_collective)

    def post(self, call: Call, options: Any = None, timeout: float | None = None) -> Work:
        is_async = getattr(options, "asyncOp", None)  # Older torch does not say.
        timeout = self._timeout_of(options) if timeout is None else timeout
        tensor = (call.inputs or call.outputs or [self.no_tensor])[0]
        if tensor.is_meta:  # A meta tensor has no values to move.
            return Work(self._progress, [Operation.finished(call)], self._kept)
        blocks, device, is_collective = caller_waits(is_async), tensor.get_device(), call.tag is None
        outcome: Operation | bool = False
        if blocks and tensor.nbytes <= self._most_small_bytes and not is_profiling():
            arguments = call, device, timeout
            outcome = self._progress.run_if_idle(self._shortcuts.run_call, arguments, is_collective, blocks)
        return self._work_for(outcome or self._submit(call, timeout, device, is_async, blocks), is_collective)

    def _work_for(self, outcome: Operation | bool, is_collective: bool) -> Work:
        if is_collective:
            self.sequence_number = next(self._sequence_numbers)
        if isinstance(outcome, bool):
            return self._finished
        if self._batch is not None:
            self._batch.append(outcome)
        return Work(self._progress, [outcome], self._kept)

    def _submit(
        self, call: Call, timeout: float, device: int, is_async: bool | None, blocks: bool
    ) -> Operation:
        """With `blocks`, the caller is about to wait, so this thread may run the operation to its end."""
        operation = Operation(call, timeout, None if device == CPU else self._stream_for(device))
        # A small blocking call has polled already, in its shortcut.
        patience = BLOCKING_SECONDS if blocks and operation.is_large() else 0.0
        if device != CPU and not _native.await_stream(current_handle(device), device, patience):
            with torch.cuda.device(device):
                if torch.cuda.is_current_stream_capturing():
                    raise NotImplementedError(f"crossdock can't capture {call.text} in a CUDA graph")
            operation.inputs_ready = torch.cuda.current_stream(device).record_event()
        if is_async:
            # Holding them later would let the background thread get ahead of a caller that waits at once.
            operation.hold_storages(self._endpoint)
        try:
            if is_profiling():
                with profiled(call.name, call.inputs or call.outputs):
                    self._progress.submit(
                        operation, bool(is_async), False
                    )  # The wait has a range of its own.
            else:
                self._progress.submit(operation, bool(is_async), blocks)
        except BaseException:
            operation.release_storages()
            raise
        # torch waits for a synchronous call, so its caller has no chance to free the storage.
        if is_async is None and not blocks:
            operation.hold_storages(self._endpoint)
        return operation
