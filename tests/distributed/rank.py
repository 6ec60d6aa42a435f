"""Functions that the tests run in each rank's process."""

import os
from datetime import timedelta

import crossdock.distributed  # noqa: F401
import torch
import torch.distributed as dist
from harness.waiting import MAX_WAIT

all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

# Counts of float32 elements. SMALL fits in a message, and MEDIUM in a slot. LARGE is always read through a
# ticket, makes an all_reduce take two rounds, and does not split evenly.
SMALL, MEDIUM, LARGE = 6, 20_000, 262_147


def join(store, rank, size, transports):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", CROSSDOCK_LISTEN="127.0.0.1", CROSSDOCK_TRANSPORTS=transports)
    dist.init_process_group(
        "crossdock", f"file://{store}", timedelta(seconds=MAX_WAIT), world_size=size, rank=rank
    )


def leave():
    if dist.is_initialized():
        dist.destroy_process_group()


def gloo(ranks=None):
    return dist.new_group(ranks, backend="gloo")


def seeded(seed, shape, dtype=torch.float32):
    """Returns small whole numbers, whose sums and products are exact in any order."""
    return torch.randint(-4, 5, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def noise(seed, count, dtype=torch.float32):
    return torch.randn(count, generator=torch.Generator().manual_seed(seed)).to(dtype)


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if actual.numel():
        assert torch.equal(
            *(t.detach().cpu().flatten().contiguous().view(torch.uint8) for t in (actual, expected))
        )
