"""How much of a transfer hides behind a matrix product whose kernel sends each tile as it ends.

Two processes share one GPU under MPS. For each route, the product's inner dimension is chosen so that the
product takes as long as moving its result. The kernel is that of examples/tiled_product.py.
"""

import argparse
import multiprocessing
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection

import crossdock
import numpy as np
import tiled_product
import torch
import triton
import triton.language as tl
from crossdock.device import DeviceChannel
from crossdock.device import triton as device

from benchmarks.mps import mps

COLUMNS = 4096
STEP = 64
# The product must take as long as the transfer, to within this share.
BALANCE = 0.05
MOST_ATTEMPTS = 5
WAYS = "product", "write", "put", "then_write", "then_put", "by_tiles"


@dataclass(frozen=True)
class Route:
    transports: list[str] | None = None
    to_pinned: bool = False
    force_proxy: bool = True


ROUTES = {
    "pinned": Route(to_pinned=True),  # The driver's copies cross PCIe, as a NIC's reads would.
    "shm": Route(["shm"]),
    "tcp": Route(["tcp"]),
    "same-gpu": Route(),
    "stores": Route(force_proxy=False),
}


@triton.jit
def flush_kernel(handle: tl.tensor) -> None:
    device.flush(handle)


@triton.jit
def put_kernel(handle: tl.tensor, nbytes: tl.tensor, across: tl.tensor) -> None:
    """Each program sends one row of tiles."""
    start = tl.program_id(0).to(tl.int64) * nbytes
    device.put_signal(handle, 0, start, start, nbytes, tl.program_id(0), across)


@triton.jit
def wait_kernel(handle: tl.tensor, value: tl.tensor) -> None:
    device.wait(handle, tl.program_id(0), value)


def rows_for(mebibytes: int) -> int:
    return (mebibytes << 20) // (2 * COLUMNS)


def random_inputs(rows: int, inner: int) -> tuple[torch.Tensor, torch.Tensor]:
    torch.manual_seed(0)
    a, b = (torch.randn((count, inner), dtype=torch.bfloat16, device="cuda") for count in (rows, COLUMNS))
    return a, b


def receive_one(pipe: Connection, route: Route, rows: int) -> None:
    """After each transfer, it compares every byte with its own product, and clears its buffer."""
    expected = tiled_product.empty_tiles(rows, COLUMNS)
    down, across = expected.shape[:2]
    with (
        crossdock.Endpoint("receiver", listen="127.0.0.1", transports=route.transports) as endpoint,
        DeviceChannel(endpoint, expected, signals=down) as channel,
    ):
        region = endpoint.allocate(expected.nbytes, "pinned" if route.to_pinned else "cuda")
        received = torch.from_numpy(np.asarray(region)) if route.to_pinned else torch.from_dlpack(region)
        pipe.send((endpoint.export(region), channel.signals_ticket))
        wanted, zeros = expected.view(torch.uint8).flatten(), torch.zeros_like(received, device="cuda")
        while inner := pipe.recv():
            tiled_product.multiply(*random_inputs(rows, inner), expected, None)
            while (rounds_of_puts := pipe.recv()) is not None:
                wait_kernel[(down,)](channel.handle, rounds_of_puts * across)
                channel.check()
                is_right = torch.equal(received.cuda(), wanted)
                received.copy_(zeros)
                torch.cuda.synchronize()
                pipe.send(is_right)


def receive(pipe: Connection) -> None:
    while job := pipe.recv():
        receive_one(pipe, *job)


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - began


def kernel_seconds(launch: Callable[[], object]) -> float:
    """Leaves out the launch, during which the GPU has nothing to hide a transfer behind."""
    launch()
    return seconds(lambda: None)


