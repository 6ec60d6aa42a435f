"""A tensor whose values are not its own memory is refused, in every place where one is given."""

import pytest

from ep.invalid_tensors import invalid_forms, refuses_each
from ep.member import Spec


def pass_invalid_tensors(member):
    group, batches = member.group, member.batches(1, [5])
    x, ids, weights = batches[0].to(member.spec.device)
    routed = refuses_each(group.dispatch, x=x, topk_idx=ids, topk_weights=weights)
    member.check_sums(
        batches, refuses_each(group.combine, expert_output=member.compute(routed), routed=routed)
    )

    routed = group.dispatch(x.requires_grad_(), ids, weights)
    with pytest.raises(ValueError, match="gradient of the output"):
        group.combine(routed.tokens, routed).backward(next(invalid_forms(x.detach())))


def test_a_group_refuses_invalid_tensors(job, device):
    job.start(Spec(ranks=1, device=device))
    job.run(pass_invalid_tensors)
