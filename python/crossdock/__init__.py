"""Moves tensors between the processes of an LLM cluster, by the best transport for each peer."""

import atexit
from importlib.metadata import version
from pathlib import Path

from crossdock import _native
from crossdock._diagnosis import info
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
    "cmake_prefix",
    "get_include",
    "info",
    "wait",
]


def cmake_prefix() -> str:
    """The folder to put in CMAKE_PREFIX_PATH, so that `find_package(crossdock)` finds this installation."""
    return str(Path(_native.__file__).parent)


def get_include() -> str:
    """The folder of the C++ headers, to give to a compiler with `-I`."""
    return str(Path(cmake_prefix()) / "include")


# The engine's threads must stop before the interpreter frees the tensors that they serve.
atexit.register(_native.shut_down)
