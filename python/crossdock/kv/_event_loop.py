"""A worker's event loop: the one thread that changes the state of its hand-offs.

Other threads only queue commands. Python runs signal handlers on the main thread, so neither Ctrl-C nor a
handler that calls `abort` can interrupt a step. The loop never waits for one peer, and it looks at a hand-off
only when something has happened to that hand-off.
"""

import contextlib
import logging
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import ParamSpec

import crossdock
from crossdock._runtime.fork import ForkGuard
from crossdock._runtime.latch import Latch, call_all
from crossdock.kv._heartbeats import HeartbeatMonitor, Interest
from crossdock.kv._leases import Leases
from crossdock.kv._manifest import Manifest
from crossdock.kv._messenger import Messenger
from crossdock.kv._offers import OpenOffers
from crossdock.kv._part import Part
from crossdock.kv._pending import POLL_SECONDS
from crossdock.kv._protocol import Offer, SessionKey
from crossdock.kv._routing import Router
from crossdock.kv._session import PeerSession, RemoteWorker, RemoteWorkers
from crossdock.kv._state import HandOffState

# An idle loop wakes this often, to see whether its worker has been collected or a wake-up has been lost.
_IDLE_SECONDS = 1.0

_P = ParamSpec("_P")

_log = logging.getLogger("crossdock")


