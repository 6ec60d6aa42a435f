"""The state machine of a hand-off's receiver."""

import contextlib
import time
from dataclasses import dataclass, field
from functools import partial

from crossdock.kv._errors import Corrupted, Mismatch
from crossdock.kv._part import After
from crossdock.kv._protocol import Accept, AcceptedPart, Body, Checksum, Commit, Grant, Offer, Renew, Written
from crossdock.kv._session import PeerSession
from crossdock.kv._state import HandOffSpec, HandOffState, Loop


@dataclass
class _Progress:
    """How far one sender's data has come, from when its offer is accepted."""

    pull: bool
    checksummed: set[str]
    arrived: bool = False  # Every byte is in the blocks.
    # By the name of the part.
    sent_checksums: dict[str, bytes] = field(default_factory=dict)
    computed_checksums: dict[str, bytes] = field(default_factory=dict)


class ReceiverState(HandOffState):
    """Accepts each sender's offer, and commits once every part has arrived from every sender."""

    def __init__(self, loop: Loop, spec: HandOffSpec, after: dict[str, After]) -> None:
        """`after` has, for each part, the GPU work that must end before its blocks may be filled."""
        super().__init__(loop, spec, sending=False)
        self._after = after
        self._progress: dict[PeerSession, _Progress] = {}

    def start(self) -> None:
        """The senders speak first, so a receiver only waits."""

    def advance(self) -> None:
        for session, progress in self._progress.items():
            if progress.pull and not progress.arrived and _all_read(session):
                self._on_arrival(session)
            if progress.arrived and not session.finished:
                session.finished = all(self._is_verified(session, name) for name in progress.checksummed)
        if all(session.finished for session in self.sessions):
            self.decide(None)

    def _handle(self, session: PeerSession, body: Body) -> bool:
        if (progress := self._progress.get(session)) is None:
            if not isinstance(body, Offer):
                return False
            self._on_offer(session, body)
        elif isinstance(body, Written) and not progress.pull and not progress.arrived:
            self._on_arrival(session)
        elif isinstance(body, Grant) and progress.pull and body.part in session.shards:
            self._on_grant(session, body)
        elif isinstance(body, Checksum) and body.part in progress.checksummed:
            progress.sent_checksums[body.part] = body.value
        else:
            return False
        return True

    def _describe_wait(self) -> str:
        session = next(session for session in self.sessions if not session.finished)
        return f"{session.remote.name!r} to {'send all parts' if session in self._progress else 'call send'}"

    def _on_success(self) -> None:
        # A closed endpoint raises ValueError. The senders learn of that from their heartbeats.
        with contextlib.suppress(ValueError):
            for session in self.sessions:
                self._send(session, Commit())

    def _on_offer(self, session: PeerSession, offer: Offer) -> None:
        self._require_match(session, offer)
        self._progress[session] = _Progress(offer.pull, {part.name for part in offer.parts if part.checksum})
        parts = []
        for name, shard in session.shards.items():
            shard.prepare(shard.tokens)
            groups = [] if offer.pull else shard.layer_groups()
            tickets = [self._export(shard.spans(layers), "w", self._after[name]) for layers in groups]
            parts.append(AcceptedPart(name, shard.tokens.start, tickets))
        self._send(session, Accept(parts))
        if self._renewed:  # The renewal came before the offer, so this sender has missed it.
            self._send(session, Renew(max(self.deadline - time.monotonic(), 0.0)))
        if not parts:
            self._on_arrival(session)

    def _require_match(self, session: PeerSession, offer: Offer) -> None:
        sender = session.remote.name
        offered_parts = {part.name: part for part in offer.parts}
        if offered_parts.keys() != session.shards.keys():
            raise Mismatch(
                f"the receiver of {self.request!r} expects the parts {sorted(session.shards)} "
                f"from {sender!r}, which sends {sorted(offered_parts)}"
            )
        for name, shard in session.shards.items():
            wanted, offered = shard.tokens, offered_parts[name]
            if wanted.stop != offered.stop or wanted.start < offered.start:
                raise Mismatch(
                    f"the receiver of {self.request!r} expects the tokens {wanted.start} up to {wanted.stop} "
                    f"of part {name!r}, and {sender!r} has {offered.start} up to {offered.stop}"
                )

    def _on_grant(self, session: PeerSession, grant: Grant) -> None:
        shard, layers = session.shards[grant.part], range(grant.first_layer, grant.first_layer + grant.layers)
        # The length is checked first, because `issuperset` may go through a range of any length.
        if len(layers) > len(shard.unposted_layers) or not shard.unposted_layers.issuperset(layers):
            raise ValueError(
                f"{session.remote.name!r} granted layers of part {grant.part!r} that aren't awaited"
            )
        shard.unposted_layers.difference_update(layers)
        source = self._open(session, grant.ticket, len(layers) * shard.layer_bytes)
        self._track(session, self._endpoint.read(source, shard.spans(layers), after=self._after[grant.part]))
        if session.all_posted:
            self._messenger.wake_after(self.serial, session.transfers)

    def _on_arrival(self, session: PeerSession) -> None:
        progress = self._progress[session]
        progress.arrived = True
        for name in progress.checksummed:
            self._start_checksum(session.shards[name], [], partial(self._on_checksum, progress, name))

    def _on_checksum(self, progress: _Progress, name: str, value: bytes) -> None:
        progress.computed_checksums[name] = value
        self.advance()

    def _is_verified(self, session: PeerSession, name: str) -> bool:
        """Whether both checksums of a part are known. Raises Corrupted if they differ."""
        progress = self._progress[session]
        sent, computed = progress.sent_checksums.get(name), progress.computed_checksums.get(name)
        if sent is None or computed is None:
            return False
        if sent != computed:
            raise Corrupted(
                f"part {name!r} of {self.request!r} from {session.remote.name!r} has the wrong checksum. "
                "Did either side write to its blocks during the hand-off?"
            )
        return True


def _all_read(session: PeerSession) -> bool:
    # The newest read is the likeliest to be unfinished, so the search starts there.
    reads = reversed(session.transfers)
    return session.all_posted and all(read.done() and not read.error for read in reads)
