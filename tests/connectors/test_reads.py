"""Finding what loaders read needs only torch. `make test-vllm` and `make test-sglang` use real servers."""

import numpy as np
import pytest
import torch
from crossdock.connectors._reads import Reads, box_of

SHAPE = 4, 6, 8


def test_the_box_of_any_view_holds_all_of_its_elements():
    whole, exact = torch.arange(192).view(SHAPE), 0
    for seed in range(300):
        random, view = np.random.default_rng(seed), whole
        if seed % 2:
            view = view.view([(24, 8), (4, 2, 3, 8), (192,), (8, 24)][random.integers(4)])
        for axis, size in enumerate(view.shape):
            start = random.integers(size)
            view = view.narrow(axis, start, random.integers(1, size - start + 1))
        view = view.permute(random.permutation(view.ndim).tolist())
        held = whole[box_of(view, whole.dtype, SHAPE)]
        assert np.isin(view.numpy(), held.numpy()).all(), seed
        exact += seed % 2 == 0 and held.numel() == view.numel()
    assert exact == 150


def test_a_dry_run_notes_what_is_read_and_writes_no_real_tensor():
    reads = Reads(
        dict.fromkeys(["rows", "two parts", "converted", "skipped"], (torch.float32, SHAPE)), dry_run=True
    )
    real = torch.ones(2, 6, 8)
    with reads:
        tensors = dict(reads.meta_tensors())
        real.copy_(tensors["rows"].chunk(2)[1])
        real.data.fill_(0)
        with pytest.raises(RuntimeError, match="must match"):
            real.copy_(tensors["skipped"][:0])
        torch.cat([tensors["two parts"][1, :, 2:3], tensors["two parts"][2, :, 4:5]])
        tensors["converted"].half()[:1].clone()
        tensors["skipped"].transpose(0, 1)
    assert {name: [(part.start, part.stop) for part in box] for name, box in reads.boxes.items()} == {
        "rows": [(2, 4), (0, 6), (0, 8)],
        "two parts": [(1, 3), (0, 6), (2, 5)],
        "converted": [(0, 4), (0, 6), (0, 8)],
    }
    assert real.all()
    assert reads.writes(real[1])
    assert not reads.writes(real.clone())


def test_a_real_load_notes_which_tensors_it_writes():
    reads, written, left = Reads({}, dry_run=False), torch.zeros(4), torch.zeros(4)
    with reads:
        written[1:].copy_(left[1:] + 1)
    assert (reads.writes(written), reads.writes(left), written.sum()) == (True, False, 3)
