"""The calls that a worker makes."""

import math
import time

import crossdock
from crossdock._runtime.arguments import as_seconds
from crossdock.directory._connection import Connection
from crossdock.directory._listing import Listing
from crossdock.directory._messages import MAX_ENTRIES, MAX_MANIFEST, Entry, check_name
from crossdock.directory._registrar import Registrar
from crossdock.directory._watch import Watch

FIRST_ANSWER_SECONDS = 1.0  # lets a `find` with little or no timeout take one look


class Client:
    """Talks to the directory at "host:port". It is safe from any thread.

    A call raises `crossdock.Timeout` if the server, which may start later, is silent for `timeout` seconds.
    With no `key`, it uses the user's key file.
    """

    def __init__(self, address: str, *, key: str | None = None, timeout: float = 10.0) -> None:
        if not (timeout := as_seconds(timeout, "the timeout")):
            raise ValueError(f"the timeout must be more than 0 seconds, not {timeout}")
        self._timeout = timeout
        self._connection = Connection(address, key)
        self._registrar = Registrar(self._connection, timeout)

    def register(self, name: str, *, role: str, manifest: bytes = b"") -> None:
        """Lists a worker until `unregister` or `close`. Registering the name again replaces the entry.

        If another client has the name, this waits until that one drops out, or raises `crossdock.Error`
        when it proves to be alive.
        """
        if not isinstance(manifest, bytes | bytearray | memoryview):
            raise TypeError(f"the manifest must be bytes, not {type(manifest).__name__}")
        entry = Entry(check_name("name", name), check_name("role", role), bytes(manifest))
        if len(entry.manifest) > MAX_MANIFEST:
            raise ValueError(f"the manifest is {len(entry.manifest):,} bytes; the limit is {MAX_MANIFEST:,}")
        self._connection.require_open()
        self._registrar.register(entry)

    def unregister(self, name: str) -> None:
        """Does nothing unless this client registered the name. It doesn't fail if the server is away."""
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
        """Waits until at least `count` entries match, and returns all that do, sorted by name.

        Raises `crossdock.Timeout` after `timeout` seconds, whatever the client's is. None waits for ever.
        """
        most = MAX_ENTRIES if name is None else 1
        if not 0 <= count <= most:
            raise ValueError(f"the count must be 0 to {most:,}, not {count}")
        seconds = math.inf if timeout is None else as_seconds(timeout, "the timeout")
        listing, began = self._listing(role, name), time.monotonic()
        found = listing.refresh(began + max(seconds, FIRST_ANSWER_SECONDS))
        heard = time.monotonic()
        while len(found) < count:
            try:
                found = listing.refresh(began + seconds)
                heard = time.monotonic()
            except crossdock.Timeout as silence:
                wanted = (f" named {name!r}" if name else "") + (f" with role {role!r}" if role else "")
                message = f"found {len(found)} of {count} workers{wanted} in {seconds:g} s"
                if time.monotonic() > heard + 2 * self._connection.beat:
                    message += f", and then {silence}"
                raise crossdock.Timeout(message) from None
        return [found[each] for each in sorted(found)]

    def watch(self, *, role: str | None = None, name: str | None = None) -> Watch:
        """Follows joins and departures until it or the client is closed. Those present count as joins."""
        return Watch(self._connection, self._listing(role, name), self._timeout)

    def close(self) -> None:
        """Unregisters every name, and ends other threads' calls. In a forked child it does nothing."""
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
            "" if role is None else check_name("role", role),
            "" if name is None else check_name("name", name),
        )
