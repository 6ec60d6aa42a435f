"""The state machine of a hand-off's receiver."""

import contextlib
from dataclasses import dataclass, field
from functools import partial

import crossdock
from crossdock.kv._errors import Corrupted, Mismatch
from crossdock.kv._part import After
from crossdock.kv._protocol import (
    Accept,
    AcceptedPart,
    Body,
    Checksum,
    Claim,
    Commit,
    Grant,
    Offer,
    OfferedPart,
    Written,
)
from crossdock.kv._session import PeerSession, ShardTransfer, all_posted
from crossdock.kv._state import HandOffSpec, HandOffState, Loop


@dataclass
class _Chunk:
    """How far the data of one accepted offer has come."""

    pull: bool
    last: bool  # If so, its commit waits until the whole hand-off has succeeded.
    shards: dict[str, ShardTransfer]
    checksummed: set[str]
    reads: list[crossdock.Transfer] = field(default_factory=list)
    arrived: bool = False  # Every byte is in the blocks.
    # By the name of the part.
    sent_checksums: dict[str, bytes] = field(default_factory=dict)
    computed_checksums: dict[str, bytes] = field(default_factory=dict)


@dataclass
class _Source:
    """What has come from one sender."""

    missing: dict[str, range]  # By the name of the part, the tokens that no chunk has had yet.
    offered_stops: dict[str, int] = field(default_factory=dict)
    latest: Offer | None = None
    serials: set[int] = field(default_factory=set)  # Of all chunks so far.
    chunks: dict[int, _Chunk] = field(default_factory=dict)  # Those under way, by serial.

    @property
    def awaits_offer(self) -> bool:
        return self.latest is None or any(self.missing.values())


