"""Fingerprints of call stacks, which tell whether two ranks called a collective from the same callback.

If a future is already complete, torch runs a callback inside `then`. Only the call stack shows that the code
is running in a callback.
"""

import inspect
import zlib
from collections.abc import Sequence
from types import CodeType

import torch

_RUNS_CALLBACKS = torch.futures.Future.set_result.__code__


def current_stack() -> list[CodeType]:
    """Returns the functions on this thread's stack, innermost first, from the one that called the backend.

    In a callback that ran after its future completed, the list ends with that callback.
    """
    found, frame = [], inspect.currentframe()
    while frame and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    while frame and (code := frame.f_code) is not _RUNS_CALLBACKS:
        found.append(code)
        frame = frame.f_back
    return found


def fingerprint(stack: Sequence[CodeType]) -> bytes:
    """Returns four bytes for each function. File paths are left out, because they may differ by host."""
    digests = (zlib.crc32(f"{code.co_name}:{code.co_firstlineno}".encode()) for code in stack)
    return b"".join(digest.to_bytes(4, "little") for digest in digests)


def matches(theirs: bytes, stack: Sequence[CodeType]) -> bool:
    """Compares another rank's fingerprint with a stack, as far as the shorter of the two goes.

    A callback that ran inside `then` has extra frames: those of the code that attached the callback.
    """
    ours = fingerprint(stack)
    return ours.startswith(theirs) or theirs.startswith(ours)
