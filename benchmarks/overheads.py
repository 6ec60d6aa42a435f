"""Measures an endpoint's other costs: tickets, idle CPU, memory, and growth with the number of blocks."""

import re
import time
from multiprocessing.connection import Connection
from pathlib import Path

import crossdock
import numpy as np

from benchmarks.engines import Nixl
from benchmarks.pair import child, receive_from
from benchmarks.workload import POOL_BYTES, SMALL, median_seconds

LAYERS, BLOCKS = 80, 512


def _resident(field: str) -> int:
    (kib,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kib)


def _idle_cpu_share() -> float:
    time.sleep(0.3)
    before = time.process_time()
    time.sleep(1)
    return time.process_time() - before


def _run_ticket_holder(pipe: Connection) -> None:
    endpoint = crossdock.Endpoint("holder", listen="127.0.0.1")
    word = endpoint.allocate(8)
    while True:
        with endpoint.open(pipe.recv_bytes()) as remote:
            # `open` returns before the owner has confirmed the ticket, so only a transfer waits for that.
            endpoint.read(remote[:8], word).wait()
        pipe.send_bytes(b"")


def _ticket_seconds() -> dict[str, float]:
    """Times a ticket's life: export, a pipe to another process, open, a read of one word, and revoke."""
    with crossdock.Endpoint("owner", listen="127.0.0.1") as endpoint, child(_run_ticket_holder) as holder:
        layers = [endpoint.allocate(2 * BLOCKS * SMALL.size) for _ in range(LAYERS)]
        ids = np.random.default_rng(0).permutation(2 * BLOCKS)[:BLOCKS]

        def share_ticket(span: object) -> None:
            ticket = endpoint.export(span)
            holder.send_bytes(ticket)
            holder.recv_bytes()
            endpoint.revoke(ticket)

        def share_layers(_: int) -> None:
            share_ticket({f"layer{n}": layer.blocks(ids, SMALL.size) for n, layer in enumerate(layers)})

        return {
            "ticket": median_seconds(lambda _: share_ticket(layers[0]), 2000),
            "large ticket": median_seconds(share_layers, 300),
        }


def _run_owner(pipe: Connection, transports: list[str] | None) -> None:
    memory = np.ones(POOL_BYTES, np.uint8)
    before = _resident("VmRSS")
    endpoint = crossdock.Endpoint("owner", listen="127.0.0.1", transports=transports)
    pipe.send(endpoint.export(memory))
    pipe.recv()
    pipe.send((_resident("VmHWM") - before, _idle_cpu_share()))


def _run_holder(pipe: Connection, transports: list[str] | None) -> None:
    memory = np.ones(POOL_BYTES, np.uint8)
    order = np.random.default_rng(0).permutation(SMALL.slots)
    before = _resident("VmRSS")
    endpoint = crossdock.Endpoint("holder", listen="127.0.0.1", transports=transports)
    local, remote = endpoint.register(memory), endpoint.open(receive_from(pipe))

    def seconds_for(count: int) -> float:
        def write(n: int) -> None:
            ids = order[n * count % (len(order) - count) :][:count]
            endpoint.write(local.blocks(ids, SMALL.size), remote.blocks(ids[::-1], SMALL.size)).wait()

        return median_seconds(write, 15)

    growth = seconds_for(10 * SMALL.count) / seconds_for(SMALL.count)
    endpoint.read(remote, local).wait()
    pipe.send((_resident("VmHWM") - before, _idle_cpu_share(), growth))


def _run_idle_agent(pipe: Connection, name: str) -> None:
    agent = Nixl(name, "cpu", backend="CROSSDOCK")
    pipe.send(agent.metadata())
    agent.connect(receive_from(pipe))
    agent.prepare(SMALL)
    agent.move("read", SMALL.size, SMALL.pick(0), SMALL.pick(1))
    pipe.send(_idle_cpu_share())
    pipe.recv()


def _idle_agent_cpu_share() -> float:
    with child(_run_idle_agent, "first") as first, child(_run_idle_agent, "second") as second:
        metadata = receive_from(first), receive_from(second)
        first.send(metadata[1])
        second.send(metadata[0])
        return float(max(receive_from(first), receive_from(second)))


def measure() -> dict[str, float]:
    figures = _ticket_seconds() | {
        "memory": 0.0,
        "idle": 0.0,
        "growth": 0.0,
        "idle agent": _idle_agent_cpu_share(),
    }
    for transports in (None, ["tcp"]):
        with child(_run_owner, transports) as owner, child(_run_holder, transports) as holder:
            holder.send(receive_from(owner))
            memory, idle, growth = receive_from(holder)
            owner.send(None)
            owner_memory, owner_idle = receive_from(owner)
        worst = {"memory": max(memory, owner_memory), "idle": max(idle, owner_idle), "growth": growth}
        figures |= {name: max(figures[name], value) for name, value in worst.items()}
    return figures
