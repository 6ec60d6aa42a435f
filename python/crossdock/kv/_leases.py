"""Hand-offs, or waiting claims, in the order in which their time runs out."""

import heapq
import math
from typing import Generic, Protocol, TypeVar

_MIN_STALE_ENTRIES = 64


class _Leased(Protocol):
    serial: int
    deadline: float


_T = TypeVar("_T", bound=_Leased)


class Leases(Generic[_T]):
    """A heap of deadlines. A renewal or a removal leaves its entry in place, which saves searching."""

    def __init__(self) -> None:
        self._running: dict[int, _T] = {}
        # Entries hold serials, so that a stale entry keeps no hand-off alive.
        self._heap: list[tuple[float, int]] = []

    @property
    def due(self) -> float:
        """When to call `take_due` next, in monotonic time."""
        return self._heap[0][0] if self._running else math.inf

    def add(self, state: _T) -> None:
        self._running[state.serial] = state
        heapq.heappush(self._heap, (state.deadline, state.serial))

    def remove(self, state: _T) -> None:
        self._running.pop(state.serial, None)
        if len(self._heap) > 2 * len(self._running) + _MIN_STALE_ENTRIES:
            self._heap = [entry for entry in self._heap if entry[1] in self._running]
            heapq.heapify(self._heap)

    def take_due(self, now: float) -> list[_T]:
        """Removes those whose entries are due. One that has been renewed must be added again."""
        due = []
        while self._heap and self._heap[0][0] <= now:
            if state := self._running.pop(heapq.heappop(self._heap)[1], None):
                due.append(state)
        return due
