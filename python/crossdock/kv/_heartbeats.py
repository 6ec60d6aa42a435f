"""The heartbeat policy of hand-offs: any failed heartbeat fails every session with that remote worker."""

import math
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

import crossdock
from crossdock._runtime.heartbeat import INTERVAL_SECONDS, Heartbeat
from crossdock.kv._errors import copy_of
from crossdock.kv._messenger import Messenger
from crossdock.kv._session import PeerSession, RemoteWorker
from crossdock.kv._state import HandOffState

OnLost = Callable[[HandOffState, PeerSession, crossdock.Error], None]


class Interest:
    """Keeps the heartbeats to some remote workers going for as long as it lives, even with no session."""


@dataclass(eq=False)
class _Watched:
    heartbeat: Heartbeat
    sessions: dict[PeerSession, HandOffState] = field(default_factory=dict)
    interests: list[weakref.ref[Interest]] = field(default_factory=list)


class HeartbeatMonitor:
    """Sends one series of heartbeats to each remote worker that hand-offs wait for, however many they are."""

    def __init__(self, messenger: Messenger, on_lost: OnLost) -> None:
        self.due = math.inf  # When to call `send_all` next, in monotonic time.
        self._messenger = messenger
        self._on_lost = on_lost
        self._watched: dict[RemoteWorker, _Watched] = {}

    def watch(self, state: HandOffState, session: PeerSession) -> None:
        """Calls `on_lost` if a heartbeat fails from now on. Raises PeerLost if the worker has closed."""
        if not (watched := self._start(session.remote)):
            raise _closed_error(session.remote)
        watched.sessions[session] = state

    def unwatch(self, session: PeerSession) -> None:
        if watched := self._watched.get(session.remote):
            watched.sessions.pop(session, None)

    def probe(self, remote: RemoteWorker, interest: weakref.ref[Interest] | None = None) -> bool:
        """Sends at least one heartbeat. Returns False if the worker is known to have closed."""
        if (watched := self._start(remote)) and interest:
            watched.interests.append(interest)
        return watched is not None

    def send_all(self) -> None:
        """Sends a heartbeat to each watched worker that has answered the last, and drops the unwatched."""
        for remote, watched in list(self._watched.items()):
            watched.interests = [interest for interest in watched.interests if interest()]
            if watched.heartbeat.pending:
                continue
            if watched.sessions or watched.interests:
                self._send(remote, watched)
            else:
                del self._watched[remote]
        self.due = time.monotonic() + INTERVAL_SECONDS if self._watched else math.inf

    def close(self) -> None:
        for watched in self._watched.values():
            watched.heartbeat.cancel()
        self._watched.clear()

    def _start(self, remote: RemoteWorker) -> _Watched | None:
        if watched := self._watched.get(remote):
            self._check(remote, watched)  # A heartbeat that has failed already must not fail a new session.
        if remote.closed:  # Messages to a closed worker would pile up in its endpoint.
            return None
        if not watched:
            watched = self._watched[remote] = _Watched(
                Heartbeat(self._messenger.endpoint, remote.heartbeat_word)
            )
            self.due = min(self.due, time.monotonic() + INTERVAL_SECONDS)
            self._send(remote, watched)
        elif remote.error and not watched.heartbeat.pending:
            self._send(remote, watched)
        return watched

    def _send(self, remote: RemoteWorker, watched: _Watched) -> None:
        self._messenger.pending.add(watched.heartbeat.send(), lambda _: self._check(remote, watched))

    def _check(self, remote: RemoteWorker, watched: _Watched) -> None:
        was_pending = watched.heartbeat.pending
        if error := watched.heartbeat.take_error():
            remote.closed = isinstance(error, crossdock.AccessDenied)
            remote.error = error = _closed_error(remote) if remote.closed else copy_of(error)
            if not isinstance(error, crossdock.Timeout):  # Only a frozen worker can come back.
                watched.interests.clear()
            sessions, watched.sessions = watched.sessions, {}
            for session, state in sessions.items():
                self._on_lost(state, session, error)
        elif was_pending and not watched.heartbeat.pending:
            remote.error = None


def _closed_error(remote: RemoteWorker) -> crossdock.PeerLost:
    return crossdock.PeerLost(f"{remote.name!r} has closed or restarted")
