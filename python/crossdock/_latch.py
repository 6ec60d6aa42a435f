import threading
from collections import deque
from collections.abc import Callable


def call_all(calls: deque[Callable[[], object]]) -> None:
    """Empties the queue. Each is called once, however many threads do this."""
    while calls:
        try:
            call = calls.popleft()
        except IndexError:  # another thread has taken the last
            return
        call()


class Latch:
    """A flag that is set once. No lock is shared with those who wait, so Ctrl-C can't leave one held."""

    def __init__(self) -> None:
        self.is_set = False
        self._callbacks: deque[Callable[[], object]] = deque()

    def set(self) -> None:
        self.is_set = True
        call_all(self._callbacks)

    def then(self, callback: Callable[[], object]) -> None:
        """Calls it once, on any thread."""
        self._callbacks.append(callback)
        if self.is_set:
            self.set()

    def wait(self, timeout: float | None = None) -> bool:
        if not self.is_set:
            gate = threading.Lock()
            gate.acquire()
            self.then(gate.release)
            gate.acquire(timeout=-1 if timeout is None else timeout)
        return self.is_set
