"""Parameters, DTensors, rounding at the source, and FP8 at the sink."""

import contextlib
import itertools

import pytest
import torch
import torch.distributed as dist
from crossdock import weights
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing._internal.distributed.fake_pg import FakeStore

from weights.conftest import on_torch_devices


def random(*shape, seed=0, device="cpu"):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device)


@contextlib.contextmanager
def mesh_of_six(rank, device):
    """This process poses as each rank in turn. Splitting a tensor that every rank has needs no collective."""
    dist.init_process_group("fake", rank=rank, world_size=6, store=FakeStore())
    try:
        # torch caches by mesh, so each rank's mesh must differ from the others'.
        yield DeviceMesh(device, torch.arange(6).view(3, 2), mesh_dim_names=(f"dp{rank}", "tp"))
    finally:
        dist.destroy_process_group()


PLACEMENTS = {
    "hybrid": [Replicate(), Shard(0)],
    "grid": [Shard(1), Shard(0)],
    "nested": [Shard(0), Shard(0)],
    "fsdp over tp": [_StridedShard(0, split_factor=2), Shard(0)],
    "strided": [_StridedShard(1, split_factor=2), Replicate()],
    "replicated": [Replicate(), Replicate()],
}


@on_torch_devices
def test_dtensors_give_and_take_the_parts_that_torch_gives_them(endpoint, device):
    shapes = (12, 12), (7, 11), (2, 1)
    whole = {
        f"{name} {shape}": (random(*shape, seed=seed, device=device), placements)
        for seed, ((name, placements), shape) in enumerate(itertools.product(PLACEMENTS.items(), shapes))
    }
    plain = weights.Source(endpoint, {name: values for name, (values, _) in whole.items()}).publish(1)
    offers = []
    for rank in range(6):
        with mesh_of_six(rank, device) as mesh:
            state = {
                name: distribute_tensor(values.clone(), mesh, placements, src_data_rank=None)
                for name, (values, placements) in whole.items()
            }
            parameters = {name: torch.nn.Parameter(tensor) for name, tensor in state.items()}
            offers.append(weights.Source(endpoint, parameters, dtype=torch.bfloat16).publish(1))
            expected = {name: tensor.to_local().clone() for name, tensor in state.items()}
            for tensor in state.values():
                tensor.to_local().zero_()
            weights.Sink(endpoint, state).fetch(plain, in_place=rank % 2 == 0).commit()
            assert all(torch.equal(state[name].to_local(), expected[name]) for name in state)
    found = {name: torch.zeros_like(values, dtype=torch.bfloat16) for name, (values, _) in whole.items()}
    weights.Sink(endpoint, found).fetch(offers).commit()
    assert all(torch.equal(found[name], values.bfloat16()) for name, (values, _) in whole.items())


def test_a_dtensor_whose_part_cannot_be_told_is_refused(endpoint):
    with mesh_of_six(0, "cpu") as mesh:
        partial = DTensor.from_local(random(4), mesh, [Partial(), Replicate()])
        uneven = DTensor.from_local(random(4), mesh, [Shard(0), Replicate()], shape=(6,), stride=(1,))
        for tensor, message in ((partial, "'w' has the placement P"), (uneven, "'w' has a local shape")):
            with pytest.raises(ValueError, match=message):
                weights.Source(endpoint, {"w": tensor})


@on_torch_devices
@pytest.mark.parametrize("staging", [None, "cpu"])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_model_follows_its_trainer_and_keeps_its_addresses(endpoint, device, staging, in_place):
    def build():
        return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8)).to(device)

    trained = build()
    with torch.inference_mode():
        served = build().bfloat16()
    source = weights.Source(endpoint, trained.state_dict(), dtype=torch.bfloat16, device=staging)
    sink = weights.Sink(endpoint, served.state_dict(), device=staging)
    optimizer = torch.optim.SGD(trained.parameters(), 0.1, foreach=False)
    addresses = [tensor.data_ptr() for tensor in served.state_dict().values()]
    for version in range(3):
        trained(random(4, 8, seed=version, device=device)).pow(3).sum().backward()
        optimizer.step()
        sink.fetch(source.publish(version, delta=True), in_place=in_place).commit()
        for found, values in zip(served.state_dict().values(), trained.state_dict().values(), strict=True):
            assert torch.equal(found, values.to(found.dtype))
    assert served[1].num_batches_tracked == 3
    assert [tensor.data_ptr() for tensor in served.state_dict().values()] == addresses


@pytest.mark.parametrize("in_place", [False, True])
def test_a_parameter_is_followed_to_new_memory_but_not_to_a_new_shape(endpoint, in_place):
    ours, theirs = (torch.nn.Parameter(torch.zeros(4)) for _ in range(2))
    source, sink = weights.Source(endpoint, {"w": ours}), weights.Sink(endpoint, {"w": theirs})
    for version in (1, 2):
        ours.data, theirs.data = random(4, seed=version), torch.zeros(4)
        sink.fetch(offer := source.publish(version), in_place=in_place).commit()
        assert torch.equal(theirs, ours)
    ours.data, theirs.data = torch.zeros(5), torch.zeros(4).half()
    with pytest.raises(ValueError, match="'w' has changed"):
        source.publish(3)
    with pytest.raises(ValueError, match="'w' has changed"):
        sink.fetch(offer, in_place=in_place).commit()


