"""Moves tensors between the processes of an LLM cluster, by the best transport for each peer."""

import atexit
from importlib.metadata import version

from crossdock import _native
from crossdock._native import (
    AccessDenied,
    Cancelled,
    Endpoint,
    Error,
    LimitExceeded,
    NoRoute,
    Notification,
    Peer,
    PeerLost,
    Region,
    Remote,
    RemoteSpan,
    Span,
    Timeout,
    Transfer,
    info,
    wait,
)

__version__ = version("crossdock")

__all__ = [
    "AccessDenied",
    "Cancelled",
    "Endpoint",
    "Error",
    "LimitExceeded",
    "NoRoute",
    "Notification",
    "Peer",
    "PeerLost",
    "Region",
    "Remote",
    "RemoteSpan",
    "Span",
    "Timeout",
    "Transfer",
    "info",
    "wait",
]

# The engine's threads must stop before the interpreter frees the tensors that they serve.
atexit.register(_native.shut_down)
