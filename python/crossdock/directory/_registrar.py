"""Keeps a client's entries registered: sends their heartbeats, and restores any that the server has lost."""

import itertools
import logging
import secrets
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

import crossdock
from crossdock.directory._connection import Connection
from crossdock.directory._messages import (
    CLIENT_ID_BYTES,
    Entry,
    HeartbeatReply,
    HeartbeatRequest,
    RegisterReply,
    RegisterRequest,
    Reply,
    UnregisterRequest,
)

UNREGISTER_SECONDS = 1.0

log = logging.getLogger("crossdock.directory")


@dataclass
class Registration:
    entry: Entry
    id: int
    displaced: bool = False  # Whether another client has taken the name since this entry expired.


class Registrar:
    """Any thread may use a registrar. Its heartbeat thread starts with the first registration."""

    def __init__(self, connection: Connection, timeout: float) -> None:
        self._connection = connection
        self._timeout = timeout
        self._client_id = secrets.token_bytes(CLIENT_ID_BYTES)
        self._registration_ids = itertools.count(1)
        self._lock = threading.RLock()
        self._registrations: dict[str, Registration] = {}
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None

    def register(self, entry: Entry) -> None:
        registration = Registration(entry, next(self._registration_ids))
        self._acquire_name(registration)
        with self._lock:
            if not (stopped := self._stopped.is_set()):
                if self._registrations.get(entry.name, registration).id <= registration.id:
                    self._registrations[entry.name] = registration
                if self._thread is None:
                    self._thread = threading.Thread(target=self._run, name="crossdock-heartbeat", daemon=True)
                    self._thread.start()
        if stopped:
            self._send_unregister([registration])
            raise ValueError("this directory client is closed")

    def unregister(self, name: str) -> None:
        with self._lock:
            registration = self._registrations.pop(name, None)
        if registration:
            self._send_unregister([registration])

    def stop(self) -> None:
        with self._lock:
            self._stopped.set()
            registrations, self._registrations = list(self._registrations.values()), {}
        if registrations:
            self._send_unregister(registrations)

    def _acquire_name(self, registration: Registration) -> None:
        """Registers an entry. If the name is taken, waits until its entry expires or gets a heartbeat."""
        server_id, waiting_since = None, 0.0
        while (reply := self._send_register(registration)).taken:
            if reply.server_id != server_id:
                server_id, waiting_since = reply.server_id, reply.uptime
            # The margin ignores a heartbeat that was in flight when the other client died.
            elif reply.last_heartbeat > waiting_since + self._connection.heartbeat_interval / 2:
                raise crossdock.Error(
                    f"the name {registration.entry.name!r} belongs to a live worker; "
                    "stop that one, or choose another name"
                )
            self._stopped.wait(self._connection.heartbeat_interval / 4)

    def _send_register(self, registration: Registration) -> RegisterReply:
        entry = registration.entry
        request = RegisterRequest(self._client_id, registration.id, entry.name, entry.role, entry.manifest)
        return self._connection.call(request, RegisterReply, time.monotonic() + self._timeout)

    def _send_unregister(self, registrations: list[Registration]) -> None:
        """Ignores a failure, because entries that get no heartbeats expire anyway."""
        request = UnregisterRequest(self._client_id, [one.id for one in registrations])
        with suppress(crossdock.Error, ValueError):
            self._connection.call(request, Reply, time.monotonic() + min(self._timeout, UNREGISTER_SECONDS))

    def _run(self) -> None:
        failing, began = False, time.monotonic()
        while not self._stopped.wait(began + self._connection.heartbeat_interval - time.monotonic()):
            began = time.monotonic()
            try:
                self._send_heartbeat()
                failing = False
            except (crossdock.Error, ValueError) as error:
                if not failing and not self._stopped.is_set():
                    log.warning("heartbeats are failing, and will be tried again: %s", error)
                failing = True

    def _send_heartbeat(self) -> None:
        with self._lock:
            registrations = {one.id: one for one in self._registrations.values()}
        if not registrations:
            return
        request = HeartbeatRequest(self._client_id, list(registrations))
        reply = self._connection.call(request, HeartbeatReply, time.monotonic() + self._timeout)
        answered = time.monotonic()
        for registration_id in reply.unknown:
            if registration_id in registrations:
                self._register_again(registrations[registration_id])
            if time.monotonic() > answered + self._connection.heartbeat_interval:
                return  # The entries that were registered again so far now need a heartbeat.

    def _register_again(self, registration: Registration) -> None:
        name = registration.entry.name
        if self._registrations.get(name) is not registration:
            return
        taken = self._send_register(registration).taken
        if taken and not registration.displaced:
            log.warning("another worker has taken the name %r; this one is unlisted until it is free", name)
        registration.displaced = taken
        # Another thread may have unregistered the name during the request.
        if self._registrations.get(name) is not registration:
            self._send_unregister([registration])
