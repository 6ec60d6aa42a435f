"""A prefill process hands a request's KV cache to two decode ranks, which page it differently."""

import multiprocessing

import crossdock
import numpy as np
from crossdock import directory, kv

LAYERS, HEADS, DIM, TOKENS = 4, 2, 64, 40


def prefill(address: str) -> None:
    layers = np.zeros((LAYERS, 2, 64, HEADS, 16, DIM), np.float16)
    cache = kv.Cache(list(layers), "kv block head token dim", model="toy")
    with (
        crossdock.Endpoint("prefill", listen="127.0.0.1") as endpoint,
        kv.Worker(endpoint, cache) as worker,
        directory.Client(address) as client,
    ):
        client.register("prefill", role="prefill", manifest=worker.manifest)
        decode = worker.connect(entry.manifest for entry in client.find(role="decode", count=2))
        table = [7, 3, 40]
        outgoing = decode.send("request-7", kv.Blocks(table, TOKENS), stream=True)
        for layer in range(LAYERS):  # The forward pass. A layer is sent while the next is computed.
            for head in range(HEADS):
                layers[layer][:, table, head] = 10 * layer + head
            outgoing.ready(layer)
        outgoing.wait()  # From here on, the blocks can be reused.


def decode(address: str, rank: int) -> str:
    layers = np.zeros((LAYERS, 32, 2, 32, HEADS // 2, DIM), np.float16)
    cache = kv.Cache(
        list(layers), "block kv token head dim", model="toy", kv_heads=HEADS, tp_rank=rank, tp_size=2
    )
    with (
        crossdock.Endpoint(f"decode-{rank}", listen="127.0.0.1") as endpoint,
        kv.Worker(endpoint, cache) as worker,
        directory.Client(address) as client,
    ):
        client.register(f"decode-{rank}", role="decode", manifest=worker.manifest)
        prefill = worker.connect(entry.manifest for entry in client.find(role="prefill"))
        prefill.receive("request-7", kv.Blocks([12, 5], TOKENS)).wait()
    return f"decode-{rank} has {layers[:, 12, 0, 0, 0, 0].tolist()}"


if __name__ == "__main__":
    with directory.Server() as server, multiprocessing.get_context("spawn").Pool(2) as pool:
        decoders = pool.starmap_async(decode, [(server.address, 0), (server.address, 1)])
        prefill(server.address)
        print(*decoders.get(), sep="\n")
