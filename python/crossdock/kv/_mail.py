"""Sending messages to other workers, and waking a worker's own thread."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

import crossdock
from crossdock.kv._manifest import ID_BYTES, Manifest
from crossdock.kv._pending import OnEnd, PendingTransfers
from crossdock.kv._protocol import PREFIX, Key, Message

LAST_WORDS_SECONDS = 1.0
# Starts a wake-up for one hand-off, whose number follows. No msgpack map starts with it.
WAKE = b"\0"


class Mail:
    def __init__(self, endpoint: crossdock.Endpoint) -> None:
        self.endpoint = endpoint
        self.worker = os.urandom(ID_BYTES)
        self.prefix = PREFIX + self.worker
        self.pending = PendingTransfers()
        # Ordinary memory can't be mapped, so an atomic on it is answered only by a running owner.
        self.ticket = endpoint.export(np.zeros(1, np.uint64))
        self._self = endpoint.open(self.ticket).peer

    def write(self, key: Key, serial: int, kind: str, **fields: Any) -> bytes:
        return (
            PREFIX
            + key.worker
            + Message.encode(self.worker, key.request, key.sending, serial, kind, **fields)
        )

    def post(
        self,
        peer: crossdock.Peer,
        letter: bytes,
        after: Sequence[crossdock.Transfer] = (),
        on_end: OnEnd | None = None,
    ) -> None:
        self.pending.add(self.endpoint.notify(peer, letter, after=after), on_end)

    def ring(self, number: int | None = None, after: Sequence[crossdock.Transfer] = ()) -> None:
        """Wakes the worker's own thread, for the hand-off of that number, once `after` have succeeded."""
        body = b"" if number is None else WAKE + number.to_bytes(8, "little")
        with contextlib.suppress(ValueError):  # closing the endpoint has woken it
            self.post(self._self, self.prefix + body, after)

    def close(self) -> None:
        """Last words go first: a peer takes the revoked ticket to mean that no more will come."""
        self.pending.close(LAST_WORDS_SECONDS)
        if not self.endpoint.closed:
            self.endpoint.revoke(self.ticket)


class Member:
    """Another worker."""

    def __init__(self, endpoint: crossdock.Endpoint, manifest: Manifest) -> None:
        self.worker = manifest.worker
        self.layouts = manifest.layouts
        self.ticket = manifest.ticket
        self.word = endpoint.open(manifest.ticket)  # an atomic on it is a heartbeat
        if self.word.nbytes != 8 or self.word.access != "rw":
            raise ValueError("the manifest is damaged: its ticket is not a worker's")
        self.peer = self.word.peer
        self.name = self.peer.name
        self.closed = False
