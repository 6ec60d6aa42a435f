"""Keeps the host memory of freed snapshots for a while, so that the next snapshot can use it again.

Faulting in fresh pages takes longer than the copy into them. A trainer publishes tensors of the same sizes at
every step, so buffers are matched by their exact size. A snapshot thus overwrites every byte of a buffer
before any reader can see the buffer.
"""

import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

MAX_BYTES = 4 << 30
MAX_IDLE_SECONDS = 30.0
# malloc reuses smaller blocks by itself.
MIN_BUFFER_BYTES = 64 << 10


class _IdleBuffer(NamedTuple):
    storage: torch.UntypedStorage
    expires_at: float


class FreeList:
    """Idle buffers by size, bounded in total bytes and in idle time. Any thread may use the list."""

    def __init__(self, max_bytes: int = MAX_BYTES, max_idle_seconds: float = MAX_IDLE_SECONDS) -> None:
        self.nbytes = 0
        self._max_bytes, self._max_idle_seconds = max_bytes, max_idle_seconds
        self._lock = threading.Lock()
        self._by_size: dict[int, deque[_IdleBuffer]] = {}  # No queue is empty, and each has its oldest first.
        self._timer_is_set = False

    def take(self, sizes: Sequence[int]) -> list[torch.UntypedStorage | None]:
        """Returns a buffer of each size, or None where the caller must allocate one.

        The list frees as many bytes as the caller must allocate, so that idle buffers do not raise the peak
        memory of the snapshots.
        """
        with self._lock:
            found = [self._pop(size) if size in self._by_size else None for size in sizes]
            missed = (size for size, buffer in zip(sizes, found, strict=True) if buffer is None)
            limit = self.nbytes - sum(size for size in missed if size >= MIN_BUFFER_BYTES)
            while self._by_size and self.nbytes > limit:
                self._pop(next(iter(self._by_size)))
            return found

    def put(self, storages: Iterable[torch.UntypedStorage]) -> None:
        """Keeps the buffers that fit. Nothing may be able to read or write them any more."""
        expires_at = time.monotonic() + self._max_idle_seconds
        with self._lock:
            for storage in storages:
                if MIN_BUFFER_BYTES <= (size := storage.nbytes()) <= self._max_bytes - self.nbytes:
                    self._by_size.setdefault(size, deque()).append(_IdleBuffer(storage, expires_at))
                    self.nbytes += size
            self._set_timer()

    def _pop(self, size: int) -> torch.UntypedStorage:
        buffers = self._by_size[size]
        storage = buffers.popleft().storage
        if not buffers:
            del self._by_size[size]
        self.nbytes -= size
        return storage

    def _set_timer(self) -> None:
        if self._timer_is_set or not self._by_size:
            return
        expires_at = min(buffers[0].expires_at for buffers in self._by_size.values())
        timer = threading.Timer(expires_at - time.monotonic(), self._expire)
        timer.name, timer.daemon = "crossdock-snapshots", True
        try:
            timer.start()
            self._timer_is_set = True
        except RuntimeError:  # With no thread to free the buffers later, keep none.
            self._by_size.clear()
            self.nbytes = 0

    def _expire(self) -> None:
        with self._lock:
            now = time.monotonic()
            for size, buffers in list(self._by_size.items()):
                while buffers and buffers[0].expires_at <= now:
                    self._pop(size)
            self._timer_is_set = False
            self._set_timer()
