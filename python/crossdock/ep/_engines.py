"""When the engines of this process's groups are closed."""

import atexit
import os
import weakref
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

    def dropped(self) -> list[_native.ExpertGroup]:
        return [native for native, entry in list(self._open.items()) if entry.closed or entry.owner() is None]

    def leave(self, *natives: _native.ExpertGroup) -> None:
        for native in filter(self._open.__contains__, natives):
            entry = self._open[native]
            if entry.device.type == "cuda" and entry.pid == os.getpid() and not entry.closed:
                try:
                    wait_until(torch.cuda.current_stream(entry.device).query)
                except BaseException:
                    native.interrupt()
                    raise
                torch.cuda.synchronize(entry.device)
            native.leave()
            entry.pool = None

    def close(self, *natives: _native.ExpertGroup) -> None:
        """All leave before any waits, since ranks need not hold their groups in the same order."""
        self.leave(*natives)
        for native in filter(self._open.__contains__, natives):
            self._open[native].closed = True
            if native.close():
                self._open.pop(native, None)

    def close_all(self) -> None:
        self.close(*self._open)


engines = _Engines()
atexit.register(engines.close_all)
