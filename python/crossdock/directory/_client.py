"""The directory's client: the calls that a worker makes."""

import math
import time

import crossdock
from crossdock._runtime.arguments import as_seconds
from crossdock.directory._connection import Connection
from crossdock.directory._listing import Listing
from crossdock.directory._messages import (
    MAX_ENTRIES,
    MAX_MANIFEST_BYTES,
    Entry,
    check_name_or_role,
    checked_entry,
)
from crossdock.directory._registrar import Registrar
from crossdock.directory._watch import Watch

# Even a `find` with little or no timeout waits this long for the server's first reply.
FIRST_REPLY_SECONDS = 1.0


class Client:
    """A client of the directory server at "host:port". Any thread may use it.

    The server may start later than the client. A call raises `crossdock.Timeout` if the server does not reply
    within `timeout` seconds. With no `key`, the client uses the user's key file.
    """

    def __init__(self, address: str, *, key: str | None = None, timeout: float = 10.0) -> None:
        if not (timeout := as_seconds(timeout, "the timeout")):
            raise ValueError(f"the timeout must be more than 0 seconds, not {timeout}")
        self._timeout = timeout
        self._connection = Connection(address, key)
        self._registrar = Registrar(self._connection, timeout)

    def register(self, name: str, *, role: str, manifest: bytes = b"") -> None:
        """Lists a worker until `unregister` or `close`. Registering the name again replaces the entry.

        If another client has the name, this call waits until that entry expires. It raises `crossdock.Error`
        if the other client sends a heartbeat instead.
        """
        if not isinstance(manifest, bytes | bytearray | memoryview):
            raise TypeError(f"the manifest must be bytes, not {type(manifest).__name__}")
        entry = checked_entry(name, role, bytes(manifest))
        if len(entry.manifest) > MAX_MANIFEST_BYTES:
            raise ValueError(
                f"the manifest is {len(entry.manifest):,} bytes; the limit is {MAX_MANIFEST_BYTES:,}"
            )
        self._connection.require_open()
        self._registrar.register(entry)

    def unregister(self, name: str) -> None:
        """Removes an entry that this client registered. An unreachable server is no error."""
        self._connection.require_open()
        self._registrar.unregister(name)

    def find(
        self,
        *,
        role: str | None = None,
        name: str | None = None,
        count: int = 1,
        timeout: float | None = 10.0,
    ) -> list[Entry]:
        """Waits until at least `count` entries match, and returns every match, sorted by name.

        Raises `crossdock.Timeout` after `timeout` seconds, whatever the client's own timeout is. With
        `timeout=None`, waits for ever.
        """
        max_count = MAX_ENTRIES if name is None else 1
        if not 0 <= count <= max_count:
            raise ValueError(f"the count must be 0 to {max_count:,}, not {count}")
        seconds = math.inf if timeout is None else as_seconds(timeout, "the timeout")
        listing, began = self._listing(role, name), time.monotonic()
        found = listing.refresh(began + max(seconds, FIRST_REPLY_SECONDS))
        replied_at = time.monotonic()
        while len(found) < count:
            try:
                found = listing.refresh(began + seconds)
                replied_at = time.monotonic()
            except crossdock.Timeout as error:
                wanted = (f" named {name!r}" if name else "") + (f" with role {role!r}" if role else "")
                message = f"found {len(found)} of {count} workers{wanted} in {seconds:g} s"
                if time.monotonic() > replied_at + 2 * self._connection.heartbeat_interval:
                    message += f", and then {error}"
                raise crossdock.Timeout(message) from None
        return [found[each] for each in sorted(found)]

    def watch(self, *, role: str | None = None, name: str | None = None) -> Watch:
        """Returns a `Watch` of joins and departures. The workers that are present now count as joins."""
        return Watch(self._connection, self._listing(role, name), self._timeout)

    def close(self) -> None:
        """Unregisters every name, and ends other threads' calls. Does nothing in a forked child."""
        if self._connection.inherited:
            return
        try:
            self._registrar.stop()
        finally:
            self._connection.close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _listing(self, role: str | None, name: str | None) -> Listing:
        return Listing(
            self._connection,
            "" if role is None else check_name_or_role("role", role),
            "" if name is None else check_name_or_role("name", name),
        )
