"""What `crossdock bench` measures."""

import statistics
import time
from dataclasses import dataclass

import numpy as np

import crossdock
from crossdock.cli.memory_pool import Pool, noise

BLOCKS = 16384


@dataclass(frozen=True)
class Case:
    operation: str
    block_size: int
    blocks: int
    slots: int


@dataclass(frozen=True)
class Figure:
    operation: str
    block_size: int
    blocks: int
    transport: str | None
    path: str | None
    seconds: float
    bytes_per_second: float


def cases_for(sizes: list[int], pool_bytes: int) -> list[Case]:
    """One word, each size of block, and one contiguous half of the pool."""
    if max(sizes) > pool_bytes // 2:
        raise ValueError(f"a block may take at most half of the pool, which has {pool_bytes:,} bytes")
    shapes = [(8, 1), *((size, min(BLOCKS, pool_bytes // size // 2)) for size in sizes), (pool_bytes // 2, 1)]
    return [
        Case(operation, size, blocks, 2 * blocks)
        for size, blocks in shapes
        for operation in ("write", "read")
    ]


def measure(pool: Pool, remote: crossdock.Remote, case: Case, seconds: float) -> Figure:
    endpoint, size, random = pool.endpoint, case.block_size, np.random.default_rng()
    ours, theirs = (random.permutation(case.slots)[: case.blocks] for _ in range(2))

    def move() -> crossdock.Transfer:
        here, there = pool.region.blocks(ours, size), remote.blocks(theirs, size)
        transfer = endpoint.write(here, there) if case.operation == "write" else endpoint.read(there, here)
        transfer.wait()
        return transfer

    # The first round warms up, and is checked. A ticket reaches this side's memory, wherever it is.
    ticket = endpoint.export(pool.region)
    ends = endpoint.open(ticket).blocks(ours, size), remote.blocks(theirs, size)
    source, target = ends if case.operation == "write" else ends[::-1]
    contents = noise(None, source.nbytes)
    pool.store(source, contents)
    transfer = move()
    if not np.array_equal(pool.load(target), contents):
        raise crossdock.Error(
            f"the bytes differ after a {case.operation} of {case.blocks} blocks of {size} bytes"
        )
    endpoint.revoke(ticket)

    times: list[float] = []
    deadline = time.monotonic() + seconds
    while len(times) < 3 or time.monotonic() < deadline:
        start = time.perf_counter()
        move()
        times.append(time.perf_counter() - start)
    median = statistics.median(times)
    return Figure(
        case.operation, size, case.blocks, transfer.transport, transfer.path, median, transfer.nbytes / median
    )
