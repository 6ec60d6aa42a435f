"""Matching `offer` with `claim`, which the two sides may call in either order.

This table is on the sender's side. It gives each chunk of an open offer its receivers. Everything after that
is an ordinary hand-off. A name is used once: when its request is over, the table remembers why.
"""

import itertools
import math
import time
from collections import OrderedDict
from dataclasses import dataclass, field

import crossdock
from crossdock.kv._errors import Aborted, Gone, copy_of
from crossdock.kv._leases import Leases
from crossdock.kv._messenger import Messenger
from crossdock.kv._protocol import Claim, Hold, Offer, Refuse, SessionKey, ToOffers, Unclaim, reason_of
from crossdock.kv._ranks import Claimant, Layouts
from crossdock.kv._sender import SenderState
from crossdock.kv._session import RemoteWorkers

# Of the requests that are over, and of those that have a claim or have had a chunk but have no chunk running.
MAX_REQUESTS = 1 << 16
_MAX_KNOWN_CLAIMANTS = 256
# Nearly all requests end in this way, so their entries share one error. It is only ever raised as a copy.
_HANDED_OFF = Gone("the request has been handed off already")

_serials = itertools.count()


@dataclass(eq=False)
class _Request:
    name: str
    serial: int = field(default_factory=_serials.__next__)
    deadline: float = math.inf  # For the first chunk, as the claims have set it.
    claims: dict[bytes, tuple[int, Claimant]] = field(default_factory=dict)  # With their serials, by worker.
    claimed_parts: set[str] = field(default_factory=set)  # Those that have all of their receivers.
    chunks: list[SenderState] = field(default_factory=list)  # Those that are running.
    latest: Offer | None = None


class OpenOffers:
    def __init__(self, messenger: Messenger, remotes: RemoteWorkers, layouts: Layouts) -> None:
        self._messenger = messenger
        self._remotes = remotes
        self._layouts = layouts
        self._requests: dict[str, _Request] = {}
        self._deadlines: Leases[_Request] = Leases()
        # In these three, the oldest is first.
        self._idle: OrderedDict[str, _Request] = OrderedDict()
        self._over: OrderedDict[str, crossdock.Error] = OrderedDict()
        self._known: OrderedDict[bytes, Claimant] = OrderedDict()  # By manifest, to save planning again.

    @property
    def due(self) -> float:
        """When to call `expire` next, in monotonic time."""
        return self._deadlines.due

    def check(self, chunk: SenderState) -> crossdock.Error | None:
        """The error with which a new chunk must fail, if any."""
        request = self._requests.get(chunk.request)
        if request and request.latest and not chunk.offer.follows(request.latest):
            return crossdock.Error(f"{chunk.request!r} is offered already, and this is no later chunk of it")
        return self._over.get(chunk.request)

    def add(self, chunk: SenderState) -> None:
        request = self._requests.setdefault(chunk.request, _Request(chunk.request))
        self._idle.pop(request.name, None)
        self._deadlines.remove(request)
        request.latest = chunk.offer
        request.chunks.append(chunk)
        chunk.unclaimed -= request.claimed_parts
        for _, claimant in list(request.claims.values()):
            chunk.run_step(chunk.add_receiver, claimant.peer)

    def on_decided(self, chunk: SenderState) -> None:
        request = self._requests.get(chunk.request)
        if not request or chunk not in request.chunks:
            return
        request.chunks.remove(chunk)
        if chunk.error:
            self.fail(request.name, chunk.error)
        elif not request.chunks and request.latest and request.latest.last:
            self._forget(request.name, _HANDED_OFF)
        else:
            self._note_if_idle(request)

    def on_message(self, peer: crossdock.Peer, key: SessionKey, serial: int, body: ToOffers) -> None:
        request = self._requests.get(key.request)
        if isinstance(body, Claim):
            try:
                self._on_claim(peer, key, serial, body)
            except (ValueError, crossdock.Error) as error:
                self.refuse(peer, key, serial, error)
        elif isinstance(body, Unclaim):
            # A claim that was refused has no say in the request.
            if request and (claim := request.claims.get(key.worker_id)) and claim[0] == serial:
                self.fail(key.request, body.cause.error(peer.name))
        elif isinstance(body, Hold):
            for chunk in request.chunks if request else []:
                chunk.extend_lease(body.seconds)
        elif not (request and request.claims and not any(chunk.unclaimed for chunk in request.chunks)):
            self.fail(key.request, Aborted(f"at {peer.name!r}: the request {key.request!r} was declined"))

    def refuse(self, peer: crossdock.Peer, key: SessionKey, serial: int, error: Exception) -> None:
        self._messenger.tell(peer, key, serial, Refuse(reason_of(error)))

    def fail(self, name: str, error: crossdock.Error) -> None:
        """Fails the request's chunks and claims, also those that have yet to come."""
        if name in self._over or not (request := self._forget(name, copy_of(error))):
            return
        for chunk in request.chunks:
            chunk.decide(error)
        for worker_id, (serial, claimant) in request.claims.items():
            if not claimant.peer.remote.closed:
                self.refuse(claimant.peer.remote.peer, SessionKey(worker_id, name, True), serial, error)

    def fail_all(self, error: crossdock.Error) -> None:
        for name in list(self._requests):
            self.fail(name, error)
        self._known.clear()

    def expire(self, now: float) -> None:
        for request in self._deadlines.take_due(now):
            self.fail(
                request.name, Aborted(f"{request.name!r} was not offered in the time that a claim gave")
            )

    def _on_claim(self, peer: crossdock.Peer, key: SessionKey, serial: int, claim: Claim) -> None:
        if error := self._over.get(key.request):
            raise copy_of(error)
        claimant = self._claimant(claim.manifest)
        if claimant.peer.remote.peer != peer or claimant.peer.remote.id != key.worker_id:
            raise ValueError("the claim bears another worker's manifest")
        request = self._requests.setdefault(key.request, _Request(key.request))
        if any(claimant.competes_with(other) for _, other in request.claims.values()):
            raise Gone(f"{key.request!r} has been claimed already")
        request.claims[key.worker_id] = serial, claimant
        for name in claimant.shares:
            if sum(other.shares.get(name, 0) for _, other in request.claims.values()) == 1:
                request.claimed_parts.add(name)
        if request.latest is None and claim.within is not None:
            request.deadline = min(request.deadline, time.monotonic() + claim.within)
            self._deadlines.add(request)
        self._note_if_idle(request)
        for chunk in list(request.chunks):
            chunk.unclaimed -= request.claimed_parts
            chunk.run_step(chunk.add_receiver, claimant.peer)

    def _claimant(self, manifest: bytes) -> Claimant:
        known = self._known.pop(manifest, None) or Claimant.of(self._layouts, self._remotes.get(manifest))
        self._known[manifest] = known
        if len(self._known) > _MAX_KNOWN_CLAIMANTS:
            self._known.popitem(last=False)
        return known

    def _note_if_idle(self, request: _Request) -> None:
        """No lease ends a request that has no chunk running, so the number of those is limited."""
        if not request.chunks:
            self._idle[request.name] = request
            if len(self._idle) > MAX_REQUESTS:
                error = crossdock.LimitExceeded(f"{MAX_REQUESTS:,} later requests wait for an offer")
                self.fail(next(iter(self._idle)), error)

    def _forget(self, name: str, error: crossdock.Error) -> _Request | None:
        self._over[name] = error
        if len(self._over) > MAX_REQUESTS:
            self._over.popitem(last=False)
        self._idle.pop(name, None)
        if request := self._requests.pop(name, None):
            self._deadlines.remove(request)
        return request
