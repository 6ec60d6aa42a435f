"""The server's side of the protocol. It has no socket or thread, so a fuzzer can call it directly."""

import logging
import secrets
import time
from collections.abc import Callable
from typing import NamedTuple

import crossdock
from crossdock._native import WIRE_VERSION
from crossdock._runtime.arguments import MAX_NAME_BYTES
from crossdock._runtime.messages import encode
from crossdock.directory._messages import (
    HEARTBEATS_PER_TIMEOUT,
    MAX_REASON_CHARACTERS,
    MAX_REPLY_BYTES,
    REQUEST,
    REQUEST_ENVELOPE,
    Full,
    HeartbeatReply,
    HeartbeatRequest,
    ListedEntry,
    ListReply,
    ListRequest,
    Refused,
    RegisterReply,
    RegisterRequest,
    Reply,
    Request,
    UnregisterRequest,
    checked_entry,
)
from crossdock.directory._table import Row, Table

MAX_LONG_POLLS = 16384
# A page stops at this size, which leaves room in the reply for one more entry and for every serial number.
PAGE_BYTES = MAX_REPLY_BYTES // 2

log = logging.getLogger("crossdock.directory")


class _LongPoll(NamedTuple):
    """A `ListRequest` whose reply waits for a change."""

    request: ListRequest
    received_at: float


def _has_changed(request: ListRequest, rows: dict[str, Row]) -> bool:
    """Serial numbers only rise, so any change shows in the count or in the last serial number."""
    return len(rows) != request.count or (
        bool(rows) and next(reversed(rows.values())).serial > request.newest_serial
    )


class Service:
    """Answers requests through `send`, which takes ZeroMQ's routing id of a connection and a reply."""

    def __init__(self, timeout: float, send: Callable[[bytes, bytes], None]) -> None:
        self._timeout = timeout
        self._heartbeat_interval = timeout / HEARTBEATS_PER_TIMEOUT
        self._send = send
        self._server_id = 1 + secrets.randbits(61)
        self._table = Table()
        self._long_polls: dict[bytes, _LongPoll] = {}  # Each connection has at most one.
        self._announced_revision = self._table.revision
        self._uptime = self._next_sweep = 0.0
        self._last_tick = time.monotonic()

    def tick(self) -> float:
        """Expires entries, and answers long polls. Returns the seconds until it must be called again."""
        # A stalled server receives no heartbeats, so a stall counts as one heartbeat interval at most.
        now = time.monotonic()
        self._uptime += min(now - self._last_tick, self._heartbeat_interval)
        self._last_tick = now

        if sweep := self._uptime >= self._next_sweep:
            self._next_sweep = self._uptime + self._heartbeat_interval / 2
            self._table.expire(self._uptime - self._timeout)
        if sweep or self._announced_revision != self._table.revision:
            self._announced_revision = self._table.revision
            for routing_id, (request, received_at) in list(self._long_polls.items()):
                rows = self._table.select(request.role, request.name)
                if _has_changed(request, rows) or self._uptime >= received_at + self._heartbeat_interval:
                    del self._long_polls[routing_id]
                    self._send(routing_id, encode(self._page(request.id, rows, request.newest_serial)))
        return self._next_sweep - self._uptime

    def handle(self, routing_id: bytes, data: bytes) -> None:
        request_id = 0
        try:
            envelope = REQUEST_ENVELOPE.decode(data)
            request_id = envelope.id
            if envelope.version != WIRE_VERSION:
                raise ValueError(f"it speaks version {WIRE_VERSION} of the protocol, not {envelope.version}")
            reply = self._execute(routing_id, REQUEST.decode(data))
        except (ValueError, crossdock.LimitExceeded) as error:
            log.debug("refused a request: %s", error)
            refusal = Full if isinstance(error, crossdock.LimitExceeded) else Refused
            reply = refusal(*self._common_fields(request_id), str(error)[:MAX_REASON_CHARACTERS])
        if reply is not None:
            self._send(routing_id, encode(reply))

    def _execute(self, routing_id: bytes, request: Request) -> Reply | None:
        """Returns the reply, or None if `tick` will send it later."""
        common = self._common_fields(request.id)
        match request:
            case RegisterRequest(client_id=client_id):
                entry = checked_entry(request.name, request.role, request.manifest)
                row = self._table.register(entry, client_id, request.registration_id, self._uptime)
                return RegisterReply(*common, row.client_id != client_id, row.last_heartbeat)
            case HeartbeatRequest(client_id=client_id, registration_ids=ids):
                unknown = [each for each in ids if not self._table.renew(client_id, each, self._uptime)]
                return HeartbeatReply(*common, unknown)
            case UnregisterRequest(client_id=client_id, registration_ids=ids):
                for each in ids:
                    self._table.unregister(client_id, each)
                return Reply(*common)
            case ListRequest():
                return self._list(routing_id, request)

    def _list(self, routing_id: bytes, request: ListRequest) -> ListReply | None:
        rows = self._table.select(request.role, request.name)
        if request.server_id != self._server_id:
            return self._page(request.id, rows, 0)
        if _has_changed(request, rows):
            return self._page(request.id, rows, request.newest_serial)
        if earlier := self._long_polls.get(routing_id):
            if earlier.request.id == request.id:  # A repeated request must not restart the wait.
                return None
        elif len(self._long_polls) >= MAX_LONG_POLLS:
            raise crossdock.LimitExceeded(f"{MAX_LONG_POLLS:,} finds and watches wait, which is the limit")
        self._long_polls[routing_id] = _LongPoll(request, self._uptime)
        return None

    def _page(self, request_id: int, rows: dict[str, Row], after_serial: int) -> ListReply:
        entries, nbytes = [], 0
        for row in rows.values():
            if row.serial > after_serial:
                entries.append(ListedEntry(row.serial, row.entry.name, row.entry.role, row.entry.manifest))
                # The name, the role and msgpack's own bytes each take at most MAX_NAME_BYTES.
                nbytes += len(row.entry.manifest) + 3 * MAX_NAME_BYTES
                if nbytes >= PAGE_BYTES:
                    break
        return ListReply(*self._common_fields(request_id), [row.serial for row in rows.values()], entries)

    def _common_fields(self, request_id: int) -> tuple[int, int, int, float, float]:
        """The fields of `Reply`, with which every kind of reply starts."""
        return WIRE_VERSION, request_id, self._server_id, self._uptime, self._timeout
