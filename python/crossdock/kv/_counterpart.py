"""`Counterpart`: the ranks of another instance, as one worker sees them."""

import itertools
import weakref
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, Literal

import crossdock
from crossdock._runtime.arguments import as_seconds, check_name
from crossdock.kv._errors import Mismatch, copy_of
from crossdock.kv._handoff import HandOff, Outgoing
from crossdock.kv._heartbeats import Interest
from crossdock.kv._protocol import Claim, SessionKey
from crossdock.kv._ranks import parts_to_claim, plan_peer, require_all_ranks
from crossdock.kv._requests import AnyBlocks, Requests
from crossdock.kv._session import PeerPlan, RemoteWorker
from crossdock.kv._state import HandOffSpec

_serials = itertools.count()


class Counterpart:
    """The ranks of another instance, from `Worker.connect`.

    For each request, every rank of one instance calls `send` or `offer`, and every rank of the other calls
    `receive` or `claim`.
    """

    def __init__(self, requests: Requests, remotes: list[RemoteWorker], watch: bool) -> None:
        self._requests = requests
        self._loop = loop = requests.loop
        self._serial = next(_serials)
        ours = loop.manifest.layouts
        self._common_parts = [name for name in ours if any(name in remote.layouts for remote in remotes)]
        if not self._common_parts:
            theirs = sorted({name for remote in remotes for name in remote.layouts})
            raise Mismatch(f"the parts here are {list(ours)}, and the manifests have {theirs}")
        for name in self._common_parts:
            require_all_ranks(name, ours[name], remotes)
        outward = [plan_peer(ours, remote, sending=True) for remote in remotes]
        inward = [plan_peer(ours, remote, sending=False) for remote in remotes]
        self._receivers = [peer for peer in outward if peer.plans]
        self._senders = [peer for peer in inward if peer.plans]
        # Those whose open offers wait for this worker, each with the parts for which they do.
        self._offerers = [(peer, parts) for peer in inward if (parts := parts_to_claim(ours, peer.remote))]
        self._remotes = remotes
        self._interest: Interest | None = Interest()  # It is None once the counterpart is closed.
        if watch:
            loop.watch(remotes, weakref.ref(self._interest))

    @property
    def error(self) -> crossdock.Error | None:
        """The error of the last heartbeat to some rank, or None if none has failed. Never waits."""
        errors = [error for remote in self._remotes if (error := remote.error)]
        # A rank that is gone for good matters more than one that is frozen.
        return (
            copy_of(min(errors, key=lambda error: isinstance(error, crossdock.Timeout))) if errors else None
        )

    def send(
        self,
        request: str,
        blocks: AnyBlocks,
        *,
        mode: Literal["push", "pull"] = "push",
        stream: bool = False,
        last: bool | None = None,
        lease: float = 60.0,
        checksum: bool | Collection[str] = False,
        after: Any = None,
    ) -> Outgoing:
        """Offers a request's blocks, or one chunk of them, to these ranks. Returns at once.

        With `stream`, each layer waits for `ready`. `last` says whether this is the request's last chunk. By
        default it is, if it reaches the last token that the receiver asks for.
        """
        spec = self._spec(request, blocks, lease, self._receivers)
        return self._requests.send(spec, mode, stream, last, checksum, after)

    def receive(self, request: str, blocks: AnyBlocks, *, lease: float = 60.0, after: Any = None) -> HandOff:
        """Asks for a request's blocks to be filled by the senders' `send`, and returns at once."""
        return self._requests.receive(self._spec(request, blocks, lease, self._senders), after)

    def claim(
        self,
        request: str,
        blocks: AnyBlocks,
        *,
        lease: float = 60.0,
        within: float | None = None,
        after: Any = None,
    ) -> HandOff:
        """Asks for a request's blocks to be filled from the senders' `offer`, and returns at once.

        The hand-off fails with `Gone` if the offer is over, or is not made `within` so many seconds.
        """
        spec = self._spec(request, blocks, lease, ())
        peers = [peer for peer, parts in self._offerers if not parts.isdisjoint(spec.placements)]
        self._require_open()  # Another thread's `close` may have emptied the list.
        claim = Claim(self._loop.encoded_manifest, None if within is None else as_seconds(within, "within"))
        return self._requests.receive(replace(spec, peers=peers), after, claim)

    def renew(self, request: str, seconds: float) -> bool:
        """Renews the senders' leases on a request that is not yet being received.

        Returns whether every sender has called `send`, and is still waiting.
        """
        router, seconds = self._loop.router, as_seconds(seconds, "seconds")
        keys = [SessionKey(peer.remote.id, request, sending=False) for peer in self._senders]
        senders = self._senders_of(request)
        offered = all(map(router.unmatched.is_offered, keys))
        self._loop.submit_if_open(router.hold, request, senders, seconds)
        return offered

    def decline(self, request: str) -> None:
        """Aborts the senders' hand-offs of a request that will not be received, which frees their blocks."""
        self._loop.submit_if_open(self._loop.router.decline, request, self._senders_of(request))

    def close(self) -> None:
        """Aborts the hand-offs that this counterpart has begun, and forgets its ranks. Returns at once."""
        self._interest = None
        self._receivers, self._senders, self._offerers, self._remotes = [], [], [], []
        self._loop.submit(self._loop.abort_counterpart, self._serial)

    def _senders_of(self, request: str) -> list[RemoteWorker]:
        check_name("request", request)
        senders = [peer.remote for peer, _ in self._offerers]
        self._require_open()
        return senders

    def _spec(self, request: str, blocks: AnyBlocks, lease: float, peers: Sequence[PeerPlan]) -> HandOffSpec:
        self._require_open()
        return self._requests.spec(request, blocks, lease, self._common_parts, peers, self._serial)

    def _require_open(self) -> None:
        if self._interest is None:
            raise ValueError("the counterpart is closed")
