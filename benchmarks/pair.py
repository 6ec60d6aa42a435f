"""Times one engine between two new processes. After each case, both sides' checksums must agree."""

import multiprocessing
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch

from benchmarks.engines import Engine
from benchmarks.mps import mps
from benchmarks.workload import (
    CASES,
    OPS,
    TINY,
    Case,
    Op,
    Results,
    checksum,
    fill_with_pattern,
    median_seconds,
)

REPLY_SECONDS = 300


@dataclass(frozen=True)
class Contender:
    """An engine in one configuration. `local` is the holder's device, and `remote` is the owner's."""

    name: str
    engine: Callable[[str, str], Engine]
    local: str
    remote: str
    cases: tuple[Case, ...] = CASES
    needs_mps: bool = False  # Both sides run kernels, which would otherwise take turns on the one GPU.


def _run_and_exit(function: Callable[..., None], *args: Any) -> None:
    torch.set_num_threads(1)  # torch's idle threads would otherwise spin during the next timing.
    function(*args)
    os._exit(0)  # Other engines' destructors may hang once the other side has gone.


@contextmanager
def child(function: Callable[..., None], *args: Any) -> Iterator[Connection]:
    """Runs `function(pipe, *args)` in a new process, and yields the other end of the pipe."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(
        target=_run_and_exit, args=(function, theirs, *args)
    )
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        process.kill()
        process.join()


def receive_from(pipe: Connection) -> Any:
    if not pipe.poll(REPLY_SECONDS):
        raise TimeoutError(f"a benchmark's process was silent for {REPLY_SECONDS} s")
    return pipe.recv()


def run_owner(pipe: Connection, contender: Contender) -> None:
    """Answers a request of (size, ids) with a checksum, and a request of None by refilling the memory."""
    engine = contender.engine("owner", contender.remote)
    pipe.send(engine.metadata())
    while True:
        request = pipe.recv()
        pipe.send(checksum(engine.memory, *request) if request else len(fill_with_pattern(engine.memory, 1)))


def _time(engine: Engine, op: Op, case: Case, owner: Connection) -> float:
    picks = [(case.pick(2 * n), case.pick(2 * n + 1)) for n in range(8)]
    seconds = median_seconds(
        lambda n: engine.move(op, case.size, *picks[n % 8]), 1_000_000 if case is TINY else 101
    )

    # Refill both sides first, because an earlier round has left the right bytes in the target.
    owner.send(None)
    fill_with_pattern(engine.memory, 2)
    receive_from(owner)
    local, remote = picks[0]
    engine.move(op, case.size, local, remote)
    owner.send((case.size, remote))
    if receive_from(owner) != checksum(engine.memory, case.size, local):
        raise RuntimeError(f"the bytes differ after a {op} of {case.name}")
    return seconds


def _run_holder(pipe: Connection, contender: Contender, owner: Connection) -> None:
    engine = contender.engine("holder", contender.local)
    engine.connect(receive_from(owner))
    owner.send(None)
    fill_with_pattern(engine.memory, 2)
    receive_from(owner)
    results: Results = {}
    for case in contender.cases:
        engine.prepare(case)
        for op in OPS:
            results[contender.name, op, case.name] = _time(engine, op, case, owner)
    pipe.send(results)


def measure(contender: Contender) -> Results:
    with (
        mps() if contender.needs_mps else nullcontext(),
        child(run_owner, contender) as owner,
        child(_run_holder, contender, owner) as holder,
    ):
        results: Results = receive_from(holder)
        return results
