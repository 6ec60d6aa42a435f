"""The rows and the sums equal the reference's, bit for bit."""

import random
from dataclasses import replace

import pytest
import torch

from ep import reference
from ep.member import TCP, Member, Spec, on_each_topology, same_bits


@pytest.mark.parametrize("seed", range(30))
def test_random_shapes_and_routings(job, device, seed):
    pick = random.Random(seed).choice
    ranks, expand = (1, 2, 3, 4, 8)[seed % 5], seed % 4 != 3
    spec = Spec(
        ranks=ranks,
        experts=ranks * pick([1, 2, 5, 32]),
        hidden=pick([1, 7, 128, 200, 1024, 2576]),
        top_k=pick([1, 2, 3, 8, 11, 32]),
        max_tokens=pick([1, 5, 33, 70]),
        dtype=pick([torch.bfloat16, torch.float16, torch.float32]),
        device=device,
        align=pick([1, 1, 3, 16]) if expand else 1,
        fp8=pick([False, False, True]),
        expand=expand,
        pool_bytes=pick([None, None, 0, 30_000]),
        max_sms=pick([None, 1, 3]),
        nodes=tuple(pick([0, 0, 1, 2]) for _ in range(ranks)) if seed % 3 == 1 else None,
        transports=TCP if seed % 6 == 2 else None,
        buffer_bytes=pick([None, 0, 300_000]),
        relay=(None, "host")[seed % 2],
    )
    job.start(spec)
    job.run(Member.every_kind_of_round, seed)
    job.run(Member.round, seed, routing="repeats")
    job.run(Member.two_in_flight, 2, exact=seed % 2 == 0)


@pytest.mark.parametrize(
    "shape",
    [
        {"experts": 4096, "top_k": 32, "max_tokens": 40, "hidden": 16},
        {"experts": 4096, "top_k": 31, "max_tokens": 40, "hidden": 16, "expand": False},
        {"experts": 8, "top_k": 1, "max_tokens": 5000, "hidden": 8},
        {"experts": 256, "top_k": 8, "max_tokens": 9, "hidden": 7168, "fp8": True, "align": 128},
        {"experts": 2, "top_k": 2, "max_tokens": 3, "hidden": 65537, "fp8": True},
    ],
    ids=["most experts", "most experts by rank", "many tokens", "deepseek", "long odd rows"],
)
def test_shapes_at_the_limits(job, device, shape):
    spec = Spec(device=device, **shape)
    job.start(spec)
    for exact in (True, False):
        job.run(Member.round, 1, counts=[spec.max_tokens, spec.max_tokens - 1], exact=exact)


@on_each_topology
@pytest.mark.parametrize("expand", [True, False])
def test_empty_ranks_and_one_crowded_expert(job, device, topology, expand):
    spec = Spec(device=device, expand=expand, **topology)
    job.start(spec)
    for exact in (True, False):
        job.run(Member.round, 1, counts=[0] + [20] * (spec.ranks - 1), exact=exact, in_place=True)
        job.run(Member.round, 2, counts=[0] * spec.ranks, exact=exact, in_place=True)
        job.run(Member.round, 3, counts=[20] * spec.ranks, routing="one expert", exact=exact, in_place=True)


@on_each_topology
def test_a_token_that_repeats_an_expert_has_one_row_there_and_gets_the_weighted_sum(job, device, topology):
    spec = Spec(experts=3 * topology["ranks"], device=device, **topology)
    job.start(spec)
    for routing in ("all zero", "repeats"):
        for each in ({}, {0: {"exact": False}}, {rank: {"exact": False} for rank in range(spec.ranks)}):
            job.run(Member.round, 1, counts=[20] * spec.ranks, routing=routing, each=each)


@on_each_topology
def test_a_slow_rank_never_sees_another_round_and_starves_nobody(job, device, topology):
    job.start(Spec(device=device, max_sms=1, **topology))
    for slow in (0, 1):
        job.run(Member.two_in_flight, 3, each={slow: {"delay": 0.03}})
        job.run(Member.rounds, 3, routing="all ones", wait=False, each={slow: {"delay": 0.03}})


def nodes_of(member):
    return member.group.stats()["nodes"]


def test_the_bits_depend_only_on_the_grouping_into_nodes(job, device):
    spec = Spec(ranks=4, top_k=8, device=device)
    digests = {}
    for name, changes in {
        "mapped": {},
        "mapped again": {},
        "tcp": {"transports": TCP},
        "pairs": {"nodes": (7, 7, 3, 3)},
        "pairs over tcp": {
            "nodes": (7, 7, 3, 3),
            "transports": ("cuda_ipc", "shm", "tcp")[device == "cpu" :],
        },
    }.items():
        job.start(replace(spec, **changes))
        digests[name] = job.run(Member.rounds, 2), job.run(nodes_of)[0]
    assert digests["mapped"] == digests["mapped again"] == (digests["tcp"][0], [0, 0, 0, 0])
    assert digests["tcp"][1] == [0, 1, 2, 3]
    assert digests["pairs"][1] == [0, 0, 1, 1]
    assert digests["pairs"] == digests["pairs over tcp"]
    assert digests["pairs"][0] != digests["mapped"][0]


