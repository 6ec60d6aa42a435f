"""What all of a process's transfers share: an endpoint, and the device for arriving CUDA tensors."""

import os
import threading

import ray
import torch

import crossdock
from crossdock._runtime.text import is_set

_lock = threading.Lock()
_endpoint: crossdock.Endpoint | None = None
_device: torch.device | None = None


def endpoint() -> crossdock.Endpoint:
    """The endpoint that carries this process's tensors. It is made at first use."""
    global _endpoint
    with _lock:
        if _endpoint is None:
            _endpoint = crossdock.Endpoint(f"ray-{os.getpid()}", listen=_listen_address())
        return _endpoint


def _listen_address() -> str | None:
    """The cluster is known to reach the node at Ray's address for it."""
    if is_set("CROSSDOCK_LISTEN") or not ray.is_initialized():
        return None
    host: str = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
    return f"[{host}]" if ":" in host else host


def set_device(device: torch.device | str | None) -> None:
    """Says where CUDA tensors arrive in this process. None restores the default."""
    global _device
    chosen = None if device is None else torch.device(device)
    if chosen is not None and chosen.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {str(device)!r}")
    if chosen is not None and chosen.type == "cuda" and chosen.index is None:
        # The current device belongs to a thread, and Ray receives arguments on another.
        chosen = torch.device("cuda", torch.cuda.current_device())
    _device = chosen


def device_for_cuda_tensors() -> torch.device:
    if _device is not None:
        return _device
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
