"""A layer compiles to one graph, whose gradients are those of the dense model.

Compiling code for the CPU takes too long for every run, so only `make test-inductor` does that.
"""

import os
from dataclasses import replace
from functools import partial

import pytest
import torch
from crossdock.ep import Placement
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from ep.member import Member, Spec
from ep.test_gradients import compare_gradients, split

ALL_CASES = "CROSSDOCK_TEST_INDUCTOR" in os.environ
SPEC = Spec(2, 6, 16, 4, 12, torch.float32, timeout=60)  # A rank may wait for one that is still compiling.


def start(job, device, **options):
    job.start(replace(SPEC, device=device, **options))
    job.run(choose_backend, "inductor" if ALL_CASES or device == "cuda" else "aot_eager")


def choose_backend(member, backend):
    member.backend = backend


def compiled(member, function, fullgraph=True):
    whole = torch.compile(function, backend=member.backend, fullgraph=fullgraph)

    def call(*inputs):
        try:
            return whole(*inputs)
        except torch._dynamo.exc.TorchDynamoException as error:  # It can't be pickled.
            raise AssertionError(str(error)) from None

    return call


def train_compiled(member, counts, exact, wait, again=False, saved=None, fullgraph=True):
    """`saved` is None for no checkpoint, and otherwise names the operators that it saves."""
    if not again:
        torch.compiler.reset()
        operators = [getattr(torch.ops.aten, name).default for name in saved or ()]
        policy = {"context_fn": partial(create_selective_checkpoint_contexts, operators)} if saved else {}

        def layer(*inputs):
            function = partial(split, member.group)
            if saved is not None:
                return checkpoint(function, *inputs, exact, wait, use_reentrant=False, **policy)
            return function(*inputs, exact, wait)

        member.layer = compiled(member, layer, fullgraph=fullgraph)
    with torch._dynamo.config.patch(error_on_recompile=fullgraph):
        compare_gradients(member, counts, exact, wait, wrap=lambda plain: member.layer)


def test_a_checkpointed_layer_compiles_whole_and_outlasts_a_rejoin(job, device):
    """Rank 0's batch is above max_tokens."""
    start(job, device)
    job.run(train_compiled, [20, 7], True, False, saved=[])
    job.run(Member.rejoin, job.new_store())
    job.run(train_compiled, [20, 7], True, False, again=True)


def decode_compiled(member):
    spec, group = member.spec, member.group
    placement = Placement(group, torch.arange(spec.experts).view(spec.ranks, -1))

    def layer(x, ids, weights):
        unused = group.dispatch(x, ids, weights, exact=False, wait=False)
        routed = group.dispatch(x, ids, weights, exact=False, wait=False, placement=placement)
        unused.wait()
        return group.combine(member.compute(routed.wait()), routed.wait())

    # Rank 0 runs eagerly, so the compiler on rank 1 may neither drop nor reorder a call.
    torch.compiler.reset()
    layer = compiled(member, layer) if member.rank else layer
    batches = member.batches(1, [5, 7])
    inputs = batches[member.rank].to(spec.device)
    with torch.inference_mode():
        member.check_sums(batches, layer(*inputs))
        if spec.device == "cuda":
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                output = layer(*inputs)
            graph.replay()
            member.check_sums(batches, output)


def test_a_compiled_rank_makes_the_same_calls_as_an_eager_one(job, device):
    start(job, device)
    job.run(decode_compiled)


def train_a_gate_after_frozen_experts(member):
    inputs = member.batches(1, [5, 7])[member.rank].to(member.spec.device)
    gate = torch.ones(member.spec.hidden, device=member.spec.device, requires_grad=True)

    def layer(*inputs):
        routed = member.group.dispatch(*inputs, exact=False)
        return (member.group.combine(routed.tokens, routed) * gate).tanh().sum()

    torch.compiler.reset()
    whole = compiled(member, lambda *inputs: checkpoint(layer, *inputs, use_reentrant=False))
    torch.testing.assert_close(*(torch.autograd.grad(each(*inputs), gate) for each in (whole, layer)))


if ALL_CASES:

    def test_a_checkpoint_compiles_around_experts_that_are_frozen(job, device):
        start(job, device)
        job.run(train_a_gate_after_frozen_experts)

    @pytest.mark.parametrize(
        ("expand", "exact", "options"),
        [(False, True, {}), (True, False, {"saved": ["tanh"]}), (True, True, {"fullgraph": False})],
        ids=["by rank", "selective", "graph breaks"],
    )
    def test_other_kinds_of_layer_compile(job, device, expand, exact, options):
        start(job, device, expand=expand)
        job.run(train_compiled, [12, 7], exact, True, **options)
