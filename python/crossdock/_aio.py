"""Awaiting a transfer. The engine rings a descriptor that the event loop watches, so it needs no thread."""

import asyncio
import itertools
from collections.abc import Generator
from typing import Any, NoReturn

from crossdock._native import Completions, Transfer


class _Waiters:
    """The transfers that one loop awaits. It exists only while there are some."""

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


_waiters: dict[asyncio.AbstractEventLoop, _Waiters] = {}


def _end_of(transfer: Transfer) -> Generator[Any, None, None]:
    loop = asyncio.get_running_loop()
    if loop not in _waiters:
        _waiters[loop] = _Waiters(loop)
    return _waiters[loop].add(transfer).__await__()


def result_of(transfer: Transfer) -> Generator[Any, None, Any]:
    if not transfer.done():
        try:
            yield from _end_of(transfer)
        except BaseException:
            transfer.cancel()
            raise
    return transfer.wait()


# With these two and `close`, a transfer is a coroutine, which a task drives directly. Were it only
# awaitable, a task cancelled before its first step would never touch it, and it would go on writing.


def send(transfer: Transfer) -> Any:
    if transfer.done():
        raise StopIteration(transfer.wait())
    return next(_end_of(transfer))


def throw(transfer: Transfer, error: BaseException | type[BaseException]) -> NoReturn:
    transfer.cancel()
    raise error
