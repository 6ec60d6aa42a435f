"""Working on a CUDA stream, and waiting for one. None stands for the stream of a call on CPU tensors."""

import contextlib
from collections.abc import Callable

import torch

from crossdock import _native
from crossdock._runtime.devices import current_stream

# Most of a call's kernels end within this time, which is about what the shortest sleep takes.
_SPIN_SECONDS = 200e-6
_NO_STREAM = contextlib.nullcontext()

# Returns the handle of a GPU's current stream. torch's own function is quicker, once CUDA has started.
current_handle: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", current_stream)


def using(stream: torch.cuda.Stream | None) -> contextlib.AbstractContextManager[None]:
    """Makes a stream and its device current."""
    return _Using(stream) if stream else _NO_STREAM


class _Using(contextlib.AbstractContextManager[None]):
    """Does what `torch.cuda.device` and `torch.cuda.stream` do, in a fifth of their time."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream

    def __enter__(self) -> None:
        # Select the device first. A new thread's device is GPU 0, and restoring that device's stream would
        # create a CUDA context there.
        stream, index = self._stream, self._stream.device_index
        self._device = torch.cuda._exchange_device(index)
        self._previous = torch._C._cuda_getCurrentStream(index)
        torch._C._cuda_setStream(stream.stream_id, index, stream.device_type)

    def __exit__(self, *raised: object) -> None:
        torch._C._cuda_setStream(*self._previous)
        torch.cuda._maybe_exchange_device(self._device)


def still_busy(stream: torch.cuda.Stream | None) -> torch.cuda.Stream | None:
    """Gives a stream a moment to run its work. Returns the stream if it still has some."""
    if stream and _native.await_stream(stream.cuda_stream, stream.device_index, _SPIN_SECONDS):
        return None
    return stream


def drain(stream: torch.cuda.Stream | None) -> None:
    """Waits for a stream after a failure."""
    if stream:
        with contextlib.suppress(RuntimeError):  # A GPU that has failed runs nothing more.
            stream.synchronize()
