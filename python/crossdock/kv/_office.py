"""A worker's thread, which alone changes its hand-offs.

Callers only queue commands. Signal handlers never run on this thread, so neither Ctrl-C nor a handler that
calls `abort` can break into a step. The thread never waits for a peer, and looks at a hand-off only when
something has happened to it.
"""

import contextlib
import logging
import os
import sys
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import crossdock
from crossdock._runtime.latch import Latch, call_all
from crossdock.kv._errors import copy_of
from crossdock.kv._exchange import Exchange, Leg
from crossdock.kv._heartbeats import Heartbeats
from crossdock.kv._leases import Leases
from crossdock.kv._mail import WAKE, Mail
from crossdock.kv._part import Part
from crossdock.kv._pending import POLL_SECONDS
from crossdock.kv._protocol import Key, Message, Offer, describe_failure, read_failure
from crossdock.kv._receiving import Receiving

MAX_EARLY = 1 << 16
_IDLE_SECONDS = 1.0

_log = logging.getLogger("crossdock")


class _Waiting(NamedTuple):
    """An offer that has come before its `receive`."""

    peer: crossdock.Peer
    offer: Offer


class _Ended(NamedTuple):
    """One side ended before the other began, which then fails at once."""

    error: crossdock.Error
    by_sender: bool