class ReceiverState(HandOffState):
    """Accepts each sender's chunks, and succeeds once every part has arrived from every sender."""

    def __init__(self, loop: Loop, spec: HandOffSpec, after: dict[str, After], claim: Claim | None) -> None:
        """`after` has, for each part, the GPU work that must end before its blocks may be filled."""
        super().__init__(loop, spec, sending=False)
        self.claim = claim
        self._after = after
        self._sources = {
            session: _Source({name: p.tokens for name, p in self.placements.items() if name in session.plans})
            for session in self.sessions
        }

    def start(self) -> None:
        """Without a claim the senders speak first, so the receiver only waits."""
        if self.claim:
            for session in self.sessions:
                self._send(session, self.serial, self.claim)
        self.advance()

    def expects(self, session: PeerSession, serial: int, is_offer: bool) -> bool:
        """Whether a message is for this hand-off, and not for an earlier or later one of the same name."""
        source = self._sources[session]
        return source.awaits_offer if is_offer else serial in source.serials

    def latest_offer(self, session: PeerSession) -> Offer | None:
        return self._sources[session].latest

    def has_more_chunks(self, offer: Offer) -> bool:
        """Whether chunks may follow. Unless the sender has said, it ends where the receiver does."""
        if offer.last is not None:
            return not offer.last
        return any(part.stop != stop for part, stop in self._wanted_stops(offer))

    def advance(self) -> None:
        for session, source in self._sources.items():
            for serial, chunk in list(source.chunks.items()):
                if chunk.pull and not chunk.arrived and _all_read(chunk):
                    self._on_arrival(chunk)
                if chunk.arrived and all(
                    self._is_verified(session, chunk, name) for name in chunk.checksummed
                ):
                    del source.chunks[serial]
                    if not chunk.last:  # Its sender may wait for this before it sends the next chunk.
                        session.serials.discard(serial)
                        self._send(session, serial, Commit())
            session.finished = not source.chunks and not source.awaits_offer
        if all(session.finished for session in self.sessions):
            self.decide(None)

    def _handle(self, session: PeerSession, serial: int, body: Body) -> bool:
        if isinstance(body, Offer):
            self._on_offer(session, serial, body)
        elif (chunk := self._sources[session].chunks.get(serial)) is None:
            return False
        elif isinstance(body, Written) and not chunk.pull and not chunk.arrived:
            self._on_arrival(chunk)
        elif isinstance(body, Grant) and chunk.pull and body.part in chunk.shards:
            self._on_grant(session, chunk, body)
        elif isinstance(body, Checksum) and body.part in chunk.checksummed:
            chunk.sent_checksums[body.part] = body.value
        else:
            return False
        return True

    def _describe_wait(self) -> str:
        session, source = next(pair for pair in self._sources.items() if not pair[0].finished)
        if source.latest is None:
            return f"{session.remote.name!r} to call {'offer' if self.claim else 'send'}"
        if source.chunks:
            return f"{session.remote.name!r} to send all parts"
        name, tokens = next(pair for pair in source.missing.items() if pair[1])
        return (
            f"{session.remote.name!r} to send the tokens {tokens.start} up to {tokens.stop} of part {name!r}"
        )

    def _on_success(self) -> None:
        # A closed endpoint raises ValueError. The senders learn of that from their heartbeats.
        with contextlib.suppress(ValueError):
            for session in self.sessions:
                for serial in session.serials:
                    self._send(session, serial, Commit())

    def _wanted_stops(self, offer: Offer) -> list[tuple[OfferedPart, int]]:
        named = (part for part in offer.parts if part.name in self.placements)
        return [(part, self.placements[part.name].tokens.stop) for part in named]

    def _on_offer(self, session: PeerSession, serial: int, offer: Offer) -> None:
        source = self._sources[session]
        if serial in source.serials:
            raise ValueError(f"{session.remote.name!r} sent 'offer' out of turn")
        source.latest = offer
        source.serials.add(serial)
        session.serials.add(serial)
        last = offer.last
        if last is None:
            last = all(part.stop >= stop for part, stop in self._wanted_stops(offer))
        offered = {part.name: part for part in offer.parts if part.name in session.plans}
        taken = self._take(session, offered, last)
        shards = {name: self._agree(session, name, tokens) for name, tokens in taken.items()}
        checksummed = {name for name, part in offered.items() if part.checksum}
        chunk = source.chunks[serial] = _Chunk(offer.pull, last, shards, checksummed)
        parts = []
        for name, shard in shards.items():
            groups = [] if offer.pull else shard.layer_groups
            tickets = [self._export(shard.spans(layers), "w", self._after[name]) for layers in groups]
            parts.append(AcceptedPart(name, shard.tokens.start, shard.tokens.stop, tickets))
        self._send(session, serial, Accept(parts))
        self._repeat_renewal(session, serial)
        if not source.awaits_offer and self.has_more_chunks(offer):
            self._loop.skip_rest(session.key, offer)
        if not parts:
            self._on_arrival(chunk)

    def _take(self, session: PeerSession, offered: dict[str, OfferedPart], last: bool) -> dict[str, range]:
        """Returns the tokens to take from a chunk. Raises Mismatch if some can now never come."""
        source, sender = self._sources[session], session.remote.name
        left_out = any(tokens and name not in offered for name, tokens in source.missing.items())
        if not offered.keys() <= source.missing.keys() or (last and left_out):
            raise Mismatch(
                f"the receiver of {self.request!r} expects the parts {sorted(source.missing)} "
                f"from {sender!r}, which sends {sorted(offered)}"
            )
        taken = {}
        for name, part in offered.items():
            wanted = source.missing[name]
            if not source.offered_stops.get(name, 0) <= part.start <= part.stop:
                raise Mismatch(f"the chunks of part {name!r} of {self.request!r} from {sender!r} overlap")
            if wanted and (wanted.start < part.start or (last and part.stop < wanted.stop)):
                raise Mismatch(
                    f"the receiver of {self.request!r} expects the tokens {wanted.start} up to {wanted.stop} "
                    f"of part {name!r}, and {sender!r} has {part.start} up to {part.stop}"
                )
            tokens = range(wanted.start, min(wanted.stop, part.stop))
            taken[name] = tokens or range(part.start, part.start)
            source.missing[name] = wanted[len(tokens) :]
            source.offered_stops[name] = part.stop
        return taken

    def _on_grant(self, session: PeerSession, chunk: _Chunk, grant: Grant) -> None:
        shard, layers = chunk.shards[grant.part], range(grant.first_layer, grant.first_layer + grant.layers)
        # The length is checked first, because `issuperset` may go through a range of any length.
        if len(layers) > len(shard.unposted_layers) or not shard.unposted_layers.issuperset(layers):
            raise ValueError(
                f"{session.remote.name!r} granted layers of part {grant.part!r} that aren't awaited"
            )
        shard.unposted_layers.difference_update(layers)
        source = self._open(session, grant.ticket, shard.nbytes(layers))
        chunk.reads.append(self._endpoint.read(source, shard.spans(layers), after=self._after[grant.part]))
        self._track(session, chunk.reads[-1])
        if all_posted(chunk.shards):
            self._messenger.wake_after(self.serial, chunk.reads)

    def _on_arrival(self, chunk: _Chunk) -> None:
        chunk.arrived = True
        for name in chunk.checksummed:
            self._start_checksum(chunk.shards[name], [], partial(self._on_checksum, chunk, name))

    def _on_checksum(self, chunk: _Chunk, name: str, value: bytes) -> None:
        chunk.computed_checksums[name] = value
        self.advance()

    def _is_verified(self, session: PeerSession, chunk: _Chunk, name: str) -> bool:
        """Whether both checksums of a part are known. Raises Corrupted if they differ."""
        sent, computed = chunk.sent_checksums.get(name), chunk.computed_checksums.get(name)
        if sent is None or computed is None:
            return False
        if sent != computed:
            raise Corrupted(
                f"part {name!r} of {self.request!r} from {session.remote.name!r} has the wrong checksum. "
                "Did either side write to its blocks during the hand-off?"
            )
        return True


def _all_read(chunk: _Chunk) -> bool:
    # The newest read is the likeliest to be unfinished, so the search starts there.
    return all_posted(chunk.shards) and all(read.done() and not read.error for read in reversed(chunk.reads))
