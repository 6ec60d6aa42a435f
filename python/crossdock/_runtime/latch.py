"""A one-time flag that threads can wait for, and that Ctrl-C can't leave locked."""

import threading
from collections import deque
from collections.abc import Callable


def call_all(calls: deque[Callable[[], object]]) -> None:
    """Empties a queue of callbacks. Each is called once, however many threads empty the queue together."""
    while calls:
        try:
            call = calls.popleft()
        except IndexError:  # Another thread has taken the last callback.
            return
        call()


class Latch:
    """A flag that is set once and never cleared.

    `threading.Event` shares one lock between the setter and the waiters, and a KeyboardInterrupt in a waiter
    can leave that lock held. Here each waiter has a lock of its own.
    """

    def __init__(self) -> None:
        self.is_set = False
        self._callbacks: deque[Callable[[], object]] = deque()

    def set(self) -> None:
        self.is_set = True
        call_all(self._callbacks)

    def then(self, callback: Callable[[], object]) -> None:
        """Calls `callback` exactly once after the latch is set. The call may come on any thread."""
        self._callbacks.append(callback)
        if self.is_set:
            self.set()

    def wait(self, timeout: float | None = None) -> bool:
        """Returns whether the latch was set within `timeout` seconds."""
        if not self.is_set:
            lock = threading.Lock()
            lock.acquire()
            self.then(lock.release)
            lock.acquire(timeout=-1 if timeout is None else timeout)
        return self.is_set
