"""When the engines of this process's groups are closed."""

import atexit
import os
import weakref

import torch

from crossdock import _native


class _Engines:
    """Those that are open.

    Closing waits for the device and for peers, which is no work for the garbage collector: it could spoil a
    capture, or stall another group. So one that is dropped is closed when the next group is made, or at exit.
    """

    def __init__(self) -> None:
        self._open: dict[_native.ExpertGroup, tuple[weakref.ref[object], torch.device, int]] = {}

    def add(self, native: _native.ExpertGroup, owner: object, device: torch.device) -> None:
        self._open[native] = weakref.ref(owner), device, os.getpid()

    def dropped(self) -> list[_native.ExpertGroup]:
        return [native for native, (owner, _, _) in list(self._open.items()) if owner() is None]

    def leave(self, *natives: _native.ExpertGroup) -> None:
        for native in filter(self._open.__contains__, natives):
            _, device, pid = self._open[native]
            if device.type == "cuda" and pid == os.getpid():
                torch.cuda.synchronize(device)
            native.leave()

    def close(self, *natives: _native.ExpertGroup) -> None:
        """All leave before any waits, since ranks need not hold their groups in the same order."""
        self.leave(*natives)
        for native in natives:
            native.close()
            self._open.pop(native, None)

    def close_all(self) -> None:
        self.close(*self._open)


engines = _Engines()
atexit.register(engines.close_all)
