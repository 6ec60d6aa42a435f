"""The demo's parent process: starts the ranks, serves their directory, and ends all if one fails."""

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
import transformers  # noqa: F401 - A missing package is reported here, before any rank starts.

import crossdock
from crossdock import directory
from crossdock.cli.demo.config import DemoConfig
from crossdock.cli.demo.rank import Rank, RankReport, RankSpec
from crossdock.cli.demo.results import DemoResult

RankPipes = dict[BaseProcess, Connection]


def choose_device(device: str | None) -> str:
    """For the CPU, also imports the model's modules, which the forked ranks then inherit."""
    if device is None:
        usable = any(row["name"] == "cuda_ipc" and row["usable"] for row in crossdock.info()["transports"])
        device = "cuda:0" if usable and torch.cuda.is_available() else "cpu"
    if device == "cpu":
        importlib.import_module("crossdock.cli.demo.model")
    elif not (device.startswith("cuda") and torch.cuda.is_available()):
        raise ValueError(f"torch {torch.__version__} can't use the device {device!r} here")
    return device


@contextmanager
def start_ranks(config: DemoConfig, prompt: str) -> Iterator[RankPipes]:
    """Forks the ranks of a CPU run, so call this before starting a thread or computing with torch."""
    # A fork saves each rank seconds of imports, but a forked child cannot use CUDA.
    context: Any = multiprocessing.get_context("fork" if config.model.device == "cpu" else "spawn")
    barrier = context.Barrier(sum(config.tp_sizes.values()))
    # The specs keep both ends of every pipe open in this process. Otherwise a rank's death would raise
    # EOFError in the other ranks, and hide the cause.
    specs = []
    for (side, size), router_pipe in zip(config.tp_sizes.items(), context.Pipe(), strict=True):
        pipes = [context.Pipe() for _ in range(1, size)]
        known_prompt = prompt if side == "prefill" else ""
        specs.append(
            RankSpec(config, side, 0, barrier, router_pipe, [near for near, _ in pipes], known_prompt)
        )
        specs += [
            RankSpec(config, side, rank, barrier, far, [], "") for rank, (_, far) in enumerate(pipes, 1)
        ]
    ranks: RankPipes = {}
    try:
        for spec in specs:
            parent_end, child_end = context.Pipe()
            process = context.Process(target=_run_rank, args=(spec, child_end), name=spec.name, daemon=True)
            process.start()
            ranks[process] = parent_end
            child_end.close()
        yield ranks
    finally:
        # Stop every rank before killing any, so that no survivor logs a warning about a lost peer.
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for process in ranks:
                if process.pid and process.is_alive():
                    os.kill(process.pid, number)
        for process in ranks:
            process.join()


def collect_result(config: DemoConfig, ranks: RankPipes) -> DemoResult:
    key = directory.new_key()  # A key for this run alone saves writing the user's key file.
    with directory.Server(key=key) as server:
        reports = _gather_reports(ranks, server.address, key)
    prefill, decode = reports[: config.tp_sizes["prefill"]], reports[config.tp_sizes["prefill"] :]
    routes = {route for report in reports for route in report.routes}
    return DemoResult(
        **prefill[0].result_fields,
        **decode[0].result_fields,
        device=config.model.device,
        mode=config.mode,
        prefill=[report.shard for report in prefill],
        decode=[report.shard for report in decode],
        transport="+".join(sorted({transport for transport, _ in routes})),
        path="+".join(sorted({path for _, path in routes})),
        blocks=sum(report.shard.blocks for report in decode),
        nbytes=sum(report.shard.nbytes for report in decode),
        seconds=max(report.timestamp for report in decode) - min(report.timestamp for report in prefill),
    )


def _gather_reports(ranks: RankPipes, address: str, key: str) -> list[RankReport]:
    for process, pipe in ranks.items():
        with _reporting_death(process):
            pipe.send((address, key))
    reports: dict[BaseProcess, RankReport] = {}
    while len(reports) < len(ranks):
        ready, failures = wait(list(ranks.values())), []
        # Read every ready pipe before raising, so that a rank's death is reported ahead of its effects.
        for process, pipe in ranks.items():
            if pipe in ready:
                with _reporting_death(process):
                    reply = pipe.recv()
                if isinstance(reply, RankReport):
                    reports[process] = reply
                else:
                    failures.append(f"{process.name} failed: {reply}")
        if failures:
            raise crossdock.Error(failures[0])
    return [reports[process] for process in ranks]


@contextmanager
def _reporting_death(process: BaseProcess) -> Iterator[None]:
    """Turns a broken pipe into an error that says how the rank ended."""
    try:
        yield
    except (EOFError, OSError):
        process.join()
        status = process.exitcode or 0
        how = f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"status {status}"
        raise crossdock.PeerLost(f"{process.name} ended with {how}") from None


def _run_rank(spec: RankSpec, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C, the parent ends the ranks.
    parent_watcher = threading.Thread(target=_exit_with_parent, daemon=True)
    parent_watcher.start()
    reply: RankReport | str
    try:
        rank = Rank(spec, *pipe.recv())
        reply = rank.run()
    except Exception as error:
        reply = " ".join(str(error).split()) or type(error).__name__
    with suppress(OSError):
        pipe.send(reply)
    # The rank stays alive until the parent ends it. Exiting would fail its peers too, and hide the cause.
    parent_watcher.join()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
    os._exit(1)
