"""The side that has the cache."""

from functools import partial
from typing import TYPE_CHECKING, Any

import crossdock
from crossdock.kv._exchange import Exchange, Leg, Share
from crossdock.kv._layout import MAX_LAYERS
from crossdock.kv._manifest import MAX_PARTS, MAX_TICKET_BYTES
from crossdock.kv._plan import overlap
from crossdock.kv._protocol import Message

if TYPE_CHECKING:
    from crossdock.kv._office import Office


class Sending(Exchange):
    def __init__(
        self,
        office: "Office",
        request: str,
        pull: bool,
        checksums: set[str],
        ready: dict[str, Any],
        **common: Any,
    ) -> None:
        super().__init__(office, request, sending=True, **common)
        self._pull, self._checksums = pull, checksums
        self._ready_at_first = ready  # the event of each part that is not streamed
        self._unready = {name: set(place.part.layout.layers) for name, place in self.placements.items()}
        # Layers that were declared together, and the event after which they are filled.
        self._ready: dict[str, list[tuple[range, Any]]] = {name: [] for name in self.placements}
        self._accepted: set[Leg] = set()
        self._remotes: dict[Share, list[crossdock.Remote]] = {}

    def begin(self) -> None:
        for leg in self.legs:
            leg.serial = self.number
            parts = [
                {
                    "name": name,
                    "start": share.tokens.start,
                    "stop": share.tokens.stop,
                    "checksum": name in self._checksums,
                }
                for name, share in leg.shares.items()
            ]
            self.tell(leg, "offer", pull=self._pull, parts=parts)
        for name, after in self._ready_at_first.items():
            self.make_ready(name, self.placements[name].part.layout.layers, after)

    def make_ready(self, name: str, layers: range, after: Any) -> None:
        self._unready[name].difference_update(layers)
        self._ready[name].append((layers, after))
        for leg in self.legs:
            if leg in self._accepted and name in leg.shares:
                self._move(leg, name, layers, after)
        self.advance()

    def handle(self, leg: Leg, message: Message) -> None:
        if message.kind == "accept" and leg not in self._accepted:
            self._accept(leg, message)
        elif message.kind == "commit" and leg in self._accepted and not _has_unmoved(leg):
            leg.finished = True
        else:
            raise ValueError(f"{leg.member.name!r} sent {message.kind!r} out of turn")

    def advance(self) -> None:
        if all(leg.finished for leg in self.legs) and not any(self._unready.values()):
            self.end(None)

    def awaited(self) -> str:
        for name, layers in self._unready.items():
            if layers:
                return f"layer {min(layers)} of part {name!r} to be ready"
        leg = next(leg for leg in self.legs if not leg.finished)
        return f"{leg.member.name!r} to {'have all parts' if leg in self._accepted else 'call receive'}"

    def _accept(self, leg: Leg, message: Message) -> None:
        known = ("name", "start") if self._pull else ("name", "start", "groups")
        parts = {part.text("name"): part.only(*known) for part in message.fields.records("parts", MAX_PARTS)}
        if parts.keys() != leg.shares.keys():
            raise ValueError(f"{leg.member.name!r} accepted other parts than were offered")
        for name, share in leg.shares.items():
            share.agree(
                range(parts[name].integer("start", share.tokens.start, share.tokens.stop), share.tokens.stop)
            )
            if not self._pull:
                self._remotes[share] = [
                    self.open(leg, group.only("ticket").binary("ticket", MAX_TICKET_BYTES), share, layers)
                    for group, layers in zip(
                        parts[name].records("groups", MAX_LAYERS), share.groups(), strict=True
                    )
                ]
        self._accepted.add(leg)
        for name in leg.shares:
            for layers, after in self._ready[name]:
                self._move(leg, name, layers, after)

    def _move(self, leg: Leg, name: str, ready: range, after: Any) -> None:
        share = leg.shares[name]
        if not overlap(ready, share.plan.layers):
            return
        for index, group in enumerate(share.groups()):
            if not (layers := overlap(ready, group)):
                continue
            if self._pull:
                ticket = self.export(share.spans(layers), "r", after)
                self.tell(
                    leg, "grant", part=name, first_layer=layers.start, layers=len(layers), ticket=ticket
                )
            else:
                size, skipped = share.plan.layer_bytes(share.tokens), layers.start - group.start
                target = self._remotes[share][index][skipped * size : (skipped + len(layers)) * size]
                self.add_transfer(leg, self.endpoint.write(share.spans(layers), target, after=after))
            share.unmoved.difference_update(layers)
        if not self._pull and not _has_unmoved(leg):
            self.tell(leg, "written", leg.transfers)
        if name in self._checksums and not share.unmoved:
            self.sum_up(
                share, [event for _, event in self._ready[name]], partial(self._tell_checksum, leg, name)
            )

    def _tell_checksum(self, leg: Leg, name: str, value: bytes) -> None:
        self.tell(leg, "checksum", part=name, value=value)


def _has_unmoved(leg: Leg) -> bool:
    return any(share.unmoved for share in leg.shares.values())
