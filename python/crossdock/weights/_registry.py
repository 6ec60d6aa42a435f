"""Offers in the directory. An offer may be longer than an entry's manifest, so it takes several entries."""

import contextlib
import secrets
import threading
import time
import weakref
from typing import TYPE_CHECKING

from crossdock._native import Error, Timeout
from crossdock._runtime.arguments import FOREVER, as_index, as_seconds, check_name
from crossdock.weights._offer import Offer, decode_offer
from crossdock.weights._owners import log
from crossdock.weights._plan import Uncovered
from crossdock.weights._sink import Sink
from crossdock.weights._source import as_version
from crossdock.weights._update import Update

if TYPE_CHECKING:
    from crossdock.directory import Client, Watch

_PART_BYTES = 64 << 10
# A thread that waits for offers lets the others use the watch this often.
_TURN_SECONDS = 0.02


class Registry:
    """The offers of one model in a directory. Any thread may use it."""

    def __init__(self, directory: "Client", model: str) -> None:
        if not hasattr(directory, "watch"):
            raise TypeError(f"the directory must be a directory.Client, not {type(directory).__name__}")
        self._directory = directory
        self._role = check_name("the model's name", "weights/" + check_name("the model's name", model, 1))
        self._own: dict[str, tuple[int, int]] = {}  # For the key of each offer added here: version and parts.
        self._relayed: weakref.WeakKeyDictionary[Sink, str] = weakref.WeakKeyDictionary()
        self._parts: dict[str, dict[str, bytes]] = {}
        # This dict is replaced and never changed, so it is read without the lock.
        self._listed: dict[str, Offer] = {}
        self._watch_lock = threading.Lock()
        self._watch: Watch | None = None

    def add(self, offer: bytes) -> None:
        """Lists an offer until `remove`, or until the registry or its directory client is closed."""
        self._add(offer)

    def remove(self, version: int) -> None:
        """Removes the offers of that version which this registry has listed, if there are any."""
        version = as_index(version, "the version")
        for key, (listed, _) in list(self._own.items()):
            if listed == version:
                self._remove(key)

    def offers(self, version: int) -> list[bytes]:
        """The offers of that version which are listed now."""
        version, found = as_version(version), dict[str, dict[str, bytes]]()
        for entry in self._directory.find(role=self._role, count=0):
            key, _, part = entry.name.partition("/")
            found.setdefault(key, {})[part] = entry.manifest
        return [each[0] for each in map(_assemble, found.values()) if each and each[1].version == version]

    def fetch(
        self, sink: Sink, version: int | None = None, *, in_place: bool = False, timeout: float | None = 10.0
    ) -> Update:
        """Waits until offers cover the sink, starts its fetch, and lists it as a relay for other sinks.

        With no `version`, it takes the newest one after the sink's own. Raises Timeout if no version covers
        the sink within `timeout` seconds.
        """
        seconds = FOREVER if timeout is None else as_seconds(timeout, "the timeout")
        version = None if version is None else as_version(version)
        update = self._start(sink, version, in_place, seconds)
        try:
            if (earlier := self._relayed.pop(sink, None)) is not None:
                self._remove(earlier)
            self._relayed[sink] = key = self._add(sink.offer())
            # Other sinks would go on choosing a version that only failed relays still list.
            update._ended.then(lambda: self._remove(key) if update.error else None)
        except (Error, ValueError) as error:
            # The fetch needs no directory. If the fetch itself has failed, its `wait` says so.
            log.warning("this sink is not listed as a relay of version %d: %s", update.version, error)
        return update

    def close(self) -> None:
        """Removes this registry's offers from the directory. The offers themselves stay valid."""
        with self._watch_lock:
            if self._watch is not None:
                self._watch.close()
        for key in list(self._own):
            self._remove(key)

    def __enter__(self) -> "Registry":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start(self, sink: Sink, version: int | None, in_place: bool, seconds: float) -> Update:
        deadline, tried = time.monotonic() + seconds, None
        reason = "no newer version is offered" if version is None else f"version {version} is not offered"
        self._refresh(0)
        while True:
            if (listed := self._listed) is not tried:
                tried, held = listed, -1 if sink.version is None else sink.version
                offers = list(listed.values())
                newer = {offer.version for offer in offers if offer.version > held}
                for each in sorted(newer, reverse=True) if version is None else [version]:
                    if chosen := [offer for offer in offers if offer.version == each]:
                        try:
                            return sink._fetch(chosen, self._known_offers, in_place)
                        except Uncovered as gap:
                            reason = f"in version {each}, {gap}"
            if (left := deadline - time.monotonic()) <= 0:
                raise Timeout(f"no offers have covered this sink within {seconds:g} s: {reason}")
            self._refresh(min(left, _TURN_SECONDS))

    def _known_offers(self) -> list[Offer]:
        """A running fetch calls this, so it never waits, and it outlasts the directory."""
        if self._watch_lock.acquire(blocking=False):
            try:
                self._take_changes(0)
            except ValueError:  # The registry or its client is closed.
                pass
            finally:
                self._watch_lock.release()
        return list(self._listed.values())

    def _refresh(self, seconds: float) -> None:
        with self._watch_lock:
            self._take_changes(seconds)

    def _take_changes(self, seconds: float) -> None:
        if self._watch is None:
            self._watch = self._directory.watch(role=self._role)
        changed = set()
        for entry, joined in ((change.entry, change.joined) for change in self._watch.changes(seconds)):
            key, _, part = entry.name.partition("/")
            changed.add(key)
            if joined:
                self._parts.setdefault(key, {})[part] = entry.manifest
            else:
                del self._parts[key][part]
        if changed:
            self._parts = {key: parts for key, parts in self._parts.items() if parts}
            kept = {key: each for key, each in self._listed.items() if key not in changed}
            kept |= {key: each[1] for key in changed if (each := _assemble(self._parts.get(key, {})))}
            # The order is by contents, so that a sink finds its last plan again in the next version.
            self._listed = dict(sorted(kept.items(), key=lambda item: hash(item[1].contents)))

    def _add(self, offer: bytes) -> str:
        version, key = decode_offer(offer).version, secrets.token_hex(16)
        count = -(-len(offer) // _PART_BYTES)
        self._own[key] = version, count
        for index in range(count):
            part = offer[index * _PART_BYTES : (index + 1) * _PART_BYTES]
            self._directory.register(f"{key}/{index}/{count}", role=self._role, manifest=part)
        return key

    def _remove(self, key: str) -> None:
        _, count = self._own.pop(key, (0, 0))
        with contextlib.suppress(ValueError):  # A client that is closed has removed its entries itself.
            for index in range(count):
                self._directory.unregister(f"{key}/{index}/{count}")


def _assemble(parts: dict[str, bytes]) -> tuple[bytes, Offer] | None:
    """Returns None unless the parts are all there, and make an offer."""
    names = [f"{index}/{len(parts)}" for index in range(len(parts))]
    if not names or set(names) != set(parts):
        return None
    data = b"".join(parts[name] for name in names)
    try:
        return data, decode_offer(data)
    except ValueError as error:
        log.warning("an offer in the directory is ignored: %s", error)
        return None
