"""Compares writes of 1 MiB over the transport `libfabric` with a bare loop on the same provider, `tcp`."""

import multiprocessing
import os
import statistics
import subprocess
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Annotated

import crossdock
import numpy as np
import typer

from benchmarks.isolation import isolate
from benchmarks.rdma import SIZE, write_repeatedly
from benchmarks.verdicts import Verdict, conclude

DEPTHS = (1, 2, 4, 8)  # How many writes are in flight. Each side is judged at its best.
GOAL = 0.85


def make_endpoint() -> crossdock.Endpoint:
    return crossdock.Endpoint(listen="127.0.0.1", transports=["libfabric"])


def serve(pipe: Connection) -> None:
    """Sends a ticket, and then answers each message with the bytes of the target."""
    with make_endpoint() as owner:
        target = np.zeros(SIZE, np.uint8)
        pipe.send(owner.export(target))
        while pipe.recv():
            pipe.send(target.tobytes())


def measure(program: str, owner: Connection, writes: int, rounds: int) -> dict[tuple[str, int], list[float]]:
    rates: dict[tuple[str, int], list[float]] = {}
    source = np.zeros(SIZE, np.uint8)
    with make_endpoint() as holder:
        local, remote = holder.register(source), holder.open(owner.recv())
        for depth in DEPTHS * rounds:
            bare = float(subprocess.check_output([program, str(writes), str(depth)], timeout=120))
            rates.setdefault(("bare loop", depth), []).append(bare)
            write_repeatedly(holder, local, remote, writes // 10, depth)
            source[:] = np.random.default_rng().integers(256, size=SIZE)
            ours = write_repeatedly(holder, local, remote, writes, depth)
            rates.setdefault(("crossdock", depth), []).append(ours)
            owner.send(True)
            if owner.recv() != source.tobytes():
                raise RuntimeError("the bytes differ")
    owner.send(False)
    return rates


def run(
    writes: Annotated[int, typer.Option(min=10, help="In each round, at each depth.")] = 1000,
    rounds: Annotated[int, typer.Option(min=1)] = 5,
) -> None:
    """Runs the two in turns, and compares their best medians. Exits 1 if the ratio misses the target."""
    os.environ["FI_PROVIDER"] = "tcp,net"
    with tempfile.TemporaryDirectory() as folder:
        program, source = os.path.join(folder, "plain"), Path(__file__).with_name("plain_libfabric.cc")
        compiler = os.environ.get("CXX", "c++")
        subprocess.run([compiler, "-std=c++20", "-O2", source, "-lfabric", "-o", program], check=True)
        ours, theirs = multiprocessing.Pipe()
        multiprocessing.get_context("spawn").Process(target=serve, args=(theirs,), daemon=True).start()
        theirs.close()
        rates = measure(program, ours, writes, rounds)

    best: dict[str, float] = {}
    for (name, depth), found in sorted(rates.items()):
        print(f"{name}, {depth} in flight: {statistics.median(found) / 1e9:.2f} GB/s")
        best[name] = max(best.get(name, 0), statistics.median(found))
    ratio = best["crossdock"] / best["bare loop"]
    verdict = Verdict(
        "1 MiB writes over libfabric", f"{GOAL:.0%} of a bare loop", f"{ratio:.0%}", ratio >= GOAL
    )
    raise typer.Exit(conclude([verdict]))


if __name__ == "__main__":
    isolate()
    typer.run(run)
