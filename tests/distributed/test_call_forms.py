"""Coalesced, functional, sparse and meta calls, and what torch's tools see of a call."""

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

from distributed.rank import (
    LARGE,
    SMALL,
    all_gather_single,
    assert_same_bits,
    gloo,
    noise,
    reduce_scatter_single,
    seeded,
)

KINDS = (
    (SMALL, torch.float32),
    (LARGE, torch.float32),
    (0, torch.float32),
    (5, torch.int64),
    (7, torch.float32),
)


def coalesce(device):
    rank, group = dist.get_rank(), dist.group.WORLD
    terms = [[(9 * noise(seed, 3 * count)).to(dtype) for seed in range(3)] for count, dtype in KINDS]
    sums = [each[0] + each[1] + each[2] for each in terms]

    def own():
        return [each[rank].to(device, copy=True) for each in terms]

    for options in ({}, {"async_ops": True}, {"async_ops": True, "device": torch.device(device)}):
        reduced = own()
        gathered = [tensor.new_empty(3 * len(tensor)) for tensor in reduced]
        scattered = [tensor.new_empty(len(tensor) // 3) for tensor in reduced]
        for function, arguments, expected in (
            (dist.all_reduce, [reduced], sums),
            (all_gather_single, [gathered, own()], [torch.cat(each) for each in terms]),
            (
                reduce_scatter_single,
                [scattered, own()],
                [each.view(3, len(each) // 3)[rank] for each in sums],
            ),
        ):
            with dist._coalescing_manager(group, **options) as manager:
                for each in zip(*arguments, strict=True):
                    function(*each)
            manager.wait()
            for pair in zip(arguments[0], expected, strict=True):
                assert_same_bits(*pair)

    outputs = [own() for _ in range(3)]
    group.allgather_coalesced(outputs, own()).get_future().wait()
    for source, received in enumerate(outputs):
        for tensor, each in zip(received, terms, strict=True):
            assert_same_bits(tensor, each[source])


def test_coalesced_calls_give_what_the_single_calls_would(world, device):
    world.form(3, device).run(coalesce, device)


def call_functionally(device):
    rank, rows = dist.get_rank(), [seeded(seed, (4, 3)) for seed in range(2)]
    own, operators = rows[rank].to(device), torch.ops._c10d_functional
    name = dist.group.WORLD.group_name
    cases = [
        (operators.all_reduce(own, "sum", name), sum(rows)),
        *((each, torch.maximum(*rows)) for each in operators.all_reduce_coalesced([own, own], "max", name)),
        (operators.all_gather_into_tensor(own, 2, name), torch.cat(rows)),
        (operators.reduce_scatter_tensor(own, "avg", 2, name), (sum(rows) / 2).chunk(2)[rank]),
        (operators.broadcast(own, 1, name), rows[1]),
        (
            operators.all_to_all_single(own, [2, 2], [2, 2], name),
            torch.cat([each.chunk(2)[rank] for each in rows]),
        ),
    ]
    for each in (name, gloo().group_name):
        cases.append(
            (operators.all_gather_into_tensor_out(own, 2, each, out=own.new_empty(8, 3)), torch.cat(rows))
        )
    # Under an older torch, the group must keep each of these handles alive.
    cases += [(operators.all_reduce(own, "sum", name), sum(rows)) for _ in range(70)]
    for actual, expected in cases:
        assert_same_bits(functional.wait_tensor(actual), expected)


def test_functional_collectives_work(world, device):
    world.form(2, device).run(call_functionally, device)


def sparse_term(rank, shape, sparse_dim, dtype):
    """Rank 1 has no entries, and the others' entries are neither sorted nor distinct."""
    generator, count = torch.Generator().manual_seed(rank), 0 if rank == 1 else 40
    indices = torch.stack([torch.randint(n, (count,), generator=generator) for n in shape[:sparse_dim]])
    values = seeded(rank, (count, *shape[sparse_dim:]), dtype)
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)


def reduce_sparse(device):
    rank = dist.get_rank()
    for kind in (((50,), 1, torch.int64), ((9, 7, 2), 2, torch.bfloat16), ((99, 2000), 1, torch.float32)):
        tensor = sparse_term(rank, *kind).to(device)
        (result,) = dist.all_reduce(tensor, async_op=True).get_future().wait()
        expected = sum(sparse_term(each, *kind).to_dense() for each in range(3))
        for each in (tensor, result):
            assert each.is_coalesced()
            assert torch.equal(each.to_dense().cpu(), expected)
        tensor.values().mul_(2)  # An inference tensor would refuse this.

    terms = [noise(seed, 100, torch.float16) for seed in range(3)]
    expected = terms[0] + terms[1] + terms[2]
    terms[rank][0], expected[0] = (60000, 60000, -60000)[rank], 60000
    tensor = terms[rank].to(device).to_sparse()
    dist.all_reduce(tensor)
    assert_same_bits(tensor.to_dense(), expected)


def test_a_sparse_sum_is_the_dense_sum(world, device):
    world.form(3, device).run(reduce_sparse, device)


def call_on_meta():
    group, tensor = dist.group.WORLD, torch.empty(4, device="meta")
    dist.all_reduce(tensor)
    dist.broadcast(tensor, 1)
    dist.send(tensor, 1)
    assert all_gather_single(tensor.repeat(2), tensor, async_op=True).get_future().wait()[0].shape == (8,)
    assert group._get_sequence_number_for_group() == 0


def test_a_call_on_meta_tensors_needs_no_other_rank(world):
    world.form(2).run(call_on_meta, ranks=[0])


def count_collectives():
    group, tensor = dist.group.WORLD, torch.ones(1)
    numbers = [group._get_sequence_number_for_group()]
    for call in (
        dist.barrier,
        lambda: (dist.recv if dist.get_rank() else dist.send)(tensor, 1 - dist.get_rank()),
        lambda: dist.all_reduce(tensor),
    ):
        call()
        numbers.append(group._get_sequence_number_for_group())
    return numbers


def test_the_sequence_number_counts_collectives(world):
    assert world.form(2).run(count_collectives) == [[0, 1, 1, 2]] * 2


def profile():
    tensor = torch.ones(2, 3)
    with torch.autograd.profiler.profile(record_shapes=True) as profiler:
        dist.all_reduce(tensor)
        dist.broadcast(tensor, 0, async_op=True).get_future().wait()
        dist.barrier()
    return [(each.name, each.input_shapes) for each in profiler.function_events if "crossdock" in each.name]


def test_the_profiler_sees_each_collective(world):
    wait, shapes = ("crossdock:wait", []), [[2, 3]]
    expected = [
        ("crossdock:all_reduce", shapes),
        wait,
        ("crossdock:broadcast", shapes),
        ("crossdock:barrier", []),
        wait,
    ]
    assert world.form(2).run(profile) == [expected] * 2