@dataclass
class Sender:
    """Each of `WAYS` is a method."""

    pipe: Connection
    endpoint: crossdock.Endpoint
    channel: DeviceChannel
    tiles: torch.Tensor
    source: crossdock.Span
    target: crossdock.RemoteSpan
    flushes: int = 0

    def product(self) -> None:
        tiled_product.multiply(self.a, self.b, self.tiles, None)

    def write(self) -> None:
        self.endpoint.write(self.source, self.target).wait()

    def put(self) -> None:
        put_kernel[(len(self.tiles),)](self.channel.handle, self.tiles[0].nbytes, self.tiles.shape[1])
        self._flush()

    def then_write(self) -> None:
        self.product()
        self.write()

    def then_put(self) -> None:
        self.product()
        self.put()

    def by_tiles(self) -> None:
        tiled_product.multiply(self.a, self.b, self.tiles, self.channel)
        self._flush()

    def _flush(self) -> None:
        flush_kernel[(1,)](self.channel.handle)
        self.flushes += 1

    def medians(self, inner: int, rounds: int) -> dict[str, float]:
        """Times the ways in turns, after one round that is not counted."""
        self.pipe.send(inner)
        self.a, self.b = random_inputs(len(self.tiles) * self.tiles.shape[2], inner)
        times: dict[str, list[float]] = {way: [] for way in WAYS}
        for way in WAYS * (1 + rounds):
            if way not in ("write", "put"):
                self.tiles.zero_()  # A tile that left too early must not pass for right.
            torch.cuda.synchronize()
            times[way].append((kernel_seconds if way == "product" else seconds)(getattr(self, way)))
            if way != "product":
                self.channel.check()
                self.pipe.send(self.flushes)
                if not self.pipe.recv():
                    raise RuntimeError(f"{way} has delivered wrong bytes")
        self.pipe.send(None)
        by_torch = min(kernel_seconds(lambda: self.a @ self.b.T) for _ in range(2))
        return {"torch": by_torch} | {way: statistics.median(each[1:]) for way, each in times.items()}


def measure(pipe: Connection, name: str, mebibytes: int, rounds: int) -> str:
    """Returns a line of the table."""
    route, rows = ROUTES[name], rows_for(mebibytes)
    pipe.send((route, rows))
    tiles = tiled_product.empty_tiles(rows, COLUMNS)
    with (
        crossdock.Endpoint("sender", listen="127.0.0.1", transports=route.transports) as endpoint,
        DeviceChannel(endpoint, tiles) as channel,
    ):
        ticket, signals_ticket = pipe.recv()
        path = channel.path(channel.add_peer(ticket, signals_ticket, force_proxy=route.force_proxy))
        sender = Sender(pipe, endpoint, channel, tiles, endpoint.register(tiles)[:], endpoint.open(ticket)[:])
        flush_kernel[(1,)](channel.handle)  # A first launch would hold up the copies of earlier puts.
        # A transfer's time depends on what has run before it, so only a measurement shows the balance.
        inner, ratio = 2048, 1.0
        for attempt in range(MOST_ATTEMPTS):
            inner = max(STEP, round(inner * ratio / STEP) * STEP)
            median = sender.medians(inner, rounds if attempt > 0 else 1)
            transfer = min(median["write"], median["put"])
            ratio = transfer / median["product"]
            if attempt > 0 and abs(ratio - 1) <= BALANCE:
                break
    pipe.send(None)
    # The baseline gets the quicker of the two ways to move the whole result.
    hidden = (min(median["then_write"], median["then_put"]) - median["by_tiles"]) / transfer
    figures = " ".join(f"{1e3 * each:10.3f}" for each in median.values())
    return f"{name:9}{path:10}{mebibytes:5}{inner:8} {figures} {hidden:7.0%}"


def send(pipe: Connection, arguments: argparse.Namespace) -> None:
    headings = " ".join(f"{each.replace('_', ' '):>10}" for each in ("torch", *WAYS))
    print(f"{torch.cuda.get_device_name()}; medians of {arguments.rounds} rounds, in ms")
    print(f"{'route':9}{'path':10}{'MiB':>5}{'inner':>8} {headings} {'hidden':>7}")
    for name in arguments.routes:
        for mebibytes in arguments.mib:
            print(measure(pipe, name, mebibytes, arguments.rounds), flush=True)
    pipe.send(None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=list(ROUTES))
    parser.add_argument("--mib", nargs="+", type=int, default=[64, 256], help="the result's sizes")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    with mps():
        ours, theirs = multiprocessing.Pipe()
        # The sender is a child too, because MPS can't end while a process uses it.
        context = multiprocessing.get_context("spawn")
        children = [
            context.Process(target=receive, args=(theirs,)),
            context.Process(target=send, args=(ours, arguments)),
        ]
        for child in children:
            child.start()
        ours.close()
        theirs.close()
        for child in children:
            child.join()
    if any(child.exitcode for child in children):
        raise SystemExit("a process has failed")


if __name__ == "__main__":
    main()
