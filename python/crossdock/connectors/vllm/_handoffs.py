"""The calls that one rank makes to `crossdock.kv`. They all run on the connector's thread, and none waits."""

import contextlib
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import crossdock
from crossdock import kv
from crossdock.connectors.vllm._messages import (
    Announce,
    Cancel,
    Command,
    Connect,
    Expect,
    Forget,
    Load,
    Offer,
    Refuse,
    Step,
    Withdraw,
)
from crossdock.connectors.vllm._outcomes import Outcomes
from crossdock.connectors.vllm._params import Prefiller
from crossdock.connectors.vllm._parts import Parts

log = logging.getLogger(__package__)

# The longest that a decoder waits for a prefiller that is alive: for the prefill to begin, and then to end.
MAX_WAIT_SECONDS = 600.0


@dataclass
class _Push:
    """A chunk of the step that is under way."""

    outgoing: kv.Outgoing
    parts: frozenset[str]


@dataclass
class _Start:
    """The claims by which a decoder learns that a prefill has begun."""

    of_prompt: kv.HandOff
    of_id: kv.HandOff
    overdue: bool = False  # At the last renewal, only `of_id` had come.
    mismatched: bool = False

    def abort(self) -> None:
        for claim in self.of_prompt, self.of_id:
            claim.abort("it is no longer awaited", wait=False)


