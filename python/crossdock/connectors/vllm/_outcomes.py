"""What has ended on one rank. Other threads sort it, so that the model's thread only has to take it."""

import logging
import threading
from dataclasses import dataclass, field

from crossdock import kv
from crossdock.connectors.vllm._messages import Expect, Load, Offer, Refuse, Report

log = logging.getLogger(__package__)

Purpose = Offer | Expect | Load | Refuse


@dataclass
class Ended:
    loads: set[str] = field(default_factory=set)  # By request.
    failed_loads: set[str] = field(default_factory=set)  # These are in `loads` too.
    report: Report = field(default_factory=Report)
    observations: dict[str, list[float]] = field(default_factory=dict)  # The values for each metric.

    def observe(self, metric: str, value: float) -> None:
        self.observations.setdefault(metric, []).append(value)


class Outcomes:
    """Any thread may add an outcome, and one thread takes them."""

    def __init__(self) -> None:
        self._ended: Ended | None = None
        self._lock = threading.Lock()
        self._added = threading.Condition(self._lock)

    def take(self, timeout: float) -> Ended | None:
        """If nothing has ended since the last call, waits up to `timeout` seconds."""
        if self._ended is None and not timeout:
            return None
        with self._lock:
            if self._ended is None:
                self._added.wait(timeout)
            ended, self._ended = self._ended, None
        return ended

    def watch(self, purpose: Purpose, handoff: kv.HandOff) -> None:
        handoff.add_done_callback(lambda done: self.add(purpose, done.error, done))

    def add(self, purpose: Purpose, error: Exception | None, handoff: kv.HandOff | None = None) -> None:
        """Without a hand-off, the purpose has failed before one was made, or has needed none."""
        if isinstance(purpose, Load) and error:
            log.warning("crossdock has not loaded request %s: %s", purpose.request, error)
        elif isinstance(purpose, Offer) and error and not isinstance(error, kv.Aborted):
            log.warning("crossdock frees a request's blocks, which no decoder has taken: %s", error)
        with self._lock:
            ended = self._ended = self._ended or Ended()
            if isinstance(purpose, Offer):
                _end_offer(ended, purpose, error, handoff)
            elif isinstance(purpose, Expect):
                # After an error the request goes on too. Its load then fails with the cause.
                ended.report.started_prefills.append(purpose.name)
            else:
                _end_load(ended, purpose.request, error, handoff)
            self._added.notify()


def _end_offer(ended: Ended, offer: Offer, error: Exception | None, handoff: kv.HandOff | None) -> None:
    ended.report.ended_offers.append(offer.serial)
    if error and not isinstance(error, kv.Aborted):
        ended.observe("expired_offers" if isinstance(error, kv.Expired) else "failed_offers", 1)
    elif handoff and not error:
        ended.observe("pushed_bytes" if offer.push else "pulled_bytes", handoff.nbytes)


def _end_load(ended: Ended, request: str, error: Exception | None, handoff: kv.HandOff | None) -> None:
    ended.loads.add(request)
    if handoff and not error:
        ended.observe("load_seconds", handoff.seconds)
        ended.observe("loaded_bytes", handoff.nbytes)
    else:
        ended.failed_loads.add(request)
        ended.observe("failed_loads", 1)
