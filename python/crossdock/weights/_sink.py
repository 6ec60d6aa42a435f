"""The inference side: fetching a version, committing it, and offering it on."""

import functools
import threading
from collections.abc import Iterable, Mapping
from typing import Any

from crossdock._native import Cancelled, Endpoint
from crossdock._runtime.fork import ForkGuard
from crossdock._runtime.tensors import TensorInfo
from crossdock.weights._arrays import Array, finished_on
from crossdock.weights._exports import Exports
from crossdock.weights._fetch import Fetch, MoreOffers
from crossdock.weights._inventory import Inventory
from crossdock.weights._offer import FINISHED_RELAY, Offer, Progress, decode_offer, encode_offer
from crossdock.weights._plan import Uncovered
from crossdock.weights._planner import Planner
from crossdock.weights._store import Store
from crossdock.weights._update import Update
from crossdock.weights._writable import require_writable


class Sink:
    """Fetches weights into one rank's tensors. Any thread may use it.

    `tensors` maps each name to a tensor, a DTensor, a `Shard` or a list of shards. Fetches are staged on
    `device`, which by default is that of the tensors.
    """

    def __init__(self, endpoint: Endpoint, tensors: Mapping[str, Any], *, device: Any = None) -> None:
        self._inventory = Inventory(tensors)
        if not self._inventory.slots:
            raise ValueError("a sink needs at least one element to fetch")
        self._checked = [slot.info for slot in self._inventory.slots]
        require_writable(self._inventory.slots, self._checked)
        self._endpoint = endpoint
        self._device = self._inventory.device_for_copies(device)
        self._devices = {self._device, *self._inventory.devices}
        self._quantizes = any(slot.fp8 for slot in self._inventory.slots)
        self._planner = Planner(self._inventory)
        self._exports = Exports(endpoint)
        self._version: int | None = None
        self._store: Store | None = None
        self._update: Update | None = None
        self._committed = False
        # While the store is offered: its ticket, and then that of a fetch's status, if one was under way.
        self._tickets: list[bytes] = []
        self._revoking = False
        self._closed = False
        self._lock, self._fork_guard = threading.Lock(), ForkGuard()

    @property
    def version(self) -> int | None:
        """The version that the tensors hold, or None if they are not known to hold all of any one."""
        return self._version

    def fetch(self, offers: bytes | Iterable[bytes], *, in_place: bool = False) -> Update:
        """Checks the offers, and starts to read this rank's shards from them.

        That ends the sink's earlier update, and its offer. With `in_place`, the bytes go straight into the
        tensors, and need no commit.
        """
        listed = [offers] if isinstance(offers, bytes | bytearray | memoryview | str) else offers
        return self._fetch([decode_offer(offer) for offer in listed], tuple, in_place)

    def offer(self) -> bytes:
        """Offers the version of the last fetch, even if that is still under way, until the next fetch.

        If the last fetch has failed, it offers the version that the tensors hold.
        """
        self._fork_guard.check("sink")
        with self._lock:
            self._require_open()
            update, store, contents = self._update, self._store, self._planner.contents
            if update and store and not update.done():
                fetch = update._fetch
                self._tickets += map(
                    self._exports.export, [store.spans(), fetch.status][len(self._tickets) :]
                )
                progress = Progress(self._tickets[1], self._planner.bucket_ends)
                return encode_offer(fetch.version, fetch.started, self._tickets[0], contents, None, progress)
            if store is None or store.version is None or self._revoking:
                if self._version is None or self._quantizes:
                    raise ValueError("this sink has no version to offer; fetch one first")
                store = self._take_store(None)
                self._load(store)
            assert store.version is not None
            if not self._tickets:
                self._tickets.append(self._exports.export(store.spans()))
            return encode_offer(store.version, FINISHED_RELAY, self._tickets[0], contents)

    def close(self) -> None:
        """Cancels the fetch, ends the offer, and frees the staging buffer. Does nothing in a forked child."""
        if self._fork_guard.in_child:
            return
        with self._lock:
            self._closed = True
            if self._update:
                self._update.cancel()
            self._exports.close(self._tickets)
            self._update, self._store, self._tickets = None, None, []

    def __enter__(self) -> "Sink":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _require_open(self) -> None:
        if self._closed or self._endpoint.closed:
            raise ValueError("this sink, or its endpoint, is closed")

    def _fetch(self, offers: list[Offer], more: MoreOffers, in_place: bool) -> Update:
        self._fork_guard.check("sink")
        with self._lock:
            self._require_open()
            # This fetch ends the sink's own offer, so that one is of no use.
            offers = list({each.ticket: each for each in offers if each.ticket not in self._tickets}.values())
            self._require_one_version(offers)
            tensors = self._current() if in_place else None
            fetch = Fetch(self._endpoint, self._planner, offers, more)
            try:
                store = self._take_store(tensors)
                base = self._prepare_base(store, fetch)
                store.version, self._committed = None, in_place
                if in_place:
                    self._version = None
                fetch.post_ahead(store, base)
                self._planner.matcher.forget_all_but(offer.contents for offer in offers)
                self._update = update = Update(
                    fetch, functools.partial(self._run, fetch, store, base, tensors), self._commit
                )
            except BaseException:
                fetch.close()
                raise
            try:
                update._thread.start()
            except BaseException:
                update.cancel()
                raise
            return update

    def _require_one_version(self, offers: list[Offer]) -> None:
        if not offers:
            raise Uncovered(f"no offer has {self._inventory.slots[0].name!r}: there are none")
        for offer in offers:
            if offer.version != offers[0].version:
                names = (each.name for each in offer.contents.tensors())
                name = next((name for name in names if name in self._inventory.tensors), "another tensor")
                raise ValueError(
                    f"the offers mix versions: the first is of {offers[0].version}, "
                    f"but {name!r} is offered in {offer.version}"
                )

    def _current(self) -> list[tuple[Array, TensorInfo]]:
        tensors = self._inventory.current()
        if (infos := [info for _, info in tensors]) != self._checked:
            require_writable(self._inventory.slots, infos)
            self._checked = infos
        return tensors

    def _take_store(self, tensors: list[tuple[Array, TensorInfo]] | None) -> Store:
        """Ends the last update and the offer. Returns a store that nobody else reads or writes."""
        if self._update:
            self._update.cancel()
            self._update = None
        if self._tickets:
            assert self._store
            self._revoking = True
            # A staging buffer that can't be fenced is left to its readers. The caller's tensors can't be.
            if not self._exports.revoke(self._tickets, insist=self._store.in_place):
                self._store = None
            self._tickets = []
        self._revoking = False
        if self._store is None or not self._store.fits(tensors):
            self._store = None
            with finished_on(self._devices):
                self._store = Store(self._endpoint, self._inventory, tensors, self._device)
        elif tensors:
            with finished_on(self._devices):
                pass  # The kernels that are queued may still use the tensors.
        return self._store

    def _prepare_base(self, store: Store, fetch: Fetch) -> int | None:
        """Returns the version that the store holds. If the tensors hold a delta's base, it copies them."""
        held = self._version
        if held is not None and held != store.version and fetch.has_delta_from(held) and not self._quantizes:
            self._load(store)
        return store.version

    def _load(self, store: Store) -> None:
        store.version = None
        with finished_on(self._devices):
            store.copy_from(self._current())
        store.version = self._version

    def _run(
        self, fetch: Fetch, store: Store, base: int | None, tensors: list[tuple[Array, TensorInfo]] | None
    ) -> None:
        """Runs on the update's thread. Whoever holds the lock ends that thread before it changes anything."""
        try:
            fetch.run(store, base)
        except ValueError:
            if self._endpoint.closed:
                raise Cancelled("the sink's endpoint was closed") from None
            raise
        if tensors:
            if store.stages:
                with finished_on(store.devices, own_streams=True):
                    store.copy_to(tensors)
            self._version = fetch.version
        store.version = fetch.version

    def _commit(self, update: Update) -> None:
        with self._lock:
            if self._closed or update is not self._update:
                raise ValueError(
                    f"version {update.version} can't be committed: the sink has fetched again, or is closed"
                )
            if self._committed:
                return
            assert self._store
            with finished_on(self._devices):
                tensors = self._current()
                self._version = None
                self._store.copy_to(tensors)
            self._version, self._committed = update.version, True
