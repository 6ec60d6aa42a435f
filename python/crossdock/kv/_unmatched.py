"""Matching `send` with `receive`, which the two sides may call in either order.

This table is on the receiver's side. It holds what the first side to act has left for the second.
"""

import contextlib
from collections import OrderedDict
from typing import NamedTuple

import crossdock
from crossdock.kv._errors import copy_of
from crossdock.kv._messenger import Messenger
from crossdock.kv._protocol import Abort, Body, Offer, Renew, SessionKey

MAX_ENTRIES = 1 << 16


class WaitingOffer(NamedTuple):
    """An offer that has come before its `receive`."""

    peer: crossdock.Peer
    serial: int
    offer: Offer


class SenderFailed(NamedTuple):
    """The sender aborted before `receive` was called, so that call fails at once."""

    error: crossdock.Error


class _ReceiverFailed(NamedTuple):
    """The receiver declined or failed before the offer came, so that offer is aborted at once."""

    error: crossdock.Error


_Entry = WaitingOffer | SenderFailed | _ReceiverFailed


class UnmatchedRequests:
    def __init__(self, messenger: Messenger) -> None:
        self._messenger = messenger
        self._entries: OrderedDict[SessionKey, _Entry] = OrderedDict()  # The oldest is first.

    def is_offered(self, key: SessionKey) -> bool:
        """This is the only method that threads other than the event loop's may call."""
        return isinstance(self._entries.get(key), WaitingOffer)

    def take(self, key: SessionKey) -> WaitingOffer | SenderFailed | None:
        """For a new `receive`: removes the entry, and returns it if the sender left it."""
        entry = self._entries.pop(key, None)
        return None if isinstance(entry, _ReceiverFailed) else entry

    def on_offer(self, key: SessionKey, waiting: WaitingOffer) -> None:
        if isinstance(entry := self._entries.get(key), _ReceiverFailed):
            del self._entries[key]
            self._reply(key, waiting, Abort.of(entry.error))
        else:
            self._add(key, waiting)

    def on_abort(self, key: SessionKey, serial: int, error: crossdock.Error) -> None:
        if isinstance(entry := self._entries.get(key), WaitingOffer) and entry.serial == serial:
            self._entries[key] = SenderFailed(error)

    def decline(self, key: SessionKey, error: crossdock.Error) -> None:
        """Fails the sender with `error`: now if its offer is waiting, and otherwise when the offer comes."""
        entry = self._entries.pop(key, None)
        if isinstance(entry, WaitingOffer):
            self._reply(key, entry, Abort.of(error))
        elif not isinstance(entry, SenderFailed):
            self._add(key, _ReceiverFailed(copy_of(error)))

    def renew(self, key: SessionKey, seconds: float) -> None:
        if isinstance(entry := self._entries.get(key), WaitingOffer):
            self._reply(key, entry, Renew(seconds))

    def clear(self) -> None:
        self._entries.clear()

    def _add(self, key: SessionKey, entry: _Entry) -> None:
        self._entries[key] = entry
        self._entries.move_to_end(key)
        if len(self._entries) > MAX_ENTRIES:
            oldest_key, oldest = self._entries.popitem(last=False)
            if isinstance(oldest, WaitingOffer):
                error = crossdock.LimitExceeded(f"{MAX_ENTRIES:,} later offers have come")
                self._reply(oldest_key, oldest, Abort.of(error))

    def _reply(self, key: SessionKey, waiting: WaitingOffer, body: Body) -> None:
        # A closed endpoint raises ValueError. The sender learns of that from its heartbeats.
        with contextlib.suppress(ValueError):
            self._messenger.send(waiting.peer, key, waiting.serial, body)
