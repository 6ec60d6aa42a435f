"""Keeps track of the native groups that this process has open, and closes them safely."""

import atexit
import math
import time
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import torch

from crossdock import _native
from crossdock._runtime.fork import ForkGuard
from crossdock.ep._process_group import wait_until


@dataclass
class _Entry:
    owner: "weakref.ref[object]"
    device: torch.device
    fork_guard: ForkGuard = field(default_factory=ForkGuard)
    pool: object = None  # The GPU pool, which must live until the group has left.
    closed: bool = False  # A closed group stays listed while a stuck rank still maps its memory.
    left: bool = False  # The last `leave` took effect. One from a signal handler within a wait does not.
    stream: torch.cuda.Stream | None = None  # The stream of the latest call.


def _synchronize(device: torch.device, check: Callable[[], None]) -> None:
    """Waits for the whole device, since a graph may be replaying on any stream.

    The wait runs in another thread, so that this one can go on calling `check`.
    """
    executor = ThreadPoolExecutor(1)
    try:
        work = executor.submit(torch.cuda.synchronize, device)
    except RuntimeError:  # No thread can start while the interpreter exits.
        torch.cuda.synchronize(device)
        return
    finally:
        executor.shutdown(wait=False)
    wait_until(work.done, check)
    work.result()


def _wait_for_device(native: _native.ExpertGroup, entry: _Entry, timeout: float) -> bool:
    """Waits for queued calls, until Ctrl-C or `timeout` ends them. Returns whether that failed a call."""
    deadline, interrupted = time.monotonic() + timeout, False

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
        except ValueError:  # The group has left already.
            return False
    return False


class _OpenGroups:
    """Holds each native group until it has been closed.

    Closing waits for the device and for peers, so the garbage collector must not do it: that could break a
    CUDA graph's capture, or stall another group. A group whose owner has been dropped is instead closed when
    the next group is made, or at exit.
    """

    def __init__(self) -> None:
        self._open: dict[_native.ExpertGroup, _Entry] = {}

    def add(self, native: _native.ExpertGroup, owner: object, device: torch.device) -> None:
        self._open[native] = _Entry(weakref.ref(owner), device)

    def keep_pool(self, native: _native.ExpertGroup, pool: object) -> None:
        self._open[native].pool = pool

    def set_stream(self, native: _native.ExpertGroup, stream: torch.cuda.Stream) -> None:
        if entry := self._open.get(native):
            entry.stream = stream

    def dropped(self) -> list[_native.ExpertGroup]:
        return [native for native, entry in list(self._open.items()) if entry.closed or entry.owner() is None]

    def is_closed(self, native: _native.ExpertGroup) -> bool:
        return native not in self._open or self._open[native].closed

    def is_closing(self, native: _native.ExpertGroup) -> bool:
        entry = self._open.get(native)
        return entry is not None and entry.closed and not entry.left

    def wait_for_device(self, native: _native.ExpertGroup) -> None:
        entry = self._open.get(native)
        if entry is not None and entry.device.type == "cuda" and not entry.fork_guard.in_child:
            _wait_for_device(native, entry, math.inf)

    def leave(self, *natives: _native.ExpertGroup, timed: bool = False) -> bool:
        """With `timed`, queued calls get only the endpoint's timeout. Returns whether that failed a call."""
        failed = False
        for native in filter(self._open.__contains__, natives):
            entry, in_handler = self._open[native], native.in_signal_handler()
            may_have_kernels = (
                entry.device.type == "cuda"
                and not entry.fork_guard.in_child
                and not (entry.closed and entry.left)
            )
            if may_have_kernels and not in_handler:
                failed |= _wait_for_device(native, entry, native.timeout() if timed else math.inf)
            native.leave()
            entry.left = not in_handler
            if entry.left:
                entry.pool = None
        return failed

    def close(self, *natives: _native.ExpertGroup, timed: bool = False) -> bool:
        """All the groups leave before any waits for its peers, since ranks may list them in any order."""
        failed = self.leave(*natives, timed=timed)
        for native in filter(self._open.__contains__, natives):
            self._open[native].closed = True
            if native.close():
                self._open.pop(native, None)
        return failed

    def close_all(self) -> None:
        self.close(*self._open)


open_groups = _OpenGroups()
atexit.register(open_groups.close_all)
