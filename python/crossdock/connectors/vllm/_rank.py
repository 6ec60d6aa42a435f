"""A worker's side of the connector. It executes the scheduler's steps, and says what has ended.

The model's thread only queues work and collects results. `HandOffs` runs on a thread of its own.
"""

import time
from functools import partial

import crossdock
from crossdock import kv
from crossdock.connectors.vllm._handoffs import HandOffs
from crossdock.connectors.vllm._messages import Offer, Report, Step
from crossdock.connectors.vllm._outcomes import Ended, Outcomes
from crossdock.connectors.vllm._parts import Parts
from crossdock.connectors.vllm._tasks import TaskThread

RENEWALS_PER_LEASE = 6
# vLLM takes an empty step every millisecond while a request waits for its cache, which uses half of a core.
# So such a step waits for a hand-off to end. A new request can't end that wait, which is therefore limited
# to half of the time for which nothing has happened, and to this.
MAX_IDLE_WAIT_SECONDS = 0.025


class Rank:
    """Only the model's thread may call these methods."""

    def __init__(self, name: str, parts: Parts, lease: float, may_wait: bool = True) -> None:
        """`may_wait` is false if an empty step of this rank may hold up another rank's work."""
        self._parts = parts
        self._endpoint = crossdock.Endpoint(name)
        self._worker = kv.Worker(self._endpoint, parts.caches)
        self.manifest = self._worker.manifest
        self._outcomes = Outcomes()
        self._handoffs = HandOffs(self._worker, parts, self._outcomes, lease, self._endpoint.timeout)
        self._offers: list[Offer] = []  # Those of the step that is under way.
        self._only_streams = False  # Whether its batches carry all that it offers.
        self._batch_sizes = batch_sizes(len(parts.streamed))
        self._batches_left: list[int] = []  # The sizes of this step's unsent batches, with the next one last.
        self._batch: list[str] = []
        self._may_wait = may_wait
        self._idle_since: float | None = None
        self._wait_seconds = 0.0  # For the next poll.
        self._asleep = False
        self._report: Report | None = None
        self._observations: dict[str, list[float]] = {}
        self._thread = TaskThread(self._handoffs.renew, lease / RENEWALS_PER_LEASE)

    def begin_step(self, step: Step) -> None:
        """Call this before the forward pass, and after vLLM has queued the work that clears new blocks."""
        if self._offers:
            self.end_step(computed=False)
        if step.awaits_push and not step.commands and self._may_wait:
            now = time.monotonic()
            self._idle_since = self._idle_since or now
            self._wait_seconds = min((now - self._idle_since) / 2, MAX_IDLE_WAIT_SECONDS)
        else:
            self._idle_since, self._wait_seconds = None, 0.0
        self._offers = step.offers
        pushes = 0
        for offer in step.offers:
            pushes += offer.push
        if pushes:
            self._batches_left, self._batch = self._batch_sizes[::-1], []
        self._only_streams = pushes == len(step.offers) and self._parts.all_streamed
        if pushes or step.commands:
            self._thread.put(partial(self._handoffs.begin_step, step, self._parts.queued_work()))

    def layer_computed(self, layer: str) -> None:
        if self._batches_left and layer in self._parts.streamed:
            self._batch.append(layer)
            if len(self._batch) == self._batches_left[-1]:
                self._batches_left.pop()
                task = partial(self._handoffs.send_layers, self._batch, self._parts.queued_work())
                self._thread.put(task, urgent=not self._batches_left)
                self._batch = []

    def end_step(self, computed: bool = True) -> None:
        """Sends what is left of the step's chunks, or withdraws them if the forward pass has failed."""
        if not self._offers:
            return
        offers, self._offers = self._offers, []
        if computed:
            # Once the last batch has left, the step's end may have only leases to renew.
            urgent = bool(self._batches_left) or not self._only_streams
            self._thread.put(partial(self._handoffs.end_step, offers, self._parts.queued_work()), urgent)
        else:
            self._thread.put(partial(self._handoffs.abandon_step, offers))
        self._batches_left = []

    def poll(self) -> Ended | None:
        """Takes what has ended, and returns it if a load is among it. Running hand-offs cost nothing here."""
        seconds, self._wait_seconds = self._wait_seconds, 0.0
        if (ended := self._outcomes.take(seconds)) is None:
            return None
        self._idle_since = None
        # vLLM may poll several times before it takes these two.
        self._report = self._report.joined(ended.report) if self._report else ended.report
        for metric, values in self._observations.items():
            ended.observations[metric] = values + ended.observations.get(metric, [])
        self._observations = ended.observations
        return ended if ended.loads else None

    def take_report(self) -> Report | None:
        report, self._report = self._report, None
        return report

    def take_observations(self) -> dict[str, list[float]] | None:
        """The values for each metric since the last call."""
        if not self._observations:
            return None
        observations, self._observations = self._observations, {}
        return observations

    def sleep(self) -> None:
        """Returns once the cache is no longer registered, and no peer can touch it."""
        if not self._asleep:
            self._thread.call(self._worker.sleep)
            self._asleep = True

    def wake(self) -> None:
        if self._asleep:
            self._thread.call(partial(self._worker.wake, self._parts.caches))
            self._asleep = False

    def close(self) -> None:
        self._thread.close()
        with self._endpoint:
            self._worker.close()


def batch_sizes(layers: int) -> list[int]:
    """How many layers are pushed together, from the first batch to the last.

    Each batch takes the GIL from the model for a while, so there are few: a quarter of the layers that are
    left. That delays the end only on a link that needs over three quarters of the model's time.
    """
    sizes = []
    while layers:
        sizes.append(-(-layers // 4))
        layers -= sizes[-1]
    return sizes
