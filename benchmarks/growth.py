"""Checks that CPU time grows linearly with the number of regions, tickets, names and pending transfers.

Each job runs at two sizes, ten times apart. Both endpoints are in this process, so the time covers both.
"""

import os
import resource
import signal
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from multiprocessing.connection import Connection

import crossdock
import numpy as np

from benchmarks.pair import child, receive_from
from benchmarks.verdicts import Verdict, conclude

MAX_RATIO = 15  # The goal is a ratio of ten, but the larger job also outgrows the processor's caches.
REPEATS = 3

Costs = dict[str, float]
Job = Callable[[crossdock.Endpoint, crossdock.Endpoint, int, Costs], None]


@contextmanager
def timed(costs: Costs, name: str) -> Iterator[None]:
    start = time.process_time()
    yield
    costs[name] = min(costs.get(name, float("inf")), time.process_time() - start)


def finish(transfers: list[crossdock.Transfer]) -> None:
    for transfer in transfers:
        transfer.wait()


def regions(holder: crossdock.Endpoint, owner: crossdock.Endpoint, count: int, costs: Costs) -> None:
    word, owned = holder.allocate(8), [owner.allocate(8) for _ in range(count)]
    remotes = [holder.open(owner.export(region)) for region in owned]
    with timed(costs, "A first write to each allocated region"):
        finish([holder.write(word, remote) for remote in remotes])
    with timed(costs, "Closing those regions"):
        for region in owned:
            region.close()
        owner.notify(owner.open(holder.export({})).peer, b"closed").wait()


def tickets(holder: crossdock.Endpoint, owner: crossdock.Endpoint, count: int, costs: Costs) -> None:
    word, owned = holder.allocate(8), owner.allocate(8)
    revoked = [owner.export(owned) for _ in range(count)]
    finish([owner.revoke(ticket, wait=False) for ticket in revoked])
    revoked.insert(count // 2, owner.export(owned))
    with timed(costs, "A first connection, with one valid ticket among revoked ones"):
        remotes = [holder.open(ticket) for ticket in revoked]
        holder.write(word, remotes[count // 2]).wait()
    with timed(costs, "Tickets exported, opened, written and revoked"):
        exported = [owner.export(owned) for _ in range(count)]
        finish([holder.write(word, holder.open(ticket)) for ticket in exported])
        finish([owner.revoke(ticket, wait=False) for ticket in exported])


def many_tickets(holder: crossdock.Endpoint, owner: crossdock.Endpoint, count: int, costs: Costs) -> None:
    source, owned = holder.allocate(8 * count), owner.allocate(8 * count)
    exported = [owner.export(owned[8 * index : 8 * index + 8]) for index in range(count)]
    with timed(costs, "One write through tickets that were just opened"):
        holder.write(source, [holder.open(ticket) for ticket in exported]).wait()


def names(holder: crossdock.Endpoint, owner: crossdock.Endpoint, count: int, costs: Costs) -> None:
    tensors = {f"layer{index}": np.zeros(8, np.uint8) for index in range(count)}
    word, remote = holder.allocate(8), holder.open(owner.export(tensors))
    holder.write(word, remote["layer0"]).wait()  # The ticket's confirmation would otherwise race the timing.
    with timed(costs, "Looking up each name of a ticket"):
        spans = [remote[name] for name in tensors]
    with timed(costs, "A write to each tensor of a new ticket"):
        finish([holder.write(word, span) for span in spans])


def export_and_freeze(pipe: Connection) -> None:
    endpoint = crossdock.Endpoint(listen="127.0.0.1")
    pipe.send(endpoint.export(endpoint.allocate(8)))
    os.kill(os.getpid(), signal.SIGSTOP)


def pending(holder: crossdock.Endpoint, _: crossdock.Endpoint, count: int, costs: Costs) -> None:
    with child(export_and_freeze) as pipe:
        ticket = receive_from(pipe)
        time.sleep(0.1)
        for closed in ("regions", "remotes"):
            sides = [(holder.register(np.zeros(8, np.uint8)), holder.open(ticket)) for _ in range(count)]
            transfers = [holder.write(region, remote) for region, remote in sides]
            with timed(costs, f"Closing {closed}, each with a transfer pending"):
                for region, remote in sides:
                    (region if closed == "regions" else remote).close()
            assert all(isinstance(transfer.error, crossdock.Cancelled) for transfer in transfers)


def readers(holder: crossdock.Endpoint, owner: crossdock.Endpoint, count: int, costs: Costs) -> None:
    peer = holder.open(owner.export({})).peer
    prefixes = [b"%06d" % index for index in range(count)]

    def read(prefix: bytes) -> None:
        for _ in range(5):
            owner.notifications(60, prefix)
            owner.notify(holder_as_peer, prefix)

    holder_as_peer = owner.open(holder.export({})).peer
    with ThreadPoolExecutor(count) as threads:
        threads.map(read, prefixes)
        with timed(costs, "Notifications for threads that each wait for a prefix"):
            for prefix in 5 * prefixes:
                holder.notify(peer, prefix)
                holder.notifications(60)


JOBS: dict[Job, int] = {
    regions: 400,
    tickets: 2000,
    many_tickets: 1000,
    names: 2000,
    pending: 800,
    readers: 20,
}


def main() -> int:
    resource.setrlimit(resource.RLIMIT_NOFILE, 2 * resource.getrlimit(resource.RLIMIT_NOFILE)[1:])
    verdicts = []
    for job, count in JOBS.items():
        small: Costs = {}
        large: Costs = {}
        for size, costs in REPEATS * [(count, small), (10 * count, large)]:
            with (
                crossdock.Endpoint(listen="127.0.0.1", timeout=60) as holder,
                crossdock.Endpoint(listen="127.0.0.1") as owner,
            ):
                job(holder, owner, size, costs)
        for name in small:
            ratio = large[name] / small[name]
            measured = f"{ratio:.1f} ({1e3 * small[name]:.1f} to {1e3 * large[name]:.1f} ms)"
            verdicts.append(
                Verdict(f"{name}: {count:,} to {10 * count:,}", "about 10", measured, ratio <= MAX_RATIO)
            )
    return conclude(verdicts)


if __name__ == "__main__":
    sys.exit(main())
