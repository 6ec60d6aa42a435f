"""Ordinary inputs beyond the plainest: uneven experts, rows that are quantized already, and autocast."""

import copy

import crossdock
import pytest
import torch

from ep import reference
from ep.faults import assert_all_raise, failing_round
from ep.member import Spec, same_bits


def scale_by_each_expert(member):
    """Expert `e` multiplies by `e + 1`. The values are small integers, so any order of summing is exact."""
    group, spec = member.group, member.spec
    random = torch.Generator().manual_seed(member.rank)
    x = torch.randint(-9, 9, (20, spec.hidden), generator=random).float().to(spec.device).requires_grad_()
    ids = torch.randint(-1, spec.experts, (20, spec.top_k), generator=random).to(spec.device)
    routed = group.dispatch(x, ids, torch.ones_like(ids, dtype=torch.float32))
    assert not routed.counts[len(group.local_experts) :].any()
    factors = torch.arange(group.num_local_experts, device=spec.device) + group.local_experts.start + 1
    output = group.combine(routed.tokens * factors.repeat_interleave(routed.counts)[:, None], routed)
    output.sum().backward()
    expected = (ids + 1).sum(1, keepdim=True)
    assert torch.equal(output, x * expected)
    assert torch.equal(x.grad, expected.float().expand_as(x))
    return list(group.local_experts)


@pytest.mark.parametrize(
    ("experts", "nodes", "placement"),
    [(7, None, [[0, 1, 2], [3, 4, 5], [6]]), (2, (0, 1, 1), [[0], [1], []])],
)
def test_the_ranks_need_not_divide_the_experts(job, device, experts, nodes, placement):
    job.start(Spec(ranks=3, experts=experts, dtype=torch.float32, nodes=nodes, device=device))
    assert job.run(scale_by_each_expert) == placement
    if device == "cpu":
        words = f"token 3 has the expert id {experts}, outside -1 to {experts - 1}"
        assert_all_raise(job.try_run(failing_round, experts), ValueError, words)
    else:
        words = f"rank 1 gave an expert id outside -1 to {experts - 1}"
        assert_all_raise(
            job.try_run(failing_round, each={1: {"bad_expert": experts}}), crossdock.Error, words
        )


def dispatch_quantized_rows(member):
    spec, group, batches = member.spec, member.group, member.batches(1, [20, 7])
    x, ids, weights = batches[member.rank].to(spec.device)
    rows, scales = (part.to(spec.device) for part in reference.quantize(x.cpu()))
    routed = group.dispatch((rows, scales), ids, weights)
    member.check_rows(batches, routed, True)
    member.check_sums(batches, group.combine(member.compute(routed), routed))

    # Packed rows are narrower than the results.
    packed = group.dispatch((rows.view(torch.uint8)[:, :100], scales.view(torch.int32)[:, :1]), ids, weights)
    assert same_bits(packed.tokens, routed.tokens.view(torch.uint8)[:, :100].cpu().contiguous())
    assert same_bits(packed.scales, routed.scales.view(torch.int32)[:, :1].cpu().contiguous())
    member.check_sums(batches, group.combine(packed.output.copy_(member.compute(routed)), packed))


@pytest.mark.parametrize("nodes", [None, (0, 1)])
def test_rows_may_be_quantized_already(job, device, nodes):
    job.start(Spec(fp8=True, nodes=nodes, device=device))
    job.run(dispatch_quantized_rows)


class Layer(torch.nn.Module):
    def __init__(self, group):
        super().__init__()
        self.group, self.expert = group, torch.nn.Linear(group.hidden, group.hidden, device=group.device)

    def forward(self, x, ids, weights):
        routed = self.group.dispatch(x, ids, weights)
        return self.group.combine(self.expert(routed.tokens), routed)


def train_a_copy_under_autocast(member):
    spec, group = member.spec, member.group
    torch.manual_seed(0)
    layer = Layer(group)
    copied = copy.deepcopy(layer)
    assert copied.group is group
    x = torch.randn(5, spec.hidden, device=spec.device, requires_grad=True)
    ids, weights = (
        torch.ones(5, 1, dtype=dtype, device=spec.device) for dtype in (torch.int64, torch.float32)
    )
    with pytest.raises(TypeError, match="x must be of dtype"):
        copied(x.half(), ids, weights)
    with torch.autocast(spec.device, torch.bfloat16):
        output, expected = copied(x, ids, weights), layer.expert(x).to(spec.dtype)
    # A product of more rows may round differently.
    torch.testing.assert_close(output, expected, rtol=0.02, atol=0.02)
    gradients = (torch.autograd.grad(each.sum(), x)[0] for each in (output, expected))
    torch.testing.assert_close(*gradients, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_copy_of_a_module_shares_its_group_and_autocast_converts_to_the_groups_dtype(job, device, dtype):
    job.start(Spec(hidden=16, top_k=1, dtype=dtype, device=device))
    job.run(train_a_copy_under_autocast)
