"""The members of a group: finding them, and learning that they have gone."""

import contextlib
import time
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import NamedTuple

import numpy as np
from torch._C._distributed_c10d import Store

import crossdock
from crossdock.distributed._errors import ERROR_TYPES, GroupError, Mismatch, RankLost, RankTimeout
from crossdock.distributed._messages import LEAVE, LEFT, PREFIX, Message

_PULSE_SECONDS = 0.25
# A rank's farewell explains its loss better than the failure of a transfer, and may come just after that.
_EXPLANATION_SECONDS = 0.2
_MAX_RANKS_NAMED = 16
_FEW_TRANSFERS = 64


class _Loss(NamedTuple):
    kind: type[GroupError]
    text: str
    certain_at: float = 0.0
    orderly: bool = False


def _key(rank: int) -> str:
    return f"crossdock/{rank}"


class Membership:
    """Each member lends the others one word, for as long as it takes part.

    It is in ordinary memory, so an atomic on it is answered only by an owner that runs and still lends it.
    """

    def __init__(self, store: Store, rank: int, global_ranks: Sequence[int], timeout: timedelta) -> None:
        self.rank, self.size = rank, len(global_ranks)
        self._global_ranks = global_ranks
        self._losses: dict[int, _Loss] = {}
        self._pulses: dict[int, tuple[crossdock.Transfer, float]] = {}
        self._has_left = False
        self._transfers: set[crossdock.Transfer] = set()
        self._sweep_at = _FEW_TRANSFERS
        self.endpoint = crossdock.Endpoint(
            self.name([rank]), timeout=min(timeout, timedelta(days=365)).total_seconds()
        )
        try:
            self._ticket = self.endpoint.export(np.zeros(1, np.uint64))
            self.liveness_words = [
                self._open(*each) for each in enumerate(self._swap_tickets(store, timeout))
            ]
        except BaseException:
            self.endpoint.close()
            raise
        self.peers = [word.peer for word in self.liveness_words]

    def _swap_tickets(self, store: Store, timeout: timedelta) -> list[bytes]:
        keys = [_key(rank) for rank in range(self.size)]
        store.set(keys[self.rank], self._ticket)  # type: ignore[arg-type]
        try:
            store.wait(keys, timeout)
        except RuntimeError as error:
            if absent := [rank for rank, key in enumerate(keys) if not store.check([key])]:
                self.remove_from_store(store)
                raise RankTimeout(
                    f"{self.name(absent)} did not join the group within {timeout.total_seconds():g} s"
                ) from error
            raise
        return [store.get(key) for key in keys]

    def _open(self, rank: int, ticket: bytes) -> crossdock.Remote:
        """A ticket states its wire version, which is that of the group's messages too."""
        try:
            return self.endpoint.open(ticket)
        except ValueError as error:
            raise Mismatch(
                f"{self.name([rank])} does not run the same release of crossdock as "
                f"{self.name([self.rank])}: {error}"
            ) from None

    def remove_from_store(self, store: Store) -> None:
        """A later group may get the same name, and must not find this one's ticket."""
        with contextlib.suppress(RuntimeError):  # not every store can delete
            store.delete_key(_key(self.rank))

    def name(self, ranks: Iterable[int]) -> str:
        """By their numbers in the default group."""
        numbers = sorted(self._global_ranks[rank] for rank in ranks)
        more = f" and {len(numbers) - _MAX_RANKS_NAMED} more" if len(numbers) > _MAX_RANKS_NAMED else ""
        return f"rank{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:_MAX_RANKS_NAMED]))}{more}"

    def others(self) -> set[int]:
        return set(range(self.size)) - {self.rank}

    def track(self, transfer: crossdock.Transfer) -> crossdock.Transfer:
        """Closing the endpoint cancels a held transfer, but waits for a dropped one and raises its error."""
        self._transfers.add(transfer)
        if len(self._transfers) >= self._sweep_at:
            self._transfers.difference_update([each for each in list(self._transfers) if each.done()])
            self._sweep_at = 2 * len(self._transfers) + _FEW_TRANSFERS
        return transfer

    def notify(
        self, rank: int, payload: bytes, after: Sequence[crossdock.Transfer] = ()
    ) -> crossdock.Transfer:
        return self.track(self.endpoint.notify(self.peers[rank], payload, after=after))

    def revoke(self, ticket: bytes) -> crossdock.Transfer:
        return self.track(self.endpoint.revoke(ticket, wait=False))

    def wake(self, after: Sequence[crossdock.Transfer] = ()) -> None:
        """From any thread: wakes the one that waits for messages, once those transfers have succeeded."""
        with contextlib.suppress(ValueError):  # closing the endpoint has woken it
            self.notify(self.rank, PREFIX, after)

    def heartbeat(self, rank: int, now: float) -> None:
        """Only a rank that has gone is lost. A frozen one is as late as any other."""
        pulse, taken = self._pulses.get(rank, (None, 0.0))
        if rank in self._losses or (pulse is not None and not pulse.done()):
            return
        if pulse is not None and pulse.error and not isinstance(pulse.error, crossdock.Timeout):
            self.mark_failed(rank, pulse.error)
        elif now - taken >= _PULSE_SECONDS:
            self._pulses[rank] = self.endpoint.fetch_add(self.liveness_words[rank], 0), now

    def mark_failed(self, rank: int, error: crossdock.Error) -> None:
        kind: type[GroupError]
        if isinstance(error, crossdock.PeerLost | crossdock.AccessDenied):
            kind, what = RankLost, "has died or gone"
        else:
            kind, what = (
                RankTimeout if isinstance(error, crossdock.Timeout) else GroupError,
                "can't be reached",
            )
        loss = _Loss(kind, f"{self.name([rank])} {what} ({error})", time.monotonic() + _EXPLANATION_SECONDS)
        self._losses.setdefault(rank, loss)

    def mark_left(self, message: Message) -> None:
        who = self.name([message.sender])
        self._losses[message.sender] = (
            _Loss(RankLost, f"{who} has left the group", orderly=True)
            if message.number == LEFT
            else _Loss(ERROR_TYPES[message.number], f"{who} gave up: {message.body.decode(errors='replace')}")
        )

    def check_alive(self, ranks: Iterable[int], call: str, heard_at: float) -> None:
        """Raises if one of them is lost. Every message that came before `heard_at` has been taken."""
        if self._losses:
            lost = [self._losses[rank] for rank in ranks if rank in self._losses]
            # A rank that has gone without a word is more likely the cause than one that then gave up.
            for loss in sorted(lost, key=lambda loss: (not loss.certain_at, loss.orderly)):
                if heard_at < loss.certain_at:
                    return
                raise loss.kind(f"{call} failed: {loss.text}")

    def possible_senders(self) -> set[int]:
        """Whom a receive from any rank depends on: all but those that left in good order, unless all did."""
        left = {rank for rank, loss in self._losses.items() if loss.orderly}
        return self.others() - left or left

    def leave(self, error: GroupError | None) -> None:
        """Every read of our memory ends by signalling the word, so none can succeed after this."""
        if self._has_left:
            return
        kind, reason = (ERROR_TYPES.index(type(error)), str(error).encode()[:4096]) if error else (LEFT, b"")
        farewell = Message(LEAVE, self.rank, kind, body=reason).pack()
        for rank in self.others() - self._losses.keys():
            self.notify(rank, farewell)
        self.revoke(self._ticket)
        self._has_left = True
