"""Tells whether two ranks have called a collective from the same callback.

torch runs a callback inside `then` if its future is complete, with no sign of that but the call stack.
"""

import inspect
import zlib
from collections.abc import Sequence
from types import CodeType
from typing import NamedTuple

import torch

_RUNS_CALLBACKS = torch.futures.Future.set_result.__code__


def callers() -> list[CodeType]:
    """The functions on this thread's stack, innermost first. A callback that has waited is the last."""
    found, frame = [], inspect.currentframe()
    while frame and (code := frame.f_code) is not _RUNS_CALLBACKS:
        found.append(code)
        frame = frame.f_back
    return found


class Fingerprint(NamedTuple):
    """Of the innermost functions of a stack. One of depth 0 matches any stack."""

    depth: int = 0
    digest: int = 0

    def matches(self, stack: Sequence[CodeType]) -> bool:
        return not self.depth or fingerprint(stack[: self.depth]) == self


def fingerprint(stack: Sequence[CodeType]) -> Fingerprint:
    """It leaves out the files' paths, which may differ between hosts."""
    names = repr([(code.co_name, code.co_firstlineno) for code in stack])
    return Fingerprint(len(stack), zlib.crc32(names.encode()))
