"""The host side of the calls that kernels make."""

import atexit
import logging
import weakref
from types import SimpleNamespace
from typing import Any

import numpy as np

from crossdock import _native
from crossdock._native import Endpoint, Error, Region
from crossdock._runtime.devices import torch_with_cuda

_log = logging.getLogger("crossdock.device")


def _finish_kernels(device: str) -> None:
    if device.startswith("cuda") and (torch := torch_with_cuda()):
        torch.cuda.synchronize(device)


def _close(native: _native.DeviceChannel, device: str) -> None:
    try:
        _finish_kernels(device)
    finally:
        native.close()


def _close_and_log(native: _native.DeviceChannel, device: str) -> None:
    try:
        _close(native, device)
    except (Error, RuntimeError, ValueError) as error:
        _log.warning("a device channel has failed: %s", error)


def _handle_of(native: _native.DeviceChannel) -> Any:
    region = native.state()
    if not region.device.startswith("cuda"):
        # Closing can't wait for the CPU's threads, so their handle keeps the words that they poll.
        state = np.asarray(region)
        return np.asarray(
            SimpleNamespace(__array_interface__=state.__array_interface__, kept=(state, native))
        )
    import torch

    return torch.from_dlpack(region)


class DeviceChannel:
    """Lets kernels send bytes of `buffer` to peers, and wait for peers' signals.

    `buffer` is a tensor or a region. The kernels run where it is. `signals` is how many signals peers may
    raise here. `timeout` is how many seconds a kernel waits by default, and is the endpoint's if not given.
    `queue_depth` is how many puts the proxy holds before kernels wait for room.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        buffer: Any,
        *,
        signals: int = 1,
        timeout: float | None = None,
        queue_depth: int | None = None,
    ) -> None:
        region = buffer if isinstance(buffer, Region) else endpoint.register(buffer)
        native = _native.DeviceChannel(endpoint, region, signals, queue_depth, timeout)
        self._native: _native.DeviceChannel | None = native
        self._device = region.device
        # Kernels may still be queued when the channel is collected.
        self._finalizer = weakref.finalize(self, _close_and_log, native, self._device)
        _channels.add(self)
        #: The ticket that a peer needs to raise this channel's signals.
        self.signals_ticket: bytes = native.signals_ticket()
        self._handle = _handle_of(native)

    @property
    def handle(self) -> Any:
        """The kernels' argument: a torch tensor for a GPU, and a numpy array for the CPU."""
        if (native := self._native) is not None:
            native.expect_kernel()
        return self._handle

    def add_peer(self, ticket: bytes, signals_ticket: bytes = b"", *, force_proxy: bool = False) -> int:
        """Connects to a peer's contiguous memory and signals. Returns the peer's number for kernels."""
        return self._open().add_peer(ticket, signals_ticket, force_proxy)

    def path(self, peer: int) -> str:
        """How puts reach the peer: by "stores", or through the proxy by "nic", "gpu" or "transfers"."""
        return self._open().path(peer)

    def check(self) -> None:
        """Waits for the GPU's kernels and for their puts, and raises the channel's first failure."""
        native = self._open()
        _finish_kernels(self._device)
        native.check()

    def close(self) -> None:
        """Waits and raises as `check` does, unless that has raised already, and then releases everything."""
        native = self._native
        if native is None:
            return
        try:
            _close(native, self._device)
        except Exception:  # After Ctrl-C, the call can be repeated.
            self._forget()
            raise
        self._forget()

    def __enter__(self) -> "DeviceChannel":
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            self.close()
        else:
            self._finalizer()
            self._forget()

    def _open(self) -> _native.DeviceChannel:
        if (native := self._native) is None:
            raise ValueError("the device channel is closed")
        return native

    def _forget(self) -> None:
        self._finalizer.detach()
        self._native = None


_channels: "weakref.WeakSet[DeviceChannel]" = weakref.WeakSet()


# Puts need their endpoint. This runs before the package's handler closes that, since it is registered later.
@atexit.register
def _close_all() -> None:
    for channel in list(_channels):
        channel._finalizer()
