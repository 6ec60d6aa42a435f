"""What a trainer needs beyond plain gradients: FP8, overlap, checkpoints that save calls, and the example."""

import contextlib
import datetime
import os
import runpy
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from crossdock import ep
from crossdock.ep import _halves
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from ep import reference
from ep.member import Spec, same_bits
from ep.programs import ON_LOOPBACK
from ep.test_gradients import compare_gradients, run_experts


def train_through_fp8(member, exact):
    spec, group, batches = member.spec, member.group, member.batches(1, [20, 7])
    x, ids, weights = batches[member.rank].to(spec.device)
    plain = group.dispatch(x, ids, weights, exact=exact)
    routed = group.dispatch(x.requires_grad_(), ids, weights, exact=exact, dequantize=True)
    rows = int(routed.offsets[-1])
    values, scales = plain.tokens[:rows].cpu(), plain.scales[:rows].cpu()
    assert routed.scales is None
    assert same_bits(routed.quantized[0][:rows], values)
    assert same_bits(routed.quantized[1][:rows], scales)
    assert same_bits(routed.tokens[:rows], reference.dequantize(values, scales, spec.dtype))

    # FP8 could hold none of these gradients.
    gradient = torch.randn_like(x) * 1e-6
    group.combine(routed.tokens * 3, routed).backward(gradient)
    expected = 3 * gradient * weights.where(ids >= 0, 0).sum(1, keepdim=True)
    torch.testing.assert_close(x.grad, expected.to(x.dtype), rtol=0.02, atol=0)


@pytest.mark.parametrize("hidden", [100, 300])
def test_gradients_pass_straight_through_fp8(job, device, hidden):
    job.start(Spec(hidden=hidden, fp8=True, device=device))
    for exact in (True, False):
        job.run(train_through_fp8, exact)


@contextlib.contextmanager
def halves_of_calls():
    """Yields a list, to which each half of a call adds "send" or "receive" as it starts."""
    halves, half = [], _halves.CallGuard.half

    def noted(guard, second):
        halves.append("receive" if second else "send")
        return half(guard, second)

    with mock.patch.object(_halves.CallGuard, "half", noted):
        yield halves


def overlap_a_shared_expert(member):
    group = member.group
    x, ids, weights = member.batches(1, [5, 7])[member.rank].to(member.spec.device)
    pending = group.dispatch(x.requires_grad_(), ids, weights, wait=False)
    first = x.tanh()
    routed = pending.wait()
    pending = group.combine(routed.tokens, routed, wait=False)
    second = first.tanh()
    output = pending.wait() + second
    with halves_of_calls() as halves:
        for tensor in (first, second):
            tensor.register_hook(lambda gradient: halves.append("compute"))
        output.sum().backward()
    assert halves == ["send", "compute", "receive"] * 2


def interleave_micro_batches(member, checkpoints):
    """Played backwards, this order would start a call before the last but one has been received."""

    def layer(x, ids, weights, matrices):
        halves = zip(*(tensor.tensor_split(2) for tensor in (x, ids, weights)), strict=True)
        first, second = (member.group.dispatch(*half, wait=False) for half in halves)
        first = member.group.combine(run_experts(first.wait(), matrices), first.wait(), wait=False).wait()
        second = member.group.combine(run_experts(second.wait(), matrices), second.wait(), wait=False)
        return torch.cat([first, second.wait()])

    wrapped = partial(checkpoint, layer, use_reentrant=False) if checkpoints else layer
    compare_gradients(member, [12, 7], True, False, wrap=lambda plain: wrapped)


def run_backward_past_a_call_in_flight(member, checkpoints):
    group = member.group
    x, ids, weights = member.batches(1, [5, 7])[member.rank].to(member.spec.device)

    def layer(x):
        routed = group.dispatch(x, ids, weights)
        return group.combine(routed.tokens.tanh(), routed).tanh()

    def gradient(while_in_flight):
        leaf = x.clone().requires_grad_()
        output = checkpoint(layer, leaf, use_reentrant=False) if checkpoints else layer(leaf)
        pending = group.dispatch(x, ids, weights, wait=False) if while_in_flight else None
        if not checkpoints:
            group.dispatch(x, ids, weights)
        output.sum().backward()
        return leaf.grad, (pending.wait() if pending else group.dispatch(x, ids, weights)).tokens

    assert all(map(torch.equal, gradient(True), gradient(False)))


def test_the_backward_pass_overlaps_what_the_forward_pass_overlapped(job, device):
    job.start(Spec(2, 6, 16, 4, 12, torch.float32, device))
    job.run(overlap_a_shared_expert)
    for checkpoints in (False, True):
        job.run(interleave_micro_batches, checkpoints)
        job.run(run_backward_past_a_call_in_flight, checkpoints)


def count_the_calls_of_a_checkpoint(member, wait):
    def sends(saved):
        contexts = partial(create_selective_checkpoint_contexts, list(saved))
        wrap = partial(partial, checkpoint, use_reentrant=False, context_fn=contexts)
        with halves_of_calls() as halves:
            compare_gradients(member, [12, 7], True, wait, wrap=wrap)
        return halves.count("send")

    # Each of two layers makes two calls forwards, and three backwards.
    assert (sends(ep.OPERATORS), sends([])) == (10, 14)


def test_a_checkpoint_that_saves_the_operators_sends_no_token_again(job, device):
    job.start(Spec(2, 6, 16, 4, 12, torch.float32, device))
    for wait in (True, False):
        job.run(count_the_calls_of_a_checkpoint, wait)


def train_the_example(rank, spec, store):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train_experts.py"))
    with mock.patch.dict(os.environ, ON_LOOPBACK | {"CROSSDOCK_TIMEOUT": "60"}):
        store, timeout = dist.FileStore(store, spec.ranks), datetime.timedelta(minutes=5)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=spec.ranks, timeout=timeout)
        try:
            return example["compare_with_one_process"](torch.device("cpu"), expert_ranks=2)
        finally:
            dist.destroy_process_group()


def test_fsdp2_and_expert_parallelism_train_to_the_weights_of_one_process(job):
    for difference, movement in job.run_program(Spec(ranks=2), train_the_example):
        assert difference < 1e-5 < 1e-3 < movement
