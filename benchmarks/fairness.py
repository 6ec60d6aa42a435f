"""Times a short write that is posted behind 2.5 GiB to the same peer, as a share of the bulk's time."""

import argparse
import statistics
import sys
import time
from multiprocessing.connection import Connection

import crossdock
import torch

from benchmarks.pair import child, receive_from
from benchmarks.verdicts import Verdict, conclude

BULK_BYTES = 40 * (64 << 20)
SHORT_BYTES = 128 << 10
GOAL = 0.1


def make_side(device: str, transport: str | None) -> tuple[crossdock.Endpoint, crossdock.Region]:
    endpoint = crossdock.Endpoint(listen="127.0.0.1", transports=transport)
    return endpoint, endpoint.register(torch.ones(BULK_BYTES, dtype=torch.uint8, device=device))


def run_owner(pipe: Connection, device: str, transport: str | None) -> None:
    endpoint, region = make_side(device, transport)
    pipe.send(endpoint.export(region))
    pipe.recv()


def short_write_share(
    endpoint: crossdock.Endpoint, region: crossdock.Region, remote: crossdock.Remote, writes: int
) -> float:
    size, start = BULK_BYTES // writes, time.perf_counter()
    bulk = [
        endpoint.write(region[at : at + size], remote[at : at + size]) for at in range(0, BULK_BYTES, size)
    ]
    posted = time.perf_counter()
    endpoint.write(region[:SHORT_BYTES], remote[:SHORT_BYTES]).wait()
    short = time.perf_counter() - posted
    for transfer in bulk:
        transfer.wait()
    return short / (time.perf_counter() - start)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    verdicts = []
    for transport in (None, "tcp"):
        with child(run_owner, device, transport) as owner:
            endpoint, region = make_side(device, transport)
            with endpoint:
                remote = endpoint.open(receive_from(owner))
                first = endpoint.write(region, remote)
                first.wait()
                for writes in (40, 1):
                    measured = statistics.median(
                        short_write_share(endpoint, region, remote, writes) for _ in range(3)
                    )
                    name = f"128 KiB behind 2.5 GiB in {writes} writes, by {first.transport}"
                    verdicts.append(Verdict(name, f"under {GOAL:.0%}", f"{measured:.2%}", measured < GOAL))
    return conclude(verdicts)


if __name__ == "__main__":
    sys.exit(main())
