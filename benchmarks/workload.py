"""The blocks that every engine is asked to move, and how a transfer is timed and checked."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray

POOL_BYTES = 1 << 30
Ids = NDArray[np.int64]
Op = Literal["write", "read"]
OPS: tuple[Op, ...] = ("write", "read")


@dataclass(frozen=True)
class Case:
    name: str
    size: int
    count: int

    @property
    def nbytes(self) -> int:
        return self.size * self.count

    @property
    def slots(self) -> int:
        return min(POOL_BYTES // self.size, 1 << 18)

    def pick(self, seed: int) -> Ids:
        return np.random.default_rng(seed).permutation(self.slots)[: self.count].astype(np.int64)


# A prompt of 4,096 tokens fills 16,384 blocks in a model with 32 layers and 8 KV heads of 128 bf16 values.
# A block has 32 KiB if the model is not sharded, and 4 KiB if each rank has one head.
TINY = Case("8 B", 8, 1)
SMALL = Case("4 KiB", 4096, 16384)
LARGE = Case("32 KiB", 32768, 16384)
WHOLE = Case("contiguous", 1 << 28, 1)
CASES = (TINY, SMALL, LARGE, WHOLE)

# Seconds, by engine, operation and case.
Results = dict[tuple[str, str, str], float]


def fill_with_pattern(memory: torch.Tensor, seed: int) -> torch.Tensor:
    """Gives every word a value of its own, so that no misplaced block goes unnoticed."""
    words = memory.view(torch.int64)
    torch.arange(len(words), out=words).mul_(0x1E3779B97F4A7C15).add_(seed)
    if memory.is_cuda:
        torch.cuda.synchronize()
    return memory


def make_pool(device: str) -> torch.Tensor:
    return torch.empty(POOL_BYTES, dtype=torch.uint8, device=device)


def checksum(memory: torch.Tensor, size: int, ids: Ids) -> int:
    rows = memory.view(torch.int64).view(-1, size // 8).sum(1)[torch.from_numpy(ids).to(memory.device)]
    return int((rows * torch.arange(1, len(ids) + 1, device=memory.device)).sum())


def median_seconds(step: Callable[[int], object], max_calls: int, budget: float = 1.0) -> float:
    """Times `step(i)` after one warm-up call.

    The timing stops after `max_calls` calls or `budget` seconds, but never before three calls.
    """
    step(0)
    times: list[float] = []
    deadline = time.monotonic() + budget
    while len(times) < max_calls and (len(times) < 3 or time.monotonic() < deadline):
        index = len(times) + 1
        start = time.perf_counter()
        step(index)
        times.append(time.perf_counter() - start)
    return statistics.median(times)
