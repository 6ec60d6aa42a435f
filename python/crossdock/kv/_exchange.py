"""What sending and receiving share: the lease, and ending only once the blocks are safe.

The office's lock is held in every method.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import crossdock
from crossdock.kv._checksum import checksum
from crossdock.kv._errors import Aborted, Expired
from crossdock.kv._mail import Member
from crossdock.kv._part import Placement
from crossdock.kv._plan import Cut, Plan
from crossdock.kv._protocol import Key, Message, describe_failure, read_failure

if TYPE_CHECKING:
    from crossdock.kv._office import Office


@dataclass(eq=False)
class Share:
    """What moves of one part between two workers."""

    placement: Placement
    plan: Plan
    tokens: range
    cuts: list[Cut] = field(default_factory=list)
    unmoved: set[int] = field(default_factory=set)  # layers whose transfer has yet to be posted

    def agree(self, tokens: range) -> None:
        self.tokens = tokens
        self.cuts = self.plan.cuts(self.placement.part.layout, self.placement.table, tokens)
        self.unmoved = set(self.plan.layers)

    def spans(self, layers: range) -> list[crossdock.Span]:
        return self.placement.part.spans(layers, self.cuts)


@dataclass(eq=False)
class Leg:
    """A hand-off's dealings with one other worker."""

    member: Member
    key: Key
    shares: dict[str, Share]
    serial: int | None = None  # unknown to a receiver until the offer comes
    finished: bool = False  # nothing more is needed from that worker
    transfers: list[crossdock.Transfer] = field(default_factory=list)
    messages: list[crossdock.Transfer] = field(default_factory=list)


