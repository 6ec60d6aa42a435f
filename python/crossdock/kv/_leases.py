"""A worker's running hand-offs, in the order in which their leases run out."""

import heapq
import math

from crossdock.kv._state import HandOffState

_MIN_STALE_ENTRIES = 64


class Leases:
    """A heap of deadlines. A renewal or a removal leaves its entry in place, which saves searching."""

    def __init__(self) -> None:
        self._running: dict[int, HandOffState] = {}
        # Entries hold serials, so that a stale entry keeps no hand-off alive.
        self._heap: list[tuple[float, int]] = []

    @property
    def due(self) -> float:
        """When to call `take_due` next, in monotonic time."""
        return self._heap[0][0] if self._running else math.inf

    def add(self, state: HandOffState) -> None:
        self._running[state.serial] = state
        heapq.heappush(self._heap, (state.deadline, state.serial))

    def remove(self, state: HandOffState) -> None:
        self._running.pop(state.serial, None)
        if len(self._heap) > 2 * len(self._running) + _MIN_STALE_ENTRIES:
            self._heap = [entry for entry in self._heap if entry[1] in self._running]
            heapq.heapify(self._heap)

    def take_due(self, now: float) -> list[HandOffState]:
        """Removes the hand-offs whose entries are due. One that has been renewed must be added again."""
        due = []
        while self._heap and self._heap[0][0] <= now:
            if state := self._running.pop(heapq.heappop(self._heap)[1], None):
                due.append(state)
        return due
