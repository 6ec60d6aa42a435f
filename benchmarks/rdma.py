"""Compares writes of 1 MiB between two RDMA ports of this machine with perftest's ib_write_bw."""

import os
import re
import statistics
import subprocess
import time
from collections import deque
from typing import Annotated

import crossdock
import numpy as np
import typer

SIZE = 1 << 20
IN_FLIGHT = 4
GOAL = 0.8


def perftest_rate(source: str, target: str, writes: int) -> float:
    gids = {port["name"]: port["gid_index"] for port in crossdock.info()["rdma_ports"]}

    def command(device: str) -> list[str]:
        options = f"-d {device} -x {gids[device]} -s {SIZE} -n {writes} -t {IN_FLIGHT} -F"
        return ["ib_write_bw", *options.split()]

    with subprocess.Popen(command(target), stdout=subprocess.DEVNULL) as server:
        try:
            for _ in range(50):  # The client fails until the server listens.
                client = subprocess.run(
                    [*command(source), "127.0.0.1"], capture_output=True, text=True, timeout=120
                )
                if row := re.search(rf"^\s*{SIZE}\s+\d+\s+\S+\s+(\S+)", client.stdout, re.MULTILINE):
                    return float(row[1]) * 2**20  # perftest reports its average in MiB/s.
                time.sleep(0.1)
        finally:
            server.kill()
    raise RuntimeError(f"ib_write_bw failed: {client.stderr}")


def endpoint_on(device: str) -> crossdock.Endpoint:
    os.environ["CROSSDOCK_RDMA_DEVICES"] = device
    try:
        return crossdock.Endpoint(listen="127.0.0.1", transports=["rdma"])
    finally:
        del os.environ["CROSSDOCK_RDMA_DEVICES"]


def write_repeatedly(
    holder: crossdock.Endpoint, local: crossdock.Region, remote: crossdock.Remote, writes: int, depth: int
) -> float:
    """Returns bytes per second."""
    posted: deque[crossdock.Transfer] = deque()
    start = time.perf_counter()
    for left in reversed(range(writes)):
        posted.append(holder.write(local, remote))
        while len(posted) >= (depth if left else 1):
            posted.popleft().wait()
    return writes * SIZE / (time.perf_counter() - start)


def crossdock_rate(source: str, target: str, writes: int) -> float:
    ours, theirs = np.zeros(SIZE, np.uint8), np.zeros(SIZE, np.uint8)
    with endpoint_on(source) as holder, endpoint_on(target) as owner:
        local, remote = holder.register(ours), holder.open(owner.export(theirs))
        holder.write(local, remote).wait()
        ours[:] = np.random.default_rng().integers(256, size=SIZE)
        rate = write_repeatedly(holder, local, remote, writes, IN_FLIGHT)
    if not np.array_equal(ours, theirs):
        raise RuntimeError("the bytes differ")
    return rate


def run(
    source: str = "rxe0",
    target: str = "rxe1",
    writes: Annotated[int, typer.Option(min=IN_FLIGHT + 1, help="In each of five rounds.")] = 100,
) -> None:
    """Runs perftest and crossdock in turns. Exits 1 if the ratio of their medians misses the target."""
    rounds = [
        (perftest_rate(source, target, writes), crossdock_rate(source, target, writes)) for _ in range(5)
    ]
    theirs, ours = (statistics.median(rates) for rates in zip(*rounds, strict=True))
    print(f"ib_write_bw: {theirs / 1e6:,.1f} MB/s")
    print(f"crossdock: {ours / 1e6:,.1f} MB/s, {ours / theirs:.2f} x; the goal is {GOAL} x")
    raise typer.Exit(0 if ours >= GOAL * theirs else 1)


if __name__ == "__main__":
    typer.run(run)