class Exchange(ABC):
    def __init__(
        self,
        office: "Office",
        request: str,
        sending: bool,
        routes: Sequence[tuple[Member, dict[str, Plan]]],
        placements: dict[str, Placement],
        lease: float,
    ) -> None:
        self.office, self.endpoint, self.request = office, office.mail.endpoint, request
        self.placements = placements
        self.legs = [
            Leg(
                member,
                Key(member.worker, request, sending),
                {
                    name: Share(placements[name], plan, placements[name].tokens)
                    for name, plan in plans.items()
                    if name in placements
                },
            )
            for member, plans in routes
        ]
        self.deadline = time.monotonic() + lease
        self.error: crossdock.Error | None = None
        self.nbytes = 0
        self.routes: set[tuple[str, str]] = set()
        # The outcome is known; and then, the blocks are safe. Neither can be cancelled.
        self.decided: Future[None] = Future()
        self.ended: Future[None] = Future()
        self.decided.set_running_or_notify_cancel()
        self.ended.set_running_or_notify_cancel()
        self._over = False
        self._fences: dict[bytes, crossdock.Transfer | None] = {}

    @abstractmethod
    def begin(self) -> None: ...

    @abstractmethod
    def handle(self, leg: Leg, message: Message) -> None:
        """Raises ValueError if the message makes no sense now."""

    @abstractmethod
    def advance(self) -> None:
        """Succeeds if all is there."""

    @abstractmethod
    def awaited(self) -> str:
        """What has yet to happen, in words."""

    def on_success(self) -> None:
        return

    def attempt(self, step: Callable[..., None], *arguments: Any) -> None:
        """Takes a step unless the outcome is known. Whatever goes wrong in it fails the hand-off."""
        try:
            if not self._over:
                step(*arguments)
        except Exception as error:
            self.end(error if isinstance(error, crossdock.Error) else _as_error(error))
        except BaseException:
            self.end(Aborted("it was interrupted"))
            raise

    def on_message(self, leg: Leg, message: Message) -> None:
        if message.kind == "abort":
            leg.serial = None  # it needs no telling
            leg.finished = True
            self.end(read_failure(message, leg.member.name))
        elif message.kind == "renew":
            self.extend(message.fields.number("seconds"))
        else:
            self.handle(leg, message)
            self.advance()

    def tell(self, leg: Leg, kind: str, after: Sequence[crossdock.Transfer] = (), **fields: Any) -> None:
        if leg.serial is not None:
            leg.messages = [message for message in leg.messages if not message.done() or message.error]
            leg.messages.append(
                self.office.mail.send(leg.member.peer, leg.key, leg.serial, kind, after, **fields)
            )

    def export(self, spans: list[crossdock.Span], access: Any, after: Any) -> bytes:
        ticket = self.endpoint.export(spans, access, after=after)
        self._fences[ticket] = None
        return ticket

    def open(self, leg: Leg, ticket: bytes, share: Share, layers: range) -> crossdock.Remote:
        remote = self.endpoint.open(ticket)
        if remote.peer != leg.member.peer or remote.nbytes != len(layers) * share.plan.layer_bytes(
            share.tokens
        ):
            raise ValueError(f"{leg.member.name!r} sent a ticket that doesn't fit the plan")
        return remote

    def sum_up(self, share: Share, after: list[Any], then: Callable[[bytes], None]) -> None:
        def conclude(job: Future[bytes]) -> None:
            with self.office.lock:
                self.attempt(lambda: then(job.result()))

        def compute() -> bytes:
            return b"" if self._over else checksum(share.placement, share.plan, share.tokens, after)

        self.office.checksums.submit(compute).add_done_callback(conclude)

    def extend(self, seconds: float) -> None:
        self.deadline = max(self.deadline, time.monotonic() + seconds)

    def renew(self, seconds: float) -> None:
        self.extend(seconds)
        for leg in self.legs:
            self.tell(leg, "renew", seconds=seconds)

    def trouble(self) -> crossdock.Error | None:
        """What has failed, if anything. A message that is waiting may explain it better, or excuse it."""
        if self._over:
            return None
        for leg in self.legs:
            if leg.finished:
                continue
            for transfer in (*leg.transfers, *leg.messages):
                if error := transfer.error:
                    return error
            if error := leg.member.pulse().error:
                if isinstance(error, crossdock.AccessDenied):
                    return crossdock.PeerLost(f"the worker {leg.member.name!r} has closed or restarted")
                return error
        if time.monotonic() > self.deadline:
            return Expired(f"the lease of {self.request!r} ran out while waiting for {self.awaited()}")
        return None

    def end(self, error: crossdock.Error | None) -> None:
        if self._over:
            return
        self._over, self.error = True, error
        self.office.release(self)
        for leg in self.legs:
            if error:
                self._last_word(self.tell, leg, "abort", **describe_failure(error))
            for transfer in leg.transfers:
                transfer.cancel()
                if transfer.transport and transfer.path:
                    self.routes.add((transfer.transport, transfer.path))
        self.settle()
        self.decided.set_result(None)

    def settle(self) -> None:
        """Ends the hand-off if its outcome is known and all its tickets are fenced."""
        if not self._over or self.ended.done():
            return
        for ticket, fence in list(self._fences.items()):
            if fence is None or fence.done():
                self._fence(ticket)  # again, if it has ended: that says at once whether it is fenced
        if self._fences:
            return
        if self.error is None:
            self.nbytes = sum(
                len(share.plan.layers) * share.plan.layer_bytes(share.tokens)
                for leg in self.legs
                for share in leg.shares.values()
            )
            self._last_word(self.on_success)
        self.office.forget(self)
        self.ended.set_result(None)

    def _fence(self, ticket: bytes) -> None:
        try:
            fence = self._fences[ticket] = self.endpoint.revoke(ticket, wait=False)
            if not fence.done():
                self.office.mail.ring([fence])
            elif fence.error is None:
                del self._fences[ticket]
        except ValueError:
            # The endpoint is closed, which has revoked everything. Closing again proves the fence.
            try:
                self.endpoint.close()
                del self._fences[ticket]
            except crossdock.Timeout:
                pass

    @staticmethod
    def _last_word(say: Callable[..., None], *arguments: Any, **fields: Any) -> None:
        """If the endpoint has closed, peers learn that instead."""
        try:
            say(*arguments, **fields)
        except ValueError:
            return


def _as_error(cause: Exception) -> crossdock.Error:
    error = crossdock.Error(f"the hand-off failed: {cause}")
    error.__cause__ = cause
    return error
