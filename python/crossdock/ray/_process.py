"""The state that all of a process's transfers share: the endpoint, and the device for CUDA tensors."""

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
    """Returns the endpoint that carries this process's tensors. The first call makes the endpoint."""
    global _endpoint
    with _lock:
        if _endpoint is None:
            _endpoint = crossdock.Endpoint(f"ray-{os.getpid()}", listen=_listen_address())
        return _endpoint


def _listen_address() -> str | None:
    """Defaults to Ray's address for this node, because the rest of the cluster is known to reach that."""
    if is_set("CROSSDOCK_LISTEN") or not ray.is_initialized():
        return None
    host: str = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
    return f"[{host}]" if ":" in host else host


def set_device(device: torch.device | str | None) -> None:
    """Chooses the device on which this process receives CUDA tensors. None restores the default."""
    global _device
    chosen = None if device is None else torch.device(device)
    if chosen is not None and chosen.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {str(device)!r}")
    if chosen is not None and chosen.type == "cuda" and chosen.index is None:
        # Fix the index now. Each thread has its own current device, and Ray receives on another thread.
        chosen = torch.device("cuda", torch.cuda.current_device())
    _device = chosen


def device_for_cuda_tensors() -> torch.device:
    if _device is not None:
        return _device
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