class Office:
    def __init__(self, endpoint: crossdock.Endpoint, parts: list[Part]) -> None:
        self._parts = parts
        self.mail = Mail(endpoint)
        self.heartbeats = Heartbeats(self.mail)
        self.leases = Leases()
        self.checksums = ThreadPoolExecutor(1, "crossdock-checksum")
        self.orphaned = False  # no new hand-off can come
        self.stopped = Latch()
        self._commands: deque[Callable[[], object]] = deque()
        self._exchanges: dict[int, Exchange] = {}  # by number, until they have ended
        self._legs: dict[Key, tuple[Exchange, Leg]] = {}  # until their outcome is known
        self._woken: set[Exchange] = set()
        self._checks: list[tuple[Exchange, Callable[[], None]]] = []
        self._early: OrderedDict[Key, _Waiting | _Ended] = OrderedDict()
        self._foreseen: dict[bytes, Message] = {}
        self._closed = False
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run, name="crossdock-kv", daemon=True)
        self._thread.start()

    @property
    def patience(self) -> float:
        """How long the calling thread may wait for this one, which the garbage collector runs on too."""
        stuck = sys.is_finalizing() or threading.current_thread() is self._thread
        return 0 if stuck else self.mail.endpoint.timeout

    def require_own_process(self) -> None:
        if os.getpid() != self._pid:
            raise ValueError("a forked child can't use its parent's worker")

    def submit(self, command: Callable[..., None], *arguments: Any) -> None:
        """From any thread."""
        self.require_own_process()
        self._commands.append(partial(command, *arguments))
        if self.stopped.is_set:
            call_all(self._commands)  # all that one can still do is to end a hand-off that never started
        else:
            self.mail.ring()

    def launch(self, exchange: Exchange) -> None:
        """From any thread."""
        if self._closed or self.mail.endpoint.closed:
            raise ValueError("the worker or its endpoint is closed")
        self.submit(self._start, exchange)

    def is_offered(self, key: Key) -> bool:
        """From any thread."""
        return isinstance(self._early.get(key), _Waiting)

    def claim_offer(self, leg: Leg) -> Offer | None:
        early = self._early.pop(leg.key, None)
        if isinstance(early, _Ended) and early.by_sender:
            leg.finished = True
            raise early.error
        return early.offer if isinstance(early, _Waiting) else None

    def foresee(self, leg: Leg, serial: int, kind: str) -> None:
        """Decodes an awaited message ahead of time, since decoding is slow after a sleep."""
        leg.foreseen = Message.encode(leg.key.worker, leg.key.request, not leg.key.sending, serial, kind)
        self._foreseen[leg.foreseen] = Message.decode(leg.foreseen)

    def advance_after(self, exchange: Exchange, transfers: Sequence[crossdock.Transfer]) -> None:
        """As soon as all have succeeded, which `mail.pending` would say only at its next poll."""
        self.mail.ring(exchange.number, transfers)

    def wake(self, exchange: Exchange) -> None:
        """Has it advance or settle, once for all that has just happened to it."""
        self._woken.add(exchange)

    def check_soon(self, exchange: Exchange, check: Callable[[], None]) -> None:
        """Runs a check that may fail it, after the messages that have come: one may explain or excuse."""
        self._checks.append((exchange, check))

    def release(self, exchange: Exchange) -> None:
        """Its outcome is known, so its name is free."""
        if exchange.number not in self._exchanges:
            return
        self.leases.remove(exchange)
        for leg in exchange.legs:
            self.heartbeats.unfollow(leg)
            del self._legs[leg.key]
            self._foreseen.pop(leg.foreseen, None)
            if exchange.error and leg.serial is None and not leg.finished and not leg.key.sending:
                self.decline(leg.key, exchange.error)

    def forget(self, exchange: Exchange) -> None:
        self._exchanges.pop(exchange.number, None)

    def decline(self, key: Key, error: crossdock.Error) -> None:
        early = self._early.pop(key, None)
        if isinstance(early, _Waiting):
            self._tell(key, early, "abort", **describe_failure(error))
        elif early is None or not early.by_sender:
            self._keep(key, _Ended(copy_of(error), by_sender=False))

    def renew_offer(self, key: Key, seconds: float) -> None:
        if isinstance(early := self._early.get(key), _Waiting):
            self._tell(key, early, "renew", seconds=seconds)

    def stop(self) -> None:
        self._closed = True
        for exchange in list(self._exchanges.values()):
            exchange.end(_cancelled())
        self._early.clear()

    def _start(self, exchange: Exchange) -> None:
        if self._closed:
            exchange.end(_cancelled())
        elif any(leg.key in self._legs for leg in exchange.legs):
            exchange.end(crossdock.Error(f"another hand-off named {exchange.request!r} is under way"))
        else:
            self._exchanges[exchange.number] = exchange
            self._legs.update((leg.key, (exchange, leg)) for leg in exchange.legs)
            exchange.attempt(exchange.start)

    def _run(self) -> None:
        while self._exchanges or self._commands or not (self._closed or self.orphaned):
            try:
                self._take_turn()
            except Exception:
                if not self.mail.endpoint.closed:
                    _log.exception("a hand-off's worker failed, and is closing")
                self.stop()
                call_all(self._commands)
                for exchange in list(self._exchanges.values()):
                    exchange.settle()
                time.sleep(POLL_SECONDS)
        self.checksums.shutdown()
        self.heartbeats.close()
        for close in (self.mail.close, *(part.close for part in self._parts)):
            with contextlib.suppress(ValueError, crossdock.Error):
                close()
        self.stopped.set()
        call_all(self._commands)

    def _take_turn(self) -> None:
        due = min(self.mail.pending.due, self.heartbeats.due, self.leases.due)
        self._take_notes(min(max(due - time.monotonic(), 0), _IDLE_SECONDS))
        now = time.monotonic()
        if now >= self.mail.pending.due:
            self.mail.pending.poll()
            self._advance_woken()
        if now >= self.heartbeats.due:
            self.heartbeats.beat()
        if now >= self.leases.due:
            for exchange in self.leases.take_due(now):
                self.check_soon(exchange, exchange.check_lease)
        while self._checks:
            checks, self._checks = self._checks, []
            self._take_notes(0)  # what a peer said before it went has come by now
            for exchange, check in checks:
                exchange.attempt(exchange.advance)
                exchange.attempt(check)

    def _take_notes(self, patience: float) -> None:
        notes = self.mail.endpoint.notifications(patience, self.mail.prefix)
        call_all(self._commands)
        for note in notes:
            body = note.payload[len(self.mail.prefix) :]
            if body.startswith(WAKE):
                if exchange := self._exchanges.get(int.from_bytes(body[len(WAKE) :], "little")):
                    self.wake(exchange)
            elif body:
                try:
                    self._route(note.peer, self._foreseen.get(body) or Message.decode(body))
                except ValueError as error:
                    _log.warning("ignoring a message from %r: %s", note.peer.name, error)
        self._advance_woken()

    def _advance_woken(self) -> None:
        while self._woken:
            exchange = self._woken.pop()
            exchange.attempt(exchange.advance)
            exchange.settle()

    def _route(self, peer: crossdock.Peer, message: Message) -> None:
        key, early = message.key, self._early.get(message.key)
        exchange, leg = self._legs.get(key, (None, None))
        if leg and leg.member.peer != peer:
            raise ValueError("it bears another worker's id")
        if message.kind == "offer" and not key.sending:
            waiting = _Waiting(peer, Offer.of(message))
            if isinstance(exchange, Receiving) and leg and leg.serial is None:
                exchange.attempt(exchange.take_offer, leg, waiting.offer)
            elif isinstance(early, _Ended) and not early.by_sender:
                del self._early[key]
                self._tell(key, waiting, "abort", **describe_failure(early.error))
            else:
                self._keep(key, waiting)
        elif exchange and leg and leg.serial == message.serial:
            exchange.attempt(exchange.on_message, leg, message)
        elif message.kind == "abort" and isinstance(early, _Waiting) and early.offer.serial == message.serial:
            self._early[key] = _Ended(read_failure(message, peer.name), by_sender=True)

    def _keep(self, key: Key, early: _Waiting | _Ended) -> None:
        self._early[key] = early
        self._early.move_to_end(key)
        if len(self._early) > MAX_EARLY:
            oldest, dropped = self._early.popitem(last=False)
            if isinstance(dropped, _Waiting):
                error = crossdock.LimitExceeded(f"{MAX_EARLY:,} later offers have come")
                self._tell(oldest, dropped, "abort", **describe_failure(error))

    def _tell(self, key: Key, waiting: _Waiting, kind: str, **fields: Any) -> None:
        with contextlib.suppress(ValueError):  # the endpoint has closed, which peers will learn
            self.mail.post(waiting.peer, self.mail.write(key, waiting.offer.serial, kind, **fields))


def _cancelled() -> crossdock.Cancelled:
    return crossdock.Cancelled("the worker or its endpoint was closed")
