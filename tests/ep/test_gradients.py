"""Gradients equal those of a dense mixture of experts in one process."""

from functools import partial

import crossdock
import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from ep.member import Spec


def dense(x, topk_idx, topk_weights, matrices):
    results = (x[:, None, :, None] * matrices).sum(2).tanh()
    chosen = results.gather(1, topk_idx.clamp(min=0)[..., None].expand(-1, -1, x.shape[1]))
    return (chosen * (topk_weights * (topk_idx >= 0))[..., None]).sum(1)


def run_experts(routed, matrices):
    numbers = torch.arange(routed.tokens.shape[0], device=matrices.device)
    if routed.topk_idx is not None:
        valid = (numbers < routed.offsets[-1])[:, None]
        rows, ids, weights = (
            routed.tokens.where(valid, 0),
            routed.topk_idx.where(valid, -1),
            routed.topk_weights.where(valid, 0),
        )
        return dense(rows, ids, weights, matrices)
    ids = (numbers[:, None] >= routed.offsets[1:]).sum(1)
    valid = (ids < len(matrices))[:, None]
    chosen = matrices[ids.clamp(max=len(matrices) - 1)]
    results = (routed.tokens.where(valid, 0)[..., None] * chosen).sum(1).tanh()
    return results if routed.topk_weights is None else results * routed.topk_weights[:, None].where(valid, 0)


def split(group, x, topk_idx, topk_weights, matrices, exact, wait, **options):
    routed = group.dispatch(x, topk_idx, topk_weights, exact=exact, wait=wait, **options)
    routed = routed if wait else routed.wait()
    output = group.combine(run_experts(routed, matrices), routed, wait=wait)
    return output if wait else output.wait()


