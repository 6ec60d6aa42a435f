"""Ordinary inputs beyond the plainest: uneven experts, quantized rows, other widths, and autocast."""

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


def dispatch_pairs_of_any_dtype(member):
    spec, group, batches = member.spec, member.group, member.batches(1, [20, 27])
    x, ids, weights = batches[member.rank].to(spec.device)
    plain = group.dispatch(x, ids, weights)

    def part(rows, dtype, first, count):
        return rows.view(dtype)[:, first : first + count]

    for formats in [
        (
            (torch.uint8, 0, 128),
            (torch.float8_e4m3fn, 128, 16),
        ),  # NVFP4 has more scales than fit beside a row.
        ((torch.float8_e5m2fnuz, 0, 256), (torch.uint8, 257, 8)),
        ((torch.int32, 1, 33), (torch.float16, 3, 3)),
        ((torch.bfloat16, 0, 256), (torch.float32, 5, 1)),
    ]:
        routed = group.dispatch(tuple(part(x, *each) for each in formats), ids, weights, wait=False).wait()
        for actual, each in zip((routed.tokens, routed.scales), formats, strict=True):
            assert actual.is_contiguous()
            assert same_bits(actual, part(plain.tokens.cpu(), *each).contiguous())
        member.check_sums(batches, group.combine(member.compute(plain), routed))


def test_rows_and_scales_may_have_any_dtype(job, device):
    job.start(Spec(device=device))
    job.run(dispatch_pairs_of_any_dtype)


def combine_another_width(member):
    spec, group = member.spec, member.group
    _, ids, weights = member.batches(1, [20, 7])[member.rank].to(spec.device)
    x = torch.randn(len(ids), spec.hidden, device=spec.device, requires_grad=True)
    matrix = torch.randn(spec.hidden, spec.output_hidden, generator=torch.Generator().manual_seed(0)).to(x)
    routed = group.dispatch(x, ids, weights)
    with pytest.raises(ValueError, match=f"expert_output must have the shape .*, {spec.output_hidden}"):
        group.combine(routed.tokens, routed)
    output = group.combine(routed.output.copy_(routed.tokens @ matrix), routed)
    expected = x @ matrix * weights.where(ids >= 0, 0).sum(1, keepdim=True)
    actual, expected = ((each, *torch.autograd.grad(each.sin().sum(), x)) for each in (output, expected))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("output_hidden", [5, 200])
def test_the_results_may_have_another_width_than_the_tokens(job, device, output_hidden):
    job.start(Spec(hidden=16, output_hidden=output_hidden, dtype=torch.float32, device=device))
    job.run(combine_another_width)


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
