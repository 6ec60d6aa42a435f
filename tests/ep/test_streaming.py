"""Calls that move in chunks: between nodes, and through buffers that are smaller than the call."""

from dataclasses import replace

import pytest
import torch

from ep.member import TCP, Member, Spec

PAIRS = {"ranks": 4, "nodes": (0, 0, 1, 1)}
TOPOLOGIES = {
    "one node": {"ranks": 3},
    "lone ranks": {"ranks": 3, "transports": TCP},
    "pairs": PAIRS,
    "pairs through the host": PAIRS | {"relay": "host"},
    "mixed through the host": {"ranks": 4, "nodes": (0, 1, 0, 0), "relay": "host"},
}
on_each_topology = pytest.mark.parametrize("topology", TOPOLOGIES.values(), ids=TOPOLOGIES)


def wait_in_an_order_of_its_own(member):
    """Even ranks wait for two calls in the order in which they were made, and odd ranks in the other."""
    pair = [member.batches(seed, [member.spec.max_tokens] * member.spec.ranks) for seed in (1, 2)]
    order = (0, 1) if member.rank % 2 == 0 else (1, 0)
    dispatches = [member.dispatch(batches, wait=False) for batches in pair]
    for index in order:
        member.check_rows(pair[index], dispatches[index].wait(), True)
    combines = [
        member.group.combine(member.compute(one.wait()), one.wait(), wait=False) for one in dispatches
    ]
    for index in order:
        member.check_sums(pair[index], combines[index].wait())
    # Only the odd ranks start a combine while a dispatch is in flight.
    pending = member.dispatch(pair[1], wait=False)
    if member.rank % 2 == 0:
        pending.wait()
    member.check_sums(
        pair[0], member.group.combine(member.compute(dispatches[0].wait()), dispatches[0].wait())
    )
    member.check_rows(pair[1], pending.wait(), True)


@on_each_topology
@pytest.mark.parametrize("expand", [True, False])
def test_a_call_that_is_larger_than_the_buffers_is_streamed(job, device, topology, expand):
    spec = Spec(device=device, expand=expand, fp8=expand, max_tokens=37, top_k=2, buffer_bytes=0, **topology)
    job.start(spec)
    job.run(Member.every_kind_of_round, 1)
    # A window holds four tokens. Ranks that have none left must still give their credits.
    for most in (0, 3, 4, 5, 9, 37):
        job.run(Member.round, most, counts=[most, 0, 1, 2][: spec.ranks], each={1: {"exact": False}})
    job.run(Member.two_in_flight, 1, each={1: {"delay": 0.03}})
    job.run(wait_in_an_order_of_its_own)


def messages_sent(member):
    return member.group.stats()["proxy_commands"]


def test_a_call_that_fits_the_buffers_crosses_in_chunks_and_sends_no_empty_one(job, device):
    spec = Spec(device=device, hidden=1 << 17, max_tokens=64, top_k=1, pool_bytes=0, relay="host", **PAIRS)
    job.start(spec)
    # A chunk has 16 tokens. Ranks 0 and 2 serve each other, and so do ranks 1 and 3.
    job.run(Member.round, 1, [49, 17, 0, 1])
    # Every message has been counted by now, since every rank has received.
    assert job.run(messages_sent) == [4 + 1, 2 + 1, 1 + 4, 1 + 2]
    job.run(Member.round, 3, counts=[2, 17, 0, 33], wait=False)


def change_the_input_before_the_wait(member, tokens):
    batches = member.batches(1, [tokens] * member.spec.ranks)
    x, experts, weights = (tensor.clone() for tensor in batches[member.rank].to(member.spec.device))
    pending = member.group.dispatch(x, experts, weights, wait=False)
    for tensor in (x, experts, weights):
        tensor.zero_()
    member.check_rows(batches, pending.wait(), True)


def test_an_input_may_change_before_the_wait_unless_part_of_it_has_yet_to_be_sent(job, device):
    job.start(Spec(device=device, buffer_bytes=0))
    job.run(change_the_input_before_the_wait, 4)
    for error in job.try_run(change_the_input_before_the_wait, 5):
        assert isinstance(error, ValueError)
        assert "changed in place before wait()" in str(error)


