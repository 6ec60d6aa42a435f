"""The scheduler's side of a decode server: which requests load their cache, from where, and when.

A request gets blocks only once its prefill has begun. If it got them sooner, a decoder that is full of
requests which the prefiller has queued could wait for ever on a prefiller that is full of offers.
"""

import logging
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from crossdock.connectors.vllm._groups import Group, Kind, Tables
from crossdock.connectors.vllm._messages import Cancel, Command, Connect, Expect, Forget, Load, Refuse, Step
from crossdock.connectors.vllm._params import (
    ID,
    PREFILLER,
    RECEIPT,
    Prefiller,
    RecentNames,
    Signer,
    StartNames,
    is_token,
)

log = logging.getLogger(__package__)

IDLE_SECONDS = 600.0  # A prefiller that no request has named for this long is forgotten.


@dataclass
class _Source:
    """A prefiller that requests have named."""

    prefiller: Prefiller
    manifests: Future[list[bytes]]
    connected: bool = False  # The ranks have been sent the manifests.
    once_connected: list[Command] = field(default_factory=list)
    requests: set[str] = field(default_factory=set)
    last_used: float = 0.0


@dataclass
class _Load:
    tokens: int
    source: _Source | None = None
    name: str = ""
    starts: StartNames | None = None
    ranks_left: int = 0  # The ranks that have yet to report that the prefill has begun.
    error: str | None = None
    start: int = 0


