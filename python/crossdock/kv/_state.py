"""The state machine of one hand-off: what its sender and its receiver have in common.

A hand-off goes through three stages:

running   Messages and transfers are under way.
decided   The outcome is known, but a transfer, a ticket or a checksum may still touch the blocks.
ended     The blocks are safe to reuse.

A caller's thread constructs the state. From then on only the event loop's thread changes it.
"""

import contextlib
import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Literal, ParamSpec, Protocol

import crossdock
from crossdock._runtime.latch import Latch
from crossdock.kv._checksum import checksum
from crossdock.kv._errors import Expired, copy_of
from crossdock.kv._finished import Report
from crossdock.kv._messenger import Messenger
from crossdock.kv._part import After, Placement
from crossdock.kv._protocol import Abort, Body, Offer, Renew, SessionKey
from crossdock.kv._session import PeerPlan, PeerSession, ShardTransfer

_P = ParamSpec("_P")

_serials = itertools.count(1)


class Loop(Protocol):
    """All that a hand-off needs from the event loop. Every call is made on the loop's thread."""

    messenger: Messenger

    def schedule(self, state: "HandOffState") -> None:
        """Calls `advance` and `end_if_safe` soon, and once, however often this is called before then."""

    def fail_soon(self, state: "HandOffState", session: PeerSession, error: crossdock.Error) -> None:
        """Fails the hand-off, unless a message that has already come finishes the session or fails it."""

    def on_session(self, state: "HandOffState", session: PeerSession) -> None:
        """Watches the worker of a session that the hand-off has gained while running."""

    def skip_rest(self, key: SessionKey, latest: Offer) -> None:
        """A receiver needs none of the chunks that follow `latest`."""

    def run_in_background(self, work: Callable[[], bytes], then: Callable[[Future[bytes]], None]) -> None:
        """Runs `work` on another thread, and afterwards `then` on the loop's."""

    def on_decided(self, state: "HandOffState") -> None:
        """The hand-off needs no more messages, heartbeats or lease, and its name is free."""

    def on_ended(self, state: "HandOffState") -> None:
        """The hand-off needs nothing more from the loop."""


@dataclass(frozen=True)
class HandOffSpec:
    """The checked arguments that senders and receivers have in common."""

    request: str
    peers: Sequence[PeerPlan]
    placements: dict[str, Placement]  # By the name of the part.
    lease: float
    counterpart: int | None  # The serial of the `Counterpart` that has begun the hand-off, if one has.


