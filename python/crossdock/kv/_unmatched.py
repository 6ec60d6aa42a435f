"""Matching `send` with `receive`, which the two sides may call in either order.

This table is on the receiver's side. It holds what the first side to act has left for the second.
"""

from collections import OrderedDict
from typing import NamedTuple

import crossdock
from crossdock.kv._errors import copy_of
from crossdock.kv._messenger import Messenger
from crossdock.kv._protocol import Abort, Body, Offer, Renew, SessionKey, Skip

MAX_ENTRIES = 1 << 16
MAX_CHUNKS = 1 << 12  # That wait in one entry.


class WaitingOffer(NamedTuple):
    """An offer that has come before its `receive`."""

    peer: crossdock.Peer
    serial: int
    offer: Offer


class _Over(NamedTuple):
    """The request is over here, so its offers are answered at once."""

    error: crossdock.Error | None  # None if the receiver has all that it needs.
    # The answer is for the chunks that follow this one. If it is None, the answer is for any offer.
    latest: Offer | None
    by_sender: bool = False  # The sender aborted before `receive` was called, so that call fails at once.


class UnmatchedRequests:
    def __init__(self, messenger: Messenger) -> None:
        self._messenger = messenger
        self._entries: OrderedDict[SessionKey, list[WaitingOffer] | _Over] = OrderedDict()  # Oldest first.

    def is_offered(self, key: SessionKey) -> bool:
        """This is the only method that threads other than the event loop's may call."""
        return isinstance(self._entries.get(key), list)

    def take(self, key: SessionKey) -> list[WaitingOffer] | crossdock.Error:
        """For a new `receive`: removes the entry, and returns the sender's offers or its error."""
        entry = self._entries.pop(key, [])
        if isinstance(entry, list):
            return entry
        if not (entry.error and entry.by_sender):
            return []
        self._add(key, entry._replace(by_sender=False))  # The sender's later chunks must still fail.
        return entry.error

    def on_offer(self, key: SessionKey, waiting: WaitingOffer) -> None:
        entry = self._entries.get(key)
        if isinstance(entry, list):
            entry.append(waiting)
            if len(entry) > MAX_CHUNKS:
                self.decline(key, crossdock.LimitExceeded(f"{MAX_CHUNKS:,} chunks wait for a receiver"))
        elif entry and (entry.latest is None or waiting.offer.follows(entry.latest)):
            del self._entries[key]
            self._answer(key, [waiting], entry.error, entry.by_sender)
        else:
            self._add(key, [waiting])

    def on_abort(self, key: SessionKey, serial: int, error: crossdock.Error) -> None:
        entry = self._entries.get(key)
        if isinstance(entry, list) and any(waiting.serial == serial for waiting in entry):
            for waiting in entry:
                if waiting.serial != serial:
                    self._reply(key, waiting, Abort.of(error))
            self._entries[key] = _Over(error, entry[-1].offer, by_sender=True)

    def decline(self, key: SessionKey, error: crossdock.Error) -> None:
        """Fails the sender with `error`: now if its offer is waiting, and otherwise when the offer comes."""
        entry = self._entries.pop(key, None)
        if isinstance(entry, list):
            self._answer(key, entry, error)
        elif entry and entry.by_sender:
            self._add(key, entry._replace(by_sender=False))
        else:
            self._add(key, _Over(copy_of(error), None))

    def answer_rest(self, key: SessionKey, latest: Offer, error: crossdock.Error | None) -> None:
        """Fails the chunks that follow `latest` with `error`, or else has their sender skip them."""
        self._add(key, _Over(error and copy_of(error), latest))

    def renew(self, key: SessionKey, seconds: float) -> None:
        if isinstance(entry := self._entries.get(key), list):
            for waiting in entry:
                self._reply(key, waiting, Renew(seconds))

    def decline_all(self, error: crossdock.Error) -> None:
        for key in [key for key in self._entries if self.is_offered(key)]:
            self.decline(key, error)

    def clear(self) -> None:
        self._entries.clear()

    def _answer(
        self,
        key: SessionKey,
        offers: list[WaitingOffer],
        error: crossdock.Error | None,
        by_sender: bool = False,
    ) -> None:
        for waiting in offers:
            self._reply(key, waiting, Abort.of(error) if error else Skip())
        if by_sender or not offers[-1].offer.last:
            self._add(key, _Over(error and copy_of(error), offers[-1].offer, by_sender))

    def _add(self, key: SessionKey, entry: list[WaitingOffer] | _Over) -> None:
        self._entries[key] = entry
        self._entries.move_to_end(key)
        if len(self._entries) > MAX_ENTRIES:
            oldest_key, oldest = self._entries.popitem(last=False)
            error = crossdock.LimitExceeded(f"{MAX_ENTRIES:,} later offers have come")
            for waiting in oldest if isinstance(oldest, list) else []:
                self._reply(oldest_key, waiting, Abort.of(error))

    def _reply(self, key: SessionKey, waiting: WaitingOffer, body: Body) -> None:
        self._messenger.tell(waiting.peer, key, waiting.serial, body)