class HandOffs:
    """Each offer, load, refusal and expected push gets exactly one outcome."""

    def __init__(
        self, worker: kv.Worker, parts: Parts, outcomes: Outcomes, lease: float, timeout: float
    ) -> None:
        self._worker = worker
        self._parts = parts
        self._lease = lease
        self._timeout = timeout
        self._outcomes = outcomes
        self._pushes: list[_Push] = []
        self._sent_layers: set[tuple[str, int]] = set()
        self._manifests: dict[Prefiller, list[bytes]] = {}
        self._counterparts: dict[Prefiller, kv.Counterpart] = {}
        # The keys of these four are the names of requests' hand-offs.
        self._chunks: dict[str, list[kv.Outgoing]] = {}
        self._expected: dict[str, Prefiller] = {}
        self._starts: dict[str, _Start] = {}
        self._claims: dict[str, tuple[kv.HandOff, float]] = {}

    def begin_step(self, step: Step, after: Any) -> None:
        for command in step.commands:
            with self._failing(command):
                self._execute(command, after)
        for offer in step.offers:
            if offer.push:
                with self._failing(offer):
                    self._offer(offer, "push", after=None)

    def send_layers(self, layers: list[str], after: Any) -> None:
        places = {self._parts.streamed[layer] for layer in layers} - self._sent_layers
        self._sent_layers |= places
        runs: list[tuple[str, range]] = []
        for part, layer in sorted(places):
            follows = runs and runs[-1][0] == part and runs[-1][1].stop == layer
            runs.append((part, range(runs.pop()[1].start if follows else layer, layer + 1)))
        for push in self._pushes:
            for part, run in runs:
                if part in push.parts:
                    push.outgoing.ready(run, part=part, after=after)

    def end_step(self, offers: list[Offer], after: Any) -> None:
        for push in self._end_pushes():
            try:
                push.outgoing.ready(after=after)
            except Exception as error:  # The step's other chunks must still be offered, or they stay pinned.
                push.outgoing.abort(repr(error), wait=False)
        for offer in offers:
            if offer.push:  # A long prefill must not outlast the lease of its first chunks.
                for chunk in self._chunks.get(offer.name, []):
                    if not chunk.done():
                        chunk.renew(self._lease)
            else:
                with self._failing(offer):
                    self._offer(offer, "pull", after)

    def abandon_step(self, offers: list[Offer]) -> None:
        self._end_pushes()
        for offer in offers:
            self._worker.withdraw(offer.name)
            if not offer.push:
                self._outcomes.add(offer, crossdock.Error("the forward pass has failed"))

    def renew(self) -> None:
        """Renews the leases of the requests that this decoder has queued, or is loading."""
        oldest = time.monotonic() - MAX_WAIT_SECONDS
        self._chunks = {name: run for name, run in self._chunks.items() if not all(c.done() for c in run)}
        self._claims = {name: entry for name, entry in self._claims.items() if not entry[0].done()}
        for claim, began in self._claims.values():
            if began > oldest:
                claim.renew(self._lease)
        for name, prefiller in self._expected.items():
            if counterpart := self._counterparts.get(prefiller):
                counterpart.renew(name, self._lease)
        for start in self._starts.values():
            if start.of_id.done() and not start.of_id.error and not start.of_prompt.done():
                if start.overdue:
                    start.mismatched = True
                    start.abort()
                start.overdue = True

    def _execute(self, command: Command, after: Any) -> None:
        match command:
            case Announce(names):
                for name in names:
                    self._worker.offer(name, self._parts.no_blocks(), lease=self._lease, after=False)
            case Withdraw(name):
                self._worker.withdraw(name)
            case Connect(prefiller, manifests):
                self._manifests[prefiller] = manifests
            case Forget(prefiller):
                del self._manifests[prefiller]
                if counterpart := self._counterparts.pop(prefiller, None):
                    counterpart.close()
            case Expect():
                self._expect(command)
            case Load():
                self._load(command, after)
            case Refuse():
                self._outcomes.add(command, ValueError("the scheduler has refused the load"))
            case Cancel(prefiller, name):
                self._cancel(prefiller, name)

    def _offer(self, offer: Offer, mode: Literal["push", "pull"], after: Any) -> None:
        if not (blocks := self._parts.blocks(offer.places)):
            self._outcomes.add(offer, None)  # This rank's layers all wait for the last chunk.
            return
        outgoing = self._worker.offer(
            offer.name, blocks, mode=mode, stream=offer.push, last=offer.last, lease=self._lease, after=after
        )
        self._outcomes.watch(offer, outgoing)
        if offer.push:
            self._pushes.append(_Push(outgoing, frozenset(blocks)))
            self._chunks.setdefault(offer.name, []).append(outgoing)

    def _end_pushes(self) -> list[_Push]:
        pushes, self._pushes = self._pushes, []
        self._sent_layers.clear()
        return pushes

    def _expect(self, expect: Expect) -> None:
        counterpart = self._counterpart(expect.prefiller)
        self._expected[expect.name] = expect.prefiller
        if expect.starts is None:
            counterpart.renew(expect.name, self._lease)  # A proxy may have held the request for a while.
            return
        of_prompt, of_id = (
            counterpart.claim(name, self._parts.no_blocks(), lease=MAX_WAIT_SECONDS, after=False)
            for name in expect.starts
        )
        self._outcomes.watch(expect, of_prompt)
        self._starts[expect.name] = _Start(of_prompt, of_id)

    def _load(self, load: Load, after: Any) -> None:
        self._expected.pop(load.name, None)
        # The offer of a pull was made before the reply that names it, but on another thread.
        within = self._timeout
        if start := self._starts.pop(load.name, None):
            if start.mismatched:
                raise kv.Mismatch("its prefiller has made other tokens of its prompt than this server has")
            if start.of_prompt.error:
                start.abort()
            else:
                within = MAX_WAIT_SECONDS  # The first chunk of a push may take many steps.
        claim = self._counterpart(load.prefiller).claim(
            load.name, self._parts.blocks(load.places), lease=self._lease, within=within, after=after
        )
        self._outcomes.watch(load, claim)
        self._claims[load.name] = claim, time.monotonic()

    def _cancel(self, prefiller: Prefiller, name: str) -> None:
        self._expected.pop(name, None)
        if start := self._starts.pop(name, None):
            start.abort()
        if entry := self._claims.pop(name, None):
            entry[0].abort("its request has ended", wait=False)
        else:
            self._counterpart(prefiller).decline(name)

    def _counterpart(self, prefiller: Prefiller) -> kv.Counterpart:
        """Raises kv.Mismatch if the two caches don't fit. A counterpart that was lost recovers by itself."""
        if prefiller not in self._counterparts:
            self._counterparts[prefiller] = self._worker.connect(self._manifests[prefiller])
        return self._counterparts[prefiller]

    @contextlib.contextmanager
    def _failing(self, command: Command | Offer) -> Iterator[None]:
        """An error fails only its own command."""
        try:
            yield
        except Exception as error:
            if isinstance(command, Offer):
                self._worker.withdraw(command.name)
            if isinstance(command, Offer | Load) or (isinstance(command, Expect) and command.starts):
                self._outcomes.add(command, error)
            else:
                log.debug("%s has failed: %s", type(command).__name__, error)
