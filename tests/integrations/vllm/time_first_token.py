"""What disaggregation adds to the time to the first token: CrossdockConnector beside NixlConnector on UCX.

Both pairs stand behind the same proxy, and both use TCP on loopback, at first with no limit. The link is then
limited so that a prompt's cache takes half as long as its prefill. `make bench-vllm` runs this program.

Each of NIXL's servers keeps a core busy even when it is idle. With few cores that slows crossdock's pair too,
so `--pause-others` stops each pair while the other is timed.
"""

import argparse
import contextlib
import signal
import statistics
import subprocess
import tempfile
import time
from typing import NamedTuple

import servers

OPTIONS = "--block-size=32 --max-num-seqs=2 --max-num-batched-tokens=1024 --no-enable-prefix-caching"
BYTES_PER_TOKEN = 30 * 3 * 2 * 64 * 4  # Layers, heads, keys and values, head size and float32.
TCP = {"CROSSDOCK_TRANSPORTS": "tcp", "UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "lo"}
NIXL = {"kv_connector": "NixlConnector", "kv_buffer_device": "cpu"}
TARGETS = {"loopback": 1.0, "limited": 0.25}
PREFILL_TIME = "request_prefill_time_seconds_sum"


class Setup(NamedTuple):
    front: servers.Client
    prefiller: servers.Client
    paused: tuple[servers.Process, ...] = ()  # While this setup is timed.


def start(stack, environment, pause_others):
    """Starts NIXL's pair and crossdock's. Each is compared with its own prefiller as a single server."""
    logs = stack.enter_context(tempfile.TemporaryDirectory())
    pairs = {
        name: [
            stack.enter_context(
                servers.server(logs, OPTIONS, environment=environment, kv_role=role, **transfer)
            )
            for role in ("kv_producer", "kv_consumer")
        ]
        for name, transfer in (("NIXL", NIXL), ("crossdock", {}))
    }
    setups = {}
    for name, pair in pairs.items():
        ready = [server.wait_until_ready() for server in pair]
        others = tuple(
            each for other in pairs.values() if pause_others and other is not pair for each in other
        )
        front = stack.enter_context(servers.proxy(logs, *ready)).wait_until_ready()
        setups[f"{name} alone"], setups[name] = Setup(pair[0], pair[0], others), Setup(front, pair[0], others)
    return setups


def first_token(setup, prompt):
    """Returns the time to the first token, the prefiller's own figure for its prefill, and the token."""
    for server in setup.paused:
        server.signal(signal.SIGSTOP)
    before, began = setup.prefiller.metric(PREFILL_TIME), time.perf_counter()
    text = setup.front.text(prompt, tokens=1)
    seconds, prefill = time.perf_counter() - began, setup.prefiller.metric(PREFILL_TIME) - before
    for server in setup.paused:
        server.signal(signal.SIGCONT)
    return seconds, prefill, text


def compare(setups, link, prompt, rounds):
    """Returns the median time of a single server, and whether the target was met.

    The target is on the whole time. A prefill's time varies, so the time outside it is a steadier figure,
    but it leaves out any slowing of the prefill by the push.
    """
    whole, outside = {name: [] for name in setups}, {name: [] for name in setups}
    for _ in range(rounds):
        texts = set()
        for name, setup in setups.items():
            seconds, prefill, text = first_token(setup, prompt)
            whole[name].append(1e3 * seconds)
            outside[name].append(1e3 * (seconds - prefill))
            texts.add(text)
        assert len(texts) == 1, f"the servers disagree: {texts}"
    alone = statistics.median(whole["NIXL alone"] + whole["crossdock alone"])
    print(f"{link}: one server takes {alone:.0f} ms")
    ratios = []
    for what, times in ("in all", whole), ("outside the prefill", outside):
        medians = {name: statistics.median(values) for name, values in times.items()}
        nixl, ours = (medians[name] - medians[f"{name} alone"] for name in ("NIXL", "crossdock"))
        ratios.append(ours / nixl)
        print(f"  {what}, NIXL adds {nixl:.0f} ms and crossdock {ours:.0f}: {ratios[-1]:.2f}")
        for name, values in times.items():
            print(f"    {name}: {' '.join(f'{value:.0f}' for value in values)}")
    return alone / 1e3, ratios[0] <= TARGETS[link]


def measure(setups, tokens, rounds):
    prompt = list(range(1000, 1000 + tokens))
    for setup in 2 * list(setups.values()):  # The servers warm up, and connect to each other.
        first_token(setup, prompt)
    prefill, met_on_loopback = compare(setups, "loopback", prompt, rounds)
    rate = round(8 * tokens * BYTES_PER_TOKEN / (prefill / 2))
    print(f"limiting the link to {rate / 1e6:.0f} Mbit/s")
    subprocess.run(f"tc qdisc add dev lo root tbf rate {rate} burst 128k latency 1s".split(), check=True)
    try:
        return compare(setups, "limited", prompt, rounds)[1] and met_on_loopback
    finally:
        subprocess.run(["tc", "qdisc", "del", "dev", "lo", "root"], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--pause-others", action="store_true")
    arguments = parser.parse_args()
    with contextlib.ExitStack() as running:
        setups = start(running, TCP, arguments.pause_others)
        raise SystemExit(not measure(setups, arguments.tokens, arguments.rounds))
