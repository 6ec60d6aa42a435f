"""What a group takes from torch.distributed: an exchange of bytes, and a timeout."""

import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist

from crossdock._runtime.text import is_set
from crossdock.ep._lifetime import keep_past_exit
from crossdock.ep._modes import outside_modes

AllGather = Callable[[bytes], list[bytes]]

# What the exchanges of this thread call while they wait. It ends them by raising.
exchange_check: ContextVar[Callable[[], None]] = ContextVar("exchange_check", default=lambda: None)


def wait_until(done: Callable[[], bool], check: Callable[[], None] = lambda: None) -> None:
    """torch's own waits don't heed Ctrl-C."""
    began = time.monotonic()
    while not done():
        check()
        time.sleep(min((time.monotonic() - began) / 16, 0.02))


def _backend_of(process_group: Any, device: torch.device) -> Any:
    """What carries tensors of that device, or else of any other."""
    for kind in (device, *getattr(process_group, "_device_types", ())):
        with suppress(AttributeError, RuntimeError):
            return process_group._get_backend(kind)
    return process_group


def all_gather_of(process_group: Any, device: torch.device) -> AllGather:
    where = device if process_group.name() == "nccl" else torch.device("cpu")
    # Another backend's work may never say that it is complete until it is waited for.
    polls = _backend_of(process_group, where).name() in ("gloo", "nccl")

    def gather(tensor: torch.Tensor) -> list[torch.Tensor]:
        parts = [torch.empty_like(tensor, device=where) for _ in range(process_group.size())]
        work = process_group.allgather([parts], [tensor.to(where)])
        try:
            wait_until(lambda: not polls or work.is_completed(), exchange_check.get())
        except BaseException:
            keep_past_exit(process_group)  # whose destructor would wait for the call
            raise
        work.wait()
        return [part.cpu() for part in parts]

    @outside_modes
    def all_gather(ours: bytes) -> list[bytes]:
        lengths = [int(length) for length in gather(torch.tensor([len(ours)], device="cpu"))]
        padded = torch.frombuffer(bytearray(ours.ljust(max(lengths))), dtype=torch.uint8)
        return [part.numpy().tobytes()[:length] for part, length in zip(gather(padded), lengths, strict=True)]

    return all_gather


def is_timeout_set(timeout: float | None) -> bool:
    """By the user, in an argument or in the environment."""
    return timeout is not None or is_set("CROSSDOCK_TIMEOUT")


def timeout_of(process_group: Any, device: torch.device) -> float:
    """How many seconds it waits for a rank; or torch's default, if it doesn't say, or is None."""
    backend = _backend_of(process_group, device)
    for holder in (getattr(backend, "options", None), backend, process_group):
        if (timeout := getattr(holder, "_timeout", None)) is not None:
            return float(timeout.total_seconds() if hasattr(timeout, "total_seconds") else timeout)
    return dist.constants.default_pg_timeout.total_seconds()
