"""Sending messages to other workers, and learning that they have gone."""

import contextlib
import os
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

import crossdock
from crossdock.kv._manifest import ID_BYTES, Manifest
from crossdock.kv._protocol import PREFIX, Key, Message

LAST_WORDS_SECONDS = 1.0
_PULSE_SECONDS = 0.25


class Mail:
    def __init__(self, endpoint: crossdock.Endpoint) -> None:
        self.endpoint = endpoint
        self.worker = os.urandom(ID_BYTES)
        self.prefix = PREFIX + self.worker
        # Ordinary memory can't be mapped, so an atomic on it is answered only by a running owner.
        self.ticket = endpoint.export(np.zeros(1, np.uint64))
        self._self = endpoint.open(self.ticket).peer
        self._posted: deque[crossdock.Transfer] = deque()

    def write(self, key: Key, serial: int, kind: str, **fields: Any) -> bytes:
        return (
            PREFIX
            + key.worker
            + Message.encode(self.worker, key.request, key.sending, serial, kind, **fields)
        )

    def post(
        self, peer: crossdock.Peer, letter: bytes, after: Sequence[crossdock.Transfer] = ()
    ) -> crossdock.Transfer:
        transfer = self.endpoint.notify(peer, letter, after=after)
        self._posted.append(transfer)
        return transfer

    def forget_delivered(self) -> None:
        while self._posted and self._posted[0].done():
            self._posted.popleft()

    def ring(self, after: Sequence[crossdock.Transfer] = ()) -> None:
        """Wakes the worker's own thread, once those transfers have succeeded."""
        with contextlib.suppress(ValueError):  # closing the endpoint has woken it
            self.endpoint.notify(self._self, self.prefix, after=after)

    def close(self) -> None:
        """Last words go first: a peer takes the revoked ticket to mean that no more will come."""
        if not self.endpoint.closed:
            crossdock.wait(list(self._posted), timeout=LAST_WORDS_SECONDS)
            self.endpoint.revoke(self.ticket)


class Member:
    """Another worker."""

    def __init__(self, endpoint: crossdock.Endpoint, manifest: Manifest) -> None:
        self.worker = manifest.worker
        self.layouts = manifest.layouts
        self._endpoint = endpoint
        self._word = endpoint.open(manifest.ticket)
        if self._word.nbytes != 8 or self._word.access != "rw":
            raise ValueError("the manifest is damaged: its ticket is not a worker's")
        self.peer = self._word.peer
        self.name = self.peer.name
        self._pulse: crossdock.Transfer | None = None
        self._due = 0.0
        self.failures = 0
        self.error: crossdock.Error | None = None  # of the last failure
        self.closed = False

    def take_pulse(self) -> None:
        """Now and then, asks it a question that fails if it is dead, frozen or closed."""
        if self._pulse is not None and self._pulse.done():
            if error := self._pulse.error:
                self.closed = isinstance(error, crossdock.AccessDenied)
                self.error = (
                    crossdock.PeerLost(f"{self.name!r} has closed or restarted") if self.closed else error
                )
                self.failures += 1
                self._due = 0.0
            self._pulse = None
        elif self._pulse is None and time.monotonic() >= self._due:
            self._pulse, self._due = (
                self._endpoint.fetch_add(self._word, 0),
                time.monotonic() + _PULSE_SECONDS,
            )
