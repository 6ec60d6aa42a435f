"""The heartbeat policy of hand-offs: any failed heartbeat fails every session with that remote worker."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import crossdock
from crossdock._runtime.heartbeat import INTERVAL_SECONDS, Heartbeat
from crossdock.kv._messenger import Messenger
from crossdock.kv._session import PeerSession, RemoteWorker


@dataclass(eq=False)
class _Watched:
    remote: RemoteWorker
    heartbeat: Heartbeat
    sessions: set[PeerSession] = field(default_factory=set)


class HeartbeatMonitor:
    """Sends one series of heartbeats to each remote worker that hand-offs wait for, however many they are."""

    def __init__(self, messenger: Messenger, on_lost: Callable[[PeerSession, crossdock.Error], None]) -> None:
        self.due = math.inf  # When to call `send_all` next, in monotonic time.
        self._messenger = messenger
        self._on_lost = on_lost
        # The key is the ticket, because each `connect` makes its own RemoteWorker for the same worker.
        self._watched: dict[bytes, _Watched] = {}

    def watch(self, session: PeerSession) -> None:
        """Reports the session to `on_lost` if a heartbeat fails from now on."""
        remote = session.remote
        if earlier := self._watched.get(remote.ticket):
            self._check(earlier)  # A heartbeat that has failed already must not fail the new session.
        if remote.closed:  # Messages to a closed worker would pile up in its endpoint.
            raise _closed_error(remote)
        if not (watched := self._watched.get(remote.ticket)):
            heartbeat = Heartbeat(self._messenger.endpoint, remote.heartbeat_word)
            watched = self._watched[remote.ticket] = _Watched(remote, heartbeat)
            self.due = min(self.due, time.monotonic() + INTERVAL_SECONDS)
            self._send(watched)
        watched.sessions.add(session)

    def unwatch(self, session: PeerSession) -> None:
        if watched := self._watched.get(session.remote.ticket):
            watched.sessions.discard(session)

    def send_all(self) -> None:
        """Sends a heartbeat to each watched worker that has answered the last, and drops the unwatched."""
        self._watched = {
            ticket: watched
            for ticket, watched in self._watched.items()
            if watched.sessions or watched.heartbeat.pending
        }
        self.due = time.monotonic() + INTERVAL_SECONDS if self._watched else math.inf
        for watched in self._watched.values():
            if not watched.heartbeat.pending:
                self._send(watched)

    def close(self) -> None:
        for watched in self._watched.values():
            watched.heartbeat.cancel()
        self._watched.clear()

    def _send(self, watched: _Watched) -> None:
        self._messenger.pending.add(watched.heartbeat.send(), lambda _: self._check(watched))

    def _check(self, watched: _Watched) -> None:
        if error := watched.heartbeat.take_error():
            del self._watched[watched.remote.ticket]
            closed = watched.remote.closed = isinstance(error, crossdock.AccessDenied)
            for session in watched.sessions:
                session.remote.closed = closed
                self._on_lost(session, _closed_error(session.remote) if closed else error)


def _closed_error(remote: RemoteWorker) -> crossdock.PeerLost:
    return crossdock.PeerLost(f"{remote.name!r} has closed or restarted")
