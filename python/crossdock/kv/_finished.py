"""The queue of a worker's hand-offs that have ended."""

import contextlib
import threading
import time
from collections import deque
from typing import Any, NamedTuple

from crossdock._runtime.latch import Latch


class FinishedQueue:
    """A handle is in the queue whenever its `done()` is true, and is never taken before that."""

    def __init__(self) -> None:
        self._entries: deque[tuple[Any, Latch]] = deque()
        # This lock is a semaphore: a new entry releases it, and a waiter acquires it.
        self._arrival = threading.Lock()

    def put(self, handle: Any, ended: Latch) -> None:
        """Call this just before setting `ended`."""
        self._entries.append((handle, ended))
        ended.then(self._notify)

    def take(self, timeout: float) -> list[Any]:
        """Takes all handles. If there is none, waits up to `timeout` seconds for one."""
        handles = self._take_all()
        if timeout:
            deadline = time.monotonic() + timeout
            while not handles and self._arrival.acquire(timeout=max(deadline - time.monotonic(), 0)):
                handles = self._take_all()
        return handles

    def _take_all(self) -> list[Any]:
        handles = []
        while self._entries:
            try:
                handle, ended = self._entries.popleft()
            except IndexError:  # Another thread has taken the last entry.
                break
            if not ended.is_set:
                self._entries.appendleft((handle, ended))
                break
            handles.append(handle)
        return handles

    def _notify(self) -> None:
        with contextlib.suppress(RuntimeError):  # The lock has been released already.
            self._arrival.release()


class Report(NamedTuple):
    """A handle, and the queue that gets it when its hand-off ends."""

    queue: FinishedQueue
    handle: Any

    def put(self, ended: Latch) -> None:
        self.queue.put(self.handle, ended)
