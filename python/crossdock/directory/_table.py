"""The server's table of entries. Every time here is the server's uptime."""

import itertools
import logging
from dataclasses import dataclass

import crossdock
from crossdock.directory._messages import MAX_ENTRIES, Entry

log = logging.getLogger("crossdock.directory")


@dataclass
class Row:
    entry: Entry
    client_id: bytes
    registration_id: int  # Each client numbers its own registrations.
    serial: int  # The server numbers all registrations.
    last_heartbeat: float


class Table:
    """The entries, indexed by name, role and registration. `revision` rises with each join or departure."""

    def __init__(self) -> None:
        self.revision = 0
        self._by_name: dict[str, Row] = {}  # Insertion keeps the rows in serial order.
        self._by_role: dict[str, dict[str, Row]] = {}
        self._by_registration: dict[tuple[bytes, int], Row] = {}
        self._serials = itertools.count(1)

    def register(self, entry: Entry, client_id: bytes, registration_id: int, now: float) -> Row:
        """Returns the row that has the name afterwards. That row may belong to another client."""
        if row := self._by_name.get(entry.name):
            # A request changes nothing if it is a repeat, or arrives after a newer one.
            if row.client_id != client_id or row.registration_id >= registration_id:
                return row
        elif len(self._by_name) >= MAX_ENTRIES:
            raise crossdock.LimitExceeded(f"it holds {MAX_ENTRIES:,} entries, which is the limit")
        if (client_id, registration_id) in self._by_registration:
            raise ValueError(f"registration {registration_id} of this client has another name")
        if row:
            self._remove(row, "was replaced")
        row = Row(entry, client_id, registration_id, next(self._serials), now)
        self._by_name[entry.name] = self._by_registration[client_id, registration_id] = row
        self._by_role.setdefault(entry.role, {})[entry.name] = row
        self.revision += 1
        log.info("%r joined as %r", entry.name, entry.role)
        return row

    def renew(self, client_id: bytes, registration_id: int, now: float) -> bool:
        """Records a heartbeat. Returns whether the table has that registration."""
        if row := self._by_registration.get((client_id, registration_id)):
            row.last_heartbeat = now
        return row is not None

    def unregister(self, client_id: bytes, registration_id: int) -> None:
        if row := self._by_registration.get((client_id, registration_id)):
            self._remove(row, "left")

    def expire(self, cutoff: float) -> None:
        """Removes the entries whose last heartbeat came before `cutoff`."""
        for row in [row for row in self._by_name.values() if row.last_heartbeat < cutoff]:
            self._remove(row, "dropped out: its heartbeats stopped")

    def select(self, role: str, name: str) -> dict[str, Row]:
        """Returns the matching rows in serial order, in constant time. An empty role or name matches any."""
        rows = self._by_role.get(role, {}) if role else self._by_name
        if not name:
            return rows
        return {name: rows[name]} if name in rows else {}

    def _remove(self, row: Row, how: str) -> None:
        name, role = row.entry.name, row.entry.role
        del self._by_name[name], self._by_role[role][name]
        del self._by_registration[row.client_id, row.registration_id]
        if not self._by_role[role]:
            del self._by_role[role]
        self.revision += 1
        log.info("%r %s", name, how)
