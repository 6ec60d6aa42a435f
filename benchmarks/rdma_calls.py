"""Counts the TCP segments that this machine sends during RDMA writes with a signal or a notification."""

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import typer

from benchmarks.rdma import endpoint_on
from benchmarks.verdicts import Verdict, conclude


def tcp_segments_sent() -> int:
    lines = Path("/proc/net/snmp").read_text().splitlines()
    names, values = (line.split() for line in lines if line.startswith("Tcp:"))
    return int(values[names.index("OutSegs")])


def count_segments(name: str, write: Callable[[], object], writes: int) -> Verdict:
    time.sleep(0.5)  # Lets the delayed acknowledgements of the set-up go.
    before, began = tcp_segments_sent(), time.perf_counter()
    for _ in range(writes):
        write()
    each, segments = (time.perf_counter() - began) / writes, tcp_segments_sent() - before
    measured = f"{segments}, at {each * 1e6:,.0f} µs a write"
    return Verdict(f"TCP segments during {writes:,} writes with {name}", "none", measured, segments == 0)


def run(source: str = "rxe0", target: str = "rxe1", writes: int = 1000) -> None:
    """Run it where nothing else uses TCP. Exits 1 if any segment is sent."""
    data, counter = np.ones(4096, np.uint8), np.zeros(1, np.uint64)
    with endpoint_on(source) as holder, endpoint_on(target) as owner:
        local, remote = holder.register(data), holder.open(owner.export(np.zeros_like(data)))
        word = holder.open(owner.export(counter))
        # The first calls take TCP, while their stream over the NIC is being set up.
        deadline = time.monotonic() + 30
        while time.monotonic() < deadline:
            holder.write(local, remote, signal=word).wait()
            (atomic := holder.fetch_add(word, 0)).wait()
            if atomic.transport == "rdma":
                break
        counter[0] = 0
        verdicts = [
            count_segments("signal=", lambda: holder.write(local, remote, signal=word).wait(), writes),
            count_segments("notify=", lambda: holder.write(local, remote, notify=b"done").wait(), writes),
        ]
        if counter[0] != writes or len(owner.notifications()) != writes:
            raise RuntimeError("a signal or a notification was lost or repeated")
    raise typer.Exit(conclude(verdicts))


if __name__ == "__main__":
    typer.run(run)
