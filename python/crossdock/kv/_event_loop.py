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
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import ParamSpec

import crossdock
from crossdock._runtime.fork import ForkGuard
from crossdock._runtime.latch import Latch, call_all
from crossdock.kv._heartbeats import HeartbeatMonitor
from crossdock.kv._leases import Leases
from crossdock.kv._messenger import Messenger
from crossdock.kv._part import Part
from crossdock.kv._pending import POLL_SECONDS
from crossdock.kv._protocol import Abort, Offer, Packet, SessionKey, decode_header, decode_packet
from crossdock.kv._session import PeerSession
from crossdock.kv._state import HandOffState
from crossdock.kv._unmatched import SenderFailed, UnmatchedRequests, WaitingOffer

# An idle loop wakes this often, to see whether its worker has been collected or a wake-up has been lost.
_IDLE_SECONDS = 1.0

_P = ParamSpec("_P")

_log = logging.getLogger("crossdock")


class EventLoop:
    def __init__(self, endpoint: crossdock.Endpoint, parts: list[Part]) -> None:
        self.messenger = Messenger(endpoint)
        self.unmatched = UnmatchedRequests(self.messenger)
        self.stopped = Latch()  # The thread has released the parts, and is about to exit.
        self._parts = parts
        self._heartbeats = HeartbeatMonitor(self.messenger, self._on_worker_lost)
        self._leases = Leases()
        self._background = ThreadPoolExecutor(1, "crossdock-checksum")
        self._commands: deque[Callable[[], object]] = deque()
        # Hand-offs by serial until they have ended, and their sessions by key until they are decided.
        self._states: dict[int, HandOffState] = {}
        self._sessions: dict[SessionKey, tuple[HandOffState, PeerSession]] = {}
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

    def submit(self, command: Callable[_P, None], *args: _P.args, **kwargs: _P.kwargs) -> None:
        """Has the loop's thread call `command`, after all that were submitted earlier."""
        self.check_process()
        self._commands.append(partial(command, *args, **kwargs))
        if self.stopped.is_set:
            # The calling thread may run commands now, since they can only end hand-offs that never started.
            call_all(self._commands)
        else:
            self.messenger.wake()

    def add(self, state: HandOffState) -> None:
        """Starts a new hand-off."""
        if self._closed or self.messenger.endpoint.closed:
            raise ValueError("the worker or its endpoint is closed")
        self.submit(self._add, state)

    def close(self) -> None:
        """Aborts every hand-off. `stopped` is set once all have ended."""
        self.submit(self._abort_all)

    def stop_when_idle(self) -> None:
        """Lets the running hand-offs finish, and then stops. This is safe to call from a finalizer."""
        self._stops_when_idle = True

    # Hand-offs call these, on the loop's thread. `Loop` in _state.py says what each does.

    def schedule(self, state: HandOffState) -> None:
        self._scheduled.add(state)

    def fail_soon(self, state: HandOffState, session: PeerSession, error: crossdock.Error) -> None:
        def check() -> None:
            if not session.finished:
                state.decide(error)

        self._deferred_checks.append((state, check))

    def run_in_background(self, work: Callable[[], bytes], then: Callable[[Future[bytes]], None]) -> None:
        self._background.submit(work).add_done_callback(lambda result: self.submit(then, result))

    def on_decided(self, state: HandOffState) -> None:
        if state.serial not in self._states:  # `_add` has refused the hand-off.
            return
        self._leases.remove(state)
        for session in state.sessions:
            self._heartbeats.unwatch(session)
            del self._sessions[session.key]
            if state.error and session.awaits_offer:
                self.unmatched.decline(session.key, state.error)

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
        self._background.shutdown()
        self._heartbeats.close()
        for close in (self.messenger.close, *(part.close for part in self._parts)):
            with contextlib.suppress(ValueError, crossdock.Error):
                close()
        self.stopped.set()
        call_all(self._commands)

    def _run_once(self) -> None:
        pending = self.messenger.pending
        due = min(pending.due, self._heartbeats.due, self._leases.due)
        self._handle_events(min(max(due - time.monotonic(), 0), _IDLE_SECONDS))
        now = time.monotonic()
        if now >= pending.due:
            pending.poll()
            self._advance_scheduled()
        if now >= self._heartbeats.due:
            self._heartbeats.send_all()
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
        call_all(self._commands)
        for peer, data in packets:
            try:
                self._on_notification(peer, data)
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
        if self._closed:
            state.decide(_closed_error())
        elif any(session.key in self._sessions for session in state.sessions):
            state.decide(crossdock.Error(f"another hand-off named {state.request!r} is under way"))
        else:
            self._states[state.serial] = state
            self._sessions.update((session.key, (state, session)) for session in state.sessions)
            state.run_step(self._start, state)

    def _start(self, state: HandOffState) -> None:
        self._leases.add(state)
        for session in state.sessions:
            self._heartbeats.watch(session)
        state.start()
        for session in state.sessions:
            entry = self.unmatched.take(session.key) if session.awaits_offer else None
            if isinstance(entry, WaitingOffer):
                state.on_message(session, entry.serial, entry.offer)
            elif isinstance(entry, SenderFailed):
                session.finished = True
                raise entry.error

    def _abort_all(self) -> None:
        self._closed = True
        for state in list(self._states.values()):
            state.decide(_closed_error())
        self.unmatched.clear()

    def _check_lease(self, state: HandOffState) -> None:
        state.check_lease()
        self._leases.add(state)

    def _on_worker_lost(self, session: PeerSession, error: crossdock.Error) -> None:
        self.fail_soon(*self._sessions[session.key], error)

    def _on_notification(self, peer: crossdock.Peer, data: bytes) -> None:
        """Raises ValueError if the notification is malformed and belongs to no hand-off."""
        try:
            packet = decode_packet(data)
        except ValueError as error:
            # A hand-off that has lost a message would wait until its lease ran out, so fail it now.
            header = decode_header(data)
            state, session = self._find_session(peer, header.key)
            if not (state and session and session.serial == header.serial):
                raise
            state.fail(error)
        else:
            self._dispatch(peer, packet)

    def _dispatch(self, peer: crossdock.Peer, packet: Packet) -> None:
        """Gives a message to its hand-off. A late message for a hand-off that is over is dropped."""
        key, serial, body = packet.key, packet.serial, packet.body
        state, session = self._find_session(peer, key)
        if state and session and session.expects(serial, body):
            state.run_step(state.on_message, session, serial, body)
        elif isinstance(body, Offer) and not key.sending:
            self.unmatched.on_offer(key, WaitingOffer(peer, serial, body))
        elif isinstance(body, Abort):
            self.unmatched.on_abort(key, serial, body.error(peer.name))

    def _find_session(
        self, peer: crossdock.Peer, key: SessionKey
    ) -> tuple[HandOffState, PeerSession] | tuple[None, None]:
        found = self._sessions.get(key, (None, None))
        if found[1] and found[1].remote.peer != peer:
            raise ValueError("it bears another worker's id")
        return found


def _closed_error() -> crossdock.Cancelled:
    return crossdock.Cancelled("the worker or its endpoint was closed")
