"""Noticing that an object has been inherited through fork()."""

import os


class ForkGuard:
    """Remembers the process that made it. An object that owns threads, sockets or GPU state keeps one.

    A forked child has a copy of such an object but none of its threads. The child must not use the copy, and
    must not close it either, because the parent still uses the same sockets and shared memory.
    """

    def __init__(self) -> None:
        self._pid = os.getpid()

    @property
    def in_child(self) -> bool:
        return os.getpid() != self._pid

    def check(self, what: str, error: type[Exception] = ValueError) -> None:
        """Raises `error` in a forked child. `what` names the object, as in "worker"."""
        if os.getpid() != self._pid:
            raise error(f"a forked child can't use its parent's {what}")
