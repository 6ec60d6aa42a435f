"""Joins and departures, as the difference between who is present and what the reader was last told."""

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
    joined: bool  # or else it has departed


class Watch:
    """Follows the entries that match, from a thread. `Client.watch` makes one."""

    def __init__(self, connection: Connection, listing: Listing, timeout: float) -> None:
        self._connection = connection
        self._listing = listing
        self._timeout = timeout
        self._present = listing.refresh(time.monotonic() + timeout)
        self._told: dict[str, Entry] = {}
        self._changed = threading.Condition()
        self._closed = threading.Event()
        threading.Thread(target=self._follow, name="crossdock-watch", daemon=True).start()

    def changes(self, timeout: float | None = 0.0) -> list[Change]:
        """What has changed since the last call: departures, then joins, each by name.

        Waits up to `timeout` seconds for a change, or for ever if it is None, and returns [] if none came.
        """
        seconds = None if timeout is None else as_seconds(timeout, "the timeout")
        self._connection.require_open()
        with self._changed:
            self._changed.wait_for(lambda: self._closed.is_set() or self._present != self._told, seconds)
            if self._closed.is_set():
                raise ValueError("this watch is closed")
            before, now = self._told, self._present
            self._told = now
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

    def _follow(self) -> None:
        listing, failing = self._listing, False
        run, timeout = listing.run, listing.timeout
        awaited: dict[str, Entry] = {}  # present before a restart, and not yet registered again
        grace = 0.0
        while not self._closed.is_set():
            try:
                listed = listing.refresh(time.monotonic() + self._timeout + 2 * self._connection.beat)
            except (crossdock.Error, ValueError) as error:
                if self._connection.closed:
                    break
                if not failing and not self._closed.is_set():
                    log.warning("a watch is out of date, and will be tried again: %s", error)
                failing = True
                if not isinstance(error, crossdock.Timeout):
                    self._closed.wait(self._connection.beat)
                continue
            failing = False
            if listing.run != run:
                # Workers beat at the old server's pace until they reach the new one.
                grace = max(timeout, listing.timeout, grace if awaited else 0.0)
                run, timeout, awaited = listing.run, listing.timeout, self._present
            in_grace = listing.uptime < grace
            awaited = {name: entry for name, entry in awaited.items() if in_grace and name not in listed}
            with self._changed:
                self._present = awaited | listed
                self._changed.notify_all()
        self.close()
