"""A placement that the caller gives and changes, and ranks that come and go."""

from dataclasses import replace

import crossdock
import pytest
import torch
from crossdock.ep import Placement

from ep.faults import assert_all_raise
from ep.member import Member, Spec, process_group
from ep.test_regroup import close_at_once, regroup

SPEC = Spec(ranks=3, experts=5, hidden=8, top_k=2, max_tokens=12, dtype=torch.float32, num_local_experts=3)
HOT_FIRST = [[0, 1, 2], [3, -1, 0], [4, 0]]
HOT_LAST = [[4], [2, 4, 0], [1, 3, 4]]


class Server:
    """Expert `e` multiplies by `e + 1`. The values are small integers, so any order of summing is exact."""

    def __init__(self, group, experts):
        self.group, self.placement = group, Placement(group, experts)
        self.factors = torch.tensor(self.placement.local_experts, device=group.device) + 1

    def update(self, experts):
        self.placement.update(experts)
        self.factors.resize_(self.group.num_local_experts)
        self.factors.copy_(torch.tensor(self.placement.local_experts) + 1)

    def layer(self, x, ids, **options):
        routed = self.group.dispatch(x, ids, torch.ones_like(x[:, :2]), placement=self.placement, **options)
        slots = (torch.arange(len(routed.tokens), device=x.device)[:, None] >= routed.offsets[1:-1]).sum(1)
        self.counts = routed.counts
        return self.group.combine(routed.tokens * self.factors[slots, None], routed)


def inputs(member, tokens=12):
    random = torch.Generator().manual_seed(member.group.rank)
    x = torch.randint(-9, 9, (tokens, 8), generator=random).float()
    return x.to(member.spec.device), torch.randint(-1, 5, (tokens, 2), generator=random).to(
        member.spec.device
    )


def place(member, experts):
    if hasattr(member, "server"):
        member.server.update(experts)
    else:
        member.server = Server(member.group, experts)


def serve(member):
    for tokens in (12, 30):
        x, ids = inputs(member, tokens)
        output, expected = member.server.layer(x.requires_grad_(), ids), (ids + 1).sum(1, keepdim=True)
        assert torch.equal(output, x * expected)
        assert torch.equal(torch.autograd.grad(output.sum(), x)[0], expected.float().expand_as(x))


def name_one_expert(member, expert, tokens):
    x, ids = inputs(member, tokens)
    member.server.layer(x, ids.fill_(expert))
    member.group.check()
    return member.server.counts.tolist()


def test_tokens_spread_over_the_replicas_of_a_placement_that_changes(job, device):
    job.start(replace(SPEC, device=device))
    job.run(place, HOT_FIRST)
    job.run(serve)
    assert job.run(name_one_expert, 0, 12) == [[12, 0, 0], [0, 0, 12], [0, 12, 0]]
    job.run(place, HOT_LAST)
    job.run(serve)
    assert job.run(name_one_expert, 4, 1) == [[1, 0, 0], [0, 1, 0], [0, 0, 1]]
    # Slot 5 exists, but expert 5 does not.
    kind, words = (
        (ValueError, "token 0 has the expert id 5") if device == "cpu" else (crossdock.Error, "rank ")
    )
    assert_all_raise(job.try_run(name_one_expert, 5, 1), kind, words)


def test_a_wrong_placement_on_one_rank_is_refused_by_all_and_the_old_one_stays(job):
    job.start(SPEC)
    job.run(place, HOT_FIRST)
    for wrong, words in [
        ([[0, 1, 2], [3, 4]], "the placement has 2 ranks"),
        ([[0, 1, 2, 3], [4], []], "the placement gives rank 0 4 experts"),
        ([[0, 1, 2], [3, 4], [5]], "the placement has the expert id 5"),
        ([[0, 1, 2], [3], [0]], "the placement gives expert 4 to no rank"),
        ([0, 1, 2], "a placement must have a list"),
    ]:
        *others, own = job.try_run(place, experts=HOT_LAST, each={2: {"experts": wrong}})
        assert_all_raise([own], ValueError | TypeError, words)
        assert_all_raise(others, ValueError, "rank 2 has given a placement that is not valid")
    assert_all_raise(
        job.try_run(place, experts=HOT_LAST, each={2: {"experts": HOT_FIRST}}), ValueError, "ranks "
    )
    job.run(serve)


def replay_after_an_update(member):
    server, (x, ids) = member.server, inputs(member)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = server.layer(x, ids, exact=False)
    for experts in (HOT_LAST, HOT_FIRST):
        server.update(experts)
        graph.replay()
        assert torch.equal(output, x * (ids + 1).sum(1, keepdim=True))


@pytest.mark.gpu
def test_a_cuda_graph_follows_the_placement(job):
    job.start(replace(SPEC, device="cuda"))
    job.run(place, HOT_FIRST)
    job.run(serve)
    job.run(replay_after_an_update)


def test_the_survivors_take_over_the_experts_of_a_rank_that_has_gone(job, device):
    job.start(replace(SPEC, mask_failures=True, device=device))
    job.run(place, HOT_FIRST)
    job.run(close_at_once, ranks=[1])
    job.run(regroup, ranks=[0, 2])
    job.run(place, [[0, 1, 2], [], [4, 3, 0]], ranks=[0, 2])
    job.run(serve, ranks=[0, 2])


def resize(member, store, numbers, size, **options):
    """`numbers` maps each old rank that stays to its new number."""
    group, (x, ids) = member.group, inputs(member)
    routed = group.dispatch(x, ids, x[:, :2])
    if group.rank not in numbers:
        return group.close()
    others = process_group(store, numbers[group.rank], size)
    group.rejoin(others, **options)
    with pytest.raises(ValueError, match="stale"):
        group.combine(routed.tokens, routed)
    with pytest.raises(ValueError, match="update it"):
        member.server.layer(x, ids)
    return group.rank, group.num_ranks, group.num_local_experts


def rejoin_with_too_few_slots(member, store):
    member.group.rejoin(process_group(store, member.rank, 2))


def test_ranks_are_dropped_and_added_between_calls(job, device):
    spec = replace(SPEC, num_local_experts=2, device=device)
    job.start(spec)
    job.run(place, [[0, 1], [2, 3], [4, 0]])
    errors = job.try_run(rejoin_with_too_few_slots, job.new_store(), ranks=[0, 1])
    assert_all_raise(errors, ValueError, "on rank 0, num_local_experts must be")
    job.run(serve)

    shapes = job.run(resize, job.new_store(), {0: 1, 2: 0}, 2, num_local_experts=3)
    assert shapes == [(1, 2, 3), None, (0, 2, 3)]
    job.run(place, [[4, 0, 1], [2, 3, 4]], ranks=[0, 2])
    job.run(serve, ranks=[0, 2])

    store = job.new_store()
    job.processes[1].send(Member, 2, replace(spec, num_local_experts=3), store)
    assert job.run(resize, store, {0: 0, 1: 1}, 3, ranks=[0, 2]) == [(1, 3, 3), (0, 3, 3)]
    job.members[1] = job.processes[1].receive()
    job.run(place, HOT_LAST)
    job.run(serve)
