"""The ranks of a group: finding them through torch's store, notifying them, and learning that one is lost."""

import contextlib
import time
from array import array
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
from torch._C._distributed_c10d import Store

import crossdock
from crossdock._native import Mailbox, RemoteSpan
from crossdock._runtime.heartbeat import Heartbeat
from crossdock._runtime.wakeup import Waker
from crossdock.distributed._errors import ERROR_TYPES, GroupError, Mismatch, RankLost, RankTimeout
from crossdock.distributed._messages import MAX_REASON_CHARACTERS, PREFIX, Credit, GroupMessage, Leave, pack
from crossdock.distributed._routing import neighbours

# A rank's `Leave` explains its loss better than a failed transfer does, and may arrive just after the
# failure. So a failed transfer is reported only after this long.
_GRACE_SECONDS = 0.2
_MAX_RANKS_NAMED = 16
_MIN_TRANSFERS_TO_SWEEP = 64


class _Loss(NamedTuple):
    """Why a rank takes no further part."""

    error_type: type[GroupError]
    text: str
    report_at: float = 0.0  # The end of the grace period, if the rank has sent no `Leave`.
    orderly: bool = False


class _Contact(NamedTuple):
    """A rank whose ticket has been opened."""

    remote: crossdock.Remote
    peer: crossdock.Peer
    liveness_word: RemoteSpan
    heartbeat: Heartbeat


def _store_key(rank: int) -> str:
    return f"crossdock/{rank}"


class _KeptTransfers:
    """Keeps the handle of each transfer until the transfer has ended.

    Closing the endpoint cancels a transfer whose handle is kept. Closing would wait for a transfer whose
    handle was dropped, and raise its error.
    """

    def __init__(self) -> None:
        self._transfers: set[crossdock.Transfer] = set()
        self._sweep_at = _MIN_TRANSFERS_TO_SWEEP

    def add(self, transfer: crossdock.Transfer) -> crossdock.Transfer:
        self._transfers.add(transfer)
        if len(self._transfers) >= self._sweep_at:
            self._transfers.difference_update([each for each in list(self._transfers) if each.done()])
            self._sweep_at = 2 * len(self._transfers) + _MIN_TRANSFERS_TO_SWEEP
        return transfer


