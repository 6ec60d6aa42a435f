"""The records of a hand-off: for each remote worker a session, and for each part of a session a shard."""

from dataclasses import dataclass, field
from typing import NamedTuple

import crossdock
from crossdock._runtime import heartbeat
from crossdock.kv._manifest import Manifest
from crossdock.kv._part import Placement
from crossdock.kv._plan import Pattern, Plan
from crossdock.kv._protocol import Body, Offer, SessionKey

# The most offsets in one ticket or transfer, unless a single layer has more. Both sides must agree on it.
MAX_OFFSETS = 1 << 20


class RemoteWorker:
    """A worker whose manifest has been given to `Worker.connect`."""

    def __init__(self, endpoint: crossdock.Endpoint, manifest: Manifest) -> None:
        self.id = manifest.worker_id
        self.layouts = manifest.layouts
        self.ticket = manifest.ticket
        self.heartbeat_word = endpoint.open(manifest.ticket)
        if not heartbeat.is_word(self.heartbeat_word):
            raise ValueError("the manifest is malformed: its ticket is not a worker's")
        self.peer = self.heartbeat_word.peer
        self.name = self.peer.name
        self.closed = False  # Set once a heartbeat has shown it.


class PeerPlan(NamedTuple):
    """What moves in one direction between this worker and a remote one, for any request."""

    remote: RemoteWorker
    plans: dict[str, Plan]  # By the name of the part.


@dataclass(eq=False)
class ShardTransfer:
    """The layers, heads and tokens of one part that move between two workers, for one request."""

    placement: Placement
    plan: Plan
    tokens: range
    patterns: list[Pattern] = field(default_factory=list)
    # The layers for which this side has yet to post a write, a read or a grant.
    unposted_layers: set[int] = field(default_factory=set)

    @property
    def layer_bytes(self) -> int:
        return self.plan.layer_bytes(self.tokens)

    def prepare(self, tokens: range) -> None:
        """Works out where the tokens lie in this side's memory, once both sides agree on the tokens."""
        self.tokens = tokens
        self.patterns = self.plan.patterns(self.placement.part.layout, self.placement.table, tokens)
        self.unposted_layers = set(self.plan.layers)

    def spans(self, layers: range) -> list[crossdock.Span]:
        return self.placement.part.spans(layers, self.patterns)

    def layer_groups(self) -> list[range]:
        """Splits the layers into the fewest groups that each fit in one ticket or transfer."""
        ids_per_layer = max(sum(len(pattern.ids) for pattern in self.patterns), 1)
        size = max(MAX_OFFSETS // ids_per_layer, 1)
        layers = self.plan.layers
        return [layers[first : first + size] for first in range(0, len(layers), size)]


@dataclass(eq=False)
class PeerSession:
    """One hand-off's messages and transfers with one remote worker."""

    remote: RemoteWorker
    key: SessionKey
    shards: dict[str, ShardTransfer]  # By the name of the part.
    # The sender's serial, which every message carries. It is None while there is nobody to send a message to:
    # at a receiver until the offer comes, and on either side after the remote worker has aborted.
    serial: int | None = None
    finished: bool = False  # Nothing more is needed from the remote worker.
    transfers: list[crossdock.Transfer] = field(default_factory=list)

    @property
    def awaits_offer(self) -> bool:
        return not self.key.sending and self.serial is None and not self.finished

    @property
    def all_posted(self) -> bool:
        return not any(shard.unposted_layers for shard in self.shards.values())

    def expects(self, serial: int, body: Body) -> bool:
        """Whether a message is for this hand-off, and not for an earlier or later one of the same name."""
        if isinstance(body, Offer) and not self.key.sending:
            return self.awaits_offer
        return serial == self.serial
