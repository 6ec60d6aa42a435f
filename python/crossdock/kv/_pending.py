"""The transfers that a worker has posted and that have not been seen to end."""

import itertools
import math
import time
from collections import deque
from collections.abc import Callable

import crossdock
from crossdock._native import Completions

POLL_SECONDS = 0.02
_SHORTEST_POLL_SECONDS = 1e-4

OnEnd = Callable[[crossdock.Transfer], None]


class PendingTransfers:
    """Keeps each transfer's handle until it ends, and then calls its callback.

    Closing an endpoint cancels a transfer whose handle is kept. It would wait for a dropped one, and raise
    its error to the application.

    A poll's cost depends only on the transfers that were added, or have ended, since the last poll. Most end
    before their first poll, so only the others are registered with the engine's completion queue.
    """

    def __init__(self) -> None:
        self.due = math.inf  # When to call `poll` next, in monotonic time.
        self._added: deque[tuple[crossdock.Transfer, OnEnd | None]] = deque()
        self._watched: dict[int, tuple[crossdock.Transfer, OnEnd | None]] = {}
        self._completions = Completions()
        self._tokens = itertools.count()
        self._backoff_start = -math.inf

    def add(self, transfer: crossdock.Transfer, on_end: OnEnd | None = None) -> None:
        """Any thread may call this. `on_end` is called from `poll`."""
        self._added.append((transfer, on_end))
        if self.due == math.inf:
            self.due = time.monotonic() + POLL_SECONDS

    def poll_soon(self) -> None:
        """For a transfer that should end at any moment. The polls start at once, and then back off."""
        self._backoff_start = time.monotonic()
        self.due = min(self.due, self._backoff_start + _SHORTEST_POLL_SECONDS)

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
            self.due = now + min(now - self._backoff_start, POLL_SECONDS)
        for transfer, on_end in ended:
            # done() marks the outcome as seen, so that the endpoint's `close` doesn't raise the error.
            if transfer.done() and on_end:
                on_end(transfer)

    def close(self, timeout: float) -> None:
        """Waits up to `timeout` seconds for the transfers, and cancels those that are left."""
        transfers = [transfer for transfer, _ in (*self._watched.values(), *self._added.copy())]
        for transfer in crossdock.wait(transfers, timeout)[1]:
            transfer.cancel()
        self._watched.clear()
        self._added.clear()
        # The handle of an old hand-off keeps this object alive, and must not keep a file descriptor open.
        del self._completions
