"""A worker's side of the connector. It obeys the scheduler's steps, and says what has ended.

The model's thread only queues work and collects results. `HandOffs` runs on a thread of its own.
"""

import collections
import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

import crossdock
from crossdock import kv
from crossdock.connectors.vllm._handoffs import HandOffs, Purpose
from crossdock.connectors.vllm._messages import Expect, Load, Offer, Refuse, Report, Step
from crossdock.connectors.vllm._parts import Parts

log = logging.getLogger(__package__)

RENEWALS_PER_LEASE = 6


@dataclass
class Loaded:
    """The requests whose loads have ended. Those that have failed are in both sets."""

    ended: set[str] = field(default_factory=set)
    failed: set[str] = field(default_factory=set)


class Rank:
    """Only the model's thread may call these methods."""

    def __init__(self, name: str, parts: Parts, lease: float) -> None:
        self._parts = parts
        self._endpoint = crossdock.Endpoint(name)
        self._worker = kv.Worker(self._endpoint, parts.caches, keep_finished=True)
        self.manifest = self._worker.manifest
        self._handoffs = HandOffs(self._worker, parts, lease, self._endpoint.timeout)
        self._renewal_seconds = lease / RENEWALS_PER_LEASE
        self._offers: list[Offer] = []  # Those of the step that is under way.
        self._pushing = False
        self._unrecorded: list[kv.HandOff] = []
        self._asleep = False
        self._report: Report | None = None
        self._observations: dict[str, list[float]] = collections.defaultdict(list)
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="crossdock-vllm", daemon=True)
        self._thread.start()

    def begin_step(self, step: Step) -> None:
        """Call this before the forward pass, and after vLLM has queued the work that clears new blocks."""
        if self._offers:
            self.end_step(computed=False)
        if step.commands or step.offers:
            self._offers = step.offers
            self._pushing = any(offer.push for offer in step.offers)
            self._tasks.put(partial(self._handoffs.begin_step, step, self._parts.queued_work()))

    def layer_computed(self, layer: str) -> None:
        if self._pushing and (where := self._parts.streamed.get(layer)):
            self._tasks.put(partial(self._handoffs.send_layer, *where, self._parts.queued_work()))

    def end_step(self, computed: bool = True) -> None:
        """Sends what is left of the step's chunks, or withdraws them if the forward pass has failed."""
        if not self._offers:
            return
        offers, self._offers, self._pushing = self._offers, [], False
        if computed:
            self._tasks.put(partial(self._handoffs.end_step, offers, self._parts.queued_work()))
        else:
            self._tasks.put(partial(self._handoffs.abandon_step, offers))

    def poll(self) -> Loaded | None:
        """Collects what has ended, and returns the loads among it. Running hand-offs cost nothing here."""
        handoffs, skipped = self._worker.finished(), self._handoffs.skipped
        if not handoffs and not skipped and not self._unrecorded:
            return None
        loaded = Loaded()
        handoffs, self._unrecorded = self._unrecorded + handoffs, []
        for handoff in handoffs:
            if (purpose := self._handoffs.purposes.pop(handoff, None)) is None:
                self._unrecorded.append(handoff)  # It has ended before the other thread could record it.
            else:
                self._on_end(purpose, handoff.error, loaded)
                if not handoff.error:
                    self._observe_success(purpose, handoff)
        while skipped:
            self._on_end(*skipped.popleft(), loaded)
        return loaded if loaded.ended else None

    def take_report(self) -> Report | None:
        report, self._report = self._report, None
        return report

    def take_observations(self) -> dict[str, list[float]] | None:
        """The values for each metric since the last call."""
        if not self._observations:
            return None
        observations = dict(self._observations)
        self._observations.clear()
        return observations

    def sleep(self) -> None:
        """Returns once the cache is no longer registered, and no peer can touch it."""
        if not self._asleep:
            self._call(self._worker.sleep)
            self._asleep = True

    def wake(self) -> None:
        if self._asleep:
            self._call(partial(self._worker.wake, self._parts.caches))
            self._asleep = False

    def close(self) -> None:
        self._tasks.put(None)
        self._thread.join()
        with self._endpoint:
            self._worker.close()

    def _on_end(self, purpose: Purpose, error: Exception | None, loaded: Loaded) -> None:
        if isinstance(purpose, Load | Refuse):
            loaded.ended.add(purpose.request)
            if error:
                loaded.failed.add(purpose.request)
                self._observations["failed_loads"].append(1)
                if isinstance(purpose, Load):
                    log.warning("crossdock has not loaded request %s: %s", purpose.request, error)
        elif isinstance(purpose, Offer):
            self._report = self._report or Report()
            self._report.ended_offers.append(purpose.serial)
            if error and not isinstance(error, kv.Aborted):
                self._observations[
                    "expired_offers" if isinstance(error, kv.Expired) else "failed_offers"
                ] += [1]
                log.warning("crossdock frees a request's blocks, which no decoder has taken: %s", error)
        elif isinstance(purpose, Expect):
            # After an error the request goes on too. Its load then fails with the cause.
            self._report = self._report or Report()
            self._report.started_prefills.append(purpose.name)

    def _observe_success(self, purpose: Purpose, handoff: kv.HandOff) -> None:
        if isinstance(purpose, Load):
            self._observations["load_seconds"].append(handoff.seconds)
            self._observations["loaded_bytes"].append(handoff.nbytes)
        elif isinstance(purpose, Offer):
            self._observations["pushed_bytes" if purpose.push else "pulled_bytes"].append(handoff.nbytes)

    def _call(self, function: Callable[[], None]) -> None:
        """Runs a function after all that is queued, and raises its error."""
        outcome: Future[None] = Future()

        def run() -> None:
            try:
                function()
            except Exception as error:
                outcome.set_exception(error)
            else:
                outcome.set_result(None)

        self._tasks.put(run)
        outcome.result()

    def _serve(self) -> None:
        next_renewal = 0.0
        while True:
            task: Callable[[], None] | None
            if (seconds := next_renewal - time.monotonic()) <= 0:
                next_renewal, task = time.monotonic() + self._renewal_seconds, self._handoffs.renew
            else:
                try:
                    task = self._tasks.get(timeout=seconds)
                except queue.Empty:
                    continue
            if task is None:
                return
            try:
                task()
            except Exception:
                log.exception("the connector's thread has failed in a task")
