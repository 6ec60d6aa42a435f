"""On a GPU, tensors from the pool keep torch's rules for streams."""

import gc
from unittest import mock

import pytest
import torch
from crossdock.ep import _pool

from ep.member import Member, Spec, read_slowly, same_bits

pytestmark = pytest.mark.gpu


def is_pooled(tensor):
    return "_crossdock_pool" in vars(tensor.untyped_storage())


def drop_what_a_side_stream_reads(member, settings):
    torch.cuda.memory._set_allocator_settings(settings)
    try:
        side, reads, pooled = torch.cuda.Stream(), [], []
        for seed in range(8):
            routed = member.dispatch(member.batches(seed, [20, 20]))
            pooled.append(is_pooled(routed.tokens))
            for tensor in (routed.tokens, routed.scales, routed.output.fill_(seed)):
                reads.append((read_slowly(tensor, side), tensor.cpu()))
            del routed, tensor
        side.synchronize()
        assert all(same_bits(*pair) for pair in reads)
        # The pool is used at first, and again once the side stream has passed.
        pooled.append(is_pooled(member.dispatch(member.batches(0, [20, 20])).tokens))
        assert pooled[0] == pooled[-1]
        assert pooled[0] == _pool.is_supported() or "expandable" in settings
    finally:
        torch.cuda.memory._set_allocator_settings("expandable_segments:False")


@pytest.mark.parametrize(
    ("expand", "settings"),
    [
        (True, "expandable_segments:True"),
        (False, ""),
        (False, "max_split_size_mb:21,roundup_power2_divisions:2"),
    ],
)
def test_record_stream_keeps_rows_scales_and_results(job, expand, settings):
    job.start(Spec(device="cuda", expand=expand, fp8=True))
    job.run(drop_what_a_side_stream_reads, settings)


def do_without_the_pool(member, store):
    with mock.patch.object(_pool, "is_supported", return_value=False):
        member.rejoin(store)
    side, reads = torch.cuda.Stream(), []
    for seed in range(4):
        rows = member.dispatch(member.batches(seed, [20, 20])).tokens
        assert rows.untyped_storage().resizable()  # Only memory that torch has allocated is resizable.
        assert not is_pooled(rows)
        reads.append((read_slowly(rows, side), rows.cpu()))
        del rows
    side.synchronize()
    assert all(same_bits(*pair) for pair in reads)
    member.every_kind_of_round(0)


@pytest.mark.parametrize("expand", [True, False])
def test_rows_come_from_torch_where_it_cannot_keep_track_of_the_pool(job, expand):
    job.start(Spec(device="cuda", expand=expand))
    job.run(do_without_the_pool, job.new_store())


def dispatch_on_two_streams(member):
    """Drops rows that their own stream is still reading, after the group has moved on to another stream."""
    first, second = torch.cuda.Stream(), torch.cuda.Stream()
    inputs = [member.batches(seed, [20, 20])[member.rank].to("cuda") for seed in range(2)]
    with torch.cuda.stream(first):
        rows = member.group.dispatch(*inputs[0]).tokens
        expected = rows.cpu()
    with torch.cuda.stream(second):
        member.group.dispatch(*inputs[1])
    with torch.cuda.stream(first):
        torch.cuda._sleep(200_000_000)
        read = rows.clone()
    del rows
    with torch.cuda.stream(second):
        member.group.dispatch(*inputs[1])
    first.synchronize()
    assert same_bits(read, expected)


def test_rows_are_not_reused_under_the_stream_that_received_them(job):
    job.start(Spec(device="cuda"))
    job.run(dispatch_on_two_streams)


def reserve_and_release(member, store):
    def reserved():
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    member.round(0, exact=False)
    before = reserved()
    other = Member(0, member.spec, store)
    held = [other.dispatch(other.batches(seed, [20])) for seed in range(5)]
    with torch.cuda.use_mem_pool(users := torch.cuda.MemPool()):
        other.group.close()
    del users
    reserved()
    for seed in range(5):
        other.check_rows(other.batches(seed, [20]), held[seed], True)
    del held, other
    assert reserved() <= before


def test_torch_forgets_the_pool_once_the_group_and_its_tensors_are_gone(job):
    job.start(Spec(ranks=1, device="cuda"))
    job.run(reserve_and_release, job.new_store())
