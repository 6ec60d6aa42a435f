"""A worker's use of notifications: messages to other workers, and wake-ups for its own event loop."""

import contextlib
import os
from collections.abc import Sequence

import crossdock
from crossdock._runtime import heartbeat
from crossdock._runtime.messages import encode
from crossdock._runtime.wakeup import Waker
from crossdock.kv._manifest import WORKER_ID_BYTES
from crossdock.kv._pending import OnEnd, PendingTransfers
from crossdock.kv._protocol import PREFIX, Body, Packet, SessionKey

# How long `close` waits for the messages that are still on their way.
FLUSH_SECONDS = 1.0
# A wake-up for one hand-off is this byte and then the hand-off's serial. No packet starts with this byte.
_WAKE_UP = b"\0"


class Messenger:
    """Holds the worker's identity, and every transfer that the worker has posted."""

    def __init__(self, endpoint: crossdock.Endpoint) -> None:
        self.endpoint = endpoint
        self.worker_id = os.urandom(WORKER_ID_BYTES)
        self.ticket = heartbeat.export_word(endpoint)
        self.pending = PendingTransfers()
        # Several workers may share an endpoint, so each has a prefix of its own.
        self._prefix = PREFIX + self.worker_id
        self._waker = Waker(endpoint, endpoint.open(self.ticket).peer, self._prefix, self.pending.add)

    def send(
        self,
        peer: crossdock.Peer,
        key: SessionKey,
        serial: int,
        body: Body,
        after: Sequence[crossdock.Transfer] = (),
        on_end: OnEnd | None = None,
    ) -> None:
        """Sends a message once all of `after` have succeeded. Raises ValueError on a closed endpoint."""
        packet = encode(Packet(self.worker_id, key.request, key.sending, serial, body))
        self.pending.add(self.endpoint.notify(peer, PREFIX + key.worker_id + packet, after=after), on_end)

    def tell(self, peer: crossdock.Peer, key: SessionKey, serial: int, body: Body) -> None:
        """Sends a message whose failure changes nothing here."""
        # A closed endpoint raises ValueError. The remote worker learns of that from its heartbeats.
        with contextlib.suppress(ValueError):
            self.send(peer, key, serial, body)

    def wake(self) -> None:
        """Makes `receive` return. Any thread may call this."""
        self._waker.wake()

    def wake_after(self, serial: int, transfers: Sequence[crossdock.Transfer]) -> None:
        """Makes `receive` return a hand-off's serial as soon as all of the transfers have succeeded.

        `pending` reports their ends too, but only at its next poll.
        """
        self._waker.wake(transfers, _WAKE_UP + serial.to_bytes(8, "little"))

    def receive(self, timeout: float) -> tuple[list[tuple[crossdock.Peer, bytes]], list[int]]:
        """Waits up to `timeout` seconds for a message or a wake-up.

        Returns the packets that have come, each with its author, and the serials of the woken hand-offs.
        """
        packets, woken = [], []
        for notification in self.endpoint.notifications(timeout, self._prefix):
            data = notification.payload[len(self._prefix) :]
            if data.startswith(_WAKE_UP):
                woken.append(int.from_bytes(data[len(_WAKE_UP) :], "little"))
            elif data:
                packets.append((notification.peer, data))
        return packets, woken

    def close(self) -> None:
        """Flushes and then revokes, because peers take the revoked ticket to mean that nothing more comes."""
        self.pending.close(FLUSH_SECONDS)
        if not self.endpoint.closed:
            self.endpoint.revoke(self.ticket)
