"""The demo's own process: it starts the ranks, serves their directory, and ends them all if one fails."""

import importlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

import torch
import transformers  # noqa: F401 - so that its absence is found before any rank starts

import crossdock
from crossdock import directory
from crossdock.cli.demo.job import Job, Outcome
from crossdock.cli.demo.rank import Rank, Report, Seat

Ranks = dict[BaseProcess, Connection]


def prepare(device: str | None) -> str:
    """Returns the device to use. For the CPU, it imports what the ranks will inherit."""
    if device is None:
        usable = any(row["name"] == "cuda_ipc" and row["usable"] for row in crossdock.info()["transports"])
        device = "cuda:0" if usable and torch.cuda.is_available() else "cpu"
    if device == "cpu":
        importlib.import_module("crossdock.cli.demo.model")
    elif not (device.startswith("cuda") and torch.cuda.is_available()):
        raise ValueError(f"torch {torch.__version__} can't use the device {device!r} here")
    return device


@contextmanager
def started(job: Job, prompt: str) -> Iterator[Ranks]:
    """Forks if it can, so call it before starting a thread or computing with torch."""
    # A fork saves each rank seconds of imports, but CUDA doesn't survive one.
    context: Any = multiprocessing.get_context("fork" if job.recipe.device == "cpu" else "spawn")
    everyone = context.Barrier(sum(job.tp_sizes.values()))
    # The seats keep their pipes open here, so the death of one rank isn't also an error in the next.
    seats = []
    for (side, size), router in zip(job.tp_sizes.items(), context.Pipe(), strict=True):
        pipes = [context.Pipe() for _ in range(1, size)]
        told = prompt if side == "prefill" else ""
        seats.append(Seat(job, side, 0, everyone, router, [near for near, _ in pipes], told))
        seats += [Seat(job, side, rank, everyone, far, [], "") for rank, (_, far) in enumerate(pipes, 1)]
    ranks: Ranks = {}
    try:
        for seat in seats:
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(seat, theirs), name=seat.name, daemon=True)
            process.start()
            ranks[process] = ours
            theirs.close()
        yield ranks
    finally:
        # All stop before any dies, so that none lives to warn of a lost peer.
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for process in ranks:
                if process.pid and process.is_alive():
                    os.kill(process.pid, number)
        for process in ranks:
            process.join()


def outcome_of(job: Job, ranks: Ranks) -> Outcome:
    key = directory.new_key()  # for this run alone, so the demo writes no file
    with directory.Server(key=key) as server:
        reports = _gather(ranks, server.address, key)
    prefill, decode = reports[: job.tp_sizes["prefill"]], reports[job.tp_sizes["prefill"] :]
    ways = {way for report in reports for way in report.ways}
    return Outcome(
        **prefill[0].findings,
        **decode[0].findings,
        device=job.recipe.device,
        mode=job.mode,
        prefill=[report.holding for report in prefill],
        decode=[report.holding for report in decode],
        transport="+".join(sorted({transport for transport, _ in ways})),
        path="+".join(sorted({path for _, path in ways})),
        blocks=sum(report.holding.blocks for report in decode),
        nbytes=sum(report.holding.nbytes for report in decode),
        seconds=max(report.clock for report in decode) - min(report.clock for report in prefill),
    )


def _gather(ranks: Ranks, address: str, key: str) -> list[Report]:
    for process, pipe in ranks.items():
        with _alive(process):
            pipe.send((address, key))
    reports: dict[BaseProcess, Report] = {}
    while len(reports) < len(ranks):
        ready, failures = wait(list(ranks.values())), []
        # A death goes before the failures that it has caused.
        for process, pipe in ranks.items():
            if pipe in ready:
                with _alive(process):
                    answer = pipe.recv()
                if isinstance(answer, Report):
                    reports[process] = answer
                else:
                    failures.append(f"{process.name} failed: {answer}")
        if failures:
            raise crossdock.Error(failures[0])
    return [reports[process] for process in ranks]


@contextmanager
def _alive(process: BaseProcess) -> Iterator[None]:
    try:
        yield
    except (EOFError, OSError):
        process.join()
        status = process.exitcode or 0
        how = f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"status {status}"
        raise crossdock.PeerLost(f"{process.name} ended with {how}") from None


def _serve(seat: Seat, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the demo's process ends the ranks
    orphaned = threading.Thread(target=_die_with_parent, daemon=True)
    orphaned.start()
    answer: Report | str
    try:
        rank = Rank(seat, *pipe.recv())
        answer = rank.run()
    except Exception as error:
        answer = " ".join(str(error).split()) or type(error).__name__
    with suppress(OSError):
        pipe.send(answer)
    # It stays, with all that it has open: leaving would make its peers fail too, and hide the cause.
    orphaned.join()


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
    os._exit(1)