class EventLoop:
    def __init__(self, endpoint: crossdock.Endpoint, parts: dict[str, Part]) -> None:
        self.messenger = messenger = Messenger(endpoint)
        layouts = {name: part.layout for name, part in parts.items()}
        self.manifest = Manifest(messenger.worker_id, messenger.ticket, layouts)
        self.encoded_manifest = self.manifest.encode()
        self.remotes = RemoteWorkers(endpoint)
        self._heartbeats = HeartbeatMonitor(messenger, self.fail_soon)
        self.router = Router(messenger, self._heartbeats, OpenOffers(messenger, self.remotes, layouts))
        self.stopped = Latch()  # The thread has released the parts, and is about to exit.
        self._parts = parts
        self._falling_asleep: Latch | None = None  # It is set once the parts are released.
        self._leases: Leases[HandOffState] = Leases()
        self._background = ThreadPoolExecutor(1, "crossdock-checksum")
        self._commands: deque[Callable[[], object]] = deque()
        # How often the loop has looked for commands, and that count when it was last woken.
        self._round, self._woken_in_round = 0, -1
        self._states: dict[int, HandOffState] = {}  # By serial, until they have ended.
        self._scheduled: set[HandOffState] = set()
        # Checks that may fail a hand-off. They wait until the messages that have come have been handled.
        self._deferred_checks: list[tuple[HandOffState, Callable[[], None]]] = []
        self._closed = False
        self._stops_when_idle = False
        self._fork_guard = ForkGuard()
        self._thread = threading.Thread(target=self._run, name="crossdock-kv", daemon=True)
        self._thread.start()

    # Any thread may call these.

    @property
    def max_wait(self) -> float:
        """The seconds for which the calling thread may wait for the loop.

        The loop's own thread can't wait, and it may be the caller, through the garbage collector. Nor can any
        thread wait while the interpreter exits, because the loop no longer runs then.
        """
        cannot_wait = sys.is_finalizing() or threading.current_thread() is self._thread
        return 0 if cannot_wait else self.messenger.endpoint.timeout

    def check_process(self) -> None:
        self._fork_guard.check("worker")

    def submit(self, command: Callable[_P, object], *args: _P.args, **kwargs: _P.kwargs) -> None:
        """Has the loop's thread call `command`, after all that were submitted earlier."""
        self.check_process()
        self._commands.append(partial(command, *args, **kwargs))
        if self.stopped.is_set:
            # The calling thread may run commands now, since they can only end hand-offs that never started.
            call_all(self._commands)
        elif (current := self._round) != self._woken_in_round:
            # One wake-up serves all commands until the loop takes it, which keeps a burst of calls cheap.
            self.messenger.wake()
            self._woken_in_round = current

    def submit_if_open(self, command: Callable[_P, object], *args: _P.args, **kwargs: _P.kwargs) -> None:
        """`submit` for a command that uses the endpoint, and means nothing once the worker has closed."""
        self.submit(lambda: None if self._closed else command(*args, **kwargs))

    def require_open(self) -> None:
        if self._closed or self.messenger.endpoint.closed:
            raise ValueError("the worker or its endpoint is closed")

    def add(self, state: HandOffState) -> None:
        """Starts a new hand-off."""
        self.require_open()
        self.submit(self._add, state)

    def watch(self, remotes: list[RemoteWorker], interest: weakref.ref[Interest]) -> None:
        """Sends heartbeats to the remote workers for as long as `interest` lives."""
        for remote in remotes:
            self.submit_if_open(self._heartbeats.probe, remote, interest)

    def sleep(self) -> Latch:
        """Aborts every hand-off. The latch is set once all have ended and the parts are released."""
        asleep = Latch()
        self.submit(self._fall_asleep, asleep)
        return asleep

    def close(self) -> None:
        """Aborts every hand-off. `stopped` is set once all have ended."""
        self.submit(self._abort_all)

    def stop_when_idle(self) -> None:
        """Lets the running hand-offs finish, and then stops. This is safe to call from a finalizer."""
        self._stops_when_idle = True

    # Commands, for `submit`.

    def wake(self, parts: dict[str, Part]) -> None:
        self._parts, self.router.refusal = parts, None
        if self.stopped.is_set:
            self._release_parts()

    def abort_counterpart(self, serial: int) -> None:
        for state in list(self._states.values()):
            if state.counterpart == serial:
                state.decide(crossdock.Cancelled("the counterpart was closed"))

    # Hand-offs call these, on the loop's thread. `Loop` in _state.py says what each does.

    def schedule(self, state: HandOffState) -> None:
        self._scheduled.add(state)

    def fail_soon(self, state: HandOffState, session: PeerSession, error: crossdock.Error) -> None:
        def check() -> None:
            if not session.finished:
                state.decide(error)

        self._deferred_checks.append((state, check))

    def on_session(self, state: HandOffState, session: PeerSession) -> None:
        self.router.add_session(state, session)
        self._heartbeats.watch(state, session)

    def skip_rest(self, key: SessionKey, latest: Offer) -> None:
        self.router.unmatched.answer_rest(key, latest, None)

    def run_in_background(self, work: Callable[[], bytes], then: Callable[[Future[bytes]], None]) -> None:
        self._background.submit(work).add_done_callback(lambda result: self.submit(then, result))

    def on_decided(self, state: HandOffState) -> None:
        if state.serial not in self._states:  # `_add` has refused the hand-off.
            return
        self._leases.remove(state)
        for session in state.sessions:
            self._heartbeats.unwatch(session)
        self.router.on_decided(state)

    def on_ended(self, state: HandOffState) -> None:
        self._states.pop(state.serial, None)

    # The loop itself.

    def _run(self) -> None:
        while self._states or self._commands or not (self._closed or self._stops_when_idle):
            try:
                self._run_once()
            except Exception:
                if not self.messenger.endpoint.closed:
                    _log.exception("a hand-off's worker failed, and is closing")
                self._abort_all()
                call_all(self._commands)
                for state in list(self._states.values()):
                    state.end_if_safe()
                time.sleep(POLL_SECONDS)
            if self._falling_asleep and not self._states:
                self._release_parts()
        self._background.shutdown()
        self._heartbeats.close()
        with contextlib.suppress(ValueError, crossdock.Error):
            self.messenger.close()
        self._release_parts()
        self.stopped.set()
        call_all(self._commands)

    def _run_once(self) -> None:
        pending = self.messenger.pending
        due = min(pending.due, self._heartbeats.due, self._leases.due, self.router.offers.due)
        self._handle_events(min(max(due - time.monotonic(), 0), _IDLE_SECONDS))
        now = time.monotonic()
        if now >= pending.due:
            pending.poll()
            self._advance_scheduled()
        if now >= self._heartbeats.due:
            self._heartbeats.send_all()
        if now >= self.router.offers.due:
            self._handle_events(0)  # An offer that has been made by now is in time.
            self.router.offers.expire(now)
        if now >= self._leases.due:
            for state in self._leases.take_due(now):
                self._deferred_checks.append((state, partial(self._check_lease, state)))
        while self._deferred_checks:
            checks, self._deferred_checks = self._deferred_checks, []
            # What a peer sent before it went away has come by now. That may be a commit, a renewal, or an
            # abort that explains more than the check's error would.
            self._handle_events(0)
            for state, check in checks:
                state.run_step(state.advance)
                state.run_step(check)

    def _handle_events(self, timeout: float) -> None:
        """Waits up to `timeout` seconds for commands, messages and wake-ups, and handles them."""
        packets, woken = self.messenger.receive(timeout)
        self._round += 1
        call_all(self._commands)
        for peer, data in packets:
            try:
                self.router.on_notification(peer, data)
            except ValueError as error:
                _log.warning("ignoring a message from %r: %s", peer.name, error)
        for serial in woken:
            if state := self._states.get(serial):
                self._scheduled.add(state)
        self._advance_scheduled()

    def _advance_scheduled(self) -> None:
        while self._scheduled:
            state = self._scheduled.pop()
            state.run_step(state.advance)
            state.end_if_safe()

    def _add(self, state: HandOffState) -> None:
        if error := _closed_error() if self._closed else self.router.refusal or self.router.check(state):
            state.decide(error)
            return
        self._states[state.serial] = state
        for session in state.sessions:
            self.router.add_session(state, session)
        state.run_step(self._start, state)

    def _start(self, state: HandOffState) -> None:
        self._leases.add(state)
        for session in state.sessions:
            self._heartbeats.watch(state, session)
        state.start()
        self.router.match(state)

    def _abort_all(self) -> None:
        self._closed = True
        self._fail_all(_closed_error())
        self.router.unmatched.clear()

    def _fall_asleep(self, asleep: Latch) -> None:
        self._falling_asleep = asleep
        self.router.refusal = error = crossdock.Cancelled("the worker is asleep")
        self._fail_all(error)
        self.router.unmatched.decline_all(error)
        if self.stopped.is_set:
            self._release_parts()

    def _fail_all(self, error: crossdock.Error) -> None:
        for state in list(self._states.values()):
            state.decide(error)
        self.router.offers.fail_all(error)

    def _release_parts(self) -> None:
        """Every hand-off has ended, so no ticket is left to wait for."""
        for part in self._parts.values():
            with contextlib.suppress(ValueError, crossdock.Error):
                part.close()
        asleep, self._falling_asleep, self._parts = self._falling_asleep, None, {}
        if asleep:
            asleep.set()

    def _check_lease(self, state: HandOffState) -> None:
        state.check_lease()
        self._leases.add(state)


def _closed_error() -> crossdock.Cancelled:
    return crossdock.Cancelled("the worker or its endpoint was closed")
