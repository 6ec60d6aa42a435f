"""Awaiting transfers, and cancelling them or other work, with no thread and without blocking the loop."""

import asyncio
import itertools
from collections.abc import Callable, Coroutine, Generator
from functools import partial
from typing import Any

from crossdock._native import Completions, Transfer, wait

# How long the cancellations of one turn may block their loop. Work that is not held up stops well within it.
_BRIEF_SECONDS = 0.1

Thrown = BaseException | type[BaseException]


class _Waiters:
    """The transfers that one loop awaits, through a descriptor. It exists only while there are some."""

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
    """The work that was cancelled in one turn of a loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.slow: list[asyncio.Future[None]] = []
        self.over = asyncio.Event()
        self.deadline = loop.time() + _BRIEF_SECONDS
        loop.call_soon(self._end_turn, loop)

    def _end_turn(self, loop: asyncio.AbstractEventLoop) -> None:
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
    """Waits for work that was told to stop. If this wait is cancelled, it raises only at its end.

    `has_stopped` blocks for at most that many seconds, and `stopping` gives a future for a longer wait.
    A `gather` raises as soon as its first child does, and its caller may then reuse the memory of all. So
    the work gets a moment to stop before any other task runs, and what is cancelled in one turn of the
    loop ends together.
    """
    loop = asyncio.get_running_loop()
    if loop not in _cancellations:
        _cancellations[loop] = _Cancellations(loop)
    turn = _cancellations[loop]
    if not has_stopped(max(turn.deadline - loop.time(), 0)):
        turn.slow.append(stopping())
    cancellation = None
    while not turn.over.is_set():
        try:
            await turn.over.wait()
        except asyncio.CancelledError as error:
            cancellation = error
    if turn.slow and has_stopped(0):
        await asyncio.sleep(0)  # work that could not be stopped raises first, so that a `gather` reports it
    if cancellation:
        raise cancellation


def step(start: Callable[[Thrown | None], Coroutine[Any, Any, Any]], error: Thrown | None) -> Any:
    """Is the `send`, or with an error the `throw`, of an object that tasks drive as a coroutine.

    Were the object only awaitable, a task cancelled before its first step would never touch it, and its work
    would go on. `start` makes the coroutine for one task, and is given what was thrown before the first step.
    """
    task = asyncio.current_task()
    if (coroutine := _coroutines.pop(task, None)) is None:
        coroutine, error = start(error), None
    future = coroutine.send(None) if error is None else coroutine.throw(error)
    _coroutines[task] = coroutine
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
