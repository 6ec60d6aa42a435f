"""How many buckets a fetch reads at a time."""

import math

from crossdock.weights._offer import MAX_BUCKETS

BATCHES_IN_FLIGHT = 3
# A batch should take this long from its posting. Shorter ones cost more calls, and longer ones delay relays.
_BATCH_SECONDS = 0.04


class BatchSize:
    """Each fetch goes on from what the last one found."""

    def __init__(self) -> None:
        self.buckets = 1
        self._least_seconds = math.inf

    def record(self, buckets: int, seconds: float) -> None:
        """Takes the time from a batch's posting to its arrival."""
        self._least_seconds = min(self._least_seconds, seconds := max(seconds, 1e-6))
        # Where a round trip alone takes long, smaller batches would only leave the link idle.
        goal = max(_BATCH_SECONDS, 2 * self._least_seconds)
        self.buckets = max(1, min(int(buckets * goal / seconds), 4 * self.buckets, MAX_BUCKETS))
