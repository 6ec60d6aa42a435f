"""A worker's thread: it takes each message to its hand-off, and looks for failures and expired leases."""

import contextlib
import logging
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import crossdock
from crossdock.kv._exchange import Exchange, Leg
from crossdock.kv._mail import Mail
from crossdock.kv._protocol import Key, Message, Offer, describe_failure, read_failure
from crossdock.kv._receiving import Receiving

MAX_EARLY = 1 << 16
_TICK_SECONDS = 0.02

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
    def __init__(self, endpoint: crossdock.Endpoint) -> None:
        self.mail = Mail(endpoint)
        self.lock = threading.RLock()
        self.checksums = ThreadPoolExecutor(1, "crossdock-checksum")
        self._exchanges: set[Exchange] = set()  # until they have ended
        self._legs: dict[Key, tuple[Exchange, Leg]] = {}  # until their outcome is known
        self._watched: set[Exchange] = set()  # those that a ring may concern
        self._early: OrderedDict[Key, _Waiting | _Ended] = OrderedDict()
        self._asleep = False
        self._closed = False
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run, name="crossdock-kv", daemon=True)
        self._thread.start()

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        if os.getpid() != self._pid:
            raise ValueError("a forked child can't use its parent's worker")
        with self.lock:
            yield

    def start(self, exchange: Exchange) -> None:
        if self._closed or self.mail.endpoint.closed:
            raise ValueError("the worker or its endpoint is closed")
        if any(leg.key in self._legs for leg in exchange.legs):
            raise ValueError(f"a hand-off named {exchange.request!r} is under way with those workers")
        self._exchanges.add(exchange)
        for leg in exchange.legs:
            self._legs[leg.key] = exchange, leg
            leg.member.forgive()
        if self._asleep:
            self._asleep = False
            self.mail.ring()
        exchange.attempt(exchange.begin)

    def claim_offer(self, leg: Leg) -> Offer | None:
        early = self._early.pop(leg.key, None)
        if isinstance(early, _Ended) and early.by_sender:
            leg.finished = True
            raise early.error
        return early.offer if isinstance(early, _Waiting) else None

    def advance_after(self, exchange: Exchange, transfers: Sequence[crossdock.Transfer]) -> None:
        self._watched.add(exchange)
        self.mail.ring(transfers)

    def release(self, exchange: Exchange) -> None:
        """Its outcome is known, so its name is free."""
        self._watched.add(exchange)
        for leg in exchange.legs:
            del self._legs[leg.key]
            if exchange.error and leg.serial is None and not leg.finished and not leg.key.sending:
                self.decline(leg.key, exchange.error)

    def forget(self, exchange: Exchange) -> None:
        self._exchanges.discard(exchange)
        self._watched.discard(exchange)

    def decline(self, key: Key, error: crossdock.Error) -> None:
        early = self._early.pop(key, None)
        if isinstance(early, _Waiting):
            self._refuse(key, early, error)
        elif early is None or not early.by_sender:
            self._keep(key, _Ended(error, by_sender=False))

    def renew_offer(self, key: Key, seconds: float) -> bool:
        early = self._early.get(key)
        if isinstance(early, _Waiting):
            self.mail.send(early.peer, key, early.offer.serial, "renew", seconds=seconds)
        return isinstance(early, _Waiting)

    def stop(self) -> list[Exchange]:
        """Returns the hand-offs whose blocks aren't safe yet."""
        self._closed = True
        for exchange in list(self._exchanges):
            exchange.end(crossdock.Cancelled("the worker or its endpoint was closed"))
        self._early.clear()
        return list(self._exchanges)

    def join(self) -> None:
        if self._thread.is_alive():
            self.mail.ring()
            self._thread.join()
        self.checksums.shutdown()
        self.mail.close()

    def _run(self) -> None:
        due = 0.0
        while True:
            with self.lock:
                if self._closed and not self._exchanges:
                    return
                self._asleep = not self._exchanges
                patience = None if self._asleep else max(due - time.monotonic(), 0)
            try:
                notes = self.mail.endpoint.notifications(patience, self.mail.prefix)
                with self.lock:
                    self._deliver(notes)
                    if time.monotonic() >= due:
                        self._tick()
                        due = time.monotonic() + _TICK_SECONDS
            except ValueError:  # the endpoint has closed
                with self.lock:
                    for exchange in self.stop():
                        exchange.settle()
                time.sleep(_TICK_SECONDS)

    def _tick(self) -> None:
        troubled = [(exchange, error) for exchange in self._exchanges if (error := exchange.trouble())]
        if troubled:
            # What a peer said before it went has come by now.
            self._deliver(self.mail.endpoint.notifications(0, self.mail.prefix))
        for exchange, _ in troubled:
            exchange.attempt(exchange.advance)
            if error := exchange.trouble():
                exchange.end(error)
        self._look_at_watched()

    def _look_at_watched(self) -> None:
        for exchange in list(self._watched):
            exchange.attempt(exchange.advance)
            exchange.settle()

    def _deliver(self, notes: list[crossdock.Notification]) -> None:
        rung = False
        for note in notes:
            if body := note.payload[len(self.mail.prefix) :]:
                try:
                    self._route(note.peer, Message.decode(body))
                except ValueError as error:
                    _log.warning("ignoring a message from %r: %s", note.peer.name, error)
            else:
                rung = True
        if rung:
            self._look_at_watched()

    def _route(self, peer: crossdock.Peer, message: Message) -> None:
        key, early = message.key, self._early.get(message.key)
        exchange, leg = self._legs.get(key, (None, None))
        if message.kind == "offer" and not key.sending:
            waiting = _Waiting(peer, Offer.of(message))
            if isinstance(exchange, Receiving) and leg and leg.serial is None:
                exchange.attempt(exchange.take_offer, leg, waiting.offer)
            elif isinstance(early, _Ended) and not early.by_sender:
                del self._early[key]
                self._refuse(key, waiting, early.error)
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
                self._refuse(
                    oldest, dropped, crossdock.LimitExceeded(f"{MAX_EARLY:,} later offers have come")
                )

    def _refuse(self, key: Key, waiting: _Waiting, error: Exception) -> None:
        with contextlib.suppress(ValueError):  # a closed endpoint says as much
            self.mail.send(waiting.peer, key, waiting.offer.serial, "abort", (), **describe_failure(error))
