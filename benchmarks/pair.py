"""Runs one engine in two fresh processes. Each case ends with a checksum of both sides."""

import multiprocessing
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch

from benchmarks.engines import Engine
from benchmarks.workload import CASES, OPS, TINY, Case, Op, Results, digest, median_seconds, scramble

PATIENCE = 300


@dataclass(frozen=True)
class Contender:
    name: str
    engine: Callable[[str, str], Engine]
    local: str
    remote: str
    cases: tuple[Case, ...] = CASES


def _run_and_leave(function: Callable[..., None], *args: Any) -> None:
    torch.set_num_threads(1)  # or its idle threads would spin through the next timing
    function(*args)
    os._exit(0)  # the peers' destructors may hang once the other side has gone


@contextmanager
def child(function: Callable[..., None], *args: Any) -> Iterator[Connection]:
    """Runs `function(pipe, *args)` in a fresh process, and gives the other end of the pipe."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(
        target=_run_and_leave, args=(function, theirs, *args)
    )
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        process.kill()
        process.join()


def answer(pipe: Connection) -> Any:
    if not pipe.poll(PATIENCE):
        raise TimeoutError(f"a benchmark's process was silent for {PATIENCE} s")
    return pipe.recv()


def _own(pipe: Connection, contender: Contender) -> None:
    engine = contender.engine("owner", contender.remote)
    pipe.send(engine.card())
    while True:
        request = pipe.recv()
        pipe.send(digest(engine.memory, *request) if request else len(scramble(engine.memory, 1)))


def _time(engine: Engine, op: Op, case: Case, owner: Connection) -> float:
    picks = [(case.pick(2 * n), case.pick(2 * n + 1)) for n in range(8)]
    seconds = median_seconds(
        lambda n: engine.move(op, case.size, *picks[n % 8]), 1_000_000 if case is TINY else 101
    )

    # Afresh, or an earlier round could have left the right bytes there.
    owner.send(None)
    scramble(engine.memory, 2)
    answer(owner)
    local, remote = picks[0]
    engine.move(op, case.size, local, remote)
    owner.send((case.size, remote))
    if answer(owner) != digest(engine.memory, case.size, local):
        raise RuntimeError(f"the bytes differ after a {op} of {case.name}")
    return seconds


def _hold(pipe: Connection, contender: Contender, owner: Connection) -> None:
    engine = contender.engine("holder", contender.local)
    engine.connect(answer(owner))
    owner.send(None)
    scramble(engine.memory, 2)
    answer(owner)
    results: Results = {}
    for case in contender.cases:
        engine.prepare(case)
        for op in OPS:
            results[contender.name, op, case.name] = _time(engine, op, case, owner)
    pipe.send(results)


def measure(contender: Contender) -> Results:
    with child(_own, contender) as owner, child(_hold, contender, owner) as holder:
        results: Results = answer(holder)
        return results
