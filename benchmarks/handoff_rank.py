"""One rank of the hand-off benchmark. benchmarks/handoff.py calls its methods through a pipe."""

import contextlib
import statistics
import time
from multiprocessing.connection import Connection
from typing import Any, Literal

import crossdock
import numpy as np
import torch
from crossdock import kv

LAYERS, KV_HEADS, HEAD_SIZE, BLOCK_TOKENS, TOKENS = 80, 8, 128, 16, 8192
CACHE_BYTES = LAYERS * 2 * KV_HEADS * HEAD_SIZE * TOKENS * 2
TOKEN_MAJOR, HEAD_MAJOR = "kv block token head dim", "kv block head token dim"
REQUEST_BLOCKS = TOKENS // BLOCK_TOKENS
POOL_BLOCKS = REQUEST_BLOCKS * 5 // 4


class Rank:
    def __init__(self, memory: str, transport: str | None) -> None:
        self._memory, self._transports = memory, [transport] if transport else None
        self._device = "cuda" if memory == "cuda" else "cpu"
        self._stack = contextlib.ExitStack()
        torch.set_num_threads(1)

    def make(self, rank: int, ranks: int, axes: str, sends: bool) -> bytes:
        endpoint = self._stack.enter_context(
            crossdock.Endpoint(listen="127.0.0.1", transports=self._transports, timeout=60)
        )
        sizes = {
            "kv": 2,
            "block": POOL_BLOCKS,
            "token": BLOCK_TOKENS,
            "head": KV_HEADS // ranks,
            "dim": HEAD_SIZE,
        }
        shape = [LAYERS, *(sizes[name] for name in axes.split())]
        if self._memory == "allocated":
            pool = torch.from_dlpack(endpoint.allocate(2 * int(np.prod(shape)))).view(torch.int16).view(shape)
        else:
            pool = torch.zeros(shape, dtype=torch.int16, device=self._device)
        cache = kv.Cache(
            pool.view(torch.bfloat16).unbind(),
            axes,
            model="llama-3-70b",
            kv_heads=KV_HEADS,
            tp_rank=rank,
            tp_size=ranks,
        )
        self._pool = pool if axes == TOKEN_MAJOR else pool.transpose(3, 4)
        self._table = np.random.default_rng().permutation(POOL_BLOCKS)[:REQUEST_BLOCKS]
        self._heads, self._sends, self._requests = cache.heads, sends, 0
        for layer in range(LAYERS) if sends else []:
            self._pool[layer][:, self._table] = self._values(layer)
        self._worker = self._stack.enter_context(kv.Worker(endpoint, cache))
        return self._worker.manifest

    def _values(self, layer: int) -> torch.Tensor:
        """The values of one layer. Neighbouring tokens and heads differ, so a misplaced row is noticed."""
        rows = torch.arange(2 * TOKENS * KV_HEADS, device=self._device) * 7 + layer
        rows = (rows % 32749).short().view(2, REQUEST_BLOCKS, BLOCK_TOKENS, KV_HEADS, 1)
        return rows[..., self._heads.start : self._heads.stop, :].expand(-1, -1, -1, -1, HEAD_SIZE)

    def connect(self, manifests: list[bytes]) -> None:
        self._other = self._worker.connect(manifests)
        self._synchronize()

    def plan(self) -> float:
        """Seconds from a block table to the engine's spans, for all of this rank's peers."""
        times = []
        for _ in range(21):
            start = time.thread_time()
            placement = self._worker._requests.parts["kv"].place(kv.Blocks(self._table))
            for _, plans in self._other._receivers if self._sends else self._other._senders:
                patterns = plans["kv"].patterns(placement.part.layout, placement.table, placement.tokens)
                placement.part.spans(range(LAYERS), patterns)
            times.append(time.thread_time() - start)
        return statistics.median(times)

    def hand_off(self, mode: Literal["push", "pull"], start: float, layer_seconds: float | None) -> float:
        """Returns a monotonic time: when a sender's last layer was ready, or when a receiver had all."""
        self._requests += 1
        request, blocks = str(self._requests), kv.Blocks(self._table)
        if not self._sends:
            self._other.receive(request, blocks).wait()
            return time.monotonic()
        time.sleep(max(start - time.monotonic() - 3e-3, 0))
        while time.monotonic() < start:  # A sleep may end a millisecond late, so the rest is a spin.
            time.sleep(0)
        sent = self._other.send(request, blocks, mode=mode, stream=layer_seconds is not None)
        ready = start if layer_seconds is None else self._prefill(sent, start, layer_seconds)
        sent.wait()
        return ready

    def _prefill(self, sent: kv.Outgoing, start: float, layer_seconds: float) -> float:
        """Stands in for a forward pass: each layer sleeps, or runs a kernel that spins."""
        for layer in range(LAYERS):
            if self._device == "cuda":
                torch.cuda._sleep(int(layer_seconds * 2e9))  # type: ignore[no-untyped-call]
            else:
                time.sleep(max(start + (layer + 1) * layer_seconds - time.monotonic(), 0))
            ready = time.monotonic()
            sent.ready(layer)
        if self._device == "cuda":
            torch.cuda.current_stream().synchronize()
            return time.monotonic()
        return ready

    def check(self) -> None:
        """Checks some layers at a receiver, and clears them so that the next case must move them again."""
        for layer in [] if self._sends else range(0, LAYERS, 13):
            if not torch.equal(self._pool[layer][:, self._table], self._values(layer)):
                raise RuntimeError(f"layer {layer} is wrong")
            self._pool[layer].zero_()
        self._synchronize()

    def _synchronize(self) -> None:
        if self._device == "cuda":
            torch.cuda.synchronize()

    def close(self) -> None:
        self._stack.close()
        for name in ("_pool", "_worker", "_other"):
            vars(self).pop(name, None)


def serve(pipe: Connection, memory: str, transport: str | None) -> None:
    rank: Any = Rank(memory, transport)
    with contextlib.suppress(EOFError):
        while True:
            name, arguments = pipe.recv()
            pipe.send(getattr(rank, name)(*arguments))
    rank.close()
