"""A combine reads an ordinary GPU tensor in place, once the peers have mapped its allocation."""

import pytest
import torch

from ep.member import Spec

pytestmark = pytest.mark.gpu

SPEC = Spec(ranks=3, device="cuda", expand=False, hidden=8192, max_tokens=64)
COUNTS = [SPEC.max_tokens] * SPEC.ranks


def combine_from_allocation(member, seed, fresh_allocation=False):
    """Returns whether the results were read in place. They lie at another offset each time."""
    if fresh_allocation:
        member.allocation = None
        torch.cuda.empty_cache()
        member.allocation = torch.empty(1 << 24, dtype=SPEC.dtype, device="cuda")
    batches = member.batches(seed, COUNTS)
    routed = member.dispatch(batches)
    results = member.allocation[seed % 7 * 1000 :][: routed.tokens.numel()].view_as(routed.tokens)
    before = member.group.stats()["in_place_combines"]
    output = member.group.combine(results.copy_(member.compute(routed)), routed)
    results.fill_(7)
    member.check_sums(batches, output)
    return member.group.stats()["in_place_combines"] > before


def test_an_allocation_is_read_in_place_until_it_is_freed(job):
    job.start(SPEC)
    for _ in range(3):  # A new allocation is likely to have the address of the last.
        assert not any(job.run(combine_from_allocation, 0, fresh_allocation=True))
        assert any(all(job.run(combine_from_allocation, seed)) for seed in range(1, 200))
        assert all(job.run(combine_from_allocation, 3))
    assert job.run(combine_from_allocation, 4, each={1: {"fresh_allocation": True}}) == [True, False, True]
