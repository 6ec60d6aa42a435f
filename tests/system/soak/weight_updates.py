"""A round of weight updates. The holder fetches from the owner, and relays the same version back to it."""

import contextlib
import time
from dataclasses import dataclass

import crossdock
import numpy as np
from crossdock import weights
from harness.memory import RandomBytes

from system.soak.checks import Guarded, random_contents, require, require_one_of, retry_until_fenced

SHAPE = ROWS, COLUMNS = 512, 1024


@dataclass(frozen=True)
class UpdatePlan:
    columns: slice  # The holder's.


@dataclass(frozen=True)
class Version:
    """Two versions with the same `base` differ in few values, so a delta pays."""

    number: int
    base: RandomBytes

    def values(self):
        values = self.base.take(2 * ROWS * COLUMNS).view(np.uint16)
        values[np.random.default_rng(self.number).integers(values.size, size=values.size // 200)] += 1
        return values.reshape(SHAPE)


class Replica:
    """A sink for some columns. Between rounds, its tensor holds what the last round left there."""

    def __init__(self, endpoint, columns):
        self.columns = columns
        self._memory = Guarded(2 * ROWS * (columns.stop - columns.start), "a sink's tensor")
        self._tensor = self._memory.bytes.view(np.uint16).reshape(ROWS, -1)
        self._expected = self._tensor.copy()
        shard = weights.Shard(self._tensor.view(np.float16), SHAPE, (0, columns.start))
        self.sink = weights.Sink(endpoint, {"matrix": shard})

    def require_untouched(self):
        require(np.array_equal(self._tensor, self._expected), "late write: in a sink's tensor")
        self._memory.require_guards()

    def fetch(self, offers, in_place, count):
        self.require_untouched()
        self._in_place, self._held = in_place, self.sink.version
        return retry_until_fenced(lambda: self.sink.fetch(offers, in_place=in_place), count)

    def finish(self, update, version):
        """Returns whether the update succeeded."""
        with contextlib.suppress(crossdock.Error):
            update.wait()
        if self._in_place:
            self._held, self._expected = None, self._tensor.copy()
        self.require_untouched()
        if update.error is None:
            update.commit()
            self._held, self._expected = version.number, version.values()[:, self.columns]
            require_one_of(self._tensor, [self._expected])
        require(self.sink.version == self._held, f"a sink claims {self.sink.version}, not {self._held}")
        return update.error is None

    def close(self):
        self.sink.close()
        self.require_untouched()


class InferenceRank:
    """The holder's side."""

    def __init__(self, session):
        self._session = session
        start = session.rng.choice((0, 32, 77))
        self._replica = Replica(session.endpoint, slice(start, start + session.rng.choice((320, 701))))

    def run_round(self, pause):
        """Returns whether the update succeeded."""
        session, replica, rng = self._session, self._replica, self._session.rng
        session.plan = UpdatePlan(replica.columns)
        session.send(session.plan)
        version, offers = session.receive()
        session.worker.idle(pause)
        in_place, cancels = rng.random() < 0.5, rng.random() < 0.1
        update = replica.fetch(offers, in_place, session.count)
        try:
            session.send(self._relay_offer(update))
            if cancels:
                update.cancel()
        finally:
            succeeded = replica.finish(update, version)
        session.send(None)
        retired_early = session.receive()
        if not succeeded:
            allowed = (crossdock.PeerLost, crossdock.Timeout)
            allowed += (crossdock.AccessDenied,) * retired_early + (crossdock.Cancelled,) * cancels
            require(isinstance(update.error, allowed), f"unexplained error: {update.error!r}")
            session.count(f"weights {type(update.error).__name__}")
            return False
        session.count("weights in place" if in_place else "weights staged")
        session.count(
            "weights by delta", update.nbytes < ROWS * (replica.columns.stop - replica.columns.start)
        )
        return True

    def _relay_offer(self, update):
        """Returns None if the fetch has already failed, since the sink then has nothing of that version."""
        try:
            offer = self._replica.sink.offer()
        except (ValueError, crossdock.Timeout):
            require(update.error is not None, "a sink whose fetch has not failed has nothing to offer")
            return None
        return None if update.error else offer

    def close(self):
        self._replica.close()


class Trainer:
    """The owner's side. Each of its two sources has half of the rows."""

    def __init__(self, session):
        self._session = session
        self._matrix = np.zeros(SHAPE, np.uint16)
        self._sources = [
            weights.Source(
                session.endpoint, {"matrix": weights.Shard(rows.view(np.float16), SHAPE, (top, 0))}
            )
            for top, rows in zip((0, ROWS // 2), np.split(self._matrix, 2), strict=True)
        ]
        self._version = Version(0, random_contents(session.rng))
        self._replica = None

    def serve(self, plan):
        session, rng = self._session, self._session.rng
        self._replica = self._replica or Replica(session.endpoint, plan.columns)
        version, offers = self._publish(changes_all=rng.random() < 0.3)
        session.send((version, offers))
        relay = session.receive()
        update = relay and self._replica.fetch([relay], rng.random() < 0.5, session.count)
        try:
            if early := rng.random() < 0.2:
                time.sleep(rng.choice((0, 0.001)))
                self._retire()
                # This version takes the retired one's memory, while the holder may still be reading.
                self._publish(changes_all=True)
            session.receive()
        finally:
            self._retire()
            if update and self._replica.finish(update, version):
                session.count("weights relayed")
        session.send(early)

    def _publish(self, changes_all):
        rng = self._session.rng
        base = random_contents(rng) if changes_all else self._version.base
        version = self._version = Version(self._version.number + 1, base)
        self._matrix[:] = version.values()
        offers = [source.publish(version.number, delta=rng.random() < 0.8) for source in self._sources]
        self._matrix[:] = 0
        return version, offers

    def _retire(self):
        for source in self._sources:
            source.retire(self._version.number)

    def close(self):
        for source in self._sources:
            source.close()
        if self._replica:
            self._replica.close()