class HandOffState(ABC):
    def __init__(self, loop: Loop, spec: HandOffSpec, sending: bool) -> None:
        self.serial = next(_serials)
        self.request = spec.request
        self.counterpart = spec.counterpart
        self.placements = spec.placements
        self.sessions = [
            PeerSession(remote, SessionKey(remote.id, spec.request, sending), plans)
            for remote, plans in spec.peers
        ]
        self.nbytes = 0  # Of all that the two sides have agreed on.
        self.report: Report | None = None  # The hand-off's place in the queue of `Worker.finished`.
        self.seconds = 0.0
        self.deadline = time.monotonic() + spec.lease
        self.error: crossdock.Error | None = None
        self.routes: tuple[tuple[str, str], ...] = ()  # The transport and path of each transfer.
        # Callers wait on these two.
        self.decided = Latch()
        self.ended = Latch()

        self._loop = loop
        self._messenger = loop.messenger
        self._endpoint = loop.messenger.endpoint
        self._running = True
        self._renewed = False
        self._agreed_at: float | None = None  # When the first offer was accepted.
        # A decided hand-off ends when these three are zero or empty.
        self._running_checksums = 0
        self._cancelled_transfers: list[crossdock.Transfer] = []
        self._tickets: dict[bytes, crossdock.Transfer | None] = {}  # Each with its revocation, once begun.

    @abstractmethod
    def start(self) -> None:
        """Takes the first step. The loop has begun to watch the lease and the remote workers."""

    @abstractmethod
    def advance(self) -> None:
        """Takes any step that has become possible, and decides the hand-off if it has succeeded."""

    @abstractmethod
    def _handle(self, session: PeerSession, serial: int, body: Body) -> bool:
        """Handles a message that only one side can get. Returns False if the message is out of turn."""

    @abstractmethod
    def _describe_wait(self) -> str:
        """What the hand-off is waiting for, to complete the sentence "... while waiting for"."""

    @abstractmethod
    def _on_success(self) -> None:
        """Called when the blocks of a successful hand-off are safe, just before callers learn that."""

    @property
    def running(self) -> bool:
        return self._running

    def run_step(self, step: Callable[_P, None], *args: _P.args, **kwargs: _P.kwargs) -> None:
        """Calls `step` unless the hand-off is decided. An exception from `step` fails only this hand-off."""
        try:
            if self._running:
                step(*args, **kwargs)
        except Exception as error:
            self.fail(error)

    def on_message(self, session: PeerSession, serial: int, body: Body) -> None:
        if isinstance(body, Abort):
            session.serials.discard(serial)
            self.decide(body.error(session.remote.name))
        elif isinstance(body, Renew):
            self.extend_lease(body.seconds)
        elif self._handle(session, serial, body):
            self.advance()
        else:
            raise ValueError(f"{session.remote.name!r} sent {type(body).__name__.lower()!r} out of turn")

    def renew(self, seconds: float) -> None:
        self.extend_lease(seconds)
        self._renewed = True
        for session in self.sessions:
            for serial in session.serials:
                self._send(session, serial, Renew(seconds))

    def extend_lease(self, seconds: float) -> None:
        self.deadline = max(self.deadline, time.monotonic() + seconds)

    def check_lease(self) -> None:
        if time.monotonic() >= self.deadline:
            raise Expired(f"the lease of {self.request!r} ran out while waiting for {self._describe_wait()}")

    def time_out(self, seconds: float) -> None:
        """Fails the hand-off because a caller's `wait` has run out."""
        raise crossdock.Timeout(
            f"the hand-off of {self.request!r} had not ended after {seconds:g} s, "
            f"and was waiting for {self._describe_wait()}"
        )

    def fail(self, error: Exception) -> None:
        self.decide(
            error if isinstance(error, crossdock.Error) else crossdock.Error(f"the hand-off failed: {error}")
        )

    def decide(self, error: crossdock.Error | None) -> None:
        """Fixes the outcome, unless it is fixed already, and starts to make the blocks safe. Never waits."""
        if not self._running:
            return
        routes = set()
        self._running, self.error = False, error and copy_of(error)
        for session in self.sessions:
            if error:
                for serial in session.serials:
                    self._messenger.tell(session.remote.peer, session.key, serial, Abort.of(error))
            for transfer in session.transfers:
                transfer.cancel(wait=False)
                if not transfer.done():
                    self._cancelled_transfers.append(transfer)
                if transfer.transport and transfer.path:
                    routes.add((transfer.transport, transfer.path))
            session.transfers.clear()
        self.routes = tuple(routes)
        self._loop.on_decided(self)
        if self._cancelled_transfers:
            self._messenger.pending.poll_soon()
        # Most hand-offs end here. Setting `decided` afterwards saves their callers from waking twice.
        self.end_if_safe()
        self.decided.set()

    def end_if_safe(self) -> None:
        """Ends a decided hand-off if nothing can touch its blocks any more."""
        if self._running or self.ended.is_set:
            return
        if self._tickets:
            self._revoke_tickets()
        while self._cancelled_transfers and self._cancelled_transfers[-1].done():
            self._cancelled_transfers.pop()
        if self._tickets or self._cancelled_transfers or self._running_checksums:
            return
        if self.error is None:
            self._on_success()  # This comes first, because a woken caller may close the endpoint at once.
        self._loop.on_ended(self)
        if self._agreed_at is not None:
            self.seconds = time.monotonic() - self._agreed_at
        report, self.report = self.report, None
        if report:
            report.put(self.ended)
        self.ended.set()
        self.decided.set()

    def _send(
        self, session: PeerSession, serial: int, body: Body, after: Sequence[crossdock.Transfer] = ()
    ) -> None:
        on_end = partial(self._on_transfer_end, session)
        self._messenger.send(session.remote.peer, session.key, serial, body, after, on_end)

    def _agree(self, session: PeerSession, name: str, tokens: range) -> ShardTransfer:
        """Works out where the tokens of a part lie, once both sides agree on them."""
        if self._agreed_at is None:
            self._agreed_at = time.monotonic()
        shard = ShardTransfer(self.placements[name], session.plans[name], tokens)
        self.nbytes += shard.nbytes(shard.plan.layers)
        return shard

    def _repeat_renewal(self, session: PeerSession, serial: int) -> None:
        """Passes on a renewal that came before the remote worker could be told."""
        if self._renewed:
            self._send(session, serial, Renew(max(self.deadline - time.monotonic(), 0.0)))

    def _track(self, session: PeerSession, transfer: crossdock.Transfer) -> None:
        session.transfers.append(transfer)
        self._messenger.pending.add(transfer, partial(self._on_transfer_end, session))

    def _export(self, spans: list[crossdock.Span], access: Literal["r", "w"], after: After) -> bytes:
        """Exports blocks. The hand-off doesn't end until the ticket has been revoked and fenced."""
        ticket = self._endpoint.export(spans, access, after=after)
        self._tickets[ticket] = None
        return ticket

    def _open(self, session: PeerSession, ticket: bytes, nbytes: int) -> crossdock.Remote:
        remote = self._endpoint.open(ticket)
        if remote.peer != session.remote.peer or remote.nbytes != nbytes:
            raise ValueError(f"{session.remote.name!r} sent a ticket that doesn't fit the plan")
        return remote

    def _start_checksum(
        self, shard: ShardTransfer, after: list[After], then: Callable[[bytes], None]
    ) -> None:
        def on_result(result: Future[bytes]) -> None:
            self._running_checksums -= 1
            self.run_step(lambda: then(result.result()))
            self.end_if_safe()

        work = partial(checksum, shard.placement, shard.plan, shard.tokens, after, self.decided)
        self._loop.run_in_background(work, on_result)
        self._running_checksums += 1

    def _on_transfer_end(self, session: PeerSession, transfer: crossdock.Transfer) -> None:
        if self._running and (error := transfer.error):
            self._loop.fail_soon(self, session, error)
        else:
            # `Messenger.wake_after` is quicker, but a full notification queue drops its wake-up.
            self._loop.schedule(self)

    def _revoke_tickets(self) -> None:
        """Starts or continues the revocation of each ticket, and forgets those that are fenced."""
        unfenced = []
        try:
            for ticket, earlier in list(self._tickets.items()):
                if earlier is None or earlier.done():
                    # An earlier revocation may have timed out. A new one succeeds at once if the ticket is
                    # fenced, and otherwise goes on waiting.
                    revocation = self._tickets[ticket] = self._endpoint.revoke(ticket, wait=False)
                    if revocation.done() and revocation.error is None:
                        del self._tickets[ticket]
                    else:
                        unfenced.append(revocation)
                        self._messenger.pending.add(revocation, lambda _: self._loop.schedule(self))
        except ValueError:
            # The endpoint is closing, which revokes every ticket. Closing the regions waits for the fence.
            # Closing the endpoint would wait too, but could consume an error that the application should get.
            with contextlib.suppress(crossdock.Error):
                for placement in self.placements.values():
                    placement.part.registrations.close()
                self._tickets.clear()
        if unfenced:
            self._messenger.wake_after(self.serial, unfenced)
