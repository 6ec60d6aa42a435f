"""Decides which thread takes a group's steps.

A caller that waits takes them itself, which saves a small message two thread switches. The group's own thread
takes over whenever operations are under way and no caller drives.
"""

import atexit
import contextlib
import logging
import os
import queue
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch

import crossdock
from crossdock._runtime.copies import outside_dispatch_modes
from crossdock.distributed._errors import GroupError
from crossdock.distributed._membership import Membership
from crossdock.distributed._operation import Operation
from crossdock.distributed._ordering import CollectiveOrder
from crossdock.distributed._scheduler import Scheduler

# `send` can't be told from `isend`, so the group's thread leaves the caller this long to come and wait.
_NAP_SECONDS = 0.002
_LINGER_SECONDS = 1.0
_CALLBACK_THREAD = "crossdock-future"

_log = logging.getLogger("crossdock")


class ProgressEngine:
    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._order = CollectiveOrder(membership.ring)
        self._scheduler = Scheduler(membership, self._order)
        self._submitted: deque[Operation] = deque()
        self._failure: GroupError | None = None
        self._closes_at: float | None = None
        self._closed = False
        self._pid = os.getpid()
        # It has an owner, so it can be released without knowing whether Ctrl-C came before it was taken.
        self._progress_lock = threading.RLock()
        self._driver: int | None = None
        self._alarm: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._napping = self._wanted = False
        # A future's callback may wait for another future, so each busy one needs a thread.
        self._callbacks = ThreadPoolExecutor(sys.maxsize, _CALLBACK_THREAD)
        self._late_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._thread = threading.Thread(target=self._run, name="crossdock-group", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def submit(self, operation: Operation, in_background: bool) -> None:
        if os.getpid() != self._pid:
            raise GroupError("a forked child can't use its parent's process group")
        if self._closes_at is not None:
            raise GroupError(f"{operation.call} was called on a process group that has been destroyed")
        if self._failure:
            raise type(self._failure)(f"{operation.call} was called on a failed group: {self._failure}")
        if operation.tag is not None:
            self._submitted.append(operation)
        else:
            try:
                self._order.admit(operation, self._submitted.append)
            except BaseException as error:
                self.fail(GroupError(str(error) or f"{operation.call} was interrupted"))
                raise
        try:
            if in_background or not self._drive(None):
                self._wake()
        except BaseException as error:
            self._give_up(operation, error)
            raise
        if self._closed:  # too late for the group's thread to see it
            operation.end(self._failure)

    def wait(self, operation: Operation) -> None:
        """Whatever interrupts it fails the group, and leaves the operation's tensors alone."""
        if operation.ended.is_set:
            return
        if self._driver == threading.get_ident():
            raise GroupError("a signal handler can't wait for the process group that it has interrupted")
        self._order.note_wait(operation)
        try:
            if not self._drive(lambda: operation.ended.is_set):
                operation.ended.wait()
        except BaseException as error:
            self._give_up(operation, error)
            raise

    def in_turn(
        self, collective: Operation, future: torch.futures.Future[Any], complete: Callable[[], None]
    ) -> Callable[[], None]:
        """Collectives that are called from now on wait until what this returns has been run."""
        return partial(self._order.run_turn, self._order.open_turn(collective, future), complete)

    def call_back(self, callback: Callable[[], None]) -> None:
        """On a thread that doesn't drive."""
        try:
            self._callbacks.submit(callback)
        except RuntimeError:  # the main thread has returned
            thread = threading.Thread(target=callback, name=_CALLBACK_THREAD, daemon=False)
            try:
                thread.start()
                self._late_threads.add(thread)
            except RuntimeError:  # the interpreter is exiting, and allows no more threads
                callback()

    def fail(self, error: GroupError) -> None:
        self._failure = self._failure or error
        self._order.stop()
        self._wake()

    def close_soon(self) -> None:
        if self._closes_at is None and os.getpid() == self._pid:
            self._closes_at = time.monotonic() + _LINGER_SECONDS
            self._wake()

    def close(self) -> None:
        self.close_soon()
        if os.getpid() != self._pid or self._driver == threading.get_ident():
            return
        self._thread.join()
        if not threading.current_thread().name.startswith(_CALLBACK_THREAD):
            self._callbacks.shutdown()
            for thread in list(self._late_threads):
                thread.join()

    def _give_up(self, operation: Operation, error: BaseException) -> None:
        self.fail(GroupError(f"{operation.call} was interrupted by {type(error).__name__}"))
        if not self._closed:
            operation.ended.wait()

    def _is_busy(self) -> bool:
        return bool(self._submitted or self._scheduler.operations)

    def _wake(self) -> None:
        if self._driver is not None:
            self._membership.ring()
        self._alarm.put(None)

    def _drive(self, until: Callable[[], bool] | None) -> bool:
        """Takes one step, or as many as needed. False if another thread drives."""
        me = threading.get_ident()
        if self._driver == me:
            return False
        try:
            if not self._progress_lock.acquire(blocking=False):
                return False
            self._driver = me
            # Only in this mode may a thread change every kind of tensor.
            with torch.inference_mode(), outside_dispatch_modes():
                self._step(until is not None and not until())
                while until and not until():
                    self._step(True)
            return True
        except BaseException as error:
            # No other thread may go on from half a step.
            self._failure = self._failure or GroupError(f"a call was interrupted by {type(error).__name__}")
            raise
        finally:
            if self._driver == me:
                self._driver = None
            with contextlib.suppress(RuntimeError):
                self._progress_lock.release()
                if self._is_busy():
                    self._wanted = True
                    if not self._napping:
                        self._alarm.put(None)

    def _step(self, may_wait: bool) -> None:
        scheduler, submitted = self._scheduler, self._submitted
        if not self._failure:
            try:
                may_wait = may_wait and not submitted and bool(scheduler.operations)
                while submitted:
                    scheduler.add(submitted[0])
                    submitted.popleft()
                scheduler.step(may_wait)
            except GroupError as error:
                self._failure = error.with_traceback(None)
            except Exception as error:
                if not _is_ours(error):
                    raise
                self._failure = GroupError(f"the process group failed: {error}")
                self._failure.__cause__ = error
        if self._closes_at is not None and not self._failure and time.monotonic() >= self._closes_at:
            self._leave()
        if self._failure:
            with contextlib.suppress(ValueError):  # the endpoint has closed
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
        while self._closes_at is None or self._is_busy():
            self._napping, self._wanted = self._wanted, False
            if self._is_busy() or self._failure:
                try:
                    self._drive(lambda: not self._is_busy())
                except Exception as error:
                    _log.exception("a process group failed")
                    self.fail(GroupError(f"the process group failed: {error}"))
            hurried = self._napping or self._closes_at is not None
            with contextlib.suppress(queue.Empty):
                self._alarm.get(timeout=_NAP_SECONDS if hurried else None)
        with self._progress_lock:
            if not self._failure:
                self._leave()
            self._closed = True
            self._step(False)
            try:
                self._membership.endpoint.close(_LINGER_SECONDS)
            except crossdock.Timeout as error:
                _log.warning("a destroyed process group keeps some tensors alive: %s", error)
        self._callbacks.shutdown(wait=False)
        atexit.unregister(self.close)


def _is_ours(error: Exception) -> bool:
    """What torch and the endpoint raise. Anything else is most likely from a signal handler."""
    return isinstance(error, RuntimeError | ValueError | MemoryError | crossdock.Error)
