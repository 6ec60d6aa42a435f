"""Runs the soak for the given time, and prints how often each event happened."""

import argparse
import contextlib
import random

import crossdock
from harness.network import connected_hosts

from system.soak.driver import OPTIONAL, Soak

parser = argparse.ArgumentParser(prog="soak", description=__doc__)
parser.add_argument("--seconds", type=float, default=600)
parser.add_argument("--seed", type=int, default=random.getrandbits(32))
parser.add_argument("--pause", type=float, default=2.0, help="the most seconds that a pair idles in a round")
parser.add_argument("--fault-interval", type=float, default=2.0, help="the mean seconds between faults")
options = parser.parse_args()
missing = [
    row["name"] for row in crossdock.info()["transports"] if row["name"] in OPTIONAL and not row["usable"]
]
print(
    f"Seed {options.seed}, for {options.seconds:g} s",
    *(f"without {name}" for name in missing),
    sep=", ",
    flush=True,
)

with contextlib.ExitStack() as stack:
    hosts = connected_hosts(stack)
    soak = Soak(
        hosts, options.seed, missing=missing, pause=options.pause, fault_interval=options.fault_interval
    )
    try:
        soak.run(options.seconds)
    finally:
        for what, count in sorted(soak.counts.items()):
            print(f"{count:>16,}  {what}")
        for who, growth in soak.growth.items():
            print(f"Growth of {who}: " + ", ".join(f"{amount:,} {what}" for what, amount in growth.items()))
print("Passed")
