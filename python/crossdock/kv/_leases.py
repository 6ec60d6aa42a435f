"""The hand-offs of a worker, in the order in which their leases run out."""

import heapq
import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from crossdock.kv._exchange import Exchange

_FEW = 64


class Leases:
    """A renewal leaves its entry in place, so a hand-off that `take_due` gives may have time left."""

    def __init__(self) -> None:
        self._running: dict[int, Exchange] = {}
        self._heap: list[tuple[float, int]] = []  # by number, so that a stale entry keeps no hand-off alive

    @property
    def due(self) -> float:
        return self._heap[0][0] if self._running else math.inf

    def add(self, exchange: "Exchange") -> None:
        self._running[exchange.number] = exchange
        heapq.heappush(self._heap, (exchange.deadline, exchange.number))

    def remove(self, exchange: "Exchange") -> None:
        self._running.pop(exchange.number, None)
        if len(self._heap) > 2 * len(self._running) + _FEW:
            self._heap = [entry for entry in self._heap if entry[1] in self._running]
            heapq.heapify(self._heap)

    def take_due(self, now: float) -> list["Exchange"]:
        due = []
        while self._heap and self._heap[0][0] <= now:
            if exchange := self._running.pop(heapq.heappop(self._heap)[1], None):
                due.append(exchange)
        return due
