"""Keeps a client's entries registered: sends their heartbeats, and registers again what the server lacks."""

import itertools
import logging
import secrets
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

import crossdock
from crossdock._messages import Fields
from crossdock.directory._connection import Connection
from crossdock.directory._messages import MAX_ENTRIES, OWNER_BYTES, Entry

GOODBYE_SECONDS = 1.0

log = logging.getLogger("crossdock.directory")


@dataclass
class Registration:
    entry: Entry
    number: int
    displaced: bool = False


class Registrar:
    def __init__(self, connection: Connection, timeout: float) -> None:
        self._connection = connection
        self._timeout = timeout
        self._owner = secrets.token_bytes(OWNER_BYTES)
        self._numbers = itertools.count(1)
        self._lock = threading.RLock()
        self._held: dict[str, Registration] = {}
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None

    def register(self, entry: Entry) -> None:
        registration = Registration(entry, next(self._numbers))
        self._claim(registration)
        with self._lock:
            if not (stopped := self._stopped.is_set()):
                if self._held.get(entry.name, registration).number <= registration.number:
                    self._held[entry.name] = registration
                if self._thread is None:
                    self._thread = threading.Thread(target=self._run, name="crossdock-heartbeat", daemon=True)
                    self._thread.start()
        if stopped:
            self._withdraw([registration])
            raise ValueError("this directory client is closed")

    def unregister(self, name: str) -> None:
        with self._lock:
            registration = self._held.pop(name, None)
        if registration:
            self._withdraw([registration])

    def stop(self) -> None:
        with self._lock:
            self._stopped.set()
            held, self._held = list(self._held.values()), {}
        if held:
            self._withdraw(held)

    def _claim(self, registration: Registration) -> None:
        """Where the name has a holder, waits to see whether that one beats again or drops out."""
        run, since = None, 0.0
        while (reply := self._offer(registration)).flag("taken"):
            if reply.integer("run") != run:
                run, since = reply.integer("run"), reply.number("uptime")
            # The margin discounts a beat that was on its way when the holder died.
            elif reply.number("heard") > since + self._connection.beat / 2:
                raise crossdock.Error(
                    f"the name {registration.entry.name!r} belongs to a live worker; "
                    "stop that one, or choose another name"
                )
            self._stopped.wait(self._connection.beat / 4)

    def _offer(self, registration: Registration) -> Fields:
        fields = vars(registration.entry) | {"owner": self._owner, "number": registration.number}
        return self._connection.ask("register", fields, time.monotonic() + self._timeout)

    def _withdraw(self, registrations: list[Registration]) -> None:
        """A courtesy: without heartbeats, the entries drop out anyway."""
        fields = {"owner": self._owner, "numbers": [one.number for one in registrations]}
        with suppress(crossdock.Error, ValueError):
            self._connection.ask("unregister", fields, time.monotonic() + min(self._timeout, GOODBYE_SECONDS))

    def _run(self) -> None:
        failing, began = False, time.monotonic()
        while not self._stopped.wait(began + self._connection.beat - time.monotonic()):
            began = time.monotonic()
            try:
                self._beat()
                failing = False
            except (crossdock.Error, ValueError) as error:
                if not failing and not self._stopped.is_set():
                    log.warning("heartbeats are failing, and will be tried again: %s", error)
                failing = True

    def _beat(self) -> None:
        with self._lock:
            held = {one.number: one for one in self._held.values()}
        if not held:
            return
        fields = {"owner": self._owner, "numbers": list(held)}
        reply = self._connection.ask("heartbeat", fields, time.monotonic() + self._timeout)
        answered = time.monotonic()
        for number in reply.integers("unknown", MAX_ENTRIES):
            if number in held:
                self._restore(held[number])
            if time.monotonic() > answered + self._connection.beat:
                return  # those restored so far are due a heartbeat

    def _restore(self, registration: Registration) -> None:
        name = registration.entry.name
        if self._held.get(name) is not registration:
            return
        taken = self._offer(registration).flag("taken")
        if taken and not registration.displaced:
            log.warning("another worker has taken the name %r; this one is unlisted until it is free", name)
        registration.displaced = taken
        if self._held.get(name) is not registration:  # it was unregistered meanwhile
            self._withdraw([registration])
