"""The scheduler's side of a prefill server: which chunks to offer, and how long their blocks stay pinned.

A chunk is offered in the step that computes it. The chunk pins its own blocks until every rank has reported
its end. So vLLM may finish, abort or pre-empt the request, or slide its window, and never waits for a peer.
"""

import itertools
import logging
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from crossdock.connectors.vllm._groups import NULL_BLOCK, Group, Kind, Pool
from crossdock.connectors.vllm._messages import Announce, Command, Offer, Places, Step, Withdraw
from crossdock.connectors.vllm._params import (
    ID,
    PREFILLER,
    RECEIPT,
    Prefiller,
    RecentNames,
    Signer,
    StartNames,
    is_token,
    new_token,
)

log = logging.getLogger(__package__)


@dataclass
class _Prefill:
    prompt: bytes
    tokens: int  # How many tokens the decoder takes.
    id: str
    name: str
    push: bool
    announced: bool = False
    offered: int = 0  # How many tokens have been offered.


@dataclass
class _Pin:
    places: Places
    ranks_left: int


class Prefills:
    def __init__(self, signer: Signer, prefiller: Prefiller, groups: Mapping[int, Group], pool: Pool) -> None:
        self._signer = signer
        self._prefiller = prefiller
        self._signed = signer.sign(prefiller)
        self._groups = groups
        self._pool = pool
        self._full = {index: group for index, group in groups.items() if group.kind is Kind.FULL}
        # Some caches move only as whole blocks, so every chunk but the last ends at a block's edge.
        self._chunk_unit = math.lcm(*(group.block_tokens for group in self._full.values()))
        self._requests: dict[str, _Prefill] = {}
        self._used_ids = RecentNames()
        self._serials = itertools.count()
        self._pins: dict[int, _Pin] = {}
        self._commands: list[Command] = []

    @property
    def busy(self) -> bool:
        """Whether the engine must take steps, even if it has no request."""
        return bool(self._pins or self._commands)

    def add(self, request: str, params: Mapping[str, Any], prompt: bytes, tokens: int) -> None:
        """A request is pushed if a proxy has already told its decoder this prefiller and an unused id."""
        id = params.get(ID)
        if params.get(PREFILLER) == self._signed and is_token(id) and self._used_ids.add(str(id)):
            self._requests[request] = self._prefill(prompt, tokens, str(id), push=True)
        else:
            self._requests[request] = self._prefill(prompt, tokens, new_token(), push=False)

    def preempt(self, requests: Iterable[str]) -> None:
        """A push that is cut short is given up. The prefill is then offered whole, under a new id."""
        for request in requests:
            if (old := self._requests.get(request)) and old.announced and old.offered < old.tokens:
                self._commands.append(Withdraw(old.name))
                self._requests[request] = self._prefill(old.prompt, old.tokens, new_token(), push=False)

    def fill(self, step: Step, scheduled: Mapping[str, int], computed: Callable[[str], int]) -> None:
        """`scheduled` has each request's tokens in this step, and `computed` gives those before it."""
        for request in self._requests.keys() & scheduled.keys() if self._requests else ():
            prefill = self._requests[request]
            if prefill.push and not prefill.announced:
                prefill.announced = True
                self._commands.append(Announce(self._starts(prefill)))
            stop = min(computed(request) + scheduled[request], prefill.tokens)
            if stop < prefill.tokens:
                stop = stop - stop % self._chunk_unit if prefill.push and self._full else 0
            if stop > prefill.offered:
                try:
                    step.offers.append(self._offer(request, prefill, stop))
                except ValueError as error:
                    log.warning("crossdock cannot offer request %s: %s", request, error)
                    self.finish(request, succeeded=False)
        step.commands += self._commands
        self._commands.clear()

    def finish(self, request: str, succeeded: bool) -> dict[str, Any] | None:
        """Returns the `kv_transfer_params` for the decoder, if there is a cache for it."""
        if (prefill := self._requests.pop(request, None)) is None:
            return None
        if succeeded and prefill.offered == prefill.tokens:
            return {
                "do_remote_prefill": True,
                "do_remote_decode": False,
                PREFILLER: self._signed,
                ID: prefill.id,
                RECEIPT: self._signer.receipt(prefill.name),
            }
        if prefill.push or prefill.offered:
            self._commands.append(Withdraw(prefill.name))
        if prefill.push and not prefill.announced:  # The decoder must stop waiting for the start too.
            self._commands.append(Withdraw(self._starts(prefill).of_prompt))
        return None

    def on_ended(self, serials: Iterable[int]) -> None:
        for serial in serials:
            pin = self._pins[serial]
            pin.ranks_left -= 1
            if not pin.ranks_left:
                self._pool.unpin(self._pins.pop(serial).places)

    def _prefill(self, prompt: bytes, tokens: int, id: str, push: bool) -> _Prefill:
        return _Prefill(prompt, tokens, id, self._signer.name(self._prefiller, id, prompt), push)

    def _starts(self, prefill: _Prefill) -> StartNames:
        return self._signer.start_names(self._prefiller, prefill.id, prefill.name)

    def _offer(self, request: str, prefill: _Prefill, stop: int) -> Offer:
        """Windows and states go with the last chunk, since only then is it known what they hold."""
        last, tables, places = stop == prefill.tokens, self._pool.tables(request), {}
        for index, group in (self._groups if last else self._full).items():
            table = tables[index]
            if group.kind is Kind.WINDOW:
                dropped = self._pool.dropped_tokens(index, stop) // group.block_tokens
                table = dropped * [NULL_BLOCK] + table[dropped:]
            places[index] = group.place(table, prefill.offered if group.kind is Kind.FULL else 0, stop)
        offer = Offer(next(self._serials), prefill.name, places, last, prefill.push)
        self._pool.pin(places)
        self._pins[offer.serial] = _Pin(places, self._prefiller.ranks)
        prefill.offered = stop
        return offer
