"""Awaiting transfers and hand-offs under asyncio, and cancelling them safely. No thread is involved.

The extension calls `result_of`, `send` and `throw` for the methods of `Transfer` that make it a coroutine.
"""

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Coroutine, Generator
from functools import partial
from typing import Any

from crossdock._native import Completions, Transfer, wait
from crossdock._runtime.latch import Latch

# How long all cancellations in one iteration of a loop may block it. Healthy work stops well within this.
_MAX_BLOCKING_SECONDS = 0.1

Thrown = BaseException | type[BaseException]


class _Waiters:
    """The transfers that one loop awaits. While there are any, the loop polls one file descriptor."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._completions = Completions()
        self._futures: dict[int, asyncio.Future[None]] = {}
        self._tokens = itertools.count()
        loop.add_reader(self._completions.fileno(), self._resolve)

    def add(self, transfer: Transfer) -> asyncio.Future[None]:
        token = next(self._tokens)
        future = self._futures[token] = self._loop.create_future()
        future.add_done_callback(lambda _: self._remove(token))
        self._completions.watch(transfer, token)
        return future

    def _remove(self, token: int) -> None:
        del self._futures[token]
        if not self._futures:
            del _waiters[self._loop]
            self._loop.remove_reader(self._completions.fileno())

    def _resolve(self) -> None:
        for token in self._completions.take():
            if (future := self._futures.get(token)) and not future.done():
                future.set_result(None)


class _Cancellations:
    """The work that was cancelled in one iteration of a loop. `over` is set once all of it has stopped."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.slow: list[asyncio.Future[None]] = []
        self.over = asyncio.Event()
        self.deadline = loop.time() + _MAX_BLOCKING_SECONDS
        loop.call_soon(self._end_iteration, loop)

    def _end_iteration(self, loop: asyncio.AbstractEventLoop) -> None:
        del _cancellations[loop]
        if self.slow:
            asyncio.gather(*self.slow).add_done_callback(lambda _: self.over.set())
        else:
            self.over.set()


_waiters: dict[asyncio.AbstractEventLoop, _Waiters] = {}
_cancellations: dict[asyncio.AbstractEventLoop, _Cancellations] = {}
_coroutines: dict[asyncio.Task[Any] | None, Coroutine[Any, Any, Any]] = {}


async def finish_cancelling(
    has_stopped: Callable[[float], bool], stopping: Callable[[], asyncio.Future[None]]
) -> None:
    """Waits for work that has been told to stop. If this wait is cancelled too, it raises only at its end.

    `has_stopped(seconds)` blocks for at most that long. `stopping()` returns a future for a longer wait.

    A `gather` raises as soon as its first child does, and its caller may then reuse the memory of all its
    children. The work therefore gets a moment to stop before any other task runs, and everything that is
    cancelled in one iteration of the loop ends together.
    """
    loop = asyncio.get_running_loop()
    if loop not in _cancellations:
        _cancellations[loop] = _Cancellations(loop)
    batch = _cancellations[loop]
    if not has_stopped(max(batch.deadline - loop.time(), 0)):
        batch.slow.append(stopping())
    cancellation = None
    while not batch.over.is_set():
        try:
            await batch.over.wait()
        except asyncio.CancelledError as error:
            cancellation = error
    if batch.slow and has_stopped(0):
        # Let work that could not be stopped raise first, so that a `gather` reports its error.
        await asyncio.sleep(0)
    if cancellation:
        raise cancellation


def step(start: Callable[[Thrown | None], Coroutine[Any, Any, Any]], error: Thrown | None) -> Any:
    """Implements `send`, or with an error `throw`, for an object that tasks drive as a coroutine.

    An object that was only awaitable would not learn that its task was cancelled before the first step, and
    its work would go on. `start` makes the coroutine for one task. Its argument is the error, if any, that
    was thrown before the first step.
    """
    task = asyncio.current_task()
    if (coroutine := _coroutines.pop(task, None)) is None:
        coroutine, error = start(error), None
    future = coroutine.send(None) if error is None else coroutine.throw(error)
    _coroutines[task] = coroutine
    return future


def future_of(latch: Latch, timeout: float | None = None) -> asyncio.Future[None]:
    """A future of the running asyncio loop that resolves once the latch is set or the time has run out."""
    loop = asyncio.get_running_loop()
    future = loop.create_future()

    def resolve() -> None:
        if not future.done():
            future.set_result(None)

    def call_loop() -> None:
        with contextlib.suppress(RuntimeError):  # The asyncio loop has closed.
            loop.call_soon_threadsafe(resolve)

    if timeout is not None:
        timer = loop.call_later(timeout, resolve)
        future.add_done_callback(lambda _: timer.cancel())
    latch.then(call_loop)
    return future


def _end_of(transfer: Transfer) -> asyncio.Future[None]:
    loop = asyncio.get_running_loop()
    if loop not in _waiters:
        _waiters[loop] = _Waiters(loop)
    return _waiters[loop].add(transfer)


async def _result(transfer: Transfer, thrown: Thrown | None = None) -> Any:
    try:
        if thrown is not None:
            raise thrown
        if not transfer.done():
            await _end_of(transfer)
    except asyncio.CancelledError:
        transfer.cancel(wait=False)
        await finish_cancelling(lambda seconds: not wait([transfer], seconds)[1], partial(_end_of, transfer))
        raise
    except BaseException:
        transfer.cancel()
        raise
    return transfer.wait()


def result_of(transfer: Transfer) -> Generator[Any, None, Any]:
    return _result(transfer).__await__()


def send(transfer: Transfer) -> Any:
    return step(partial(_result, transfer), None)


def throw(transfer: Transfer, error: Thrown) -> Any:
    return step(partial(_result, transfer), error)