def bytes_sent_to_other_nodes(member):
    spec, group = member.spec, member.group
    x = torch.ones(spec.max_tokens, spec.hidden, dtype=spec.dtype, device=spec.device)
    everywhere = torch.arange(spec.experts, device=spec.device).expand(len(x), -1)
    before = member.internode_bytes()
    for _ in range(2):  # Once the second round ends, the first has certainly been sent.
        routed = group.dispatch(x, everywhere, torch.ones_like(everywhere, dtype=torch.float32))
        assert group.combine(routed.tokens, routed).eq(spec.experts).all()
        x, everywhere = x[:0], everywhere[:0]
    return member.internode_bytes() - before


def test_a_token_crosses_once_to_each_node_and_one_sum_returns(job, device):
    spec = Spec(ranks=4, experts=8, top_k=8, hidden=8192, nodes=(0, 0, 0, 1), device=device)
    job.start(spec)
    rows = sum(job.run(bytes_sent_to_other_nodes)) / (2 * spec.hidden)
    assert 1 <= rows / (2 * spec.ranks * spec.max_tokens) < 1.02


def hold_results_while_rounds_go_on(member):
    held = []
    for seed in range(12):
        batches = member.batches(seed, [20, 20])
        routed = member.dispatch(batches)
        results = routed.output.copy_(member.compute(routed))
        held.append((batches, routed, results.cpu().clone(), member.group.combine(results, routed)))
        if seed % 4 == 3:
            del held[seed // 2]
    for batches, routed, results, output in held:
        member.check_rows(batches, routed, True)
        member.check_sums(batches, output)
        member.check_sums(batches, member.group.combine(routed.output, routed))
        assert same_bits(routed.output, results)
    tokens, copy = held[0][1].tokens, held[0][1].tokens.cpu().clone()
    member.group.close()
    assert same_bits(tokens, copy)


@pytest.mark.parametrize("expand", [True, False])
def test_tensors_that_are_held_are_never_overwritten_and_outlive_the_group(job, device, expand):
    job.start(Spec(device=device, expand=expand))
    job.run(hold_results_while_rounds_go_on)


def pass_every_number_through(member):
    spec, group = member.spec, member.group
    x = torch.arange(1 << 16, dtype=torch.int32).to(torch.int16).view(spec.dtype).view(-1, 128)
    x = x.where(x.isfinite(), 0) if spec.fp8 else x
    batches = [reference.Batch(x, torch.zeros(512, 1, dtype=torch.int64), torch.linspace(0, 3, 512)[:, None])]
    routed = member.dispatch(batches)
    member.check_rows(batches, routed, True)
    member.check_sums(batches, group.combine(member.compute(routed), routed))


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_number_is_rounded_as_torch_rounds_it(job, device, dtype, fp8):
    job.start(Spec(1, 1, 128, 1, 512, dtype, device, fp8=fp8))
    job.run(pass_every_number_through)


def use_views(member):
    batches = member.batches(1, [9, 4])
    x, experts, weights = batches[member.rank].to(member.spec.device)
    shifted = torch.empty(x.numel() + 1, dtype=x.dtype, device=x.device)[1:].view_as(x).copy_(x)
    for view in (shifted, x.T.contiguous().T):
        routed = member.group.dispatch(view, experts.int(), weights.T.contiguous().T)
        member.check_sums(batches, member.group.combine(member.compute(routed).T.contiguous().T, routed))


def test_tensors_may_be_unaligned_or_strided(job, device):
    job.start(Spec(device=device))
    job.run(use_views)


def test_transports_may_be_one_string(job):
    job.start(Spec(transports="tcp"))
    job.run(Member.round, 1)
    assert job.run(transports_of) == [["tcp"]] * len(job.processes)


def transports_of(member):
    # "none" counts the transfers that needed no route.
    return [name for name in member.group.stats()["endpoint"]["transports"] if name != "none"]


def bytes_read(member):
    return sum(traffic["bytes_read"] for traffic in member.group.stats()["endpoint"]["transports"].values())


def test_the_set_up_probes_only_gateways(job):
    job.start(Spec(ranks=4, nodes=(0, 0, 1, 1)))
    assert job.run(bytes_read) == [8] * 4  # Each rank reads one word, from one of its two far peers.
    job.run(Member.round, 1)
