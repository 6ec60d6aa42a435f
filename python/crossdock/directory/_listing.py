"""A client's copy of the entries that match a role and a name."""

from crossdock.directory._connection import Connection
from crossdock.directory._messages import MAX_ENTRIES, Entry, read_entry


class Listing:
    def __init__(self, connection: Connection, role: str, name: str) -> None:
        self._connection = connection
        self._filter = {"role": role, "name": name}
        self._by_serial: dict[int, Entry] = {}
        # Of the server, as it last answered.
        self.run = 0
        self.uptime = self.timeout = 0.0

    def refresh(self, deadline: float) -> dict[str, Entry]:
        """The first call returns at once. A later one returns on a change, or after about a beat."""
        while True:
            known = {
                "run": self.run,
                "newest": max(self._by_serial, default=0),
                "count": len(self._by_serial),
            }
            reply = self._connection.ask("list", self._filter | known, deadline)
            run, uptime, timeout = reply.integer("run"), reply.number("uptime"), reply.number("timeout")
            present = reply.integers("present", MAX_ENTRIES)
            entries = {
                one.integer("serial"): read_entry(one.only("serial", "name", "role", "manifest"))
                for one in reply.records("entries", MAX_ENTRIES)
            }
            if run == self.run:
                entries |= self._by_serial
            self._by_serial = {serial: entries[serial] for serial in present if serial in entries}
            self.run, self.uptime, self.timeout = run, uptime, timeout
            if len(self._by_serial) == len(present):  # otherwise more pages follow
                return {entry.name: entry for entry in self._by_serial.values()}
