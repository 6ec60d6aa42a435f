"""Reports joins and departures, as the difference between the entries present and those last reported."""

import logging
import threading
import time
from dataclasses import dataclass

import crossdock
from crossdock._runtime.arguments import as_seconds
from crossdock.directory._connection import Connection
from crossdock.directory._listing import Listing
from crossdock.directory._messages import Entry

log = logging.getLogger("crossdock.directory")


@dataclass(frozen=True)
class Change:
    entry: Entry
    joined: bool  # False means that the worker has departed.


class Watch:
    """Follows the matching entries from a background thread. `Client.watch` makes one."""

    def __init__(self, connection: Connection, listing: Listing, timeout: float) -> None:
        self._connection = connection
        self._listing = listing
        self._timeout = timeout
        self._present = listing.refresh(time.monotonic() + timeout)
        self._reported: dict[str, Entry] = {}
        self._changed = threading.Condition()
        self._closed = threading.Event()
        threading.Thread(target=self._run, name="crossdock-watch", daemon=True).start()

    def changes(self, timeout: float | None = 0.0) -> list[Change]:
        """Returns what has changed since the last call: departures, and then joins, each sorted by name.

        Waits up to `timeout` seconds for a change, or for ever if `timeout` is None. Returns [] if no change
        came.
        """
        seconds = None if timeout is None else as_seconds(timeout, "the timeout")
        self._connection.require_open()
        with self._changed:
            self._changed.wait_for(lambda: self._closed.is_set() or self._present != self._reported, seconds)
            if self._closed.is_set():
                raise ValueError("this watch is closed")
            before, now = self._reported, self._present
            self._reported = now
        departed = [Change(before[name], False) for name in sorted(before) if now.get(name) != before[name]]
        return departed + [Change(now[name], True) for name in sorted(now) if before.get(name) != now[name]]

    def close(self) -> None:
        if not self._connection.inherited:
            with self._changed:
                self._closed.set()
                self._changed.notify_all()

    def __enter__(self) -> "Watch":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self) -> None:
        listing, failing = self._listing, False
        server_id, timeout = listing.server_id, listing.timeout
        # The workers that were present before the server restarted, and have not registered again. They count
        # as present during a grace period.
        not_yet_back: dict[str, Entry] = {}
        grace = 0.0
        while not self._closed.is_set():
            try:
                listed = listing.refresh(
                    time.monotonic() + self._timeout + 2 * self._connection.heartbeat_interval
                )
            except (crossdock.Error, ValueError) as error:
                if self._connection.closed:
                    break
                if not failing and not self._closed.is_set():
                    log.warning("a watch is out of date, and will be tried again: %s", error)
                failing = True
                if not isinstance(error, crossdock.Timeout):
                    self._closed.wait(self._connection.heartbeat_interval)
                continue
            failing = False
            if listing.server_id != server_id:
                # Workers keep the old server's heartbeat interval until they reach the new server.
                grace = max(timeout, listing.timeout, grace if not_yet_back else 0.0)
                server_id, timeout, not_yet_back = listing.server_id, listing.timeout, self._present
            in_grace = listing.uptime < grace
            not_yet_back = {
                name: entry for name, entry in not_yet_back.items() if in_grace and name not in listed
            }
            with self._changed:
                self._present = not_yet_back | listed
                self._changed.notify_all()
        self.close()
