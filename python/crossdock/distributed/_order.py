"""Gives collectives the same order on every rank, though futures' callbacks may call some.

A callback runs at once if its future is complete, and otherwise later, on another thread. So that both give
one order, a collective waits for the callbacks of the futures that were taken before it was called. If one of
those then calls a collective too, nothing says which of the two came first on another rank.
"""

import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass

from crossdock.distributed._errors import GroupError
from crossdock.distributed._operation import Operation


@dataclass
class _Turn:
    """Of a future's callbacks, from when it is taken until they have returned."""

    lineage: frozenset[int]  # its number, and those of the turns whose callbacks led to it
    held: Operation | None  # the first collective from outside; the rest queue behind that


class Order:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._numbers = itertools.count()
        self._turns: dict[int, _Turn] = {}
        self._running: dict[int, _Turn] = {}  # by thread

    def admit(self, collective: Operation, enqueue: Callable[[Operation], None]) -> None:
        with self._lock:
            if own := self._running.get(threading.get_ident()):
                if own.held:
                    raise GroupError(
                        f"a future's callback called {collective.call} after {own.held.call} was called "
                        "elsewhere, so the ranks may disagree on their order. Wait for the callback first"
                    )
                collective.lineage = own.lineage
            for number, turn in self._turns.items():
                if number not in collective.lineage:
                    turn.held = turn.held or collective
            enqueue(collective)

    def holds(self, collective: Operation) -> bool:
        with self._lock:
            return any(turn.held is collective for turn in self._turns.values())

    def open_turn(self, collective: Operation) -> int:
        with self._lock:
            number, earlier = next(self._numbers), sorted(collective.lineage & self._turns.keys())
            # What waits for a callback waits also for those that it sets up.
            held = self._turns[earlier[-1]].held if earlier else None
            self._turns[number] = _Turn(frozenset([*earlier, number]), held)
            return number

    def run_turn(self, number: int, callbacks: Callable[[], None]) -> None:
        self._running[threading.get_ident()] = self._turns[number]
        try:
            callbacks()
        finally:
            del self._running[threading.get_ident()]

    def close_turn(self, number: int) -> bool:
        """Whether it held a collective."""
        with self._lock:
            return self._turns.pop(number).held is not None
