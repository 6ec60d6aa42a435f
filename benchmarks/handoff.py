"""KV hand-offs at Llama-3-70B's shape, against their targets. Each rank is a process."""

import contextlib
import multiprocessing
import statistics
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Annotated, Any

import typer

from benchmarks import handoff_rank
from benchmarks.handoff_rank import CACHE_BYTES, HEAD_MAJOR, LAYERS, TOKEN_MAJOR
from benchmarks.mps import mps
from benchmarks.verdicts import Verdict, conclude

MAX_RANKS = 4


class Ranks:
    """The rank processes. There are enough for the largest instance on each side."""

    def __init__(self, stack: contextlib.ExitStack, memory: str, transport: str | None, repeats: int) -> None:
        self.repeats = repeats
        self._pipes: list[Connection] = []
        self._sides: list[list[Connection]] = []
        for _ in range(2 * MAX_RANKS):
            ours, theirs = multiprocessing.Pipe()
            process = multiprocessing.get_context("spawn").Process(
                target=handoff_rank.serve, args=(theirs, memory, transport)
            )
            process.start()
            theirs.close()
            stack.callback(process.join)
            stack.callback(ours.close)
            self._pipes.append(ours)

    @staticmethod
    def _call(calls: list[tuple[Connection, str, tuple[Any, ...]]]) -> list[Any]:
        for pipe, name, arguments in calls:
            pipe.send((name, arguments))
        return [pipe.recv() for pipe, _, _ in calls]

    def all(self, name: str, *arguments: Any) -> list[Any]:
        return self._call([(pipe, name, arguments) for side in self._sides for pipe in side])

    def configure(self, sizes: tuple[int, int], axes: tuple[str, str]) -> None:
        self.all("close")
        self._sides = [self._pipes[: sizes[0]], self._pipes[MAX_RANKS : MAX_RANKS + sizes[1]]]
        manifests = [
            self._call(
                [(pipe, "make", (rank, len(side), axes[index], index == 0)) for rank, pipe in enumerate(side)]
            )
            for index, side in enumerate(self._sides)
        ]
        self._call(
            [(pipe, "connect", (manifests[1 - index],)) for index in (0, 1) for pipe in self._sides[index]]
        )

    def time(self, mode: str, layer_seconds: float | None = None) -> float:
        """The median seconds from when every sender's last layer is ready until every receiver has all."""
        times: list[float] = []
        for _ in range(self.repeats + 2):
            timestamps = self.all("hand_off", mode, time.monotonic() + 0.02, layer_seconds)
            senders = len(self._sides[0])
            times.append(max(timestamps[senders:]) - max(timestamps[:senders]))
        self.all("check")
        return statistics.median(times[2:])


def judge(ranks: Ranks) -> Iterator[Verdict]:
    for name, axes in (("token-major", TOKEN_MAJOR), ("head-major", HEAD_MAJOR)):
        seconds: dict[tuple[tuple[int, int], str], float] = {}
        for sizes in ((4, 4), (2, 2), (4, 2), (2, 4)):
            ranks.configure(sizes, (axes, axes))
            for mode in ("push", "pull"):
                taken = seconds[sizes, mode] = ranks.time(mode)
                case = f"{name} {sizes[0]} to {sizes[1]}, {mode}"
                print(f"{case}: {taken * 1e3:.2f} ms, {CACHE_BYTES / taken / 1e9:.1f} GB/s", flush=True)
                if sizes[0] != sizes[1]:
                    ratio = min(seconds[(4, 4), mode], seconds[(2, 2), mode]) / taken
                    yield Verdict(case, "60% of equal layouts", f"{ratio:.0%}", ratio >= 0.6)
            if axes == TOKEN_MAJOR and sizes[0] != sizes[1]:
                planning = max(ranks.all("plan"))
                yield Verdict(
                    f"planning {sizes[0]} to {sizes[1]}",
                    "under 2 ms",
                    f"{planning * 1e3:.2f} ms",
                    planning < 2e-3,
                )
                whole = seconds[sizes, "push"]
                left = ranks.time("push", max(2 * whole / LAYERS, 1e-3))
                yield Verdict(
                    f"streaming {sizes[0]} to {sizes[1]}",
                    "under 10% is left",
                    f"{left / whole:.1%}, {left * 1e3:.2f} ms",
                    left < whole / 10,
                )
    ranks.configure((4, 2), (HEAD_MAJOR, TOKEN_MAJOR))
    print(f"head-major 4 to token-major 2, push: {CACHE_BYTES / ranks.time('push') / 1e9:.1f} GB/s")


def run(
    memory: Annotated[str, typer.Option(help="allocated, ordinary or cuda")] = "allocated",
    transport: str | None = None,
    repeats: int = 5,
) -> None:
    """Exits 1 if a target is missed."""
    with contextlib.ExitStack() as stack:
        if memory == "cuda":
            stack.enter_context(mps())
        judged = list(judge(Ranks(stack, memory, transport, repeats)))
    raise typer.Exit(conclude(judged))


if __name__ == "__main__":
    typer.run(run)
