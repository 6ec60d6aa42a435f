"""A model that computes nothing, but checks every cached value that a real one would read.

A value depends on its layer, its head or channel, and all tokens up to its own.
"""

import itertools
import time
from dataclasses import dataclass

import numpy as np
from crossdock import kv

KV_HEADS, HEAD_SIZE, WINDOW = 2, 8, 40
MAMBA_HEADS, MAMBA_HEAD_SIZE, STATE_SIZE, CONV_ROWS = 4, 2, 4, 3
LEASE = 600  # No offer expires in a test that doesn't ask for that.


@dataclass(frozen=True)
class Setup:
    """The kinds of layer are full, window, latent (which all ranks hold alike), draft and mamba."""

    layers: tuple = ("full", "full")
    tp: int = 1
    pp: int = 1
    block: int = 16
    kernel_block: int | None = None
    packed: bool = False  # Whether the kernels reorder the values within a block.
    step_tokens: int = 64
    blocks: int = 96
    role: str = "kv_both"
    lease: float = LEASE
    model: str = "toy"
    key_file: str | None = None

    def stage(self, stage):
        return range(len(self.layers) * stage // self.pp, len(self.layers) * (stage + 1) // self.pp)

    def state_shapes(self):
        heads = MAMBA_HEADS // self.tp
        channels = heads * MAMBA_HEAD_SIZE + 2 * STATE_SIZE  # All ranks hold the one B and the one C.
        return (CONV_ROWS, channels), (heads, MAMBA_HEAD_SIZE, STATE_SIZE)

    def heads(self, layer, rank):
        return kv.heads_of(1 if self.layers[layer] == "latent" else KV_HEADS, rank, self.tp)


def compute(setup, layer, rank, tensors, table, block_tokens, tokens, start, stop):
    """Checks what the tokens from `start` up to `stop` read from one layer's cache, and writes their own."""
    hashes = itertools.accumulate(tokens[:stop], lambda so_far, token: (31 * so_far + token + 1) % 65521)
    marks = 128 * ((np.fromiter(hashes, np.float32) + 997 * layer) % 65521)
    if setup.layers[layer] == "mamba":
        for tensor, offsets in zip(tensors, state_offsets(setup, rank), strict=True):
            if start:
                found = tensor[table[(start - 1) // block_tokens]]
                assert (found == marks[start - 1] + offsets).all(), f"layer {layer} has a wrong state"
            tensor[table[(stop - 1) // block_tokens]] = marks[stop - 1] + offsets
        return
    (cache,) = tensors
    first = max(0, start - WINDOW + 1) if setup.layers[layer] == "window" else 0
    positions, size = np.arange(first, stop), cache.shape[2]
    slots = np.asarray(table)[positions // block_tokens] * block_tokens + positions % block_tokens
    blocks, rows = slots // size, size - 1 - slots % size if setup.packed else slots % size
    heads = np.array(setup.heads(layer, rank))
    values = marks[positions, None, None] + 32 * heads[:, None] + np.arange(cache.shape[3])
    new = positions >= start
    cache[blocks[new], :, rows[new]] = values[new]
    assert (cache[blocks, :, rows] == values).all(), f"layer {layer} has a wrong token"


def state_offsets(setup, rank):
    _, ssm = setup.state_shapes()
    own = np.arange(ssm[0] * MAMBA_HEAD_SIZE) + rank * ssm[0] * MAMBA_HEAD_SIZE
    conv = np.concatenate([own, 8 + np.arange(2 * STATE_SIZE)]) + 16 * np.arange(CONV_ROWS)[:, None]
    return conv, (STATE_SIZE * own[:, None] + np.arange(STATE_SIZE)).reshape(ssm)


@dataclass
class Outcome:
    computed: int = 0  # The tokens that this engine has computed itself.
    ended: bool = False
    failed: bool = False
    params: dict | None = None


def run(engines, until):
    """Steps the engines until a condition holds."""
    deadline = time.monotonic() + 90
    while not until():
        assert time.monotonic() < deadline, "the engines have stalled"
        for engine in engines:
            engine.step()
        time.sleep(0.001)
