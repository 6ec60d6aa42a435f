"""Decides which thread runs a group's scheduler.

A caller that waits runs the scheduler itself, which saves a small message two thread switches. The group's
background thread takes over whenever operations are unfinished and no caller is running the scheduler.
"""

import atexit
import contextlib
import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch

import crossdock
from crossdock._runtime.fork import ForkGuard
from crossdock.distributed._callback_threads import CallbackThreads
from crossdock.distributed._errors import GroupError
from crossdock.distributed._membership import Membership
from crossdock.distributed._operation import Operation
from crossdock.distributed._ordering import CollectiveOrder
from crossdock.distributed._scheduler import Scheduler
from crossdock.distributed._tensors import ignoring_modes

# Most callers wait soon after their call. While calls keep coming, the background thread polls at this
# interval instead of being woken for each one, which leaves the caller time to run the scheduler itself.
_POLL_SECONDS = 0.002
_CLOSE_SECONDS = 1.0

_Result = TypeVar("_Result")

_log = logging.getLogger("crossdock")


class ProgressEngine:
    """Owns a group's scheduler, background thread and callback threads. Any thread may call it."""

    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._order = CollectiveOrder(membership.wake)
        self.scheduler = Scheduler(membership, self._order)
        self._submitted: deque[Operation] = deque()
        self._failure: GroupError | None = None
        self._closes_at: float | None = None
        self._closed = False
        self._fork_guard = ForkGuard()
        # The thread that runs the scheduler holds this lock. An RLock knows its owner, so a thread can try to
        # release it without knowing whether Ctrl-C came before the lock was acquired.
        self._progress_lock = threading.RLock()
        self._lock_owner: int | None = None
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._polling = self._poll_requested = False
        self.callback_threads = CallbackThreads()
        self._thread = threading.Thread(target=self._run, name="crossdock-group", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def submit(self, operation: Operation, in_background: bool, blocks: bool) -> None:
        """Queues an operation. Unless `in_background`, this thread also tries to run its first step.

        With `blocks`, this thread tries to run all of its steps.
        """
        self._fork_guard.check("process group", GroupError)
        if self._closes_at is not None:
            raise GroupError(f"{operation.text} was called on a process group that has been destroyed")
        if self._failure:
            raise type(self._failure)(f"{operation.text} was called on a failed group: {self._failure}")
        if operation.tag is not None:
            self._submitted.append(operation)
        else:
            try:
                self._order.admit(operation, self._submitted.append)
            except BaseException as error:
                self.fail(GroupError(str(error) or f"{operation.text} was interrupted"))
                raise
        if blocks:
            self._order.record_wait(operation)
        try:
            if in_background or not self._make_progress(operation.has_ended if blocks else None):
                self._wake()
        except BaseException as error:
            self._fail_interrupted(operation, error)
            raise
        if self._closed:  # The background thread has exited, and will not see the operation.
            operation.end(self._failure)

    def run_if_idle(
        self,
        shortcut: Callable[..., Operation | bool],
        arguments: tuple[Any, ...],
        is_collective: bool,
        blocks: bool,
    ) -> Operation | bool:
        """Takes a shortcut, or returns False if the group is busy or has failed. An error fails the group.

        With `blocks`, this thread also runs the shortcut's operation to its end, if there is one.
        """
        self._fork_guard.check("process group", GroupError)
        begun: list[Operation] = []
        try:
            outcome = self._with_lock(self._take_shortcut, shortcut, arguments, is_collective, blocks, begun)
        except BaseException as error:
            self.fail(GroupError(f"a call was interrupted by {type(error).__name__}"))
            for operation in begun:
                self._fail_interrupted(operation, error)
            raise
        # The background thread runs what is left, or tells the other ranks of a failure.
        if self._failure or (begun and not blocks):
            self._wake()
        return outcome

    def _take_shortcut(
        self,
        shortcut: Callable[..., Operation | bool],
        arguments: tuple[Any, ...],
        is_collective: bool,
        blocks: bool,
        begun: list[Operation],
    ) -> Operation | bool:
        if self._failure or self._closes_at is not None or self._submitted or self.scheduler.operations:
            return False
        if is_collective and self._order.has_open_scopes():
            return False
        try:
            outcome = shortcut(*arguments)
        except Exception as error:
            self._failure = self._failure or _as_group_error(error)
            return False
        if not isinstance(outcome, bool):
            begun.append(outcome)
            if blocks:
                ignoring_modes(self._step_until, outcome.has_ended)
        return outcome

    def wait(self, operation: Operation) -> None:
        """Blocks until the operation has ended.

        An exception such as Ctrl-C fails the group. It propagates only once nothing can touch the operation's
        tensors.
        """
        if operation.ended.is_set:
            return
        if self._lock_owner == threading.get_ident():
            raise GroupError("a signal handler can't wait for the process group that it has interrupted")
        self._order.record_wait(operation)
        try:
            if not self._make_progress(operation.has_ended):
                operation.ended.wait()
        except BaseException as error:
            self._fail_interrupted(operation, error)
            raise

    def ordered_callback(
        self, collective: Operation, future: torch.futures.Future[Any], complete: Callable[[], None]
    ) -> Callable[[], None]:
        """Wraps `complete`. Collectives that are called from now on wait until the wrapper has run."""
        return partial(self._order.run_callbacks, self._order.open_scope(collective, future), complete)

    def fail(self, error: GroupError) -> None:
        self._failure = self._failure or error
        self._order.stop()
        self._wake()

    def close_soon(self) -> None:
        """Starts closing, and does not wait. Unfinished operations get `_CLOSE_SECONDS` to end."""
        if self._closes_at is None and not self._fork_guard.in_child:
            self._closes_at = time.monotonic() + _CLOSE_SECONDS
            self._wake()

    def close(self) -> None:
        self.close_soon()
        if self._fork_guard.in_child or self._lock_owner == threading.get_ident():
            return
        self._thread.join()
        self.callback_threads.join()

    def _fail_interrupted(self, operation: Operation, error: BaseException) -> None:
        self.fail(GroupError(f"{operation.text} was interrupted by {type(error).__name__}"))
        if not self._closed:
            operation.ended.wait()

    def _is_busy(self) -> bool:
        return bool(self._submitted or self.scheduler.operations)

    def _wake(self) -> None:
        if self._lock_owner is not None:
            self._membership.wake()
        self._wakeups.put(None)

    def _make_progress(self, until: Callable[[], bool] | None) -> bool:
        """Runs the scheduler until `until` returns true, or for one step if `until` is None.

        Returns False at once if the scheduler is already running.
        """
        return self._with_lock(ignoring_modes, self._step_until, until)

    def _step_until(self, until: Callable[[], bool] | None) -> bool:
        self._step(until is not None and not until())
        while until and not until():
            self._step(True)
        return True

    def _with_lock(self, function: Callable[..., _Result], *arguments: Any) -> _Result | bool:
        """Calls a function that uses the scheduler. Returns False at once if the scheduler is in use."""
        thread_id = threading.get_ident()
        if self._lock_owner == thread_id:
            return False
        try:
            if not self._progress_lock.acquire(False):
                return False
            self._lock_owner = thread_id
            return function(*arguments)
        except BaseException as error:
            # The step stopped halfway, so the scheduler's state can't be trusted by any thread.
            self._failure = self._failure or GroupError(f"a call was interrupted by {type(error).__name__}")
            raise
        finally:
            self._unlock(thread_id)

    def _unlock(self, thread_id: int) -> None:
        """Releases the lock if this thread has it, and leaves unfinished work to the background thread."""
        if self._lock_owner == thread_id:
            self._lock_owner = None
        try:
            self._progress_lock.release()
        except RuntimeError:
            return
        if self._is_busy():
            self._poll_requested = True
            if not self._polling:
                self._wakeups.put(None)

    def _step(self, may_block: bool) -> None:
        """Runs one step of the scheduler. If the group has failed, ends every operation instead."""
        scheduler, submitted = self.scheduler, self._submitted
        if not self._failure:
            try:
                may_wait = may_block and not submitted and bool(scheduler.operations)
                while submitted:
                    scheduler.add(submitted[0])
                    submitted.popleft()
                scheduler.step(may_block, may_wait, self._lock_owner != self._thread.ident)
            except Exception as error:
                self._failure = _as_group_error(error)
        if self._closes_at is not None and not self._failure and time.monotonic() >= self._closes_at:
            self._leave()
        if self._failure:
            with contextlib.suppress(ValueError):  # The endpoint may have closed.
                self._membership.leave(self._failure)
            scheduler.abandon(self._failure)
            while submitted:
                submitted[0].end(self._failure)
                submitted.popleft()

    def _leave(self) -> None:
        self._membership.leave(None)
        self._failure = self._failure or GroupError(
            "the process group was destroyed before the call had ended"
        )

    def _run(self) -> None:
        """The background thread. It makes progress when no caller does, and finally closes the endpoint."""
        while self._closes_at is None or self._is_busy():
            self._polling, self._poll_requested = self._poll_requested, False
            if self._is_busy() or self._failure:
                try:
                    self._make_progress(lambda: not self._is_busy())
                except Exception as error:
                    _log.exception("a process group failed")
                    self.fail(GroupError(f"the process group failed: {error}"))
            polls = self._polling or self._closes_at is not None
            with contextlib.suppress(queue.Empty):
                self._wakeups.get(timeout=_POLL_SECONDS if polls else None)
        with self._progress_lock:
            if not self._failure:
                self._leave()
            self._closed = True
            self._step(False)
            try:
                self._membership.endpoint.close(_CLOSE_SECONDS)
            except crossdock.Timeout as error:
                _log.warning("a destroyed process group keeps some tensors alive: %s", error)
        self.callback_threads.stop()
        atexit.unregister(self.close)


def _as_group_error(error: Exception) -> GroupError:
    """Converts an error of the group, of torch or of the endpoint.

    Any other most likely comes from a signal handler. It must reach the caller, and so is raised again.
    """
    if isinstance(error, GroupError):
        return error.with_traceback(None)
    if not isinstance(error, RuntimeError | ValueError | MemoryError | crossdock.Error):
        raise error
    failure = GroupError(f"the process group failed: {error}")
    failure.__cause__ = error
    return failure
