"""Learning that a peer has died, frozen or closed.

Each process exports one word, and its peers add 0 to that word at intervals. The word is in ordinary memory,
which no peer can map, so only a running owner can answer. A heartbeat fails in one of three ways:

PeerLost      The owner has died, or has closed its endpoint.
AccessDenied  The owner has revoked the word's ticket, which is how it says that it has left.
Timeout       The owner is frozen, or can't be reached.

What a failure means is the caller's policy. A timeout fails a hand-off, but only delays a collective.
"""

import math
import time

import numpy as np

from crossdock._native import Endpoint, Error, Remote, Transfer

INTERVAL_SECONDS = 0.25


def export_word(endpoint: Endpoint) -> bytes:
    """Returns the ticket through which peers send heartbeats to this process, until it is revoked."""
    return endpoint.export(np.zeros(1, np.uint64))


def is_word(remote: Remote) -> bool:
    """Whether an opened ticket can have come from `export_word`."""
    return remote.nbytes == 8 and remote.access == "rw"


class Heartbeat:
    """The heartbeats to one peer, of which at most one is in flight. Use it from one thread at a time.

    A caller that polls needs only `poll`. A caller that is told when transfers end calls `send` at intervals,
    and `take_error` after each end.
    """

    def __init__(self, endpoint: Endpoint, word: Remote) -> None:
        self._endpoint = endpoint
        self._word = word
        self._transfer: Transfer | None = None
        self._sent_at = -math.inf

    @property
    def pending(self) -> bool:
        """Whether a heartbeat has been sent whose outcome `take_error` has not yet seen."""
        return self._transfer is not None

    def send(self) -> Transfer:
        """Sends a heartbeat. None may be pending."""
        self._sent_at = time.monotonic()
        self._transfer = self._endpoint.fetch_add(self._word, 0)
        return self._transfer

    def take_error(self) -> Error | None:
        """Returns the pending heartbeat's error if it has failed. Each error is returned once."""
        if self._transfer is None or not self._transfer.done():
            return None
        ended, self._transfer = self._transfer, None
        return ended.error

    def poll(self, now: float) -> Error | None:
        """Returns the last heartbeat's error, or else sends one if that is due. `now` is monotonic time."""
        error = self.take_error()
        if error is None and self._transfer is None and now - self._sent_at >= INTERVAL_SECONDS:
            self.send()
        return error

    def cancel(self) -> None:
        if self._transfer is not None:
            self._transfer.cancel()
