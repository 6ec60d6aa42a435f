"""The records of a hand-off: for each remote worker a session, and for each part of a chunk a shard."""

import weakref
from dataclasses import dataclass, field
from typing import NamedTuple

import crossdock
from crossdock._runtime import heartbeat
from crossdock.kv._manifest import Manifest
from crossdock.kv._part import Placement
from crossdock.kv._plan import Plan
from crossdock.kv._protocol import SessionKey

# The most offsets in one ticket or transfer, unless a single layer has more. Both sides must agree on it.
MAX_OFFSETS = 1 << 20


class RemoteWorker:
    """A worker whose manifest has been given to `Worker.connect`, or has come in a claim."""

    def __init__(self, endpoint: crossdock.Endpoint, manifest: Manifest) -> None:
        self.id = manifest.worker_id
        self.layouts = manifest.layouts
        self.heartbeat_word = endpoint.open(manifest.ticket)
        if not heartbeat.is_word(self.heartbeat_word):
            raise ValueError("the manifest is malformed: its ticket is not a worker's")
        self.peer = self.heartbeat_word.peer
        self.name = self.peer.name
        # The heartbeats set these two.
        self.error: crossdock.Error | None = None  # The last heartbeat's.
        self.closed = False


class RemoteWorkers:
    """One `RemoteWorker` for each manifest in use, so that all of its users share their heartbeats."""

    def __init__(self, endpoint: crossdock.Endpoint) -> None:
        self._endpoint = endpoint
        self._known: weakref.WeakValueDictionary[bytes, RemoteWorker] = weakref.WeakValueDictionary()

    def get(self, manifest: bytes | bytearray | memoryview) -> RemoteWorker:
        """Any thread may call this."""
        if not isinstance(manifest, bytes | bytearray | memoryview):
            raise TypeError(f"a manifest must be bytes, not {type(manifest).__name__}")
        data = bytes(manifest)
        if (remote := self._known.get(data)) is None:
            remote = self._known[data] = RemoteWorker(self._endpoint, Manifest.decode(data))
        return remote


class PeerPlan(NamedTuple):
    """What moves in one direction between this worker and a remote one, for any request."""

    remote: RemoteWorker
    plans: dict[str, Plan]  # By the name of the part.


class ShardTransfer:
    """The layers, heads and tokens of one part that move between two workers, for one chunk."""

    def __init__(self, placement: Placement, plan: Plan, tokens: range) -> None:
        self.placement = placement
        self.plan = plan
        self.tokens = tokens
        # The layers for which this side has yet to post a write, a read or a grant.
        self.unposted_layers = set(plan.layers)
        self._count = plan.count(tokens)
        self._patterns = plan.patterns(placement.part.layout, placement.table, tokens)
        most_ids = 1
        for group in plan.groups:
            most_ids = max(most_ids, sum(len(pattern.ids) for pattern in self._patterns[group.layers[0]]))
        size = max(MAX_OFFSETS // most_ids, 1)
        # The layers, in groups that each fit in one ticket or transfer.
        self.layer_groups = [plan.layers[first : first + size] for first in range(0, len(plan.layers), size)]

    def nbytes(self, layers: range) -> int:
        return self._count * self.plan.token_bytes(layers)

    def spans(self, layers: range) -> list[crossdock.Span]:
        return self.placement.part.spans(layers, self._patterns)


def all_posted(shards: dict[str, ShardTransfer]) -> bool:
    return not any(shard.unposted_layers for shard in shards.values())


@dataclass(eq=False)
class PeerSession:
    """One hand-off's messages and transfers with one remote worker."""

    remote: RemoteWorker
    key: SessionKey
    plans: dict[str, Plan]  # By the name of the part, also for parts that the hand-off doesn't name.
    # The sender's serial of each chunk about which the remote worker still expects messages. A sender's
    # hand-off is one chunk, and a receiver's may have many.
    serials: set[int] = field(default_factory=set)
    finished: bool = False  # Nothing more is needed from the remote worker.
    transfers: list[crossdock.Transfer] = field(default_factory=list)
