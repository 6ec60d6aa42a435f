"""The `Work` handles that torch waits on, and their futures."""

import contextlib
import itertools
import sys
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from crossdock.distributed._operation import ANY_RANK, Operation
from crossdock.distributed._progress import ProgressEngine
from crossdock.distributed._tracing import hidden_from_dynamo, is_profiling, profiled

# Before 2.11, torch may keep only the C++ half of a handle, whose `wait` never returns.
_MUST_BE_KEPT = torch.__version__ < "2.11"
_MAX_KEPT = 4096
_WRAPPERS = ("crossdock.distributed.", "torch._dynamo.", "torch._compile")


class KeptHandles(dict["Work", int]):
    """The latest handles of one group that torch's C++ code may hold, each with the waits still to come."""

    def add(self, work: "Work", outputs: int) -> None:
        frame: Any = sys._getframe()
        while frame and frame.f_globals.get("__name__", "").startswith(_WRAPPERS):
            frame = frame.f_back
        caller = frame.f_globals.get("__name__") if frame else None
        # torch's Python functions keep a handle whole. Their callers need not wait for it, so it would leak.
        if caller == dist.distributed_c10d.__name__:
            return
        # A functional collective waits for its handle once for each output.
        self[work] = max(outputs, 1) if caller == "torch._ops" else 1
        if len(self) > _MAX_KEPT:
            self.pop(next(iter(self.copy())), None)

    def count_wait(self, work: "Work") -> None:
        if (waits := self.pop(work, 0)) > 1:
            self[work] = waits - 1


@hidden_from_dynamo
class Work(dist.Work):
    """The handle of one operation, or of a batch."""

    def __init__(self, progress: ProgressEngine, operations: Sequence[Operation], kept: KeptHandles) -> None:
        super().__init__()
        self._progress, self._operations, self._kept = progress, operations, kept
        self._future: torch.futures.Future[Any] | None = None
        if _MUST_BE_KEPT:
            kept.add(self, sum(len(operation.outputs) for operation in operations))

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Blocks until every operation has ended. A timeout replaces the group's, and counts from now."""
        if self._kept:
            self._kept.count_wait(self)
        if timeout and (seconds := timeout.total_seconds()) > 0:
            for operation in self._operations:
                operation.restart_timeout(seconds)
        for operation in self._operations:
            if is_profiling():
                with profiled("wait"):
                    self._progress.wait(operation)
            else:
                self._progress.wait(operation)
            operation.result()
        return True

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return all(operation.ended.is_set for operation in self._operations)

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        return next((operation.error for operation in self._operations if operation.error), None)

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return [tensor for operation in self._operations for tensor in operation.outputs]

    def _source_rank(self) -> int:
        (operation,) = self._operations
        if operation.tag is None or operation.source == ANY_RANK:
            raise ValueError("only a receive that has been waited for has a source")
        return operation.source

    source_rank = _source_rank

    def get_future_result(self) -> Any:
        raise NotImplementedError("crossdock has no get_future_result")

    def get_future(self) -> torch.futures.Future[Any]:
        self._kept.pop(self, None)
        if self._future is None:
            self._future = _make_future(self._progress, self._operations)
        return self._future


def _make_future(progress: ProgressEngine, operations: Sequence[Operation]) -> torch.futures.Future[Any]:
    devices: set[Any] = {operation.stream.device for operation in operations if operation.stream}
    ended: torch.futures.Future[None] = torch.futures.Future(devices=list(devices))
    # torch's C++ code takes what `set_exception` stores for a result. Only an exception that a callback
    # raises is an error there, so the future that users get is a chained one.
    future = ended.then(lambda _: [tensor for operation in operations for tensor in operation.result()])
    count = itertools.count(1)

    def complete() -> None:
        # Callbacks inherit the current device, and a new thread's current device is GPU 0.
        with torch.cuda.device(next(iter(devices))) if devices else contextlib.nullcontext():
            ended.set_result(None)

    if all(operation.ended.is_set for operation in operations):
        complete()
        return future
    collective = next((operation for operation in operations if operation.tag is None), None)
    callback = progress.ordered_callback(collective, future, complete) if collective else complete

    def on_operation_end() -> None:
        if next(count) == len(operations):
            progress.callback_threads.run(callback)

    for operation in operations:
        operation.ended.then(on_operation_end)
    return future
