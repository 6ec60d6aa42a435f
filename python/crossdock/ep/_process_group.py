"""What a group takes from torch.distributed: an all-gather of bytes for its set-up, and a timeout."""

import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist

from crossdock._runtime.text import is_set
from crossdock.ep._lifetime import keep_past_exit
from crossdock.ep._torch_modes import outside_modes

AllGather = Callable[[bytes], list[bytes]]

# The all-gathers of this thread call this function while they wait. It ends the wait by raising.
all_gather_poll: ContextVar[Callable[[], None]] = ContextVar("all_gather_poll", default=lambda: None)


def wait_until(done: Callable[[], bool], check: Callable[[], None] = lambda: None) -> None:
    """Polls, because Ctrl-C can't end torch's own waits. `check` may raise to end the wait too."""
    began = time.monotonic()
    while not done():
        check()
        time.sleep(min((time.monotonic() - began) / 16, 0.02))


def _backend_of(process_group: Any, device: torch.device) -> Any:
    """The process group's backend for tensors on that device, or else for those on any other."""
    for kind in (device, *getattr(process_group, "_device_types", ())):
        with suppress(AttributeError, RuntimeError):
            return process_group._get_backend(kind)
    return process_group


def all_gather_of(process_group: Any, device: torch.device) -> AllGather:
    where = device if process_group.name() == "nccl" else torch.device("cpu")
    # The work of any other backend may not count as completed until something waits for it.
    polls = _backend_of(process_group, where).name() in ("gloo", "nccl")

    def gather(tensor: torch.Tensor) -> list[torch.Tensor]:
        parts = [torch.empty_like(tensor, device=where) for _ in range(process_group.size())]
        work = process_group.allgather([parts], [tensor.to(where)])
        try:
            wait_until(lambda: not polls or work.is_completed(), all_gather_poll.get())
        except BaseException:
            keep_past_exit(process_group)  # Its destructor would wait for the all-gather.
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
    """Whether the user has set a timeout, in an argument or in the environment."""
    return timeout is not None or is_set("CROSSDOCK_TIMEOUT")


def timeout_of(process_group: Any, device: torch.device) -> float:
    """The process group's timeout in seconds. It is torch's default if the group is None, or doesn't say."""
    backend = _backend_of(process_group, device)
    for source in (getattr(backend, "options", None), backend, process_group):
        if (timeout := getattr(source, "_timeout", None)) is not None:
            return float(timeout.total_seconds() if hasattr(timeout, "total_seconds") else timeout)
    return dist.constants.default_pg_timeout.total_seconds()
