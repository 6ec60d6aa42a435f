"""The server's entries. Times are on the server's clock."""

import itertools
import logging
from dataclasses import dataclass

import crossdock
from crossdock.directory._messages import MAX_ENTRIES, Entry

log = logging.getLogger("crossdock.directory")


@dataclass
class Row:
    entry: Entry
    owner: bytes  # the client
    number: int  # counts that client's registrations
    serial: int  # counts everyone's
    heard: float


class Table:
    def __init__(self) -> None:
        self.revision = 0
        self._by_name: dict[str, Row] = {}  # in the order of their serials
        self._by_role: dict[str, dict[str, Row]] = {}
        self._by_owner: dict[tuple[bytes, int], Row] = {}
        self._serials = itertools.count(1)

    def register(self, entry: Entry, owner: bytes, number: int, now: float) -> Row:
        """Returns the row that has the name afterwards, which may be another owner's."""
        if row := self._by_name.get(entry.name):
            if row.owner != owner or row.number >= number:  # a repeated or overtaken request changes nothing
                return row
        elif len(self._by_name) >= MAX_ENTRIES:
            raise crossdock.LimitExceeded(f"it holds {MAX_ENTRIES:,} entries, which is the limit")
        if (owner, number) in self._by_owner:
            raise ValueError(f"registration {number} of this client has another name")
        if row:
            self._remove(row, "was replaced")
        row = Row(entry, owner, number, next(self._serials), now)
        self._by_name[entry.name] = self._by_owner[owner, number] = row
        self._by_role.setdefault(entry.role, {})[entry.name] = row
        self.revision += 1
        log.info("%r joined as %r", entry.name, entry.role)
        return row

    def renew(self, owner: bytes, number: int, now: float) -> bool:
        if row := self._by_owner.get((owner, number)):
            row.heard = now
        return row is not None

    def unregister(self, owner: bytes, number: int) -> None:
        if row := self._by_owner.get((owner, number)):
            self._remove(row, "left")

    def expire(self, heard_before: float) -> None:
        for row in [row for row in self._by_name.values() if row.heard < heard_before]:
            self._remove(row, "dropped out: its heartbeats stopped")

    def select(self, role: str, name: str) -> dict[str, Row]:
        """By name, in the order of their serials. An empty role or name matches any. Takes constant time."""
        rows = self._by_role.get(role, {}) if role else self._by_name
        if not name:
            return rows
        return {name: rows[name]} if name in rows else {}

    def _remove(self, row: Row, how: str) -> None:
        name, role = row.entry.name, row.entry.role
        del self._by_name[name], self._by_role[role][name], self._by_owner[row.owner, row.number]
        if not self._by_role[role]:
            del self._by_role[role]
        self.revision += 1
        log.info("%r %s", name, how)