def compare_gradients(member, counts, exact, wait, routing="random", wrap=lambda layer: layer, **options):
    """The model has two layers, so the first layer's rows must survive the second layer's calls."""
    spec, rank, local = member.spec, member.rank, member.group.num_local_experts
    batches = member.batches(3, counts, routing)
    random = torch.Generator().manual_seed(0)
    matrices = torch.randn(spec.experts, spec.hidden, spec.hidden, generator=random) / spec.hidden**0.5
    inputs = [
        (torch.randn(batch.x.shape, generator=random), batch.topk_idx, batch.topk_weights)
        for batch in batches
    ]

    def gradients(layer, inputs, matrices):
        matrices = matrices.clone().requires_grad_()
        leaves = []
        for x, topk_idx, topk_weights in inputs:
            leaves.append([x.clone().requires_grad_(), topk_weights.clone().requires_grad_()])
            x, topk_weights = leaves[-1]
            for _ in range(2):
                x = layer(x, topk_idx, topk_weights, matrices)
            x.square().sum().backward()
        return [[leaf.grad.cpu() for leaf in pair] for pair in leaves], matrices.grad.cpu()

    ours = slice(rank * local, (rank + 1) * local)
    of_inputs, of_matrices = gradients(dense, inputs, matrices)
    own_inputs = [[tensor.to(spec.device) for tensor in inputs[rank]]]
    actual = gradients(
        wrap(lambda *args: split(member.group, *args, exact, wait, **options)),
        own_inputs,
        matrices[ours].to(spec.device),
    )
    torch.testing.assert_close(actual, ([of_inputs[rank]], of_matrices[ours]), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("nodes", [None, (0, 1, 1)], ids=["mapped", "mixed"])
@pytest.mark.parametrize(("expand", "align"), [(True, 1), (True, 4), (False, 1)])
def test_gradients_reach_the_tokens_the_weights_and_the_experts(job, device, nodes, expand, align):
    job.start(
        Spec(3, 6, 3 if align > 1 else 16, 4, 12, torch.float32, device, align, expand=expand, nodes=nodes)
    )
    for exact, wait in ((True, True), (False, True), (True, False)):
        job.run(compare_gradients, [12, 0, 5], exact, wait)
    job.run(compare_gradients, [12, 12, 12], False, True, "repeats")
    for exact in (True, False) if expand else ():
        job.run(compare_gradients, [12, 0, 5], exact, exact, "repeats", row_weights=True)
    for wait in (True, False):  # These batches are above max_tokens.
        job.run(compare_gradients, [30, 0, 13], True, wait, row_weights=not wait)


def checkpointed(layer, saves):
    def policy(context, operator, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if saves(str(operator)) else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = partial(create_selective_checkpoint_contexts, policy)
    return partial(checkpoint, layer, use_reentrant=False, context_fn=contexts)


def checkpoint_selectively(member, exact, wait):
    for saves in (
        lambda name: True,
        lambda name: False,
        lambda name: "tanh" not in name,
        lambda name: "sum" in name,
        lambda name: "crossdock" in name,
        lambda name: "dispatch" in name,
        lambda name: "combine" in name,
        lambda name: "empty" in name,
    ):
        compare_gradients(member, [12, 7], exact, wait, wrap=partial(checkpointed, saves=saves))


@pytest.mark.parametrize("expand", [True, False])
def test_selective_checkpointing_gives_the_same_gradients_under_any_policy(job, device, expand):
    job.start(Spec(2, 6, 16, 4, 12, torch.float32, device, expand=expand))
    for exact, wait in ((True, True), (False, False)):
        job.run(checkpoint_selectively, exact, wait)


def edit_what_a_checkpoint_has_saved(member):
    x, experts, weights = member.batches(1, [5])[0].to("cpu")

    def layer(x, weights):
        routed = member.group.dispatch(x, experts, weights)
        return member.group.combine(routed.tokens.mul_(2), routed)

    output = checkpointed(layer, lambda name: True)(x.requires_grad_(), weights.requires_grad_())
    with pytest.raises(RuntimeError, match="has been mutated"):
        output.sum().backward()


def stop_recomputing_between_the_halves(member):
    """The last tensor that the layer itself saves comes while a call is in flight."""
    x, experts, weights = member.batches(1, [5])[0].to("cpu")

    def layer(x):
        pending = member.group.dispatch(x, experts, weights, wait=False)
        shared = x.tanh()
        routed = pending.wait()
        pending = member.group.combine(routed.tokens, routed, wait=False)
        return shared.tanh() + pending.wait()

    x.requires_grad_()
    expected = torch.autograd.grad(layer(x).sum(), x)
    actual = torch.autograd.grad(checkpoint(layer, x, use_reentrant=False).sum(), x)
    torch.testing.assert_close(actual, expected)
    member.group.check()


def test_a_checkpoint_notices_edited_rows_and_abandons_no_call(job):
    job.start(Spec(ranks=1, dtype=torch.float32))
    job.run(stop_recomputing_between_the_halves)
    job.run(edit_what_a_checkpoint_has_saved)


def train_only_the_router(member):
    x, experts, weights = member.batches(1, [5, 7])[member.rank].to(member.spec.device)
    with pytest.raises(ValueError, match="dequantize=True"):
        member.group.dispatch(x.clone().requires_grad_(), experts, weights)
    routed = member.group.dispatch(x, experts, weights.requires_grad_())
    member.group.combine(routed.output.fill_(2), routed).sum().backward()
    assert torch.equal(weights.grad, (experts >= 0) * 2.0 * member.spec.hidden)


def test_with_fp8_the_weights_get_gradients_without_dequantizing(job, device):
    job.start(Spec(device=device, fp8=True))
    job.run(train_only_the_router)


def pass_lazy_gradients(member):
    x, experts, weights = member.batches(1, [5, 7])[member.rank].to(member.spec.device)

    def gradient_given(of_output):
        leaf = x.clone().requires_grad_()
        routed = member.group.dispatch(leaf, experts, weights)
        member.group.combine(routed.tokens * 3, routed).backward(of_output)
        return leaf.grad

    expected = gradient_given(x)
    assert expected.any()
    assert torch.equal(gradient_given(AsyncCollectiveTensor(x.clone())), expected)
    assert torch.equal(gradient_given(torch._neg_view(-x)), expected)


def test_a_gradient_may_come_from_a_collective_or_be_negated_lazily(job, device):
    job.start(Spec(device=device))
    job.run(pass_lazy_gradients)


def skip_the_experts_if_they_have_no_rows(member):
    x, experts, weights = member.batches(1, [5, 7], "one expert")[member.rank].to(member.spec.device)
    routed = member.group.dispatch(x.requires_grad_(), experts, weights)
    results = routed.tokens * 3 if len(routed.tokens) else torch.zeros_like(routed.tokens)
    member.group.combine(results, routed).sum().backward()
    assert torch.equal(
        x.grad[:, 0], 3 * weights[:, -1] if member.spec.expand else torch.full_like(x[:, 0], 3)
    )


@pytest.mark.parametrize("expand", [True, False])
def test_a_rank_with_no_rows_still_takes_part_in_the_backward_pass(job, device, expand):
    job.start(Spec(device=device, dtype=torch.float32, expand=expand))
    job.run(skip_the_experts_if_they_have_no_rows)


def change_what_has_been_sent(member, of_x, of_weights):
    """Two micro-batches share one buffer for their results."""
    group = member.group
    x, experts, weights = member.batches(1, [5, 7])[member.rank].to(member.spec.device)

    def gradients(change):
        leaves = x.clone().requires_grad_(of_x), weights.clone().requires_grad_(of_weights)
        own_x, own_weights = (leaf * 2 for leaf in leaves)
        pending = group.dispatch(own_x, experts, own_weights, wait=False)
        change(own_x), change(own_weights)
        routed = pending.wait()
        change(own_weights)
        results = routed.tokens if member.spec.expand else routed.tokens * routed.topk_weights[:, :1]
        shared = results.new_zeros(2 * len(results), results.shape[1])
        shared[: len(results)] = results
        pending = group.combine(shared[: len(results)], routed, wait=False)
        change(shared[len(results) :]), change(shared)
        return torch.autograd.grad(pending.wait().sum(), [leaf for leaf in leaves if leaf.requires_grad])

    expected = gradients(lambda tensor: None)
    assert all(gradient.any() for gradient in expected)
    torch.testing.assert_close(gradients(lambda tensor: tensor.mul_(3)), expected)


@pytest.mark.parametrize("expand", [True, False])
def test_gradients_are_those_of_the_tensors_as_they_were_sent(job, device, expand):
    job.start(Spec(device=device, dtype=torch.float32, expand=expand))
    for needs in ((True, False), (False, True), (True, True)):
        job.run(change_what_has_been_sent, *needs)


def change_saved_results(member):
    x, experts, weights = member.batches(1, [5, 7])[member.rank].to("cpu")
    routed = member.group.dispatch(x, experts, weights.requires_grad_())
    pending = member.group.combine(routed.tokens, routed, wait=False)
    routed.tokens.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        pending.wait().sum().backward()


def test_results_that_the_weights_gradient_needs_may_not_change(job):
    job.start(Spec())
    job.run(change_saved_results)


def differ_in_the_backward_pass(member, how):
    group, first = member.group, member.rank < member.spec.ranks / 2
    x, experts, weights = member.batches(1, [5] * member.spec.ranks)[member.rank].to(member.spec.device)

    def layer(x):
        routed = group.dispatch(x, experts, weights)
        return group.combine(routed.tokens.tanh(), routed)

    x.requires_grad_(first or how in ("checkpoint", "layer"))
    weights.requires_grad_(how == "extra" or (how == "input" and not first))
    outputs = [checkpoint(layer, x, use_reentrant=False) if how == "checkpoint" and first else layer(x)]
    outputs.append(layer(x))
    output = outputs[member.rank if how == "layer" else 0]

    def go_on():
        if output.requires_grad:
            output.sum().backward()
        layer(x)

    with pytest.raises(crossdock.Error, match="must require the same gradients and checkpoint the same"):
        go_on()
    assert x.grad is None or x.grad.isnan().all()
    assert how == "extra" or weights.grad is None or weights.grad.isnan().all()


@pytest.mark.parametrize("nodes", [None, (0, 1)], ids=["mapped", "two nodes"])
@pytest.mark.parametrize("how", ["none", "input", "extra", "checkpoint", "layer"])
def test_ranks_that_differ_in_gradients_or_checkpoints_get_an_error(job, device, nodes, how):
    """The tokens and the weights have one shape, so only their purpose tells the calls apart."""
    job.start(Spec(hidden=4, top_k=4, dtype=torch.float32, device=device, nodes=nodes))
    job.run(differ_in_the_backward_pass, how)


def test_whole_nodes_that_differ_in_gradients_get_an_error(job, device):
    job.start(Spec(ranks=4, dtype=torch.float32, device=device, nodes=(0, 0, 1, 1)))
    job.run(differ_in_the_backward_pass, "extra")