class Loads:
    def __init__(
        self,
        signer: Signer,
        fetch: Callable[[Prefiller], Future[list[bytes]]],
        groups: Mapping[int, Group],
        ranks: int,
        can_load: bool = True,
    ) -> None:
        self._signer = signer
        self._fetch = fetch
        self._groups = groups
        self._ranks = ranks
        self._can_load = can_load
        self._loads: dict[str, _Load] = {}
        self._by_name: dict[str, _Load] = {}
        self._pushed: set[str] = set()  # The requests in `_loads` that are pushed.
        self._used_names = RecentNames()
        # Requests that name the same hand-off as an earlier one, as the samples of one prompt do.
        self._repeats: dict[str, str] = {}
        self._sources: dict[Prefiller, _Source] = {}
        self._fetching: list[_Source] = []
        self._unexpected: dict[str, _Load] = {}  # The ranks don't know of these yet.
        self._next_sweep = 0.0
        self._commands: list[Command] = []

    @property
    def busy(self) -> bool:
        """Whether the engine must take steps, even if it has no request."""
        return bool(self._commands) or any(source.once_connected for source in self._fetching)

    @property
    def awaits_only_pushes(self) -> bool:
        return 0 < len(self._pushed) == len(self._loads) and not self._fetching

    def add(self, request: str, params: Mapping[str, Any], prompt: bytes, tokens: int) -> bool:
        """Returns whether the request may load. If not, it computes its own prompt."""
        try:
            prefiller, id, receipt = self._parse(params)
        except ValueError as error:
            self._loads[request] = _Load(tokens, error=str(error))
            return True
        name = self._signer.name(prefiller, id, prompt)
        if receipt is not None and receipt != self._signer.receipt(name):
            log.warning("request %s is computed here: its kv_transfer_params are of another prompt", request)
            return False
        if not self._used_names.add(name) or name in self._by_name:
            self._repeats[request] = name
            return False
        starts = self._signer.start_names(prefiller, id, name) if receipt is None else None
        if starts and not self._used_names.add(starts.of_id):  # A prefiller pushes one prompt under an id.
            log.warning("request %s is computed here: another prompt has used its id", request)
            return False
        if (source := self._sources.get(prefiller)) is None:
            source = self._sources[prefiller] = _Source(prefiller, self._fetch(prefiller))
            self._fetching.append(source)
        source.requests.add(request)
        load = self._loads[request] = self._by_name[name] = _Load(tokens, source, name, starts)
        if starts:
            load.ranks_left = self._ranks
            self._pushed.add(request)
        if source.connected:
            self._unexpected[request] = load
        return True

    def tokens_to_load(self, request: str, cached: int) -> int | None:
        """How many tokens follow the `cached` ones that this server has. None means that it is too early."""
        if (load := self._loads.get(request)) is None:
            # A repeat waits for the first load, so that it finds the prompt in the prefix cache.
            return None if self._repeats.get(request) in self._by_name else 0
        if cached >= load.tokens:
            return 0
        if load.source and not load.error and (not load.source.connected or load.ranks_left):
            return None
        load.start = cached
        return load.tokens - cached

    def on_allocated(self, request: str, tables: Tables, count: int) -> None:
        """vLLM has made room for `count` tokens to load, or has chosen to load none."""
        if (load := self._loads.get(request)) is None:
            return
        if not count:
            self.finish(request)
            return
        self._unexpected.pop(request, None)
        try:
            self._commands.append(self._load(request, load, tables, load.start + count))
        except ValueError as error:
            log.error("crossdock cannot load request %s: %s", request, error)
            self._commands.append(Refuse(request))
            self.finish(request)

    def fill(self, step: Step) -> None:
        if self._fetching:
            self._connect_fetched()
        for load in self._unexpected.values():
            assert load.source
            self._commands.append(Expect(load.source.prefiller, load.name, load.starts))
        self._unexpected.clear()
        if (now := time.monotonic()) > self._next_sweep:
            self._next_sweep = now + IDLE_SECONDS / 10
            self._forget_sources(unused_since=now - IDLE_SECONDS)
        step.commands += self._commands
        self._commands.clear()

    def on_started(self, names: Iterable[str]) -> None:
        for name in names:
            if load := self._by_name.get(name):
                load.ranks_left -= 1

    def on_loaded(self, requests: Iterable[str]) -> None:
        """These loads have ended on every rank, in success or failure."""
        for request in requests:
            self._remove(request)

    def finish(self, request: str) -> None:
        """The request needs nothing more from its prefiller. vLLM keeps a running load's blocks by itself."""
        self._repeats.pop(request, None)
        if (load := self._remove(request)) is None or load.source is None:
            return
        queue = self._commands if load.source.connected else load.source.once_connected
        queue.append(Cancel(load.source.prefiller, load.name))

    def _parse(self, params: Mapping[str, Any]) -> tuple[Prefiller, str, str | None]:
        if not self._can_load:
            raise ValueError("this server's kv_role is kv_producer")
        prefiller = self._signer.verify(params.get(PREFILLER))
        id, receipt = params.get(ID), params.get(RECEIPT)
        if not is_token(id) or not (receipt is None or is_token(receipt)):
            raise ValueError(f"its kv_transfer_params have no valid {ID!r} or {RECEIPT!r}")
        return prefiller, str(id), receipt

    def _load(self, request: str, load: _Load, tables: Tables, stop: int) -> Load:
        if load.error or not load.source:
            raise ValueError(load.error)
        if stop != load.tokens and any(group.kind is not Kind.FULL for group in self._groups.values()):
            raise ValueError(f"vLLM asks for {stop} tokens, and the prefiller's state is of {load.tokens}")
        places = {
            index: group.place(tables[index], load.start, stop) for index, group in self._groups.items()
        }
        return Load(request, load.source.prefiller, load.name, places)

    def _remove(self, request: str) -> _Load | None:
        load = self._loads.pop(request, None)
        self._pushed.discard(request)
        self._unexpected.pop(request, None)
        if load and load.source:
            del self._by_name[load.name]
            load.source.requests.discard(request)
            load.source.last_used = time.monotonic()
        return load

    def _connect_fetched(self) -> None:
        for source in [source for source in self._fetching if source.manifests.done()]:
            self._fetching.remove(source)
            loads = {request: self._loads[request] for request in source.requests}
            if error := source.manifests.exception():
                del self._sources[source.prefiller]  # The next request tries again.
                for load in loads.values():
                    load.error = f"its prefiller at {source.prefiller.directory} does not answer: {error}"
            else:
                source.connected = True
                self._commands += [
                    Connect(source.prefiller, source.manifests.result()),
                    *source.once_connected,
                ]
                source.once_connected.clear()
                self._unexpected |= loads

    def _forget_sources(self, unused_since: float) -> None:
        for prefiller, source in list(self._sources.items()):
            if source.connected and not source.requests and source.last_used < unused_since:
                del self._sources[prefiller]
                self._commands.append(Forget(prefiller))
