"""The events that order a call against other streams. Without a GPU they have nothing to wait for."""

from collections.abc import Callable, Sequence

import torch

__all__ = ["EventHandle", "EventOverlap"]


class EventHandle:
    """Marks the work that has been queued on the current stream so far."""

    def __init__(self) -> None:
        self._event = torch.cuda.current_stream().record_event() if torch.cuda.is_initialized() else None  # type: ignore[no-untyped-call]

    def current_stream_wait(self) -> None:
        if self._event is not None:
            torch.cuda.current_stream().wait_event(self._event)


class EventOverlap:
    """The event that a call returns. Its `event` is None unless the call was asynchronous."""

    def __init__(
        self, event: EventHandle | None = None, extra_tensors: Sequence[torch.Tensor] | None = None
    ) -> None:
        self.event = event
        self.extra_tensors = extra_tensors
        self._hook: Callable[[], object] | None = None
        self._releases = False

    def current_stream_wait(self, release_handle: bool = False) -> None:
        if self.event is None:
            raise AssertionError("there is no event to wait for: the call was not asynchronous")
        self.event.current_stream_wait()
        hook, self._hook = self._hook, None
        if hook:
            hook()
        if release_handle:
            self.event = self.extra_tensors = None

    def register_hook_after_wait(self, hook_after_wait: Callable[[], object]) -> None:
        if self._hook is not None:
            raise AssertionError("the event has a hook already")
        self._hook = hook_after_wait

    def __call__(self, release_handle: bool = False) -> "EventOverlap":
        self._releases = release_handle
        return self

    def __enter__(self) -> "EventOverlap":
        return self

    def __exit__(self, *exception: object) -> None:
        releases, self._releases = self._releases, False
        if self.event is not None:
            self.current_stream_wait(releases)
