"""What a trainer builds on the backend: DTensor, sequence parallelism, checkpoints and `torch.compile`.

torch's modules for these take a while to load, so only the ranks import them.
"""

import copy
import importlib

import pytest
import torch
import torch.distributed as dist

from distributed.rank import assert_same_bits, gloo, noise, seeded


def load_modules():
    for name in (
        "_dynamo",
        "distributed.checkpoint.state_dict",
        "distributed.fsdp",
        "distributed.tensor.parallel",
    ):
        importlib.import_module(f"torch.{name}")


@pytest.fixture
def pair(world, device):
    """Two ranks that have loaded the modules, so that no collective waits for an import."""
    world.form(2, device).run(load_modules)
    return world


def mesh_on(device, name):
    """Each test names its mesh, or DTensor's caches would give it one in which it had another rank."""
    return dist.device_mesh.DeviceMesh.from_group(dist.group.WORLD, device, mesh_dim_names=(name,))


def layers(device, seed=0):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.LayerNorm(6), torch.nn.Linear(6, 10), torch.nn.Linear(10, 6)).to(
        device
    )


def redistribute(device):
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

    mesh, whole = mesh_on(device, "layouts"), seeded(0, (5, 6)).to(device)
    placements = Shard(0), Shard(1), Replicate()
    sources = [distribute_tensor(whole, mesh, [each]) for each in placements]
    for source in (*sources, DTensor.from_local(whole / 2, mesh, [Partial()])):
        for placement in placements:
            assert torch.equal(source.redistribute(mesh, [placement]).full_tensor(), whole)


def test_a_dtensor_can_be_redistributed_and_gathered(pair, device):
    pair.run(redistribute, device)


def split_the_sequence(device):
    from torch.distributed.tensor import Shard, parallel

    reference, inputs = layers(device), noise(0, 48).view(1, 8, 6).to(device)
    plan = {
        "0": parallel.SequenceParallel(),
        "1": parallel.ColwiseParallel(input_layouts=Shard(1)),
        "2": parallel.RowwiseParallel(output_layouts=Shard(1)),
    }
    model = parallel.parallelize_module(copy.deepcopy(reference), mesh_on(device, "sequence"), plan)
    model(inputs.chunk(2, 1)[dist.get_rank()]).square().sum().backward()
    reference(inputs).square().sum().backward()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.full_tensor(), theirs.grad)


def test_sequence_parallelism_gives_one_processs_gradients(pair, device):
    pair.run(split_the_sequence, device)


def save_and_load(device, folder):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint import state_dict
    from torch.distributed.fsdp import fully_shard

    def assert_first_weights(model):
        options = state_dict.StateDictOptions(full_state_dict=True)
        torch.testing.assert_close(state_dict.get_model_state_dict(model, options=options), weights)

    weights = layers(device).state_dict()
    saved, loaded, given = (
        fully_shard(layers(device, seed), mesh=mesh_on(device, "shards")) for seed in range(3)
    )
    assert_first_weights(saved)

    checkpoint.async_save(saved.state_dict(), checkpoint_id=folder).result()
    checkpoint.load(loaded.state_dict(), checkpoint_id=folder)
    assert_first_weights(loaded)

    options = state_dict.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    state_dict.set_model_state_dict(given, {} if dist.get_rank() else dict(weights), options=options)
    assert_first_weights(given)


def test_a_sharded_model_can_be_saved_and_loaded(pair, device, tmp_path):
    pair.run(save_and_load, device, str(tmp_path / "checkpoint"))


def gradients(model, inputs):
    for _ in range(2):
        model.zero_grad()
        model(inputs).square().sum().backward()
    return [parameter.grad.to_dense() for parameter in model.parameters()]


def compile_ddp(device):
    def model():
        torch.manual_seed(0)
        inner = torch.nn.Sequential(torch.nn.Linear(6, 6), torch.nn.BatchNorm1d(6)).to(device)
        return torch.nn.parallel.DistributedDataParallel(inner)

    def summed(tensor):
        dist.all_reduce(tensor)
        return tensor + 1

    inputs = noise(dist.get_rank(), 24).view(4, 6).to(device)
    compiled = torch.compile(model(), backend="eager")
    torch.testing.assert_close(gradients(compiled, inputs), gradients(model(), inputs))
    assert torch.compile(summed, backend="eager", fullgraph=True)(torch.ones(1, device=device)).item() == 3
    torch.compiler.reset()


def test_ddp_and_collectives_can_be_compiled(pair, device):
    pair.run(compile_ddp, device)


def embed_sparsely(device):
    def model(group):
        torch.manual_seed(0)
        inner = torch.nn.Embedding(20, 4, sparse=True).to(device)
        return torch.nn.parallel.DistributedDataParallel(inner, process_group=group)

    inputs = torch.tensor([1, 7, 7, 9 + dist.get_rank()], device=device)
    (ours,), (theirs,) = (gradients(model(group), inputs) for group in (None, gloo()))
    assert_same_bits(ours, theirs)


def test_ddp_reduces_sparse_gradients_as_on_gloo(pair, device):
    pair.run(embed_sparsely, device)
