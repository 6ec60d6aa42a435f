"""Times `crossdock.weights` on made-up tensors: planning, a fetch against one plain read, and relays.

The processes and the network namespaces are the tests', so `tests` must be in PYTHONPATH.
"""

import argparse
import contextlib
import statistics
import sys
import time
from typing import Any

import crossdock
import numpy as np
from crossdock import weights
from harness.process import Process, ProcessSpec

from benchmarks.verdicts import Verdict, conclude
from benchmarks.weights_ranks import SLICE_BYTES, SliceSink, SliceSources, limited_hosts, relay_seconds


def planning() -> list[Verdict]:
    """Each of 64 ranks has rows of every tensor, and the sink wants columns, so there are 64,000 pieces."""
    names = [f"model.layers.{number // 10}.part{number % 10}.weight" for number in range(1000)]
    whole = np.random.default_rng(0).integers(1 << 15, size=(len(names), 128, 64), dtype=np.int16)

    def shards(values: Any, offset: tuple[int, int]) -> dict[str, weights.Shard]:
        return {
            name: weights.Shard(each, (128, 64), offset) for name, each in zip(names, values, strict=True)
        }

    with crossdock.Endpoint(listen="127.0.0.1") as trainer, crossdock.Endpoint(listen="127.0.0.1") as replica:
        offers = [
            weights.Source(trainer, shards(whole[:, row : row + 2], (row, 0))).publish(1)
            for row in range(0, 128, 2)
        ]
        unsharded, samples = weights.Source(trainer, shards(~whole, (0, 0))).publish(0), []
        for _ in range(7):
            found = np.zeros_like(whole[:, :, 32:])
            with weights.Sink(replica, shards(found, (0, 32))) as sink:
                sink.fetch(unsharded).wait()  # This allocates the staging buffer, which is not planning.
                for _ in range(2):
                    start = time.perf_counter()
                    update = sink.fetch(offers)
                    samples.append(time.perf_counter() - start)
                    update.commit()
            if not np.array_equal(found, whole[:, :, 32:]):
                raise RuntimeError("the planned fetch gave wrong values")
    first, again = (1e3 * statistics.median(samples[start::2]) for start in (0, 1))
    print(f"`fetch` takes {first:.1f} ms, and later {again:.1f} ms; an offer has {len(offers[0]):,} bytes")
    return [Verdict("planning, 1,000 tensors from 64 ranks", "under 50 ms", f"{first:.1f} ms", first < 50)]


def rate(device: str) -> list[Verdict]:
    with contextlib.ExitStack() as stack:
        trainer, replica = (Process(ProcessSpec(torch=device != "cpu")) for _ in range(2))
        stack.callback(trainer.kill)
        stack.callback(replica.kill)
        sources, sink = trainer.run(SliceSources, device), replica.run(SliceSink, device)
        offers, ticket = sources.publish()
        samples = [sink.time_both(offers, ticket) for _ in range(9)][2:]
        sink.verify()
    plain, ours, moved = (statistics.median(each) for each in zip(*samples, strict=True))
    print(f"a plain read: {SLICE_BYTES / plain / 1e9:.1f} GB/s; a fetch: {SLICE_BYTES / ours / 1e9:.1f} GB/s")
    return [
        Verdict("a fetch of 2 GB", "80% of one plain read", f"{plain / ours:.0%}", plain / ours >= 0.8),
        Verdict(
            "bytes moved", "1.05 x the slice", f"{moved / SLICE_BYTES:.3f} x", moved <= 1.05 * SLICE_BYTES
        ),
    ]


def relays() -> list[Verdict]:
    with contextlib.ExitStack() as stack:
        # The first round allocates the staging buffers.
        samples = relay_seconds(stack, limited_hosts(stack, 7), [6, *[1, 6] * 3])[1:]
    one, six = (statistics.median(seconds for seconds, _ in samples[start::2]) for start in (0, 1))
    sent = statistics.median(times for _, times in samples[1::2])
    print(
        f"one replica: {one:.2f} s; the last of six: {six:.2f} s, with the trainer sending {sent:.2f} times"
    )
    return [
        Verdict("the last of 6 replicas", "1.5 x one replica's time", f"{six / one:.2f} x", six <= 1.5 * one)
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["planning", "rate", "relays"])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="for the rate")
    options = parser.parse_args()
    cases = {"planning": planning, "rate": lambda: rate(options.device), "relays": relays}
    return conclude([each for name, run in cases.items() if options.only in (None, name) for each in run()])


if __name__ == "__main__":
    sys.exit(main())
