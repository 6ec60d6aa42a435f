"""One process of `benchmarks.compare`. It must use only calls that both installations have."""

import os
import sys

import crossdock
import torch

from benchmarks.workload import POOL_BYTES, Case, make_pool, median_seconds

SECONDS_PER_TURN = 0.03


class Side:
    def __init__(self, device: str, memory: str) -> None:
        self.endpoint = crossdock.Endpoint(
            listen="127.0.0.1", transports=["tcp"] if memory == "tcp" else None
        )
        self.bare = torch.zeros(8, dtype=torch.uint8, device=device) if memory == "bare" else None
        if memory in ("allocate", "bare") and device == "cpu":
            self.region = self.endpoint.allocate(POOL_BYTES)
        else:
            self.region = self.endpoint.register(make_pool(device).fill_(1))

    def open(self, ticket: bytes) -> None:
        self.remote = self.endpoint.open(ticket)
        self.endpoint.write(self.region, self.remote).wait()

    def time(self, op: str, case: Case) -> float:
        picks = [(case.pick(2 * n), case.pick(2 * n + 1)) for n in range(2)]

        def move(index: int) -> None:
            local, remote = picks[index % 2]
            here = self.region.blocks(local, case.size) if self.bare is None else self.bare
            there = self.remote.blocks(remote, case.size)
            (self.endpoint.write(here, there) if op == "write" else self.endpoint.read(there, here)).wait()

        return median_seconds(move, 1_000_000, SECONDS_PER_TURN)


def main(device: str) -> None:
    os.environ.setdefault("CROSSDOCK_ENCRYPT", "off")  # An older installation may have no encryption.
    torch.set_num_threads(1)
    for line in sys.stdin:
        command, *words = line.split()
        if command == "export":
            side = Side(device, words[0])
            print(side.endpoint.export(side.region).hex(), flush=True)
        elif command == "open":
            side = Side(device, words[0])
            side.open(bytes.fromhex(words[1]))
            print(flush=True)
        else:
            print(side.time(words[0], Case("", int(words[1]), int(words[2]))), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
