"""Measures one endpoint with 1,000 peers, as owner and as holder, against its targets.

Figures that are compared are taken in turns, so that other load on the machine affects both alike.
"""

import contextlib
import multiprocessing
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from benchmarks import scale_side
from benchmarks.scale_side import BULK, PATHS, SMALL
from benchmarks.verdicts import Verdict, conclude

PEERS_PER_PROCESS = 250
SAMPLES = 250
# An idle peer releases its buffers within this time.
SETTLING_SECONDS = 1.5
KIB = 1024


class Side:
    """A `scale_side.Side` in a process of its own."""

    def __init__(self, stack: contextlib.ExitStack, path: str, endpoints: int) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        stack.enter_context(self._pipe)
        # A child of multiprocessing would import this whole module, so start a smaller program instead.
        program = f"from benchmarks.scale_side import serve; serve({theirs.fileno()}, {path!r}, {endpoints})"
        command = [sys.executable, "-c", program]
        process = stack.enter_context(subprocess.Popen(command, pass_fds=[theirs.fileno()]))
        theirs.close()
        stack.callback(process.kill)

    def __call__(self, name: str, *arguments: Any) -> Any:
        self._pipe.send((name, arguments))
        return self._pipe.recv()


@dataclass
class Star:
    """A star topology: one endpoint and its peers. `holders` are the processes that post transfers."""

    centre: Side
    holders: list[Side]


def make_star(stack: contextlib.ExitStack, path: str, role: str, peers: int) -> tuple[Star, scale_side.Usage]:
    """Returns the star, and the resources that its centre used before it had peers."""
    centre = Side(stack, path, 1)
    peer_groups = [
        Side(stack, path, min(PEERS_PER_PROCESS, peers - first))
        for first in range(0, peers, PEERS_PER_PROCESS)
    ]
    alone = centre("usage")
    if role == "holder":
        centre("open", [ticket for peer_group in peer_groups for ticket in peer_group("tickets")])
    else:
        ticket = centre("tickets")
        for peer_group in peer_groups:
            peer_group("open", ticket)
    made = Star(centre, [centre] if role == "holder" else peer_groups)
    for holder in made.holders:
        holder("move", SMALL)
        holder("move", BULK)
    return made, alone


def percentile(times: list[float], share: float) -> float:
    return sorted(times)[int(share * len(times))]


def measure(path: str, role: str, peers: int, rounds: int) -> Iterator[Verdict]:
    case = f"{path}, {role}"
    with contextlib.ExitStack() as stack:
        one, _ = make_star(stack, path, role, 1)
        many, alone = make_star(stack, path, role, peers)
        time.sleep(SETTLING_SECONDS)
        idle = many.centre("usage")
        each = (idle.resident - alone.resident) / peers / KIB
        added = idle.threads - alone.threads
        yield Verdict(f"{case}: threads", "none added", f"{added} added to {alone.threads}", added == 0)
        yield Verdict(f"{case}: an idle peer", "under 256 KiB", f"{each:.0f} KiB", each < 256)
        print(
            f"{case}: an idle peer also has {(idle.sockets - alone.sockets) / peers:.1f} sockets, with "
            f"{(idle.buffered - alone.buffered) / peers / KIB:.1f} KiB of the kernel's buffers"
        )

        times: dict[str, list[float]] = {"one": [], "paused": [], "same": [], "each": [], "beside": []}
        for turn in range(rounds):
            holder = many.holders[turn % len(many.holders)]
            times["one"] += one.holders[0]("time", SAMPLES, False)
            times["paused"] += one.holders[0]("time_after_pause", SAMPLES)
            times["same"] += holder("time", SAMPLES, False)
            times["each"] += holder("time", SAMPLES, True)
            times["beside"] += holder("time_beside_bulk", SAMPLES)
        medians = {name: statistics.median(taken) for name, taken in times.items()}
        for name, words in (("same", "with one of them"), ("each", "with each in turn")):
            ratio = medians[name] / medians["one"]
            measured = f"{ratio:.2f}x: {medians[name] * 1e6:.1f} against {medians['one'] * 1e6:.1f} µs"
            yield Verdict(f"{case}: 1 KiB {words}", "at most 2x one peer's time", measured, ratio <= 2)
        print(f"{case}: one peer that has had time to fall asleep takes {medians['paused'] * 1e6:.1f} µs")
        quiet, beside = (percentile(times[name], 0.99) * 1e6 for name in ("same", "beside"))
        print(
            f"{case}: the p99 of 1 KiB is {quiet:.0f} µs alone and {beside:.0f} µs beside bulk writes, "
            f"where the median is {medians['beside'] * 1e6:.1f} µs",
            flush=True,
        )


def run(
    path: Annotated[
        list[str] | None, typer.Option(help=f"Any of {', '.join(PATHS)}; all by default.")
    ] = None,
    peers: Annotated[int, typer.Option(min=1)] = 1000,
    rounds: Annotated[int, typer.Option(min=1)] = 20,
) -> None:
    """Exits 1 if a target is missed."""
    if unknown := set(path or ()) - set(PATHS):
        raise typer.BadParameter(f"no path is called {', '.join(sorted(unknown))}")
    verdicts = [
        verdict
        for name in path or PATHS
        for role in ("owner", "holder")
        for verdict in measure(name, role, peers, rounds)
    ]
    raise typer.Exit(conclude(verdicts))


if __name__ == "__main__":
    typer.run(run)
