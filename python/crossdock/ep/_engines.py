"""When the engines of this process's groups are closed."""

import atexit
import math
import os
import time
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from crossdock import _native
from crossdock.ep._process_group import wait_until


@dataclass
class _Entry:
    owner: "weakref.ref[object]"
    device: torch.device
    pid: int
    pool: object = None  # kept until it has left
    closed: bool = False  # and still here, since a stuck rank maps its memory
    left: bool = False  # the last `leave` took effect, which it can't within one of the group's own waits
    stream: torch.cuda.Stream | None = None  # of the last call


def _synchronize(device: torch.device, check: Callable[[], None]) -> None:
    """In another thread, so that this one can go on checking. A graph may be replaying on any stream."""
    executor = ThreadPoolExecutor(1)
    try:
        work = executor.submit(torch.cuda.synchronize, device)
    except RuntimeError:  # no thread can start at exit
        torch.cuda.synchronize(device)
        return
    finally:
        executor.shutdown(wait=False)
    wait_until(work.done, check)
    work.result()


def _wait_for_device(native: _native.ExpertGroup, entry: _Entry, patience: float) -> bool:
    """Ends the kernels' waits at Ctrl-C, or after `patience`. Returns whether that has failed a call."""
    deadline, interrupted = time.monotonic() + patience, False

    def check() -> None:
        nonlocal interrupted
        if not interrupted and time.monotonic() > deadline:
            interrupted = True
            native.interrupt()

    try:
        for stream in (torch.cuda.current_stream(entry.device), entry.stream):
            if stream is not None:
                wait_until(stream.query, check)
        _synchronize(entry.device, check)
    except BaseException:
        native.interrupt()
        raise
    if interrupted:
        try:
            native.check()
        except _native.Error:
            return True
        except ValueError:  # it has left already
            return False
    return False


class _Engines:
    """Those that are open.

    Closing waits for the device and for peers, which is no work for the garbage collector: it could spoil a
    capture, or stall another group. So one that is dropped is closed when the next group is made, or at exit.
    """

    def __init__(self) -> None:
        self._open: dict[_native.ExpertGroup, _Entry] = {}

    def add(self, native: _native.ExpertGroup, owner: object, device: torch.device) -> None:
        self._open[native] = _Entry(weakref.ref(owner), device, os.getpid())

    def keep_pool(self, native: _native.ExpertGroup, pool: object) -> None:
        self._open[native].pool = pool

    def note_stream(self, native: _native.ExpertGroup, stream: torch.cuda.Stream) -> None:
        if entry := self._open.get(native):
            entry.stream = stream

    def dropped(self) -> list[_native.ExpertGroup]:
        return [native for native, entry in list(self._open.items()) if entry.closed or entry.owner() is None]

    def is_closing(self, native: _native.ExpertGroup) -> bool:
        entry = self._open.get(native)
        return entry is not None and entry.closed and not entry.left

    def leave(self, *natives: _native.ExpertGroup, timed: bool = False) -> bool:
        """If `timed`, queued calls get only the endpoint's timeout. Returns whether that has failed one."""
        failed = False
        for native in filter(self._open.__contains__, natives):
            entry, nested = self._open[native], native.is_nested()
            may_run = (
                entry.device.type == "cuda" and entry.pid == os.getpid() and not (entry.closed and entry.left)
            )
            if may_run and not nested:
                failed |= _wait_for_device(native, entry, native.timeout() if timed else math.inf)
            native.leave()
            entry.left = not nested
            if entry.left:
                entry.pool = None
        return failed

    def close(self, *natives: _native.ExpertGroup, timed: bool = False) -> bool:
        """All leave before any waits, since ranks need not hold their groups in the same order."""
        failed = self.leave(*natives, timed=timed)
        for native in filter(self._open.__contains__, natives):
            self._open[native].closed = True
            if native.close():
                self._open.pop(native, None)
        return failed

    def close_all(self) -> None:
        self.close(*self._open)


engines = _Engines()
atexit.register(engines.close_all)
