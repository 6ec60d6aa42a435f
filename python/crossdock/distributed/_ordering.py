"""Gives collectives the same order on every rank, even when a future's callback calls some of them.

A callback runs at once if its future is complete. Otherwise the callback runs later, on another thread. Which
of the two happens differs between ranks, so two rules make both cases give one order. First, a collective is
blocked until the callbacks of all earlier futures have returned. Second, a collective that one of those
callbacks calls overtakes the blocked collective.

The two cases agree only if the callback was attached before the overtaken collective was called. For a future
that `then` returned, torch does not show when a callback was attached. So an overtaking collective carries a
fingerprint of its call stack, and the other ranks refuse its messages unless they called theirs from the same
functions.
"""

import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from crossdock.distributed._call_stack import current_stack, fingerprint, matches
from crossdock.distributed._errors import GroupError
from crossdock.distributed._operation import Operation

ADVICE = "Attach a callback that calls collectives before you call the next one, or wait for it first"


@dataclass(eq=False)
class CallbackScope:
    """The callbacks of one future. A scope is open from `get_future` until those callbacks have returned."""

    number: int
    scope_chain: frozenset[int]  # This scope's number, and those of the scopes whose callbacks led to it.
    future: torch.futures.Future[Any] | None
    thread: int  # The thread that called `get_future`.
    # The first collective that was called from outside this scope. Later ones queue behind that one.
    blocked: Operation | None = None
    awaited: Operation | None = None  # The last collective that the callbacks waited for.


class CollectiveOrder:
    """Tracks the open scopes of one group, and the collectives that they block. Any thread may call it."""

    def __init__(self, wake: Callable[[], None]) -> None:
        """`wake` is called whenever a scope stops blocking a collective."""
        self._wake = wake
        self._lock = threading.RLock()
        self._numbers = itertools.count()
        self._stopped = False
        self._open: dict[int, CallbackScope] = {}
        self._not_blocking: set[CallbackScope] = set()
        # Each thread's open scopes. The thread's next collective attaches a marker callback to their futures.
        self._awaiting_marker: dict[int, set[CallbackScope]] = {}
        self._running: dict[int, CallbackScope] = {}  # The scope whose callbacks each thread is running.

    def admit(self, collective: Operation, enqueue: Callable[[Operation], None]) -> None:
        """Gives a new collective its place in the order, and passes the collective to `enqueue`."""
        thread = threading.get_ident()
        own = self._running.get(thread)
        collective.call_stack = current_stack()
        with self._lock:
            if own:
                collective.scope_chain = own.scope_chain
            ahead = (
                self._overtake(own, own.blocked, collective) if own and own.blocked else self._not_blocking
            )
            for scope in [scope for scope in ahead if scope.number not in collective.scope_chain]:
                self._block(scope, collective)
            enqueue(collective)
            to_mark = self._awaiting_marker.pop(thread, ())
        for scope in to_mark:
            if scope.number not in collective.scope_chain and (future := scope.future) is not None:
                # torch runs callbacks in the order of attachment. The marker thus separates the callbacks
                # that were attached before this collective from those that are attached after it.
                future.add_done_callback(partial(self._on_marker, scope))

    def _overtake(self, own: CallbackScope, blocked: Operation, collective: Operation) -> list[CallbackScope]:
        """Puts `collective` just ahead of `blocked`. Returns the scopes that are ahead of that place."""
        our_fingerprint = fingerprint(collective.call_stack)
        if own.number not in self._open or matches(our_fingerprint, blocked.call_stack):
            raise GroupError(
                f"a future's callback called {collective.text} after {blocked.text} was called elsewhere, "
                f"so the ranks may disagree on their order. {ADVICE}"
            )
        collective.overtakes, collective.fingerprint = blocked, our_fingerprint
        blocked.overtakers.add(collective)
        return [self._open[number] for number in blocked.blocking_scopes]

    def _block(self, scope: CallbackScope, collective: Operation) -> None:
        """Makes `collective` wait for `scope`, in place of any collective that waited for it before."""
        if scope.blocked:
            scope.blocked.blocking_scopes.remove(scope.number)
        self._not_blocking.discard(scope)
        scope.blocked = collective
        collective.blocking_scopes.add(scope.number)

    def take_overtaken(self, collective: Operation) -> Operation | None:
        """Returns the collective that `collective` overtakes, if any, as the scheduler queues the latter.

        The overtaken collective has been blocked until now, so that it could not begin first.
        """
        with self._lock:
            overtaken, collective.overtakes = collective.overtakes, None
            if overtaken:
                overtaken.overtakers.remove(collective)
            return overtaken

    def is_blocked(self, collective: Operation) -> bool:
        with self._lock:
            return bool(collective.blocking_scopes or collective.overtakers or self._stopped)

    def has_open_scopes(self) -> bool:
        """Whether a collective that is called now might have to wait for callbacks, or overtake another."""
        return bool(self._open or self._running)

    def open_scope(self, collective: Operation, future: torch.futures.Future[Any]) -> CallbackScope:
        """Opens the scope of a collective's future. Collectives that are called from now on wait for it."""
        with self._lock:
            number = next(self._numbers)
            earlier = sorted(each for each in collective.scope_chain if each in self._open)
            scope = CallbackScope(number, frozenset([*earlier, number]), future, threading.get_ident())
            # A collective that waits for a callback also waits for the scopes that the callback opens.
            if earlier and (blocked := self._open[earlier[-1]].blocked):
                self._block(scope, blocked)
            else:
                self._not_blocking.add(scope)
            self._open[number] = scope
            self._awaiting_marker.setdefault(scope.thread, set()).add(scope)
            return scope

    def run_callbacks(self, scope: CallbackScope, callbacks: Callable[[], None]) -> None:
        """Runs a scope's callbacks on this thread, and then closes the scope."""
        self._running[threading.get_ident()] = scope
        try:
            callbacks()
        finally:
            del self._running[threading.get_ident()]
            scope.awaited = None
            self._close(scope)

    def record_wait(self, awaited: Operation) -> None:
        """Records that this thread is about to wait for an operation, for `break_deadlock`."""
        if awaited.tag is None and (scope := self._running.get(threading.get_ident())):
            scope.awaited = awaited

    def break_deadlock(self, first: Operation) -> None:
        """Unblocks the first collective in the queue if a callback that blocks it waits for a collective.

        Collectives run one at a time, so that wait could otherwise never end.
        """
        with self._lock:
            if not first.blocking_scopes or first.overtakers:
                return
            for scope in list(self._running.values()):
                if (awaited := scope.awaited) and not awaited.ended.is_set:
                    for number in scope.scope_chain & first.blocking_scopes:
                        self._close(self._open[number])

    def stop(self) -> None:
        """Blocks every collective. After a failure none may begin, even in a step that is already running."""
        self._stopped = True

    def _on_marker(self, scope: CallbackScope, _: object) -> None:
        """Closes a scope early, because its remaining callbacks were attached after a later collective."""
        if self._running.get(threading.get_ident()) is scope:
            self._close(scope)

    def _close(self, scope: CallbackScope) -> None:
        with self._lock:
            if not self._open.pop(scope.number, None):
                return
            scope.future = None
            self._not_blocking.discard(scope)
            if awaiting_marker := self._awaiting_marker.get(scope.thread):
                awaiting_marker.discard(scope)
            if not scope.blocked:
                return
            scope.blocked.blocking_scopes.remove(scope.number)
        self._wake()
