"""Collectives give the results that Gloo gives."""

import copy
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from crossdock.distributed._operation import Operation
from crossdock.ep import ExpertGroup
from harness.waiting import MAX_WAIT, eventually
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from distributed.rank import (
    LARGE,
    MEDIUM,
    SMALL,
    all_gather_single,
    assert_same_bits,
    gloo,
    noise,
    reduce_scatter_single,
    seeded,
)


def plain(tensor):
    return tensor.clone()


def with_gaps(tensor):
    return torch.stack([tensor, tensor], -1)[..., 1]


def every_collective(group, count, place, async_op=False):
    """Runs each collective once, and returns all outputs. `place` gives a tensor its device and layout."""
    rank, size = group.rank(), group.size()
    root = dist.get_global_rank(group, size - 1)
    seeds = iter(range(100 * rank, 100 * rank + 100))
    works, results = [], []

    def new(*shape):
        return place(seeded(next(seeds), shape))

    def each():
        return [new(count) for _ in range(size)]

    def call(function, output, *args, **options):
        works.append(function(output, *args, group=group, async_op=async_op, **options))
        results.extend(output if isinstance(output, list) else [output])

    call(dist.broadcast, new(count), root)
    call(dist.all_reduce, new(count))
    call(dist.all_gather, each(), new(count))
    call(all_gather_single, new(size * count), new(count))
    call(reduce_scatter_single, new(count), new(size * count))
    call(dist.all_to_all_single, new(size * count), new(size * count))
    recv_splits, send_splits = ([(2 * a + b) % 3 * count for a, b in pairs] for pairs in routes(rank, size))
    call(dist.all_to_all_single, new(sum(recv_splits), 2), new(sum(send_splits), 2), recv_splits, send_splits)
    call(dist.scatter, new(count), each() if rank == size - 1 else None, root)
    gathered = each() if rank == size - 1 else []
    works.append(dist.gather(new(count), gathered, root, group, async_op))
    parts = each()
    if group.name() == "gloo":  # Some versions of Gloo lack the list form.
        call(reduce_scatter_single, new(count), torch.cat(parts))
    else:
        call(dist.reduce_scatter, new(count), parts)
    if group.name() == "gloo":  # The same goes for this list form.
        whole = new(size, count)
        works.append(dist.all_to_all_single(whole, torch.stack(each()), group=group))
        results.extend(whole)
    else:
        call(dist.all_to_all, [place(row) for row in new(size, count).cpu()], each())
    reduced = new(count)
    if group.name() != "gloo" or rank == size - 1:
        results.append(reduced)
    else:  # Gloo leaves partial sums in the other ranks' tensors.
        results.append(reduced.clone())
    works.append(dist.reduce(reduced, root, group=group, async_op=async_op))
    works.append(dist.barrier(group, async_op))
    for work in reversed(works if async_op else []):
        work.wait()
    return results + gathered


def routes(rank, size):
    return [(other, rank) for other in range(size)], [(rank, other) for other in range(size)]


def compare(ours, reference, device, counts=(0, SMALL, MEDIUM, LARGE)):
    for count in counts:
        expected = every_collective(reference, count, plain)
        for layout, async_op in ((plain, False), (with_gaps, False), (plain, True)):
            actual = every_collective(ours, count, lambda t, layout=layout: layout(t.to(device)), async_op)
            for pair in zip(actual, expected, strict=True):
                assert_same_bits(*pair)
    assert ours.stats()["tickets"] == 1 + len(ours._membership._slot_tickets)


def in_the_world(device):
    compare(dist.group.WORLD, gloo(), device)


@pytest.mark.parametrize("transports", ["", "tcp"])
def test_every_collective_equals_gloos(world, device, transports):
    world.form(3, device, transports).run(in_the_world, device)


def in_subgroups(device):
    for ranks in ([0, 2], [1, 2], [1]):
        ours, reference = dist.new_group(ranks), gloo(ranks)
        if dist.get_rank() in ranks:
            assert ours.name() == dist.get_backend(ours) == "crossdock"
            assert ours.group_name != dist.group.WORLD.group_name
            compare(ours, reference, device, (SMALL, LARGE))
            dist.destroy_process_group(ours)
    dist.barrier()


def test_subgroups_equal_gloos(world, device):
    world.form(3, device).run(in_subgroups, device)


