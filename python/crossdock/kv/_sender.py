"""The state machine of a hand-off's sender."""

from dataclasses import dataclass
from functools import partial

import crossdock
from crossdock.kv._layout import intersect
from crossdock.kv._part import After
from crossdock.kv._protocol import (
    Accept,
    Body,
    Checksum,
    Commit,
    Grant,
    Offer,
    OfferedPart,
    SessionKey,
    Skip,
    Written,
)
from crossdock.kv._session import PeerPlan, PeerSession, ShardTransfer, all_posted
from crossdock.kv._state import HandOffSpec, HandOffState, Loop


@dataclass(frozen=True)
class SendOptions:
    pull: bool
    last: bool | None
    checksummed: set[str]
    ready: dict[str, After]  # The parts that are not streamed, each with the GPU work that fills it.


class SenderState(HandOffState):
    """Offers one chunk to each receiver. A layer moves once it is ready and its receiver has accepted."""

    def __init__(self, loop: Loop, spec: HandOffSpec, options: SendOptions) -> None:
        super().__init__(loop, spec, sending=True)
        self._options = options
        parts = [
            OfferedPart(name, placed.tokens.start, placed.tokens.stop, name in options.checksummed)
            for name, placed in self.placements.items()
        ]
        self.offer = Offer(options.pull, parts, options.last)
        # An open offer has no counterpart. Its receivers come by claiming it.
        self.is_open = spec.counterpart is None
        self.unclaimed = set(self.placements) if self.is_open else set()  # Parts that lack a receiver.
        self._unready = {name: set(placed.part.layout.layers) for name, placed in self.placements.items()}
        # For each part, the layers of each call of `make_ready`, with the GPU work that fills them.
        self._ready: dict[str, list[tuple[range, After]]] = {name: [] for name in self.placements}
        self._accepted: dict[PeerSession, dict[str, ShardTransfer]] = {}
        # For a push, the receiver's blocks: one remote for each of a shard's layer groups.
        self._targets: dict[ShardTransfer, list[crossdock.Remote]] = {}

    def start(self) -> None:
        for session in self.sessions:
            self._make_offer(session)
        for name, after in self._options.ready.items():
            self.make_ready(name, self.placements[name].part.layout.layers, after)

    def add_receiver(self, receiver: PeerPlan) -> None:
        session = PeerSession(
            receiver.remote, SessionKey(receiver.remote.id, self.request, True), receiver.plans
        )
        self.sessions.append(session)
        self._loop.on_session(self, session)
        self._make_offer(session)

    def make_ready(self, name: str, layers: range, after: After) -> None:
        self._unready[name].difference_update(layers)
        self._ready[name].append((layers, after))
        for session, shards in self._accepted.items():
            if name in shards:
                self._post(session, name, layers, after)
        self.advance()

    def advance(self) -> None:
        waiting = self.unclaimed or any(self._unready.values())
        if not waiting and all(session.finished for session in self.sessions):
            self.decide(None)

    def decide(self, error: crossdock.Error | None) -> None:
        super().decide(error)
        # The caller's thread, which may be a model's, would otherwise have to free these with the handle.
        self._accepted, self._targets = {}, {}
        for ready in self._ready.values():
            ready.clear()

    def _handle(self, session: PeerSession, serial: int, body: Body) -> bool:
        shards = self._accepted.get(session)
        if shards is None and isinstance(body, Accept) and not session.finished:
            self._on_accept(session, body)
        elif isinstance(body, Skip) if shards is None else isinstance(body, Commit) and all_posted(shards):
            session.finished = True
        else:
            return False
        return True

    def _describe_wait(self) -> str:
        for name, layers in self._unready.items():
            if layers:
                return f"layer {min(layers)} of part {name!r} to be ready"
        if self.unclaimed:
            return f"every rank of a receiver to claim part {min(self.unclaimed)!r}"
        session = next(session for session in self.sessions if not session.finished)
        action = "have all parts" if session in self._accepted or self.is_open else "call receive"
        return f"{session.remote.name!r} to {action}"

    def _on_success(self) -> None:
        """The receivers' commits were the last messages, so the sender has nothing left to say."""

    def _make_offer(self, session: PeerSession) -> None:
        session.serials.add(self.serial)
        self._send(session, self.serial, self.offer)
        self._repeat_renewal(session, self.serial)

    def _on_accept(self, session: PeerSession, accept: Accept) -> None:
        parts = {part.name: part for part in accept.parts}
        if parts.keys() != session.plans.keys() & self.placements.keys():
            raise ValueError(f"{session.remote.name!r} accepted other parts than were offered")
        shards = {}
        for name, part in parts.items():
            offered = self.placements[name].tokens
            if not offered.start <= part.start <= part.stop <= offered.stop:
                raise ValueError(f"{session.remote.name!r} accepted other tokens than were offered")
            shard = shards[name] = self._agree(session, name, range(part.start, part.stop))
            groups = [] if self._options.pull else shard.layer_groups
            if len(part.tickets) != len(groups):
                raise ValueError(f"{session.remote.name!r} sent tickets that don't fit the plan")
            self._targets[shard] = [
                self._open(session, ticket, shard.nbytes(layers))
                for ticket, layers in zip(part.tickets, groups, strict=True)
            ]
        self._accepted[session] = shards
        for name in shards:
            for layers, after in _joined(self._ready[name]):
                self._post(session, name, layers, after)

    def _post(self, session: PeerSession, name: str, ready: range, after: After) -> None:
        """Writes, or grants, those of the ready layers of a part that go to this receiver."""
        shards = self._accepted[session]
        shard = shards[name]
        if not intersect(ready, shard.plan.layers):
            return
        for index, group in enumerate(shard.layer_groups):
            if not (layers := intersect(ready, group)):
                continue
            if self._options.pull:
                ticket = self._export(shard.spans(layers), "r", after)
                self._send(session, self.serial, Grant(name, layers.start, len(layers), ticket))
            else:
                skipped = shard.nbytes(range(group.start, layers.start))
                target = self._targets[shard][index][skipped : skipped + shard.nbytes(layers)]
                self._track(session, self._endpoint.write(shard.spans(layers), target, after=after))
            shard.unposted_layers.difference_update(layers)
        if not self._options.pull and all_posted(shards):
            self._send(session, self.serial, Written(), after=session.transfers)
        if name in self._options.checksummed and not shard.unposted_layers:
            filled_by = [work for _, work in self._ready[name]]
            self._start_checksum(shard, filled_by, partial(self._send_checksum, session, name))

    def _send_checksum(self, session: PeerSession, name: str, value: bytes) -> None:
        self._send(session, self.serial, Checksum(name, value))


def _joined(ready: list[tuple[range, After]]) -> list[tuple[range, After]]:
    """Joins adjacent layers that follow no GPU work, so that a late receiver gets them in one transfer."""
    joined: list[tuple[range, After]] = []
    for layers, after in ready:
        adjacent = joined and after is joined[-1][1] is False and joined[-1][0].stop == layers.start
        joined.append((range(joined.pop()[0].start if adjacent else layers.start, layers.stop), after))
    return joined
