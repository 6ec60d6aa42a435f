"""The handle of one fetch, and the thread that runs it."""

import atexit
import threading
import traceback
from collections.abc import Callable

from crossdock._native import Cancelled, Timeout
from crossdock._runtime.arguments import as_seconds
from crossdock._runtime.fork import ForkGuard
from crossdock._runtime.latch import Latch
from crossdock.weights._fetch import Fetch

_running: set["Update"] = set()


class Update:
    """One fetch, which goes on in the background. `Sink.fetch` makes it."""

    def __init__(self, fetch: Fetch, work: Callable[[], None], commit: Callable[["Update"], None]) -> None:
        self._fetch, self._commit = fetch, commit
        self._error: BaseException | None = None
        self._ended, self._fork_guard = Latch(), ForkGuard()
        self._claim = threading.Lock()  # Taken by the thread when it starts, or by an earlier cancel.
        self._thread = threading.Thread(target=self._run, args=(work,), name="crossdock-weights", daemon=True)

    @property
    def version(self) -> int:
        return self._fetch.version

    @property
    def nbytes(self) -> int:
        """The bytes that have been moved so far."""
        return self._fetch.nbytes

    @property
    def error(self) -> BaseException | None:
        return self._error if self.done() else None

    def done(self) -> bool:
        """Whether the fetch has ended, by success or by failure."""
        return self._ended.is_set

    def wait(self, timeout: float | None = None) -> "Update":
        """Returns once all has arrived, or raises. A wait that is cut short cancels the fetch."""
        seconds = None if timeout is None else as_seconds(timeout, "the timeout")
        self._fork_guard.check("update")
        try:
            in_time = self._ended.wait(seconds)
        finally:
            self.cancel()
        if not in_time and isinstance(self._error, Cancelled):
            raise Timeout(f"version {self.version} did not arrive within {seconds:g} s")
        if self._error:
            raise self._error
        return self

    def cancel(self) -> None:
        """Returns once the fetch has ended. It does nothing to a fetch that had ended already."""
        self._fork_guard.check("update")
        self._fetch.cancelled = True
        if self._claim.acquire(blocking=False):
            self._fetch.close()
            self._error = Cancelled(f"the fetch of version {self.version} never started")
            self._ended.set()
        self._ended.wait()

    def commit(self) -> None:
        """Waits for the fetch, and copies its values into the sink's tensors."""
        self._commit(self.wait())

    def _run(self, work: Callable[[], None]) -> None:
        if not self._claim.acquire(blocking=False):
            return
        _running.add(self)
        try:
            work()
        except BaseException as error:
            _clear_locals(error)
            self._error = error
        finally:
            del work  # An error's traceback keeps this frame too.
            _running.discard(self)
            self._ended.set()


def _clear_locals(error: BaseException | None) -> None:
    """Through its traceback, an error would keep the staging buffer after the sink has let go of it."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


@atexit.register
def _cancel_running() -> None:
    """A thread that is inside torch while the interpreter shuts down aborts the process."""
    for update in list(_running):
        if not update._fork_guard.in_child:
            update.cancel()
            update._thread.join()
