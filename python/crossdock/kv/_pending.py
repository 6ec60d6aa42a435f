"""The transfers that a worker has posted, until they end."""

import itertools
import math
import time
from collections import deque
from collections.abc import Callable

import crossdock
from crossdock._native import Completions

POLL_SECONDS = 0.02
_FIRST_HURRIED_POLL_SECONDS = 1e-4

OnEnd = Callable[[crossdock.Transfer], None]


class PendingTransfers:
    """Holds their handles, so that the endpoint's `close` never waits for them, and reports each end.

    A poll costs as much as the transfers that were added or have ended since the last one. Most end before
    their first poll, so only the others are registered with the engine.
    """

    def __init__(self) -> None:
        self.due = math.inf  # when to poll next
        self._added: deque[tuple[crossdock.Transfer, OnEnd | None]] = deque()
        self._watched: dict[int, tuple[crossdock.Transfer, OnEnd | None]] = {}
        self._completions = Completions()
        self._tokens = itertools.count()
        self._hurried = -math.inf

    def add(self, transfer: crossdock.Transfer, on_end: OnEnd | None = None) -> None:
        """From any thread. `poll` calls `on_end`."""
        self._added.append((transfer, on_end))
        if self.due == math.inf:
            self.due = time.monotonic() + POLL_SECONDS

    def hurry(self) -> None:
        """An end is expected at any moment: the polls start at once, and each waits twice as long."""
        self._hurried = time.monotonic()
        self.due = min(self.due, self._hurried + _FIRST_HURRIED_POLL_SECONDS)

    def poll(self) -> None:
        self.due = math.inf
        ended = [self._watched.pop(token) for token in self._completions.take()] if self._watched else []
        for _ in range(len(self._added)):
            transfer, _ = entry = self._added.popleft()
            if transfer.done():
                ended.append(entry)
            else:
                token = next(self._tokens)
                self._watched[token] = entry
                self._completions.watch(transfer, token)
        if self._watched:
            now = time.monotonic()
            self.due = now + min(now - self._hurried, POLL_SECONDS)
        for transfer, on_end in ended:
            if transfer.done() and on_end:  # asking keeps the endpoint's `close` from raising its error
                on_end(transfer)

    def close(self, timeout: float) -> None:
        """Cancels those that have not ended after `timeout` seconds."""
        transfers = [transfer for transfer, _ in (*self._watched.values(), *self._added.copy())]
        for transfer in crossdock.wait(transfers, timeout)[1]:
            transfer.cancel()
        self._watched.clear()
        self._added.clear()
        del self._completions  # its descriptor must not last as long as the handles of hand-offs do
