"""torch's objects for the current device and stream."""

import functools

import torch

from crossdock._runtime.devices import current_stream


def device_of(device: torch.device | str | None = None) -> torch.device:
    """The device, with its index if it is a GPU. The default is the current GPU, or else the CPU."""
    found = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if found.type != "cuda":
        return torch.device(found.type)
    if not torch.cuda.is_available():
        raise ValueError("device is a GPU, and torch sees none")
    return torch.device("cuda", torch.cuda.current_device() if found.index is None else found.index)


def stream_of(device: torch.device) -> torch.cuda.Stream:
    """The current stream of a GPU. A stream always gives the same object, so `is` compares streams."""
    return stream_object(device.index, current_stream(device.index))


@functools.lru_cache(256)
def stream_object(index: int, current: int) -> torch.cuda.Stream:
    """`stream_of` for a caller that has the current stream's handle. torch takes microseconds to make one."""
    return torch.cuda.current_stream(index)
