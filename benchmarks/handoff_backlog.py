"""What KV hand-offs cost while they wait, in CPU time. Both workers are in this process, and both count."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import astuple, dataclass
from typing import Annotated

import crossdock
import numpy as np
import typer
from crossdock import kv

from benchmarks.verdicts import Verdict, conclude

BLOCKS = kv.Blocks([0])
LEASE_SECONDS = 3600
IDLE_SECONDS = 3.0
ROUNDS, HAND_OFFS_IN_A_ROUND = 5, 50


@dataclass(frozen=True)
class Costs:
    """Seconds of CPU time."""

    making: float
    idle_second: float
    another_hand_off: float
    aborting: float


def cpu_seconds(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def make_worker(stack: contextlib.ExitStack) -> kv.Worker:
    endpoint = stack.enter_context(crossdock.Endpoint(listen="127.0.0.1"))
    return stack.enter_context(kv.Worker(endpoint, kv.State([np.zeros((1, 1024))], model="backlog")))


def measure(kind: str, count: int) -> Costs:
    with contextlib.ExitStack() as stack:
        prefill, decode = make_worker(stack), make_worker(stack)
        sender, receiver = prefill.connect(decode.manifest), decode.connect(prefill.manifest)
        begin = sender.send if kind == "send" else receiver.receive
        waiting: list[kv.HandOff] = []

        def hand_off(times: int = 1) -> None:
            """Runs whole hand-offs. Each queues behind all commands that the workers have been given."""
            for _ in range(times):
                sent = sender.send("another", BLOCKS)
                receiver.receive("another", BLOCKS).wait()
                sent.wait()

        def make() -> None:
            waiting.extend(begin(str(index), BLOCKS, lease=LEASE_SECONDS) for index in range(count))
            hand_off()

        def abort() -> None:
            for handoff in waiting:
                handoff.abort()
            hand_off()

        hand_off(HAND_OFFS_IN_A_ROUND)
        making = cpu_seconds(make)
        another = statistics.median(
            cpu_seconds(lambda: hand_off(HAND_OFFS_IN_A_ROUND)) for _ in range(ROUNDS)
        )
        idle = cpu_seconds(lambda: time.sleep(IDLE_SECONDS))
        return Costs(making, idle / IDLE_SECONDS, another / HAND_OFFS_IN_A_ROUND, cpu_seconds(abort))


def least(runs: Iterable[Costs]) -> Costs:
    """The minimum of each cost, because other work on the machine can only add to a cost."""
    return Costs(*map(min, zip(*map(astuple, runs), strict=True)))


def judge(count: int, repeats: int) -> Iterator[Verdict]:
    for kind in ("send", "receive"):
        runs = [(measure(kind, count // 10), measure(kind, count)) for _ in range(repeats)]
        few, many = map(least, zip(*runs, strict=True))
        yield Verdict(
            f"{count:,} waiting {kind}s",
            "under 2% of a core",
            f"{many.idle_second:.2%}",
            many.idle_second < 0.02,
        )
        for what, small, large, most in (
            ("making", few.making, many.making, 13),
            ("aborting", few.aborting, many.aborting, 13),
            ("a hand-off beside", few.another_hand_off, many.another_hand_off, 2),
        ):
            yield Verdict(
                f"{what} {count // 10:,}, then {count:,} {kind}s",
                f"at most {most} times the CPU",
                f"{small * 1e3:,.2f} ms, {large * 1e3:,.2f} ms: {large / small:.1f} times",
                large <= most * small,
            )


def run(
    count: Annotated[int, typer.Option(min=10, help="How many hand-offs wait.")] = 10_000,
    repeats: Annotated[int, typer.Option(min=1)] = 3,
) -> None:
    """Exits 1 if a target is missed."""
    raise typer.Exit(conclude(list(judge(count, repeats))))


if __name__ == "__main__":
    typer.run(run)
