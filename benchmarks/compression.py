"""Times lossless compression on the weights and a KV cache of SmolLM2-135M, in bf16.

Each case takes turns between endpoints with default settings, and endpoints with compression turned off. The
processes and the network namespaces are the tests', so `tests` must be in PYTHONPATH.
"""

import argparse
import contextlib
import itertools
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
from harness.cluster import Cluster
from harness.memory import KIB, MIB
from harness.network import connected_hosts
from harness.process import Pool
from harness.routes import TCP, TCP_NAMESPACES

from benchmarks.compression_data import real_values
from benchmarks.compression_ends import SETTINGS, Ends
from benchmarks.verdicts import Verdict, conclude

BUILD = Path(__file__).parents[1] / "build"
ACTIONS = "write", "read"
# A transfer's bytes, the transfers in a turn, and the turns. In short turns, load slows both sides alike.
LOOPBACK_CASES = (64 * MIB, 1, 100), (MIB, 4, 1000), (4 * KIB, 20, 1000)


def on_limited_link(pool: Any, files: dict[str, Path], rate: str) -> list[Verdict]:
    """The first transfer includes connecting, and the first trial. Later ones include the later trials."""
    verdicts = []
    with contextlib.ExitStack() as stack:
        hosts = connected_hosts(stack)
        for host in hosts:
            stack.enter_context(host.throttled("wire", rate))
        for (name, path), action in itertools.product(files.items(), ACTIONS):
            values = np.fromfile(path, np.uint8)
            turns = 1 + max(1, 200 * MIB // len(values))
            with contextlib.closing(Cluster(pool, TCP_NAMESPACES, hosts)) as cluster:
                ends = Ends(cluster, action, values)
                times = [[ends.seconds(setting) for setting in SETTINGS] for _ in range(turns)]
                share = ends.compressed_share()
                ends.verify()
            first, later = (plain / ours for plain, ours in (times[0], np.sum(times[1:], axis=0)))
            measured = f"{later:.2f} x (the first transfer {first:.2f} x; {share:.0%} compressed)"
            verdicts.append(Verdict(f"{name}, {action}, {rate}", "1.3 x as fast", measured, later >= 1.3))
    return verdicts


def on_loopback(pool: Any, path: Path) -> list[Verdict]:
    """A median would hide the trials, so the times are summed."""
    verdicts, values = [], np.fromfile(path, np.uint8, 64 * MIB)
    for encrypt, action in itertools.product(("on", "off"), ACTIONS):
        for nbytes, repeats, turns in LOOPBACK_CASES:
            with contextlib.closing(Cluster(pool, TCP, None)) as cluster:
                ends, times = Ends(cluster, action, values[:nbytes], encrypt), np.zeros((1 + turns, 2))
                for turn, place in itertools.product(range(1 + turns), range(2)):
                    side = (turn + place) % 2
                    times[turn, side] = ends.seconds(SETTINGS[side], repeats)
                share = ends.compressed_share()
                ends.verify()
            plain, ours = times[1:].T
            ratio = ours.sum() / plain.sum()
            measured = f"{ratio:.3f} (median {np.median(ours / plain):.3f}; {share:.1%} compressed)"
            name = f"loopback, {action} of {nbytes // KIB:,} KiB, encryption {encrypt}"
            verdicts.append(Verdict(name, "1.03 of the time", measured, ratio <= 1.03))
    return verdicts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["codec", "link", "loopback"])
    parser.add_argument("--rate", default="1gbit", help="of the limited link, as tc writes it")
    options = parser.parse_args()
    files, verdicts = real_values(BUILD / "real_values"), []
    if options.only in (None, "codec"):
        subprocess.run([BUILD / "dev/codec_rate", *files.values()], check=True)
    with contextlib.closing(Pool()) as pool:
        if options.only in (None, "link"):
            verdicts += on_limited_link(pool, files, options.rate)
        if options.only in (None, "loopback"):
            verdicts += on_loopback(pool, files["weights"])
    return conclude(verdicts)


if __name__ == "__main__":
    sys.exit(main())
