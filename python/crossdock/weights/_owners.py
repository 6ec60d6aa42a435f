"""The ranks that one fetch may read from: how far each relay is, and which have failed."""

import logging
import math
import time
from collections.abc import Iterable

from crossdock._native import Cancelled, Endpoint, Error, Remote, Timeout, Transfer
from crossdock.weights._arrays import Integers
from crossdock.weights._offer import FAILED, SOURCE, Contents, Offer

log = logging.getLogger("crossdock.weights")

POLL_SECONDS = 0.002


class Owner:
    """One offer, during one fetch. Once `error` is set, the fetch does not read from it again."""

    def __init__(self, endpoint: Endpoint, offer: Offer, table: Integers, own: Contents) -> None:
        self.offer, self.table = offer, table
        # Relays come before the trainer. Of those with the sink's own shards, the newest is the chain's end.
        self.has_same_shards = offer.started != SOURCE and offer.contents == own
        self.priority = self.has_same_shards, offer.started
        self.error: Error | None = None
        # How many of its first bytes the owner has.
        self.available = 0 if offer.progress else offer.contents.nbytes
        self.poll: Transfer | None = None
        self._endpoint = endpoint
        self._remotes: dict[bytes, Remote] = {}
        self._status = bytearray(2)
        self._last_status = b""
        self._polled_at = self._changed_at = -math.inf

    @property
    def remote(self) -> Remote:
        return self.open(self.offer.ticket, self.offer.contents.nbytes)

    def open(self, ticket: bytes, least_bytes: int) -> Remote:
        """Raises ValueError unless the ticket lets that many bytes be read."""
        if (remote := self._remotes.get(ticket)) is None:
            remote = self._remotes[ticket] = self._endpoint.open(ticket)
        if remote.nbytes < least_bytes or "r" not in remote.access:
            raise ValueError("the offer is malformed: its ticket does not cover its contents")
        return remote

    def fail(self, error: Error | ValueError) -> None:
        """A ValueError is the endpoint's refusal of something in the offer."""
        if self._endpoint.closed or isinstance(error, Cancelled):
            raise Cancelled("the sink's endpoint was closed")
        if self.error is None:
            self.error = error if isinstance(error, Error) else Error(str(error))
            log.warning("a source of version %d has failed: %s", self.offer.version, error)

    def update_progress(self) -> None:
        """Takes the last poll's answer, and starts another poll if that is due. Only for a relay."""
        assert self.offer.progress
        if self.poll is not None and self.poll.done():
            poll, self.poll = self.poll, None
            self.fail(poll.error) if poll.error else self._take_status(self.offer.progress.bucket_ends)
        elif self.poll is None and time.monotonic() >= self._polled_at + POLL_SECONDS:
            self._polled_at = time.monotonic()
            self.poll = self._endpoint.read(self.open(self.offer.progress.ticket, 2)[:2], self._status)

    def close(self) -> None:
        if self.poll is not None:
            cancel_all([self.poll])
        while self._remotes:
            self._remotes.popitem()[1].close()

    def _take_status(self, bucket_ends: list[int]) -> None:
        status = bytes(self._status)
        if (buckets := status[0]) == FAILED:
            self.fail(Error("a relay's own fetch has failed"))
        elif buckets >= len(bucket_ends):
            self.available = self.offer.contents.nbytes
        elif status != self._last_status:
            self.available = bucket_ends[buckets - 1] if buckets else 0
            self._last_status, self._changed_at = status, time.monotonic()
        # A frozen relay on this host can still be read. Only a poll that began late enough shows that.
        elif self._polled_at > self._changed_at + self._endpoint.timeout:
            self.fail(Timeout(f"a relay has shown no sign of life for {self._endpoint.timeout:g} s"))


def cancel_all(transfers: Iterable[Transfer]) -> None:
    """Cancels the transfers. Looking at their errors keeps the endpoint's `close` from raising them."""
    for transfer in transfers:
        transfer.cancel()
        _ = transfer.error
