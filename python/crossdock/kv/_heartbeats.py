"""Learning that another worker is dead, frozen or closed."""

import math
import time
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import crossdock
from crossdock.kv._mail import Mail, Member

if TYPE_CHECKING:
    from crossdock.kv._exchange import Exchange, Leg

_INTERVAL_SECONDS = 0.25


@dataclass(eq=False)
class _Followed:
    member: Member
    legs: dict["Leg", "Exchange"] = field(default_factory=dict)
    heartbeat: crossdock.Transfer | None = None  # until its outcome has been seen


class Heartbeats:
    """Sends one heartbeat at a time to each worker that hand-offs wait for, however many they are."""

    def __init__(self, mail: Mail) -> None:
        self.due = math.inf  # when to call `beat` next
        self._mail = mail
        self._followed: dict[bytes, _Followed] = {}

    def follow(self, leg: "Leg", exchange: "Exchange") -> None:
        """A heartbeat that fails from now on fails the leg."""
        member = leg.member
        earlier = self._followed.get(member.ticket)
        if earlier and earlier.heartbeat and earlier.heartbeat.done():
            self._on_end(earlier, earlier.heartbeat)
        if member.closed:  # nobody would take our messages
            raise _closed(member)
        if not (followed := self._followed.get(member.ticket)):
            followed = self._followed[member.ticket] = _Followed(member)
            self.due = min(self.due, time.monotonic() + _INTERVAL_SECONDS)
            self._send(followed)
        followed.legs[leg] = exchange

    def unfollow(self, leg: "Leg") -> None:
        if followed := self._followed.get(leg.member.ticket):
            followed.legs.pop(leg, None)

    def beat(self) -> None:
        self._followed = {
            ticket: followed
            for ticket, followed in self._followed.items()
            if followed.legs or followed.heartbeat
        }
        self.due = time.monotonic() + _INTERVAL_SECONDS if self._followed else math.inf
        for followed in self._followed.values():
            if not followed.heartbeat:
                self._send(followed)

    def close(self) -> None:
        for followed in self._followed.values():
            if followed.heartbeat:
                followed.heartbeat.cancel()
        self._followed.clear()

    def _send(self, followed: _Followed) -> None:
        followed.heartbeat = self._mail.endpoint.fetch_add(followed.member.word, 0)
        self._mail.pending.add(followed.heartbeat, partial(self._on_end, followed))

    def _on_end(self, followed: _Followed, heartbeat: crossdock.Transfer) -> None:
        if followed.heartbeat is not heartbeat:  # `follow` has seen it
            return
        followed.heartbeat = None
        if error := heartbeat.error:
            del self._followed[followed.member.ticket]
            closed = followed.member.closed = isinstance(error, crossdock.AccessDenied)
            for leg, exchange in followed.legs.items():
                leg.member.closed = closed
                exchange.suspect(leg, _closed(leg.member) if closed else error)


def _closed(member: Member) -> crossdock.PeerLost:
    return crossdock.PeerLost(f"{member.name!r} has closed or restarted")
