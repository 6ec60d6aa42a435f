"""Awaiting a transfer. The engine rings a descriptor that the event loop watches, so it needs no thread."""

import asyncio
import itertools
from typing import Any

from crossdock._native import Completions, Transfer


class _Waiters:
    """The transfers that one loop awaits. It exists only while there are some."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._completions = Completions()
        self._futures: dict[int, asyncio.Future[None]] = {}
        self._tokens = itertools.count()
        loop.add_reader(self._completions.fileno(), self._resolve)

    async def until_ended(self, transfer: Transfer) -> None:
        token = next(self._tokens)
        self._futures[token] = self._loop.create_future()
        try:
            self._completions.watch(transfer, token)
            await self._futures[token]
        finally:
            del self._futures[token]
            if not self._futures:
                del _waiters[self._loop]
                self._loop.remove_reader(self._completions.fileno())

    def _resolve(self) -> None:
        for token in self._completions.take():
            if (future := self._futures.get(token)) and not future.done():
                future.set_result(None)


_waiters: dict[asyncio.AbstractEventLoop, _Waiters] = {}


async def result_of(transfer: Transfer) -> Any:
    if not transfer.done():
        loop = asyncio.get_running_loop()
        if loop not in _waiters:
            _waiters[loop] = _Waiters(loop)
        try:
            await _waiters[loop].until_ended(transfer)
        except BaseException:
            transfer.cancel()
            raise
    return transfer.wait()
