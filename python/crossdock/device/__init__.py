"""Lets your own kernels send data to peers. `crossdock.device.triton` has the calls for Triton's kernels."""

from crossdock.device._channel import DeviceChannel

__all__ = ["DeviceChannel"]
