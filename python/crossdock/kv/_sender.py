"""The state machine of a hand-off's sender."""

from functools import partial

import crossdock
from crossdock.kv._part import After
from crossdock.kv._plan import intersect
from crossdock.kv._protocol import Accept, Body, Checksum, Commit, Grant, Offer, OfferedPart, Written
from crossdock.kv._session import PeerSession, ShardTransfer
from crossdock.kv._state import HandOffSpec, HandOffState, Loop


class SenderState(HandOffState):
    """Offers the request to each receiver. A layer moves once it is ready and its receiver has accepted."""

    def __init__(
        self, loop: Loop, spec: HandOffSpec, pull: bool, checksummed: set[str], ready: dict[str, After]
    ) -> None:
        """`ready` names the parts that are not streamed, each with the GPU work that fills it."""
        super().__init__(loop, spec, sending=True)
        self._pull = pull
        self._checksummed = checksummed
        self._ready_at_start = ready
        self._unready = {name: set(placed.part.layout.layers) for name, placed in self.placements.items()}
        # For each part, the layers of each call of `make_ready`, with the GPU work that fills them.
        self._ready: dict[str, list[tuple[range, After]]] = {name: [] for name in self.placements}
        self._accepted: set[PeerSession] = set()
        # For a push, the receiver's blocks: one remote for each of a shard's layer groups.
        self._targets: dict[ShardTransfer, list[crossdock.Remote]] = {}

    def start(self) -> None:
        for session in self.sessions:
            session.serial = self.serial
            parts = [
                OfferedPart(name, shard.tokens.start, shard.tokens.stop, name in self._checksummed)
                for name, shard in session.shards.items()
            ]
            self._send(session, Offer(self._pull, parts))
        for name, after in self._ready_at_start.items():
            self.make_ready(name, self.placements[name].part.layout.layers, after)

    def make_ready(self, name: str, layers: range, after: After) -> None:
        self._unready[name].difference_update(layers)
        self._ready[name].append((layers, after))
        for session in self.sessions:
            if session in self._accepted and name in session.shards:
                self._post(session, name, layers, after)
        self.advance()

    def advance(self) -> None:
        if all(session.finished for session in self.sessions) and not any(self._unready.values()):
            self.decide(None)

    def _handle(self, session: PeerSession, body: Body) -> bool:
        if isinstance(body, Accept) and session not in self._accepted:
            self._on_accept(session, body)
        elif isinstance(body, Commit) and session in self._accepted and session.all_posted:
            session.finished = True
        else:
            return False
        return True

    def _describe_wait(self) -> str:
        for name, layers in self._unready.items():
            if layers:
                return f"layer {min(layers)} of part {name!r} to be ready"
        session = next(session for session in self.sessions if not session.finished)
        action = "have all parts" if session in self._accepted else "call receive"
        return f"{session.remote.name!r} to {action}"

    def _on_success(self) -> None:
        """The receivers' commits were the last messages, so the sender has nothing left to say."""

    def _on_accept(self, session: PeerSession, accept: Accept) -> None:
        parts = {part.name: part for part in accept.parts}
        if parts.keys() != session.shards.keys():
            raise ValueError(f"{session.remote.name!r} accepted other parts than were offered")
        for name, shard in session.shards.items():
            part = parts[name]
            if not shard.tokens.start <= part.start <= shard.tokens.stop:
                raise ValueError(f"{session.remote.name!r} accepted other tokens than were offered")
            shard.prepare(range(part.start, shard.tokens.stop))
            groups = [] if self._pull else shard.layer_groups()
            if len(part.tickets) != len(groups):
                raise ValueError(f"{session.remote.name!r} sent tickets that don't fit the plan")
            self._targets[shard] = [
                self._open(session, ticket, len(layers) * shard.layer_bytes)
                for ticket, layers in zip(part.tickets, groups, strict=True)
            ]
        self._accepted.add(session)
        for name in session.shards:
            for layers, after in self._ready[name]:
                self._post(session, name, layers, after)

    def _post(self, session: PeerSession, name: str, ready: range, after: After) -> None:
        """Writes, or grants, those of the ready layers of a part that go to this receiver."""
        shard = session.shards[name]
        if not intersect(ready, shard.plan.layers):
            return
        for index, group in enumerate(shard.layer_groups()):
            if not (layers := intersect(ready, group)):
                continue
            if self._pull:
                ticket = self._export(shard.spans(layers), "r", after)
                self._send(session, Grant(name, layers.start, len(layers), ticket))
            else:
                size, skipped = shard.layer_bytes, layers.start - group.start
                target = self._targets[shard][index][skipped * size : (skipped + len(layers)) * size]
                self._track(session, self._endpoint.write(shard.spans(layers), target, after=after))
            shard.unposted_layers.difference_update(layers)
        if not self._pull and session.all_posted:
            self._send(session, Written(), after=session.transfers)
        if name in self._checksummed and not shard.unposted_layers:
            filled_by = [work for _, work in self._ready[name]]
            self._start_checksum(shard, filled_by, partial(self._send_checksum, session, name))

    def _send_checksum(self, session: PeerSession, name: str, value: bytes) -> None:
        self._send(session, Checksum(name, value))
