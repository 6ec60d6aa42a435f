"""The side that wants the cache."""

import contextlib
import time
from functools import partial
from typing import TYPE_CHECKING, Any

from crossdock.kv._errors import Corrupted, Mismatch
from crossdock.kv._exchange import Exchange, Leg, Share
from crossdock.kv._manifest import MAX_TICKET_BYTES
from crossdock.kv._protocol import Message, Offer

if TYPE_CHECKING:
    from crossdock.kv._office import Office


class Receiving(Exchange):
    def __init__(self, office: "Office", request: str, after: dict[str, Any], **common: Any) -> None:
        super().__init__(office, request, sending=False, **common)
        self._after = after  # for each part, the event after which its blocks may be filled
        self._offers: dict[Leg, Offer] = {}
        self._commits: dict[Leg, bytes] = {}  # written beforehand, since the caller waits for them
        self._landed: set[Leg] = set()
        self._told_sums: dict[Share, bytes] = {}
        self._found_sums: dict[Share, bytes] = {}

    def begin(self) -> None:
        for leg in self.legs:
            if offer := self.office.claim_offer(leg):
                self.take_offer(leg, offer)

    def take_offer(self, leg: Leg, offer: Offer) -> None:
        leg.serial = offer.serial
        self._require_match(leg, offer)
        self._offers[leg] = offer
        parts = []
        for name, share in leg.shares.items():
            share.agree(share.tokens)
            part: dict[str, Any] = {"name": name, "start": share.tokens.start}
            if not offer.pull:
                tickets = [
                    self.export(share.spans(layers), "w", self._after[name]) for layers in share.groups()
                ]
                part["groups"] = [{"ticket": ticket} for ticket in tickets]
            parts.append(part)
        self.tell(leg, "accept", parts=parts)
        self._commits[leg] = self.office.mail.write(leg.key, offer.serial, "commit")
        if not offer.pull:
            self.office.foresee(leg, offer.serial, "written")
        if self.renewed:
            self.tell(leg, "renew", seconds=max(self.deadline - time.monotonic(), 0))
        if not parts:
            self._land(leg)
        self.advance()

    def handle(self, leg: Leg, message: Message) -> None:
        offer, fields = self._offers[leg], message.fields
        if message.kind == "written" and not offer.pull and leg not in self._landed:
            self._land(leg)
        elif message.kind == "grant" and offer.pull and (name := fields.text("part")) in leg.shares:
            first = fields.integer("first_layer")
            self._read(
                leg,
                name,
                range(first, first + fields.integer("layers", 1)),
                fields.binary("ticket", MAX_TICKET_BYTES),
            )
        elif message.kind == "checksum" and (name := fields.text("part")) in offer.checksums:
            self._told_sums[leg.shares[name]] = fields.binary("value", 64)
        else:
            raise ValueError(f"{leg.member.name!r} sent {message.kind!r} out of turn")

    def advance(self) -> None:
        for leg, offer in self._offers.items():
            if offer.pull and leg not in self._landed and _is_read(leg):
                self._land(leg)
            if leg in self._landed and not leg.finished:
                leg.finished = all(self._verify(leg, name) for name in offer.checksums)
        if all(leg.finished for leg in self.legs):
            self.end(None)

    def on_success(self) -> None:
        with contextlib.suppress(ValueError):  # the endpoint has closed, which peers will learn
            for leg, letter in self._commits.items():
                self.office.mail.post(leg.member.peer, letter)

    def awaited(self) -> str:
        leg = next(leg for leg in self.legs if not leg.finished)
        return f"{leg.member.name!r} to {'send all parts' if leg in self._offers else 'call send'}"

    def _require_match(self, leg: Leg, offer: Offer) -> None:
        peer = leg.member.name
        if offer.tokens.keys() != leg.shares.keys():
            raise Mismatch(
                f"the receiver of {self.request!r} expects the parts {sorted(leg.shares)} "
                f"from {peer!r}, which sends {sorted(offer.tokens)}"
            )
        for name, share in leg.shares.items():
            wanted, offered = share.tokens, offer.tokens[name]
            if wanted.stop != offered.stop or wanted.start < offered.start:
                raise Mismatch(
                    f"the receiver of {self.request!r} expects the tokens {wanted.start} up to {wanted.stop} "
                    f"of part {name!r}, and {peer!r} has {offered.start} up to {offered.stop}"
                )

    def _read(self, leg: Leg, name: str, layers: range, ticket: bytes) -> None:
        share = leg.shares[name]
        if len(layers) > len(share.unmoved) or not share.unmoved.issuperset(layers):
            raise ValueError(f"{leg.member.name!r} granted layers of part {name!r} that aren't awaited")
        share.unmoved.difference_update(layers)
        remote = self.open(leg, ticket, share, layers)
        self.add_transfer(leg, self.endpoint.read(remote, share.spans(layers), after=self._after[name]))
        if not any(share.unmoved for share in leg.shares.values()):
            self.office.advance_after(self, leg.transfers)

    def _land(self, leg: Leg) -> None:
        self._landed.add(leg)
        for name in self._offers[leg].checksums:
            self.sum_up(leg.shares[name], [], partial(self._note_checksum, leg.shares[name]))

    def _note_checksum(self, share: Share, value: bytes) -> None:
        self._found_sums[share] = value
        self.advance()

    def _verify(self, leg: Leg, name: str) -> bool:
        told, found = self._told_sums.get(leg.shares[name]), self._found_sums.get(leg.shares[name])
        if told is None or found is None:
            return False
        if told != found:
            raise Corrupted(
                f"part {name!r} of {self.request!r} from {leg.member.name!r} has the wrong checksum. "
                "Did either side write to its blocks during the hand-off?"
            )
        return True


def _is_read(leg: Leg) -> bool:
    posted = not any(share.unmoved for share in leg.shares.values())
    return posted and all(transfer.done() and not transfer.error for transfer in reversed(leg.transfers))
