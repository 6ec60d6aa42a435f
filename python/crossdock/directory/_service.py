"""The server's side of the protocol, apart from its sockets."""

import logging
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import crossdock
from crossdock._messages import Fields, pack, unpack
from crossdock._native import WIRE_VERSION
from crossdock.directory import _messages
from crossdock.directory._table import Row, Table

MAX_WAITING = 16384
# Leaves room in a reply for one more entry of the largest size, and for every serial.
PAGE_BYTES = _messages.MAX_REPLY // 2

log = logging.getLogger("crossdock.directory")


@dataclass(frozen=True)
class Question:
    """A `list` request, which says what its sender already has."""

    id: int
    role: str
    name: str
    newest: int
    count: int
    asked: float

    def has_news(self, rows: dict[str, Row]) -> bool:
        return len(rows) != self.count or (bool(rows) and next(reversed(rows.values())).serial > self.newest)


class Service:
    def __init__(self, timeout: float, send: Callable[[bytes, bytes], None]) -> None:
        self._timeout = timeout
        self._beat = timeout / _messages.BEATS_PER_TIMEOUT
        self._send = send
        self._run = 1 + secrets.randbits(61)
        self._table = Table()
        self._waiting: dict[bytes, Question] = {}
        self._announced = self._table.revision
        self._uptime = self._next_sweep = 0.0
        self._last_tick = time.monotonic()

    def tick(self) -> float:
        """Expires entries, and answers those who wait. Returns the seconds until it must be called again."""
        # A stall counts as one beat at most: nobody could be heard during it.
        now = time.monotonic()
        self._uptime += min(now - self._last_tick, self._beat)
        self._last_tick = now

        if sweep := self._uptime >= self._next_sweep:
            self._next_sweep = self._uptime + self._beat / 2
            self._table.expire(self._uptime - self._timeout)
        if sweep or self._announced != self._table.revision:
            self._announced = self._table.revision
            for peer, question in list(self._waiting.items()):
                rows = self._table.select(question.role, question.name)
                if question.has_news(rows) or self._uptime >= question.asked + self._beat:
                    del self._waiting[peer]
                    self._reply(peer, question.id, _page(rows, question.newest))
        return self._next_sweep - self._uptime

    def handle(self, peer: bytes, data: bytes) -> None:
        request_id = 0
        try:
            request = unpack(data, "the request", _messages.MAX_REQUEST)
            request_id = request.integer("id")
            if (version := request.integer("version")) != WIRE_VERSION:
                raise ValueError(f"it speaks version {WIRE_VERSION} of the protocol, not {version}")
            answer = self._answer(peer, request_id, request)
        except (ValueError, crossdock.LimitExceeded) as error:
            log.debug("refused a request: %s", error)
            status = "full" if isinstance(error, crossdock.LimitExceeded) else "refused"
            answer = {"status": status, "reason": str(error)}
        if answer is not None:
            self._reply(peer, request_id, answer)

    def _answer(self, peer: bytes, request_id: int, request: Fields) -> dict[str, Any] | None:
        if (op := request.text("op", 32)) not in _messages.REQUEST_FIELDS:
            raise ValueError(f"there is no operation {op!r}")
        request.only(*_messages.REQUEST_HEADER, *_messages.REQUEST_FIELDS[op])
        match op:
            case "register":
                owner, entry = _owner(request), _messages.read_entry(request)
                row = self._table.register(entry, owner, request.integer("number"), self._uptime)
                return {"taken": row.owner != owner, "heard": row.heard}
            case "heartbeat":
                owner, numbers = _owner(request), request.integers("numbers", _messages.MAX_ENTRIES)
                return {"unknown": [n for n in numbers if not self._table.renew(owner, n, self._uptime)]}
            case "unregister":
                owner = _owner(request)
                for number in request.integers("numbers", _messages.MAX_ENTRIES):
                    self._table.unregister(owner, number)
                return {}
            case _:
                return self._list(peer, request_id, request)

    def _list(self, peer: bytes, request_id: int, request: Fields) -> dict[str, Any] | None:
        role, name = request.text("role", _messages.MAX_NAME), request.text("name", _messages.MAX_NAME)
        newest, count = request.integer("newest"), request.integer("count")
        rows = self._table.select(role, name)
        if request.integer("run") != self._run:
            return _page(rows, 0)
        question = Question(request_id, role, name, newest, count, self._uptime)
        if question.has_news(rows):
            return _page(rows, newest)
        if earlier := self._waiting.get(peer):
            if earlier.id == request_id:
                return None
        elif len(self._waiting) >= MAX_WAITING:
            raise crossdock.LimitExceeded(f"{MAX_WAITING:,} finds and watches wait, which is the limit")
        self._waiting[peer] = question
        return None

    def _reply(self, peer: bytes, request_id: int, answer: dict[str, Any]) -> None:
        header = {"version": WIRE_VERSION, "id": request_id, "status": "ok"}
        server = {"run": self._run, "uptime": self._uptime, "timeout": self._timeout}
        self._send(peer, pack(header | server | answer))


def _owner(request: Fields) -> bytes:
    return request.binary("owner", _messages.OWNER_BYTES)


def _page(rows: dict[str, Row], newest: int) -> dict[str, Any]:
    entries, size = [], 0
    for row in rows.values():
        if row.serial > newest:
            entries.append(vars(row.entry) | {"serial": row.serial})
            size += len(row.entry.manifest) + 3 * _messages.MAX_NAME  # the name, the role and the framing
            if size >= PAGE_BYTES:
                break
    return {"present": [row.serial for row in rows.values()], "entries": entries}
