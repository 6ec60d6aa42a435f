"""Times the writes and reads of `crossdock bench`, and checks their bytes."""

import statistics
import time
from dataclasses import dataclass

import numpy as np

import crossdock
from crossdock.cli.memory_pool import MemoryPool, random_bytes

MAX_BLOCKS = 16384
MIN_ROUNDS = 3


@dataclass(frozen=True)
class Case:
    operation: str
    block_size: int
    blocks: int


@dataclass(frozen=True)
class Measurement:
    """One row of the report. The fields are the keys of the JSON."""

    operation: str
    block_size: int
    blocks: int
    transport: str | None
    path: str | None
    seconds: float
    bytes_per_second: float


def cases_for(block_sizes: list[int], pool_bytes: int) -> list[Case]:
    """Writes and reads one word, scattered blocks of each size, and one contiguous half of the pool."""
    half = pool_bytes // 2
    if max(block_sizes) > half:
        raise ValueError(f"a block may take at most half of the pool, which has {pool_bytes:,} bytes")
    shapes = [(8, 1), *((size, min(MAX_BLOCKS, half // size)) for size in block_sizes), (half, 1)]
    return [Case(operation, size, blocks) for size, blocks in shapes for operation in ("write", "read")]


def measure(pool: MemoryPool, remote: crossdock.Remote, case: Case, seconds: float) -> Measurement:
    """Repeats the case for `seconds`. Each side's blocks are a random half of twice as many slots."""
    endpoint, size, random = pool.endpoint, case.block_size, np.random.default_rng()
    local_ids, remote_ids = (random.permutation(2 * case.blocks)[: case.blocks] for _ in range(2))

    def transfer_once() -> crossdock.Transfer:
        here, there = pool.region.blocks(local_ids, size), remote.blocks(remote_ids, size)
        transfer = endpoint.write(here, there) if case.operation == "write" else endpoint.read(there, here)
        transfer.wait()
        return transfer

    # The first round warms up, and its bytes are checked. The local pool may be on a GPU, so the check
    # reaches it as it reaches the remote one, through a ticket.
    ticket = endpoint.export(pool.region)
    spans = endpoint.open(ticket).blocks(local_ids, size), remote.blocks(remote_ids, size)
    source, target = spans if case.operation == "write" else spans[::-1]
    contents = random_bytes(None, source.nbytes)
    pool.store(source, contents)
    first = transfer_once()
    if not np.array_equal(pool.load(target), contents):
        raise crossdock.Error(
            f"the bytes differ after a {case.operation} of {case.blocks} blocks of {size} bytes"
        )
    endpoint.revoke(ticket)

    times: list[float] = []
    deadline = time.monotonic() + seconds
    while len(times) < MIN_ROUNDS or time.monotonic() < deadline:
        start = time.perf_counter()
        transfer_once()
        times.append(time.perf_counter() - start)
    median = statistics.median(times)
    return Measurement(
        case.operation, size, case.blocks, first.transport, first.path, median, first.nbytes / median
    )
