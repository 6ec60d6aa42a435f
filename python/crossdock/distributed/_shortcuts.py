"""Runs a blocking send or receive of a small CPU tensor without an operation, if the group has no other work.

An operation costs several times as much as such a message does. Any call that the shortcuts decline, a bad
one included, takes the usual path.
"""

import inspect
import sys
from typing import Any

import torch
import torch.distributed as dist

from crossdock._runtime.tensors import check_tensor
from crossdock.distributed._calls import describe_tagged
from crossdock.distributed._operation import Call, Operation, Rounds
from crossdock.distributed._progress import ProgressEngine
from crossdock.distributed._scheduler import EAGER_BYTES, Scheduler
from crossdock.distributed._tracing import is_profiling

_SEND, _RECV = (inspect.unwrap(function).__code__ for function in (dist.send, dist.recv))


def caller_waits() -> bool:
    """Whether the method that asks was reached from `dist.send` or `dist.recv`, which wait for it at once.

    These call `isend` and `irecv`, so only the stack tells a blocking call from the others.
    """
    try:
        code = sys._getframe(3).f_code
    except ValueError:  # The stack is not that deep.
        return False
    return code is _SEND or code is _RECV


def _no_rounds() -> Rounds:
    yield from ()


class Shortcuts:
    """Each method returns whether it has made the call."""

    def __init__(self, progress: ProgressEngine, size: int) -> None:
        self._progress, self._size = progress, size

    def _apply_to(self, tensor: Any, rank: int, tag: int) -> bool:
        if type(tensor) is not torch.Tensor or not tensor.is_cpu or is_profiling():
            return False
        try:
            check_tensor(tensor, "the tensor")
        except ValueError:
            return False
        return (
            type(tag) is type(rank) is int
            and 0 <= rank < self._size
            and 0 <= tag < 2**63
            and 0 < tensor.nbytes <= EAGER_BYTES
            and tensor.is_contiguous()
        )

    def send(self, tensor: Any, rank: int, tag: int, timeout: float) -> bool:
        if not self._apply_to(tensor, rank, tag):
            return False
        text = describe_tagged(tensor, tag)
        sent = self._progress.run_if_idle(Scheduler.send_at_once, tensor, rank, tag, text)
        if isinstance(sent, bool):
            return sent
        # The message is still on its way, so an operation waits for it, and notices a timeout or a lost rank.
        operation = Operation(Call("send", text, _no_rounds(), [], [], tag), timeout, None)
        operation.transfers.append((rank, sent))
        self._progress.submit(operation, in_background=False, blocks=True)
        self._progress.wait(operation)
        operation.result()
        return True

    def recv(self, tensor: Any, rank: int, tag: int) -> bool:
        return self._apply_to(tensor, rank, tag) and self._progress.run_if_idle(
            Scheduler.receive_at_once, tensor, rank, tag, describe_tagged(tensor, tag)
        )