def reduce_every_way(device):
    reference, rank = gloo(), dist.get_rank()
    real, whole = ["SUM", "PRODUCT", "MIN", "MAX"], ["SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"]
    cases = [
        (dtype, [*real, "AVG"]) for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    ]
    cases += [(dtype, whole) for dtype in (torch.uint8, torch.int8, torch.int32, torch.int64)]
    cases += [(torch.bool, whole[1:]), (torch.complex64, ["SUM"])]
    for dtype, names in cases:
        for name in names:
            for count in (SMALL, 150_001 // dtype.itemsize):
                expected = seeded(rank, (count,), dtype)
                actual = expected.to(device, copy=True)
                dist.all_reduce(actual, getattr(dist.ReduceOp, name))
                dist.all_reduce(expected, getattr(dist.ReduceOp, name.replace("AVG", "SUM")), reference)
                assert_same_bits(actual, expected / 3 if name == "AVG" else expected)


def test_every_reduce_op_equals_gloos(world, device):
    world.form(3, device).run(reduce_every_way, device)


def sum_noise(device):
    rank = dist.get_rank()
    for dtype in (torch.float32, torch.bfloat16):
        for count in (1000, LARGE):
            terms = [noise(seed, 3 * count, dtype) for seed in range(3)]
            expected = terms[0] + terms[1] + terms[2]
            whole = terms[rank].to(device, copy=True)
            dist.all_reduce(whole)
            assert_same_bits(whole, expected)
            part = torch.empty(count, dtype=dtype, device=device)
            reduce_scatter_single(part, terms[rank].to(device), dist.ReduceOp.AVG)
            assert_same_bits(part, (expected / 3).chunk(3)[rank])


def test_every_rank_gets_the_bits_of_a_sum_in_rank_order(world, device):
    world.form(3, device).run(sum_noise, device)


def share_memory(device):
    rank = dist.get_rank()
    for count in (SMALL, MEDIUM):
        rows = [seeded(seed, (3, count)) for seed in range(3)]
        for slot in (rank, (rank + 1) % 3):
            whole = rows[rank].to(device, copy=True)
            whole[slot] = rows[rank][0]
            all_gather_single(whole, whole[slot])
            assert_same_bits(whole, torch.stack([each[0] for each in rows]))
        for start in (rank * count, 1):
            whole = rows[rank].flatten().to(device, copy=True)
            reduce_scatter_single(whole[start : start + count], whole)
            assert_same_bits(whole[start : start + count], sum(rows)[rank])
        whole = rows[rank].to(device, copy=True)
        dist.all_to_all_single(whole, whole)
        assert_same_bits(whole, torch.stack([each[rank] for each in rows]))
        whole = rows[rank].to(device, copy=True)
        dist.all_to_all(list(whole)[::-1], list(whole))
        assert_same_bits(whole, torch.stack([each[rank] for each in rows[::-1]]))
    whole = torch.arange(36, device=device)
    dist.scatter(whole[::3], [whole[12:24]] * 3 if rank == 0 else None, 0)
    assert whole[::3].tolist() == list(range(12, 24))


def test_an_output_may_share_memory_with_the_input(world, device):
    world.form(3, device).run(share_memory, device)


def drop_the_input(device):
    tensor, output = torch.ones(SMALL, device=device), torch.zeros(SMALL, device=device)
    storage, polled = StorageWeakRef(tensor.untyped_storage()), threading.Event()
    # The mock returns None, which means that the device has not finished.
    with mock.patch.object(Operation, "device_has_finished", side_effect=polled.set):
        work = reduce_scatter_single(output, tensor, async_op=True)
        del tensor
        assert polled.wait(MAX_WAIT)
        assert not storage.expired()
    work.wait()
    assert output.tolist() == [1] * SMALL
    assert eventually(storage.expired)


def test_an_input_is_held_for_just_as_long_as_the_device_may_read_it(world, device):
    world.form(1, device).run(drop_the_input, device)


def move_odd_tensors(device):
    rank = dist.get_rank()
    for dtype in (torch.int16, torch.uint16, torch.uint64, torch.float8_e4m3fn, torch.complex128):
        for rows in (3, 9000):
            raw = [seeded(seed, (rows, 8 * dtype.itemsize), torch.uint8) for seed in range(3)]
            outputs = [torch.zeros_like(raw[0], device=device).view(dtype).t() for _ in range(3)]
            dist.all_gather(outputs, raw[rank].to(device).view(dtype).t())
            for output, expected in zip(outputs, raw, strict=True):
                assert_same_bits(output.t().view(torch.uint8), expected)

    uneven = [torch.empty(length, device=device) for length in (0, 1, MEDIUM)]
    dist.all_gather(uneven, torch.tensor(float(rank), device=device).expand(len(uneven[rank])))
    assert [tensor.sum().item() for tensor in uneven] == [0, 1, 2 * MEDIUM]

    lazy, total = (
        torch.full((3,), 1 + 2j, device=device).conj(),
        torch.zeros(1, dtype=torch.cfloat, device=device),
    )
    reduce_scatter_single(total, lazy)
    assert total.item() == 3 - 6j

    scalar = torch.ones((), device=device, requires_grad=True)
    square = scalar * scalar
    with torch.inference_mode():
        inferred = torch.ones(4, device=device)
    for tensor in (scalar, inferred[::2]):
        dist.all_reduce(tensor, async_op=True).get_future().wait()
    square.backward()
    assert (scalar.item(), inferred.tolist()) == (3, [3, 1, 3, 1])

    for count in (SMALL, LARGE):
        resizable = torch.ones(count, device=device)
        dist.all_reduce(resizable)
        resizable.untyped_storage().resize_(0)


def test_odd_dtypes_shapes_and_views_arrive(world, device):
    world.form(3, device).run(move_odd_tensors, device)


def move_between_shapes(device):
    rank, values = dist.get_rank(), torch.arange(320_000.0, device=device)
    for collective in (dist.recv if rank else dist.send, dist.broadcast):
        tensor = torch.zeros(800, 400, device=device) if rank else values.view(400, 800)
        collective(tensor, 0 if collective is dist.broadcast else 1 - rank)
        assert torch.equal(tensor.view(-1), values)


def test_large_tensors_need_only_as_many_elements(world, device):
    world.form(2, device).run(move_between_shapes, device)


def exchange_objects():
    rank = dist.get_rank()
    things = [{"rank": index, "text": "x" * 50_000 * index} for index in range(3)]
    got = [None] * 3
    dist.all_gather_object(got, things[rank])
    assert got == things
    got = [None] * 3 if rank == 1 else None
    dist.gather_object(things[rank], got, dst=1)
    assert got in (things, None)
    got = list(things) if rank == 2 else [None] * 3
    dist.broadcast_object_list(got, src=2)
    assert got == things
    got = [None]
    dist.scatter_object_list(got, things if rank == 0 else None, src=0)
    assert got == [things[rank]]
    if rank == 0:
        dist.send_object_list(things, dst=2)
    elif rank == 2:
        got = [None] * 3
        assert (dist.recv_object_list(got, src=0), got) == (0, things)


def test_the_object_collectives_work(world):
    world.form().run(exchange_objects)


def chain_futures(device):
    def again(future):
        (tensor,) = future.value()
        return dist.all_reduce(tensor, async_op=True).get_future().wait()[0]

    tensor = torch.ones(LARGE, device=device)
    work = dist.all_reduce(tensor, async_op=True)
    assert work.get_future().then(again).wait().unique().tolist() == [9]
    assert work.is_completed()
    assert work.result()[0].data_ptr() == tensor.data_ptr()

    for _ in range(3):
        work = dist.all_reduce(tensor, async_op=True)
    work.wait()
    assert tensor.unique().tolist() == [9 * 27]


def test_collectives_run_in_order_and_a_callback_may_wait_for_another(world, device):
    world.form(3, device).run(chain_futures, device)


def trained(group, device, **options):
    torch.manual_seed(dist.get_rank())
    layers = torch.nn.Linear(8, 300), torch.nn.BatchNorm1d(300), torch.nn.Linear(300, 300), torch.nn.Tanh()
    model = torch.nn.parallel.DistributedDataParallel(
        torch.nn.Sequential(*layers).to(device), process_group=group, bucket_cap_mb=0.01, **options
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(4):
        optimizer.zero_grad()
        model(torch.randn(16, 8).to(device)).square().mean().backward()
        optimizer.step()
    return list(model.state_dict().values())


def train_both_ways(device):
    reference = gloo()
    for options in ({}, {"find_unused_parameters": True, "gradient_as_bucket_view": True}):
        for ours, theirs in zip(*(trained(g, device, **options) for g in (None, reference)), strict=True):
            assert_same_bits(ours, theirs.cpu())


def test_ddp_trains_to_gloos_weights(world, device):
    world.form(2, device).run(train_both_ways, device)


def free_storage_after_each_wait(device):
    group = dist.group.WORLD
    for count in (SMALL, LARGE) * 10:
        for finish in (lambda work: work.wait(), lambda work: work.get_future().wait()):
            part, whole = torch.ones(count, device=device), torch.empty(2 * count, device=device)
            finish(all_gather_single(whole, part, group, async_op=True))
            assert whole.sum().item() == 2 * count
            for tensor in (part, whole):
                tensor.untyped_storage().resize_(0)
                assert tensor.untyped_storage().nbytes() == 0


@pytest.mark.parametrize("transports", ["", "tcp"])
def test_storage_can_be_freed_as_soon_as_a_wait_returns(world, device, transports):
    world.form(2, device, transports).run(free_storage_after_each_wait, device)


def free_storage_too_early(device):
    tensors = [torch.ones(count, 2, device=device)[:, 0] for count in (SMALL, LARGE, SMALL)]
    works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors[:2]] + [dist.irecv(tensors[2], 1)]
    for tensor in tensors:
        with pytest.raises(RuntimeError, match="can't be resized while crossdock uses it"):
            tensor.untyped_storage().resize_(0)
    return works, tensors


def join_the_calls(device):
    for count in (SMALL, LARGE):
        dist.all_reduce(torch.ones(count, device=device))
    dist.send(torch.full((SMALL,), 2.0, device=device), 0)


def finish_and_free(works, tensors):
    for work, tensor in zip(works, tensors, strict=True):
        work.wait()
        assert tensor.unique().tolist() == [2]
        tensor.untyped_storage().resize_(0)


def test_storage_cannot_be_freed_under_an_unfinished_call(world, device):
    first, second = world.form(2, device).processes
    works, tensors = first.run(free_storage_too_early, device)
    second.run(join_the_calls, device)
    first.run(finish_and_free, works, tensors)


class Recorder(TorchDispatchMode):
    seen = frozenset()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen |= {function.overloadpacket.__name__}
        return function(*args, **(kwargs or {}))


def reduce_in_a_dispatch_mode():
    for async_op in (False, True):
        tensor = torch.ones(LARGE, 2)[:, 0]
        with Recorder() as recorder:
            if work := dist.all_reduce(tensor, async_op=async_op):
                work.wait()
        assert recorder.seen <= {"detach"}
        assert tensor.unique().tolist() == [2]


def test_a_dispatch_mode_cannot_replay_or_fake_the_groups_scratch_memory(world):
    world.form(2).run(reduce_in_a_dispatch_mode)


def trained_in_shards(device):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(3))).to(device)
    reference = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(model), process_group=gloo())
    for module in (*model, model):
        fully_shard(module, mesh=DeviceMesh.from_group(dist.group.WORLD, device))
    batches = noise(dist.get_rank(), 3 * 8 * 256).view(3, 8, 256).to(device)
    for each in (model, reference):
        optimizer = torch.optim.SGD(each.parameters(), lr=0.1)
        for batch in batches:
            optimizer.zero_grad()
            each(batch).square().mean().backward()
            optimizer.step()
    for shard, whole in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(shard.to_local(), whole.chunk(2)[dist.get_rank()])


def test_fsdp_trains_to_the_weights_of_ddp_on_gloo(world, device):
    world.form(2, device).run(trained_in_shards, device)


def route_tokens(device):
    with ExpertGroup(None, 2, 16, 1, 4, torch.float32, device) as group:
        x = seeded(dist.get_rank(), (4, 16)).to(device)
        experts = torch.tensor([[0], [1], [1], [0]], device=device)
        routed = group.dispatch(x, experts, torch.ones(4, 1, device=device))
        assert torch.equal(group.combine(routed.tokens, routed), x)


def test_an_expert_group_can_use_it(world, device):
    world.form(2, device).run(route_tokens, device)
