"""How much of a transfer hides behind a matrix product whose kernel sends each tile as it ends.

Two processes share one GPU under MPS. For each route, the product's inner dimension is chosen so that the
product takes as long as moving its result. The kernel is that of examples/tiled_product.py.
"""

import argparse
import functools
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
        tiled_product.multiply(*random_inputs(rows, pipe.recv()), expected, None)
        wanted, zeros = expected.view(torch.uint8).flatten(), torch.zeros_like(received, device="cuda")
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


def inner_for(transfers: list[Callable[[], None]], tiles: torch.Tensor, rows: int) -> int:
    """The inner dimension at which the product takes as long as the quickest transfer.

    Products and transfers take turns, as they do later, since a GPU that never pauses is slower.
    """
    inner = 2048
    times: list[list[float]] = [[] for _ in transfers]
    for _ in range(2):
        a, b = random_inputs(rows, inner)
        products = []
        for _ in range(3):
            for its_times, transfer in zip(times, transfers, strict=True):
                its_times.append(seconds(transfer))
            products.append(seconds(functools.partial(tiled_product.multiply, a, b, tiles, None)))
        ratio = min(map(statistics.median, times)) / statistics.median(products)
        inner = max(STEP, round(inner * ratio / STEP) * STEP)
    return inner


def measure(pipe: Connection, name: str, mebibytes: int, rounds: int) -> str:
    route, rows = ROUTES[name], rows_for(mebibytes)
    pipe.send((route, rows))
    tiles = tiled_product.empty_tiles(rows, COLUMNS)
    down, across = tiles.shape[:2]
    with (
        crossdock.Endpoint("sender", listen="127.0.0.1", transports=route.transports) as endpoint,
        DeviceChannel(endpoint, tiles) as channel,
    ):
        ticket, signals_ticket = pipe.recv()
        path = channel.path(channel.add_peer(ticket, signals_ticket, force_proxy=route.force_proxy))
        source, target = endpoint.register(tiles)[:], endpoint.open(ticket)[:]
        flushes = 0

        def flush() -> None:
            nonlocal flushes
            flush_kernel[(1,)](channel.handle)
            flushes += 1

        def write() -> None:
            endpoint.write(source, target).wait()

        def put() -> None:
            put_kernel[(down,)](channel.handle, tiles[0].nbytes, across)
            flush()

        flush_kernel[(1,)](channel.handle)  # A first launch would hold up the copies of earlier puts.
        inner = inner_for([write, put], tiles, rows)
        pipe.send(inner)
        a, b = random_inputs(rows, inner)

        def product() -> None:
            tiled_product.multiply(a, b, tiles, None)

        def then_write() -> None:
            product()
            write()

        def then_put() -> None:
            product()
            put()

        def tile_by_tile() -> None:
            tiled_product.multiply(a, b, tiles, channel)
            flush()

        ways = product, write, put, then_write, then_put, tile_by_tile
        times: dict[Callable[[], None], list[float]] = {way: [] for way in ways}
        for _ in range(1 + rounds):
            for way in ways:
                if way not in (write, put):
                    tiles.zero_()  # A tile that left too early must not pass for right.
                torch.cuda.synchronize()
                times[way].append(seconds(way))
                if way is not product:
                    channel.check()
                    pipe.send(flushes)
                    if not pipe.recv():
                        raise RuntimeError(f"{name}: {way.__name__} has delivered wrong bytes")
        by_torch = min(seconds(lambda: a @ b.T) for _ in range(2))
    pipe.send(None)
    median = {way: statistics.median(times[way][1:]) for way in ways}
    # The baseline gets the quicker of the two ways to move the whole result.
    saved = min(median[then_write], median[then_put]) - median[tile_by_tile]
    hidden = saved / min(median[write], median[put])
    figures = " ".join(f"{1e3 * each:10.3f}" for each in (by_torch, *median.values()))
    return f"{name:9}{path:10}{mebibytes:5}{inner:8} {figures} {hidden:7.0%}"


def send(pipe: Connection, arguments: argparse.Namespace) -> None:
    columns = "torch", "product", "write", "put", "then write", "then put", "by tiles"
    headings = " ".join(f"{each:>10}" for each in columns)
    print(f"{torch.cuda.get_device_name()}; medians of {arguments.rounds} rounds, in ms")
    print(f"{'route':9}{'path':10}{'MiB':>5}{'inner':>8} {headings} {'hidden':>7}")
    for name in arguments.routes:
        for mebibytes in arguments.mib:
            print(measure(pipe, name, mebibytes, arguments.rounds), flush=True)
    pipe.send(None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=list(ROUTES))
    parser.add_argument("--mib", nargs="+", type=int, default=[64, 256], help="sizes, in multiples of 8")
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
