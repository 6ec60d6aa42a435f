"""Counts what one endpoint with eight RDMA ports holds for 64 peers, under a limit of 1,024 descriptors.

No port is nearer to the memory than another, which is the worst case: each peer gets a rail on all eight.
"""

import contextlib
import multiprocessing
import os
import resource
import subprocess
from multiprocessing.connection import Connection
from typing import Annotated

import crossdock
import numpy as np
import typer

PORTS = 8
DESCRIPTOR_LIMIT = 1024
BLOCK_BYTES = 128 << 10
TIMEOUT = 120  # Rails stay open for a minute, and an emulated machine is slow.


def open_endpoint(threads: int) -> crossdock.Endpoint:
    os.environ["CROSSDOCK_THREADS"] = str(threads)
    return crossdock.Endpoint(listen="127.0.0.1", transports=["rdma"], timeout=TIMEOUT)


def run_peers(count: int, hub: Connection) -> None:
    """Each peer waits for its block from the hub, and writes it back with a notification."""
    with contextlib.ExitStack() as stack:
        peers = [stack.enter_context(open_endpoint(1)) for _ in range(count)]
        blocks = [peer.register(np.zeros(BLOCK_BYTES, np.uint8)) for peer in peers]
        hub.send([peer.export(block) for peer, block in zip(peers, blocks, strict=True)])
        for peer, block in zip(peers, blocks, strict=True):
            (notification,) = peer.notifications(timeout=TIMEOUT)
            peer.write(block, peer.open(notification.payload), notify=b"back").wait()
        hub.recv()


def queue_pairs() -> int:
    """The hub has half of the machine's queue pairs, because each is connected to one of a peer."""
    return subprocess.check_output(["rdma", "resource", "show", "qp"], text=True).count("type RC") // 2


def run(peers: Annotated[int, typer.Option(min=1)] = 64) -> None:
    """Exits 1 unless every block makes its round trip one-sidedly, with no failover."""
    ports = sum(port["usable"] for port in crossdock.info()["rdma_ports"])
    if ports != PORTS:
        raise typer.BadParameter(f"this needs {PORTS} RDMA ports, and found {ports}; run `make bench-rdma`")
    here, there = multiprocessing.Pipe()
    others = multiprocessing.get_context("spawn").Process(target=run_peers, args=(peers, there), daemon=True)
    others.start()
    there.close()
    resource.setrlimit(resource.RLIMIT_NOFILE, (DESCRIPTOR_LIMIT, DESCRIPTOR_LIMIT))

    sent = np.random.default_rng().integers(256, size=(peers, BLOCK_BYTES), dtype=np.uint8)
    returned = np.zeros_like(sent)
    with open_endpoint(4) as hub:
        source, target = hub.register(sent), hub.register(returned)
        paths, most_descriptors = set(), 0
        remotes = [hub.open(ticket) for ticket in here.recv()]
        for index, remote in enumerate(remotes):
            ticket = hub.export(target.blocks([index], BLOCK_BYTES))
            transfer = hub.write(source.blocks([index], BLOCK_BYTES), remote, notify=ticket)
            transfer.wait()
            paths.add(transfer.path)
            if not hub.notifications(timeout=TIMEOUT):
                raise RuntimeError(f"peer {index} wrote nothing back")
            most_descriptors = max(most_descriptors, len(os.listdir("/proc/self/fd")))
        pairs = queue_pairs()
        rails = sum(remote.peer.explain().count("up from") for remote in remotes)
        failovers = hub.stats()["failovers"]
        here.send("done")
        others.join()
    print(f"{peers} peers, {ports} ports: {rails} rails out, {pairs:,} queue pairs, {failovers} failovers")
    print(f"{most_descriptors} descriptors of {DESCRIPTOR_LIMIT:,}")
    works = np.array_equal(sent, returned) and paths == {"one-sided"} and failovers == 0 and pairs > 0
    raise typer.Exit(0 if works else 1)


if __name__ == "__main__":
    typer.run(run)
