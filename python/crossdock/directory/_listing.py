"""A client's copy of the entries that match a role and a name."""

from crossdock.directory._connection import Connection
from crossdock.directory._messages import Entry, ListReply, ListRequest, checked_entry


class Listing:
    """Fetches only the entries that it does not have yet. An empty role or name matches any."""

    def __init__(self, connection: Connection, role: str, name: str) -> None:
        self._connection = connection
        self._role, self._name = role, name
        self._by_serial: dict[int, Entry] = {}
        # These three come from the server's last reply.
        self.server_id = 0
        self.uptime = self.timeout = 0.0

    def refresh(self, deadline: float) -> dict[str, Entry]:
        """Returns the matching entries by name.

        The first call returns at once. A later call returns on a change, or after about a heartbeat interval.
        """
        while True:
            newest_serial = max(self._by_serial, default=0)
            request = ListRequest(self._role, self._name, self.server_id, newest_serial, len(self._by_serial))
            reply = self._connection.call(request, ListReply, deadline)
            entries = {one.serial: checked_entry(one.name, one.role, one.manifest) for one in reply.entries}
            if reply.server_id == self.server_id:  # A restarted server gives out the same serials again.
                entries |= self._by_serial
            self._by_serial = {serial: entries[serial] for serial in reply.serials if serial in entries}
            self.server_id, self.uptime, self.timeout = reply.server_id, reply.uptime, reply.timeout
            if len(self._by_serial) == len(reply.serials):  # Otherwise more pages follow.
                return {entry.name: entry for entry in self._by_serial.values()}
