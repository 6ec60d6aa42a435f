"""The connector's thread, and the queue through which the model's thread gives it work."""

import collections
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

log = logging.getLogger(__package__)

# After a task, the thread looks for more this much later without being woken. To wake a thread costs the
# model's thread more than all else that a hook does.
LINGER_SECONDS = 0.002

Task = Callable[[], None]


class TaskThread:
    """Runs tasks in order, and `tick` every `tick_seconds`. Only one other thread may call the methods."""

    def __init__(self, tick: Task, tick_seconds: float) -> None:
        self._tick, self._tick_seconds = tick, tick_seconds
        self._tasks: collections.deque[Task | None] = collections.deque()
        self._lingering = False
        self._doorbell = threading.Lock()  # A semaphore: a release ends the thread's next wait.
        self._thread = threading.Thread(target=self._serve, name="crossdock-vllm", daemon=True)
        self._thread.start()

    def put(self, task: Task | None, urgent: bool = True) -> None:
        """A task that is not urgent may wait for LINGER_SECONDS. None ends the thread."""
        self._tasks.append(task)
        # Only this thread releases the lock, so a lock that is seen to be held stays held.
        if (urgent or not self._lingering) and self._doorbell.locked():
            self._doorbell.release()

    def call(self, task: Task) -> None:
        """Runs a task after all that are queued, and raises its error."""
        outcome: Future[None] = Future()

        def run() -> None:
            try:
                task()
            except Exception as error:
                outcome.set_exception(error)
            else:
                outcome.set_result(None)

        self.put(run)
        outcome.result()

    def close(self) -> None:
        self.put(None)
        self._thread.join()

    def _serve(self) -> None:
        next_tick = 0.0
        while True:
            if (now := time.monotonic()) >= next_tick:
                next_tick = now + self._tick_seconds
                _run(self._tick)
            elif self._tasks:
                self._lingering = True
                if (task := self._tasks.popleft()) is None:
                    return
                _run(task)
            elif self._lingering:
                self._doorbell.acquire(timeout=LINGER_SECONDS)
                # The loop looks at the queue once more after this, so no task is left without a wake-up.
                self._lingering = bool(self._tasks)
            else:
                self._doorbell.acquire(timeout=next_tick - now)


def _run(task: Task) -> None:
    try:
        task()
    except Exception:
        log.exception("the connector's thread has failed in a task")
