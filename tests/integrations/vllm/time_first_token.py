"""What disaggregation adds to the time to the first token: CrossdockConnector beside NixlConnector on UCX.

Both pairs stand behind the same proxy, and both use TCP on loopback, at first with no limit. The link is then
limited so that a prompt's cache takes half as long as its prefill. `make bench-vllm` runs this program.
"""

import argparse
import contextlib
import statistics
import subprocess
import tempfile
import time

import servers

OPTIONS = "--block-size=32 --max-num-seqs=2 --max-num-batched-tokens=1024 --no-enable-prefix-caching"
BYTES_PER_TOKEN = 30 * 3 * 2 * 64 * 4  # Layers, heads, keys and values, head size and float32.
TCP = {"CROSSDOCK_TRANSPORTS": "tcp", "UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "lo"}
NIXL = {"kv_connector": "NixlConnector", "kv_buffer_device": "cpu"}
TARGETS = {"loopback": 1.0, "limited": 0.25}


def start(stack, environment):
    """Returns the clients for one server alone, for NIXL's pair and for crossdock's."""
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
    clients = {"alone": pairs["NIXL"][0]}
    for name, pair in pairs.items():
        ready = [server.wait_until_ready() for server in pair]
        clients[name] = stack.enter_context(servers.proxy(logs, *ready)).wait_until_ready()
    return clients


def first_token(client, prompt):
    began = time.perf_counter()
    text = client.text(prompt, tokens=1)
    return time.perf_counter() - began, text


def compare(clients, link, prompt, rounds):
    """Returns the median time of a single server, and whether the target was met."""
    seconds = {name: [] for name in clients}
    for _ in range(rounds):
        texts = set()
        for name, client in clients.items():
            taken, text = first_token(client, prompt)
            seconds[name].append(taken)
            texts.add(text)
        assert len(texts) == 1, f"the servers disagree: {texts}"
    alone, nixl, ours = (statistics.median(seconds[name]) for name in ("alone", "NIXL", "crossdock"))
    ratio = (ours - alone) / (nixl - alone)
    print(
        f"{link}: one server takes {1e3 * alone:.0f} ms. NixlConnector adds {1e3 * (nixl - alone):.0f} ms, "
        f"CrossdockConnector {1e3 * (ours - alone):.0f} ms: {ratio:.2f} of that, for at most {TARGETS[link]}"
    )
    for name, values in seconds.items():
        print(f"  {name}: {' '.join(f'{1e3 * value:.0f}' for value in values)}")
    return alone, ratio <= TARGETS[link]


def measure(clients, tokens, rounds):
    prompt = list(range(1000, 1000 + tokens))
    for client in 2 * list(clients.values()):  # The servers warm up, and connect to each other.
        first_token(client, prompt)
    prefill, met_on_loopback = compare(clients, "loopback", prompt, rounds)
    rate = round(8 * tokens * BYTES_PER_TOKEN / (prefill / 2))
    print(f"limiting the link to {rate / 1e6:.0f} Mbit/s")
    subprocess.run(f"tc qdisc add dev lo root tbf rate {rate} burst 128k latency 1s".split(), check=True)
    try:
        return compare(clients, "limited", prompt, rounds)[1] and met_on_loopback
    finally:
        subprocess.run(["tc", "qdisc", "del", "dev", "lo", "root"], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=800)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    with contextlib.ExitStack() as running:
        raise SystemExit(not measure(start(running, TCP), arguments.tokens, arguments.rounds))
