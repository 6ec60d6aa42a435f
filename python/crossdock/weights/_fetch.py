"""One fetch of one version into a store, on a thread of its own.

It reads the buckets in order, a batch of them at a time, and counts those that have arrived. Other sinks may
read a bucket from then on, so no bucket is written again once it has been counted.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from crossdock._native import Cancelled, Endpoint, RemoteSpan, Transfer, wait
from crossdock._runtime.messages import MAX_INTEGER
from crossdock.weights._arrays import finished_on
from crossdock.weights._batch_size import BATCHES_IN_FLIGHT
from crossdock.weights._delta import DeltaReader
from crossdock.weights._offer import FAILED, FINISHED_RELAY, SOURCE, Offer
from crossdock.weights._owners import POLL_SECONDS, Owner, cancel_all, log
from crossdock.weights._plan import Pieces, Uncovered, Wanted
from crossdock.weights._planner import Planner
from crossdock.weights._spans import Read, reads_by_owner, remote_ends
from crossdock.weights._store import Store

# A relay is polled once it is not known to have this many batches more, so the answer comes before the need.
_BATCHES_AHEAD = 4 * BATCHES_IN_FLIGHT
# A fetch that waits looks this often for failures, new offers and its own cancellation.
_TICK_SECONDS = 0.02

MoreOffers = Callable[[], Iterable[Offer]]


@dataclass
class _Batch:
    stop: int  # The bucket after its last.
    buckets: int
    posted_at: float
    transfers: dict[Owner, Transfer]
    arrived: bool = False


class Fetch:
    """Making one checks the offers, and moves nothing. `more` gives the offers that appear later."""

    def __init__(self, endpoint: Endpoint, planner: Planner, offers: list[Offer], more: MoreOffers) -> None:
        self.version = offers[0].version
        # A fetch reads only from relays that started before it, so no two can wait for each other.
        latest = max(FINISHED_RELAY, *(offer.started for offer in offers))
        self.started = min(max(time.time_ns(), latest + 1), MAX_INTEGER)
        self.nbytes = 0
        self.cancelled = False
        # The count of buckets that have arrived, or FAILED, and a count that goes up while the fetch lives.
        self.status = np.zeros(2, np.uint8)
        self._endpoint, self._planner, self._more = endpoint, planner, more
        self._seen = {offer.ticket for offer in offers}
        self._owners = [self._owner(offer) for offer in offers]
        self._used, self._pieces = planner.plan(self._owners, planner.everything)
        self._batches: deque[_Batch] = deque()
        self._ticked_at = 0.0
        try:
            for number in self._pieces.owner_numbers():
                _ = self._used[number].remote
        except BaseException:
            self.close()
            raise

    def has_delta_from(self, base: int) -> bool:
        return any(each.offer.delta and each.offer.delta.base == base for each in self._owners)

    def post_ahead(self, store: Store, base: int | None) -> None:
        """Before `run`, repeats the last fetch's reads if they were a single batch and still apply.

        On a GPU, starting a thread and making the spans would take as long as the copy.
        """
        total = len(self._planner.bucket_ends)
        if not store.single_batch or store.single_batch[0] is not self._pieces:
            return
        if self._ready(store, 0) == total and (base is None or not self.has_delta_from(base)):
            self._start_reads(0, total, store.single_batch[1])

    def run(self, store: Store, base: int | None) -> None:
        """`base` is the version that the store holds, if any."""
        try:
            wanted = self._planner.everything
            if base is not None and self.has_delta_from(base):
                wanted = self._patch(store, base)
                self._replan(wanted)
            self._read(store, wanted)
        finally:
            self.close()

    def close(self) -> None:
        """Once this returns, no more bytes arrive."""
        if self.status[0] < len(self._planner.bucket_ends):
            self.status[0] = FAILED
        self._end_batches()
        while self._owners:
            self._owners.pop().close()
        self._used = []

    def _owner(self, offer: Offer) -> Owner:
        table = self._planner.matcher.table(offer.contents)
        return Owner(self._endpoint, offer, table, self._planner.contents)

    def _tick(self) -> None:
        if self.cancelled:
            raise Cancelled(f"the fetch of version {self.version} was cancelled")
        if (now := time.monotonic()) >= self._ticked_at + _TICK_SECONDS:
            self._ticked_at = now
            self.status[1:] += 1

    def _patch(self, store: Store, base: int) -> Wanted:
        everything = self._planner.everything
        sources = [owner for owner in self._owners if owner.offer.started == SOURCE]
        try:
            owners, pieces = self._planner.plan(sources, everything)
        except Uncovered:
            return everything
        with finished_on(store.devices, own_streams=True):
            reader = DeltaReader(self._planner.inventory, store, self._read_all, self._tick)
            return reader.apply(owners, pieces, base)

    def _read_all(self, spans: dict[Owner, RemoteSpan]) -> dict[Owner, Any]:
        received = {owner: np.empty(span.nbytes, np.uint8) for owner, span in spans.items()}
        transfers: dict[Owner, Transfer] = {}
        self._batches.append(_Batch(0, 0, 0.0, transfers))
        for owner, span in spans.items():
            if span.nbytes:
                transfers[owner] = self._endpoint.read(span, received[owner])
        while wait(transfers.values(), _TICK_SECONDS)[1]:
            self._tick()
        self._note_failures()
        self._end_batches()
        return {owner: data for owner, data in received.items() if owner.error is None}

    def _read(self, store: Store, wanted: Wanted) -> None:
        total, arrived = len(self._planner.bucket_ends), 0
        posted = total if self._batches else 0
        while arrived < total:
            self._tick()
            # A better offer ends the batches too, since they queue behind every other sink's at the trainer.
            if self._note_failures() or any(owner.error for owner in self._used) or self._take_new_offers():
                self._end_batches()
                self._replan(wanted.from_bucket(posted := arrived))
            relays = self._relays_behind(store, posted)
            # Only unfinished batches count, so that one slow connection does not leave the link idle.
            for _ in range(BATCHES_IN_FLIGHT - sum(not batch.arrived for batch in self._batches)):
                if (stop := self._ready(store, posted)) > posted:
                    self._post(store, posted, stop)
                    posted = stop
            self._wait(relays)

            for batch in self._batches:
                if not batch.arrived and all(
                    each.done() and not each.error for each in batch.transfers.values()
                ):
                    batch.arrived = True
                    store.batch_size.record(batch.buckets, time.monotonic() - batch.posted_at)
            while self._batches and self._batches[0].arrived:
                batch = self._batches.popleft()
                self.nbytes += sum(transfer.nbytes for transfer in batch.transfers.values())
                self.status[0] = arrived = batch.stop

    def _note_failures(self) -> bool:
        failed = False
        for batch in self._batches:
            for owner, transfer in batch.transfers.items():
                if error := transfer.error:
                    owner.fail(error)
                    failed = True
        return failed

    def _end_batches(self) -> None:
        while self._batches:
            transfers = self._batches[0].transfers.values()
            cancel_all(transfers)
            self.nbytes += sum(transfer.nbytes for transfer in transfers if not transfer.error)
            self._batches.popleft()

    def _replan(self, wanted: Wanted) -> None:
        """Plans without the owners that have failed. If that leaves a gap, raises the last one's error."""
        while len(wanted.slot):
            self._take_new_offers()
            try:
                used, pieces = self._planner.plan([each for each in self._owners if not each.error], wanted)
            except Uncovered as gap:
                errors = [owner.error for owner in (*self._owners, *self._used) if owner.error]
                raise type(errors[-1])(f"{errors[-1]}; without that source, {gap}") from errors[-1]
            self._used, self._pieces = used, pieces
            for number in pieces.owner_numbers():
                try:
                    _ = used[number].remote
                except ValueError as error:
                    used[number].fail(error)
            if not any(owner.error for owner in used):
                return
        self._used, self._pieces = [], self._pieces.in_buckets(0, 0)

    def _take_new_offers(self) -> bool:
        """Returns whether one of them is better than an owner that the plan uses."""
        better = False
        for offer in self._more():
            if offer.ticket in self._seen or offer.version != self.version or offer.started >= self.started:
                continue
            self._seen.add(offer.ticket)
            try:
                owner = self._owner(offer)
            except ValueError as error:
                log.warning("an offer of version %d is ignored: %s", self.version, error)
                continue
            self._owners.append(owner)
            better = better or any(owner.priority > used.priority for used in self._used)
        return better

    def _owners_have_all(self) -> bool:
        return all(owner.available >= owner.offer.contents.nbytes for owner in self._used)

    def _unready(self, store: Store, first: int, stop: int) -> Pieces:
        """The pieces in those buckets that their relays are not known to have."""
        if self._owners_have_all():
            return self._pieces.in_buckets(0, 0)
        pieces = self._pieces.in_buckets(first, stop)
        available = np.array([owner.available for owner in self._used], np.int64)
        unready = remote_ends(pieces, store.targets) > available[pieces.owner]
        return Pieces(*(array[..., unready] for array in pieces))

    def _relays_behind(self, store: Store, posted: int) -> list[Owner]:
        """Polls the relays that the next batches would wait for, and returns them."""
        unready = self._unready(store, posted, posted + _BATCHES_AHEAD * store.batch_size.buckets)
        relays = [self._used[number] for number in set(unready.owner.tolist())]
        for relay in relays:
            try:
                relay.update_progress()
            except ValueError as error:
                relay.fail(error)
        return relays

    def _ready(self, store: Store, posted: int) -> int:
        """The bucket at which the next batch must stop."""
        stop = min(posted + store.batch_size.buckets, len(self._planner.bucket_ends))
        if self._owners_have_all():
            return stop
        return int(self._unready(store, posted, stop).bucket.min(initial=stop))

    def _post(self, store: Store, first: int, stop: int) -> None:
        reads = reads_by_owner(self._pieces.in_buckets(first, stop), store.targets)
        if stop - first == len(self._planner.bucket_ends):
            store.single_batch = self._pieces, reads
        self._start_reads(first, stop, reads)

    def _start_reads(self, first: int, stop: int, reads: dict[int, Read]) -> None:
        self._batches.append(batch := _Batch(stop, stop - first, time.monotonic(), {}))
        for number, (selectors, targets) in reads.items():
            remote = (owner := self._used[number]).remote
            sources = [select(remote) for select in selectors]
            batch.transfers[owner] = self._endpoint.read(sources, targets, after=False)

    def _wait(self, relays: list[Owner]) -> None:
        """Waits until a batch may have arrived, a poll has been answered, or the next poll is due."""
        awaited = [relay.poll for relay in relays if relay.poll is not None]
        seconds = _TICK_SECONDS if len(awaited) == len(relays) else POLL_SECONDS
        for batch in self._batches:
            if not batch.arrived:
                pending = [transfer for transfer in batch.transfers.values() if not transfer.done()]
                if not pending:
                    return
                awaited.append(pending[-1])
        if awaited:
            wait(awaited, seconds, first=True)
        elif relays:
            time.sleep(seconds)