def change_tensors_that_autograd_has_sent(member):
    batches = member.batches(1, [member.spec.max_tokens] * member.spec.ranks)
    x, experts, weights = (tensor.clone() for tensor in batches[member.rank].to(member.spec.device))
    pending = member.group.dispatch(x.requires_grad_(), experts, weights, wait=False)
    x.data.zero_()  # A compiled graph reuses memory in the same way, with no new version.
    routed = pending.wait()
    member.check_rows(batches, routed, True)
    results = member.compute(routed)
    pending = member.group.combine(results, routed, wait=False)
    results.data.zero_()
    member.check_sums(batches, pending.wait().detach())


def test_a_streamed_call_that_is_an_operator_does_not_depend_on_its_input_afterwards(job, device):
    job.start(Spec(device=device, buffer_bytes=0))
    job.run(change_tensors_that_autograd_has_sent)


def dispatch_while_only_one_combine_is_in_flight(member):
    batches = member.batches(1, [9, 9])
    routed = member.dispatch(batches)
    results = routed.output.copy_(member.compute(routed))
    sums = member.group.combine(results, routed, wait=member.rank == 0)
    member.check_rows(batches, member.dispatch(batches), True)
    member.check_sums(batches, sums if member.rank == 0 else sums.wait())
    return member.group.stats()["in_place_combines"]


def test_a_combine_in_place_does_not_wait_for_a_rank_that_has_gone_on_to_the_next_call(job, device):
    job.start(Spec(device=device, expand=False))
    assert job.run(dispatch_while_only_one_combine_is_in_flight) == [1, 0]


def rounds_between_gpus(member):
    """Makes no CUDA call while the group waits, since that could hold up the driver's copies."""
    group, counts = member.group, [member.spec.max_tokens, 0, 3, 17]
    before = group.stats()
    for seed, exact in enumerate((True, False, True)):
        batches = member.batches(seed, counts)
        routed = member.dispatch(batches, exact=exact)
        torch.cuda.synchronize()
        output = group.combine(member.compute(routed), routed)
        torch.cuda.synchronize()
        member.check_rows(batches, routed, exact)
        member.check_sums(batches, output)
    transfers = (
        stats["endpoint"]["transfers"]["started"] - stats["heartbeats"] for stats in (group.stats(), before)
    )
    assert next(transfers) - next(transfers) <= 1  # A heartbeat is counted just before it starts.
    assert before["relay"] == "gpu"


@pytest.mark.gpu
def test_rows_go_from_gpu_to_gpu_with_no_transfer_of_the_endpoint(job):
    job.launcher = ("env", "CUDA_DEVICE_MAX_CONNECTIONS=16")
    spec = Spec(device="cuda", relay="gpu", timeout=10, **PAIRS)
    for changes in (
        {},
        {"buffer_bytes": 0, "expand": False},
        {"nodes": (0, 1, 2, 2), "fp8": True},
        {"mask_failures": True},
    ):
        job.start(replace(spec, **changes))
        job.run(rounds_between_gpus)
    for error in job.start(replace(spec, transports=TCP), {0: {}}):
        assert "relay='gpu' needs a direct path" in str(error)


def free_memory_while_a_call_waits(member):
    batches = member.batches(1)
    inputs = batches[member.rank].to("cuda")
    for _ in range(5):
        spare = torch.empty(1 << 25, dtype=torch.uint8, device="cuda")
        del spare
        torch.cuda._sleep(20_000_000)
        routed = member.group.dispatch(*inputs, exact=False)
        torch.cuda.empty_cache()  # This waits for the device, which waits for the proxies.
        member.check_rows(batches, routed, False)


@pytest.mark.gpu
def test_by_default_a_caller_that_frees_gpu_memory_does_not_hold_up_the_proxy(job):
    job.start(Spec(device="cuda", timeout=5, **PAIRS))
    job.run(free_memory_while_a_call_waits)
