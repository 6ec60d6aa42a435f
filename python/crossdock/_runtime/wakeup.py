"""Waking a thread that is blocked in `Endpoint.notifications`."""

from collections.abc import Callable, Sequence

from crossdock._native import Endpoint, Peer, Transfer


class Waker:
    """Wakes the thread that waits for notifications with `prefix`, by notifying the endpoint itself.

    One blocking call can then wait for peers' messages, for other threads and for transfers.

    `own_peer` is the endpoint as its own peer: the `peer` of any of its own tickets, once opened.
    `retain` must keep each transfer that it is given until that has ended. Closing an endpoint cancels a
    transfer whose handle is kept, but waits for one whose handle was dropped, and raises its error.
    """

    def __init__(
        self, endpoint: Endpoint, own_peer: Peer, prefix: bytes, retain: Callable[[Transfer], object]
    ) -> None:
        self._endpoint = endpoint
        self._own_peer = own_peer
        self._prefix = prefix
        self._retain = retain

    def wake(self, after: Sequence[Transfer] = (), body: bytes = b"") -> None:
        """Sends the prefix and `body` once all of `after` have succeeded. Any thread may call this.

        No wake-up comes if one of `after` fails, or if the endpoint's notification queue is full. The waiting
        thread therefore needs a timeout too.
        """
        try:
            self._retain(self._endpoint.notify(self._own_peer, self._prefix + body, after=after))
        except ValueError:  # The endpoint has closed, and that has woken the thread.
            return