class Membership:
    """Owns the group's endpoint, and knows which ranks are still in the group.

    Each rank exports one liveness word for as long as it takes part. An atomic on that word succeeds only
    while the rank runs and has not left. Heartbeats use the word.
    The word is in ordinary memory, which no peer can map. The same ticket covers the rank's mailbox.

    A rank connects to its neighbours when it joins, and to any other rank only once a call needs that.
    """

    def __init__(self, store: Store, rank: int, global_ranks: Sequence[int], timeout: timedelta) -> None:
        self.rank, self.size = rank, len(global_ranks)
        self._global_ranks = global_ranks
        self._losses: dict[int, _Loss] = {}
        # Each neighbour's ring in this rank's mailbox.
        self.rings = {neighbour: ring for ring, neighbour in enumerate(neighbours(rank, self.size))}
        self._ungreeted = set(range(self.size)) - {rank, *self.rings}
        self._greetings: dict[int, list[crossdock.Transfer]] = {}
        self._contacts: dict[int, _Contact] = {}
        self._has_left = False
        self._slot_tickets: list[bytes] = []
        # How many data messages each rank has been sent, and has had taken in order. Native code counts too.
        self.sent, self.received = (array("Q", [0] * self.size) for _ in range(2))
        self.track = _KeptTransfers().add
        self.endpoint = crossdock.Endpoint(
            self.describe([rank]), timeout=min(timeout, timedelta(days=365)).total_seconds()
        )
        try:
            self.mailbox_region = self.endpoint.allocate(Mailbox.nbytes_for(len(self.rings)))
            self.mailbox = Mailbox(self.mailbox_region, len(self.rings), PREFIX, self.sent, self.received)
            self._ticket = self.endpoint.export(
                {"liveness": np.zeros(1, np.uint64), "mailbox": self.mailbox_region}, after=False
            )
            self._tickets = self._exchange_tickets(store, timeout)
            for neighbour, ring in self.rings.items():
                theirs = self.open(neighbour).remote["mailbox"]
                self.mailbox.connect(ring, theirs, neighbours(neighbour, self.size).index(rank))
            self.wake = Waker(self.endpoint, self.open(rank).peer, PREFIX, self.track).wake
        except BaseException:
            self.endpoint.close()
            raise

    def _exchange_tickets(self, store: Store, timeout: timedelta) -> list[bytes]:
        keys = [_store_key(rank) for rank in range(self.size)]
        store.set(keys[self.rank], self._ticket)  # type: ignore[arg-type]
        try:
            store.wait(keys, timeout)
        except RuntimeError as error:
            if absent := [rank for rank, key in enumerate(keys) if not store.check([key])]:
                self.remove_from_store(store)
                raise RankTimeout(
                    f"{self.describe(absent)} did not join the group within {timeout.total_seconds():g} s"
                ) from error
            raise
        return store.multi_get(keys)

    def open(self, rank: int) -> _Contact:
        """Opens a rank's ticket, once. That checks its wire version, which covers the group's messages."""
        if contact := self._contacts.get(rank):
            return contact
        try:
            remote = self.endpoint.open(self._tickets[rank])
        except ValueError as error:
            raise Mismatch(
                f"{self.describe([rank])} does not run the same release of crossdock as "
                f"{self.describe([self.rank])}: {error}"
            ) from None
        word: Any = remote["liveness"]
        self._contacts[rank] = contact = _Contact(remote, remote.peer, word, Heartbeat(self.endpoint, word))
        return contact

    def read_signal(self, rank: int) -> RemoteSpan:
        """Returns the word that ends a read of a rank's tensor. Signalling it fails if the rank has left.

        One ticket covers both words, and a word that is mapped needs no round trip.
        """
        return (
            self.mailbox.read_signal(self.rings[rank])
            if self.is_local(rank)
            else self.open(rank).liveness_word
        )

    def is_local(self, rank: int) -> bool:
        """Whether a rank is a neighbour that is known to share memory with this one."""
        return rank in self.rings and self.mailbox.is_mapped(self.rings[rank])

    def remove_from_store(self, store: Store) -> None:
        """Deletes this rank's ticket. A later group may get the same name, and must not find the ticket."""
        with contextlib.suppress(RuntimeError):  # Not every store can delete a key.
            store.delete_key(_store_key(self.rank))

    def describe(self, ranks: Iterable[int]) -> str:
        """Names ranks by their numbers in the default group, as in "ranks 1, 2"."""
        numbers = sorted(self._global_ranks[rank] for rank in ranks)
        more = f" and {len(numbers) - _MAX_RANKS_NAMED} more" if len(numbers) > _MAX_RANKS_NAMED else ""
        return f"rank{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:_MAX_RANKS_NAMED]))}{more}"

    def notify(
        self, rank: int, payload: bytes, after: Sequence[crossdock.Transfer] = ()
    ) -> crossdock.Transfer:
        return self.track(self.endpoint.notify(self.open(rank).peer, payload, after=after))

    def send(self, rank: int, message: GroupMessage) -> crossdock.Transfer:
        return self.notify(rank, pack(message))

    def export_until_leaving(self, region: crossdock.Region) -> bytes:
        """Returns a ticket for writing to the region, which `leave` revokes."""
        self._slot_tickets.append(self.endpoint.export(region, "w", after=False))
        return self._slot_tickets[-1]

    def revoke(self, ticket: bytes) -> crossdock.Transfer:
        return self.track(self.endpoint.revoke(ticket, wait=False))

    def heartbeat(self, rank: int, now: float) -> None:
        """Checks that a late rank is still there. A frozen rank is not lost: it is only late."""
        if rank not in self._losses:
            error = self.open(rank).heartbeat.poll(now)
            if error and not isinstance(error, crossdock.Timeout):
                self.mark_failed(rank, error)

    def mark_failed(self, rank: int, error: crossdock.Error) -> None:
        """Records that a transfer to a rank has failed, unless the rank's loss is already known."""
        error_type: type[GroupError]
        if isinstance(error, crossdock.PeerLost | crossdock.AccessDenied):
            error_type, what = RankLost, "has died or gone"
        else:
            error_type = RankTimeout if isinstance(error, crossdock.Timeout) else GroupError
            what = "can't be reached"
        text = f"{self.describe([rank])} {what} ({error})"
        self._losses.setdefault(rank, _Loss(error_type, text, time.monotonic() + _GRACE_SECONDS))

    def mark_left(self, message: Leave) -> None:
        who = self.describe([message.sender])
        self._losses[message.sender] = (
            _Loss(RankLost, f"{who} has left the group", orderly=True)
            if message.error is None
            else _Loss(ERROR_TYPES[message.error], f"{who} gave up: {message.reason}")
        )

    def has_losses(self) -> bool:
        return bool(self._losses)

    def is_lost(self, rank: int) -> bool:
        return rank in self._losses

    def check_alive(self, ranks: Iterable[int], call: str, received_until: float) -> None:
        """Raises if one of the ranks is lost. All messages from before `received_until` have been handled."""
        if self._losses:
            lost = [self._losses[rank] for rank in ranks if rank in self._losses]
            # Report first a rank that sent no `Leave`. It most likely made the others give up.
            for loss in sorted(lost, key=lambda loss: (not loss.report_at, loss.orderly)):
                if received_until < loss.report_at:
                    return
                raise loss.error_type(f"{call} failed: {loss.text}")

    def possible_senders(self) -> set[int]:
        """The ranks that a receive from any rank depends on.

        A rank that left without an error does not count, unless every other rank has left so. Nor does a rank
        count before it is sure to say that it leaves, because its leaving would look like its death.
        """
        for rank in self._ungreeted - self._losses.keys():
            self._greet(rank)
        unsure = self._ungreeted - self._losses.keys()
        left = {rank for rank, loss in self._losses.items() if loss.orderly}
        staying = set(range(self.size)) - {self.rank} - left - unsure
        return staying if staying or unsure else left

    def _greet(self, rank: int) -> None:
        """Takes the next step in making a rank that is no neighbour send this one its `Leave`.

        The greeting is a message, and then an atomic which shows that the rank had not left when that came.
        """
        steps = self._greetings.setdefault(rank, [])
        if not steps:
            steps.append(self.send(rank, Credit(self.rank, 0)))
        elif not steps[-1].done():
            return
        elif isinstance(steps[-1].error, crossdock.PeerLost | crossdock.AccessDenied):
            self._losses[rank] = _Loss(RankLost, f"{self.describe([rank])} has gone", orderly=True)
        elif steps[-1].error:
            steps.clear()
        elif len(steps) == 1:
            steps.append(self.track(self.endpoint.fetch_add(self.open(rank).liveness_word, 0)))
        else:
            self._ungreeted.remove(rank)

    def leave(self, error: GroupError | None) -> None:
        """Tells the ranks that it has talked to why this one stops, and revokes its ticket.

        Every read of this rank's tensors ends with a signal through it, so no read can succeed afterwards.
        """
        if self._has_left:
            return
        message = (
            Leave(self.rank, ERROR_TYPES.index(type(error)), str(error)[:MAX_REASON_CHARACTERS])
            if error
            else Leave(self.rank, None, "")
        )
        for rank in self._contacts.keys() - self._losses.keys() - {self.rank}:
            self.send(rank, message)
        for ticket in (self._ticket, *self._slot_tickets):
            self.revoke(ticket)
        # A rank whose greeting is still unread counts on a `Leave` too.
        unread = {notification.peer for notification in self.endpoint.notifications(0, PREFIX)}
        for peer in unread - {contact.peer for contact in self._contacts.values()}:
            self.track(self.endpoint.notify(peer, pack(message)))
        self._has_left = True
