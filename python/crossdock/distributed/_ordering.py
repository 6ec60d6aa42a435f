"""Gives collectives the same order on every rank, though futures' callbacks may call some.

A callback runs at once if its future is complete, and otherwise later, on another thread. So that both give
one order, a collective waits for the callbacks of the futures that were taken before it was called, and the
collectives that those callbacks call overtake it.

The two orders agree only if the callback was attached before the overtaken call, which can't be seen of a
future that `then` has made. So a collective that overtakes another carries its callback's fingerprint, and
the other ranks refuse it unless they have called theirs from the same functions.
"""

import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from crossdock.distributed._call_stack import callers, fingerprint, matches
from crossdock.distributed._errors import GroupError
from crossdock.distributed._operation import Operation

ADVICE = "Attach a callback that calls collectives before you call the next one, or wait for it first"


@dataclass(eq=False)
class Turn:
    """Of a future's callbacks, from when it is taken until they have returned."""

    number: int
    lineage: frozenset[int]  # its number, and those of the turns whose callbacks led to it
    future: torch.futures.Future[Any] | None
    taker: int  # the thread
    held: Operation | None = None  # the first collective from outside; the rest queue behind that
    awaited: Operation | None = None  # the last collective that its callbacks have waited for


class CollectiveOrder:
    def __init__(self, wake: Callable[[], None]) -> None:
        """`wake` is told when a collective is no longer held."""
        self._wake = wake
        self._lock = threading.RLock()
        self._numbers = itertools.count()
        self._stopped = False
        self._open: dict[int, Turn] = {}
        self._holding_nothing: set[Turn] = set()
        self._unmarked: dict[int, set[Turn]] = {}  # by taker, until it calls another collective
        self._running: dict[int, Turn] = {}  # by thread

    def admit(self, collective: Operation, enqueue: Callable[[Operation], None]) -> None:
        thread = threading.get_ident()
        own = self._running.get(thread)
        collective.callers = callers()
        with self._lock:
            if own:
                collective.lineage = own.lineage
            ahead = self._overtake(own, own.held, collective) if own and own.held else self._holding_nothing
            for turn in [turn for turn in ahead if turn.number not in collective.lineage]:
                self._hold(turn, collective)
            enqueue(collective)
            taken = self._unmarked.pop(thread, ())
        for turn in taken:
            if turn.number not in collective.lineage and (future := turn.future) is not None:
                # torch runs callbacks in the order they were attached, so this precedes the late ones.
                future.add_done_callback(partial(self._reach_late_callbacks, turn))

    def _overtake(self, own: Turn, held: Operation, collective: Operation) -> list[Turn]:
        """Returns the turns that are ahead of its new place."""
        mark = fingerprint(collective.callers)
        if own.number not in self._open or matches(mark, held.callers):
            raise GroupError(
                f"a future's callback called {collective.call} after {held.call} was called elsewhere, "
                f"so the ranks may disagree on their order. {ADVICE}"
            )
        collective.overtakes, collective.fingerprint = held, mark
        held.overtakers.add(collective)
        return [self._open[number] for number in held.holders]

    def _hold(self, turn: Turn, collective: Operation) -> None:
        if turn.held:
            turn.held.holders.remove(turn.number)
        self._holding_nothing.discard(turn)
        turn.held = collective
        collective.holders.add(turn.number)

    def take_overtaken(self, collective: Operation) -> Operation | None:
        """The one that it goes just ahead of, which has waited for it to be queued."""
        with self._lock:
            overtaken, collective.overtakes = collective.overtakes, None
            if overtaken:
                overtaken.overtakers.remove(collective)
            return overtaken

    def holds(self, collective: Operation) -> bool:
        with self._lock:
            return bool(collective.holders or collective.overtakers or self._stopped)

    def open_turn(self, collective: Operation, future: torch.futures.Future[Any]) -> Turn:
        with self._lock:
            number = next(self._numbers)
            earlier = sorted(each for each in collective.lineage if each in self._open)
            turn = Turn(number, frozenset([*earlier, number]), future, threading.get_ident())
            # What waits for a callback waits also for those that it sets up.
            if earlier and (held := self._open[earlier[-1]].held):
                self._hold(turn, held)
            else:
                self._holding_nothing.add(turn)
            self._open[number] = turn
            self._unmarked.setdefault(turn.taker, set()).add(turn)
            return turn

    def run_turn(self, turn: Turn, callbacks: Callable[[], None]) -> None:
        self._running[threading.get_ident()] = turn
        try:
            callbacks()
        finally:
            del self._running[threading.get_ident()]
            turn.awaited = None
            self._close(turn)

    def note_wait(self, awaited: Operation) -> None:
        if awaited.tag is None and (turn := self._running.get(threading.get_ident())):
            turn.awaited = awaited

    def break_deadlock(self, first: Operation) -> None:
        """A callback that waits for a collective can't also hold the first in line."""
        with self._lock:
            if not first.holders or first.overtakers:
                return
            for turn in list(self._running.values()):
                if (awaited := turn.awaited) and not awaited.ended.is_set:
                    for number in turn.lineage & first.holders:
                        self._close(self._open[number])

    def stop(self) -> None:
        """After a failure nothing may begin, even in a step that is under way."""
        self._stopped = True

    def _reach_late_callbacks(self, turn: Turn, _: object) -> None:
        if self._running.get(threading.get_ident()) is turn:
            self._close(turn)

    def _close(self, turn: Turn) -> None:
        with self._lock:
            if not self._open.pop(turn.number, None):
                return
            turn.future = None
            self._holding_nothing.discard(turn)
            if unmarked := self._unmarked.get(turn.taker):
                unmarked.discard(turn)
            if not turn.held:
                return
            turn.held.holders.remove(turn.number)
        self._wake()