def quantized(values, block, dtype):
    """The plain way: one block at a time."""
    result = torch.empty(values.shape, dtype=dtype, device=values.device)
    tops, lefts = (range(0, size, edge) for size, edge in zip(values.shape[-2:], block, strict=True))
    scales = torch.empty(len(values), len(tops), len(lefts), device=values.device)
    for expert, (row, top), (column, left) in itertools.product(
        range(len(values)), enumerate(tops), enumerate(lefts)
    ):
        where = expert, slice(top, top + block[0]), slice(left, left + block[1])
        scale = values[where].float().abs().max() / torch.finfo(dtype).max
        scales[expert, row, column] = scale = scale.clamp(min=torch.finfo(torch.float32).tiny)
        result[where] = (values[where].float() / scale).to(dtype)
    return result, scales


@on_torch_devices
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(
    ("block", "dtype"), [((128, 128), torch.float8_e4m3fn), ((48, 1000), torch.float8_e5m2)], ids=str
)
def test_fp8_is_quantized_by_blocks_that_straddle_the_trainers_shards(
    endpoint, monkeypatch, device, in_place, block, dtype
):
    monkeypatch.setattr("crossdock.weights._fp8._STEP_ELEMENTS", 20_000)
    whole = random(2, 400, 320, device=device) * torch.logspace(-6, 2, 320, device=device)
    whole[1, 128:256] = 0
    halves = [weights.Shard(whole[:, top : top + 200], whole.shape, (0, top, 0)) for top in (0, 200)]
    sources = [weights.Source(endpoint, {"w": half}, dtype=torch.bfloat16) for half in halves]
    values, scales = (torch.zeros_like(each) for each in quantized(whole[:, 128:], block, dtype))
    shard = weights.Fp8Shard(values, whole.shape, (0, 128, 0), scales=scales, block=block)
    sink = weights.Sink(endpoint, {"w": shard})
    for version in (1, 2):
        whole[0, ::7, ::15] *= 3
        update = sink.fetch([each.publish(version, delta=True) for each in sources], in_place=in_place)
        update.commit()
        expected, expected_scales = quantized(whole[:, 128:].bfloat16(), block, dtype)
        assert torch.equal(values.view(torch.uint8), expected.view(torch.uint8))
        assert torch.equal(scales, expected_scales)
    assert update.nbytes < 2 * values.nbytes / 20

    relayed = torch.zeros(values.shape, dtype=torch.bfloat16)
    weights.Sink(endpoint, {"w": weights.Shard(relayed, whole.shape, (0, 128, 0))}).fetch(
        sink.offer()
    ).commit()
    assert torch.equal(relayed, whole[:, 128:].bfloat16().cpu()), "a relay offers the values, not their FP8"


def test_a_wrong_fp8_shard_is_refused_by_name(endpoint):
    values, scales = torch.zeros(200, 100, dtype=torch.float8_e4m3fn), torch.zeros(2, 1)
    for shard, message in [
        (weights.Fp8Shard(values, scales=scales.T), r"scales of 'w' must have the shape \[2, 1\]"),
        (weights.Fp8Shard(values.bfloat16(), scales=scales), "'w' must be a torch tensor of FP8"),
        (weights.Fp8Shard(values, scales=scales, block=(0, 128)), "block of 'w'"),
        (weights.Fp8Shard(values, scales=scales, source_dtype=torch.int8), "source_dtype of 'w'"),
    ]:
        with pytest.raises(ValueError, match=message):
            weights.Sink(endpoint, {"w": shard})
    with pytest.raises(TypeError, match="only a sink"):
        weights.Source(endpoint, {"w": weights.Fp8Shard(values, scales=scales)})


@pytest.mark.gpu
@pytest.mark.parametrize("in_place", [False, True])
def test_a_cuda_graph_sees_the_new_weights_and_queued_kernels_see_the_old(endpoint, in_place):
    ours, theirs = torch.ones(1 << 20, device="cuda"), torch.zeros(1 << 20, device="cuda")
    source, sink = weights.Source(endpoint, {"w": ours}), weights.Sink(endpoint, {"w": theirs})
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        doubled = 2 * theirs
    for version in (1, 2, 3):
        torch.cuda._sleep(50_000_000)
        ours.fill_(version)
        offer = source.publish(version)
        torch.cuda._sleep(50_000_000)
        before = theirs.clone()
        sink.fetch(offer, in_place=in_place).commit()
        graph.replay()
        assert (before == version - 1).all()
        assert (doubled == 2 * version).all()


def test_a_source_takes_the_name_of_a_dtype_for_either_library(endpoint):
    for name, tensors in (
        ("bfloat16", {"w": random(4)}),
        ("float16", {"w": random(4), "n": random(4).numpy()}),
    ):
        with weights.Source(endpoint, tensors, dtype=name) as source:
            assert weights.tensors_in([source.publish(1)]) == dict.fromkeys(tensors, (name, (4,)))
