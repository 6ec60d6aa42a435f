"""The threads that run futures' callbacks. The scheduler's thread can't, since a callback may wait for it."""

import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

_NAME = "crossdock-future"


class CallbackThreads:
    """Any thread may call it."""

    def __init__(self) -> None:
        # A callback may wait for another future, so each running callback needs a thread of its own.
        self._executor = ThreadPoolExecutor(sys.maxsize, _NAME)
        self._late_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()

    def run(self, callback: Callable[[], None]) -> None:
        try:
            self._executor.submit(callback)
        except RuntimeError:  # The executor shuts down when the main thread returns.
            thread = threading.Thread(target=callback, name=_NAME, daemon=False)
            try:
                thread.start()
                self._late_threads.add(thread)
            except RuntimeError:  # The interpreter is exiting, and starts no more threads.
                callback()

    def stop(self) -> None:
        """Lets each thread exit once it has no callback to run."""
        self._executor.shutdown(wait=False)

    def join(self) -> None:
        """Waits for all callbacks, unless it is called from one."""
        if not threading.current_thread().name.startswith(_NAME):
            self._executor.shutdown()
            for thread in list(self._late_threads):
                thread.join()
