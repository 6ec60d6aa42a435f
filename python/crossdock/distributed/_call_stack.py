"""Tells whether two ranks have called a collective from the same callback.

torch runs a callback inside `then` if its future is complete, with no sign of that but the call stack.
"""

import inspect
import zlib
from collections.abc import Sequence
from types import CodeType

import torch

_RUNS_CALLBACKS = torch.futures.Future.set_result.__code__


def callers() -> list[CodeType]:
    """The functions on this thread's stack, innermost first. A callback that has waited is the last."""
    found, frame = [], inspect.currentframe()
    while frame and (code := frame.f_code) is not _RUNS_CALLBACKS:
        found.append(code)
        frame = frame.f_back
    return found


def fingerprint(stack: Sequence[CodeType]) -> bytes:
    """A digest of each function. It leaves out the files' paths, which may differ between hosts."""
    digests = (zlib.crc32(f"{code.co_name}:{code.co_firstlineno}".encode()) for code in stack)
    return b"".join(digest.to_bytes(4, "little") for digest in digests)


def matches(theirs: bytes, stack: Sequence[CodeType]) -> bool:
    """As far as the shorter goes, since a callback that ran at once has its attacher's stack beneath it."""
    ours = fingerprint(stack)
    return ours.startswith(theirs) or theirs.startswith(ours)
