"""DeepEP's normal mode, as vLLM and SGLang call it, bit for bit."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from crossdock.deep_ep import Buffer, Config
from ep import reference

from deep_ep_api.member import (
    SPEC,
    aligned,
    check,
    on_each_topology,
    rank_program,
)


def normal_dispatch(buffer, x, ids, weights, experts, **options):
    streams = {name: options[name] for name in options.keys() & {"async_finish", "allocate_on_comm_stream"}}
    previous = Buffer.capture() if streams else None
    per_rank, per_node, per_expert, in_rank, event = buffer.get_dispatch_layout(
        ids, experts, previous_event=previous, **streams
    )
    *results, event = buffer.dispatch(
        x,
        num_tokens_per_rank=per_rank,
        num_tokens_per_rdma_rank=per_node,
        is_token_in_rank=in_rank,
        num_tokens_per_expert=per_expert,
        topk_idx=ids,
        topk_weights=weights,
        previous_event=event if streams else None,
        **options,
    )
    assert (event.event is not None) == bool(streams)
    with event:
        return results


def check_normal(member, rows, ids, weights, counts, handle, align=1):
    check(rows, member.x[member.arrived])
    check(ids, member.local_ids())
    check(weights, member.weights.where(member.is_local, 0)[member.arrived])
    assert counts == [aligned(len(found), align) for found in member.by_expert]
    assert len(handle) == 6
    check(handle[0][:, member.rank], member.source_ends())
    check(handle[3], member.indices[member.arrived].int())


@rank_program
def normal_mode(member, framework):
    spec, buffer = member.spec, member.buffer(1 << 30, 0, low_latency_mode=False, num_qps_per_rank=1)
    options = {"config": Buffer.get_dispatch_config(spec.ranks)}
    if framework == "sglang":
        options = {"config": Config(num_sms=8), "async_finish": True, "allocate_on_comm_stream": True}
    align = 128 if framework == "sglang" else 1
    for seed, counts in enumerate([None, [0, 0, 0], [0, 20, 3]]):
        x, ids, weights = member.make_batches(seed, counts)
        rows, *_, got_weights, _, handle = got = normal_dispatch(
            buffer, x, ids, weights, spec.experts, expert_alignment=align, **options
        )
        check_normal(member, *got, align)
        biases = [x, x * 3][:seed]
        bias = None if not biases else biases[0] if seed == 1 else tuple(biases)
        tokens, sums, event = buffer.combine(
            member.scaled_by_rank(rows), handle, got_weights, bias, **options
        )
        if event.event:
            event.current_stream_wait()
        check(tokens, member.sum_of_ranks(lambda rank: member.scaled_by_rank(member.own.x, rank), biases))
        check(sums, member.own.topk_weights.where(member.own.topk_idx >= 0, 0))

        # Send FP8 rows, with scales in column-major order as DeepGEMM leaves them. Then reuse the handle.
        values, scales = (part.to(member.device) for part in reference.quantize(member.own.x))
        expected = reference.quantize(member.x[member.arrived])
        fresh = normal_dispatch(buffer, (values, scales.T.contiguous().T), ids, weights, spec.experts)[0]
        again, *nothing, _ = buffer.dispatch((values, scales), handle=handle)
        assert nothing == [None] * 4
        for pair in (fresh, again):
            check(pair[0], expected[0])
            check(pair[1], expected[1])
            assert pair[1].is_contiguous()


@on_each_topology
@pytest.mark.parametrize("framework", ["vllm", "sglang"])
def test_normal_mode(job, device, topology, framework):
    job.run_program(replace(SPEC, device=device, **topology), normal_mode, framework=framework)


@rank_program
@torch.inference_mode()
def layout_and_masks(member):
    spec, buffer = member.spec, member.buffer()
    x, ids, weights = member.make_batches(0, [7, 20, 11])
    per_rank, per_node, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids.int(), spec.experts)
    wanted = (member.owners(member.own.topk_idx)[..., None] == torch.arange(spec.ranks)).any(1)
    check(in_rank, wanted)
    check(per_rank, wanted.sum(0).int())
    check(per_expert, torch.bincount(member.own.topk_idx.flatten() + 1, minlength=spec.experts + 1)[1:].int())
    assert per_node is None

    layout = {"num_tokens_per_rank": per_rank, "num_tokens_per_expert": per_expert}
    check_normal(
        member,
        *buffer.dispatch(x, is_token_in_rank=in_rank.clone(), topk_idx=ids, topk_weights=weights, **layout)[
            :5
        ],
    )
    # The mask decides, not the ids.
    in_rank[:] = torch.arange(spec.ranks, device=member.device) != 1
    rows, no_ids, no_weights, _, handle, _ = buffer.dispatch(x, is_token_in_rank=in_rank, **layout)
    check(rows, member.x[: 0 if member.rank == 1 else None])
    assert no_ids is no_weights is None
    check(buffer.combine(rows, handle)[0], member.own.x * 2)
    rows = buffer.dispatch(x, is_token_in_rank=in_rank, topk_idx=ids, topk_weights=weights, **layout)[0]
    check(rows, member.x[: 0 if member.rank == 1 else None])

    rows, got_ids, _, counts, handle = normal_dispatch(
        buffer, x, ids, weights, spec.experts, num_worst_tokens=60
    )
    assert (len(rows), counts) == (60, [])
    check(got_ids, torch.cat([member.local_ids(), torch.full((60 - len(member.arrived), spec.top_k), -1)]))
    check(buffer.combine(rows, handle)[0], member.sum_of_ranks(lambda _: member.own.x))


@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "ranks"),
    [
        (0, 8, 256, 4),
        (5, 0, 4, 4),
        (4099, 8, 256, 4),
        (1500, 6, 60, 3),
        (300, 32, 4096, 1024),
        (999, 5, 96, 24),
    ],
)
def test_a_layout_counts_each_token_once_for_a_rank_and_ignores_stray_ids(
    device, tokens, top_k, experts, ranks
):
    ids = torch.randint(-2, experts + 2, (tokens, top_k), generator=torch.Generator().manual_seed(tokens))
    buffer = Buffer(SimpleNamespace(allgather=None, rank=lambda: 0, size=lambda: ranks))
    per_rank, per_node, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids.to(device), experts)
    wanted = (ids[..., None] // (experts // ranks) == torch.arange(ranks)).any(1)
    check(in_rank, wanted)
    check(per_rank, wanted.sum(0).int())
    check(per_expert, torch.bincount(ids.flatten() + 2, minlength=experts + 4)[2:-2].int())
    if ranks > 8:
        check(per_node, wanted.view(tokens, -1, 8).any(2).sum(0).int())


def test_layouts_masks_and_worst_case_rows(job, device):
    job.run_program(replace(SPEC, device=device), layout_and_masks)


@rank_program
def edit_ids_after_the_layout(member):
    """Edits the ids on every rank but the first, in a way that doesn't change the tensor's version."""
    buffer, experts = member.buffer(), member.spec.experts
    for mode in (False, True):
        with torch.inference_mode(mode):
            x, ids, weights = member.make_batches(0, [7, 20, 11])
            ids = ids.clone()
            _, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, experts)
            if member.rank > 0:
                ids.data.copy_((ids + 5) % (experts + 1) - 1)
            *got, handle, _ = buffer.dispatch(x, None, None, None, in_rank, per_expert, ids, weights)
            member.ids = member.ids.where(member.sources[:, None] == 0, (member.ids + 5) % (experts + 1) - 1)
            member.is_local = member.owners(member.ids) == member.rank
            check_normal(member, *got, handle)
            check(buffer.combine(got[0], handle)[0], member.sum_of_ranks(lambda _: member.own.x))


@on_each_topology
def test_the_layout_routes_and_ids_that_were_edited_since_only_travel(job, device, topology):
    job.run_program(replace(SPEC, device=device, **topology), edit_ids_after_the_layout)


@rank_program
def growth(member):
    """Later batches outgrow the buffer on one rank alone, while earlier ones have yet to be combined."""
    buffer, sent = member.buffer(), []
    for seed, counts in enumerate([[3, 3, 3], [5, 300, 0], [1100, 1, 1]]):
        got = normal_dispatch(buffer, *member.make_batches(seed, counts), member.spec.experts)
        check_normal(member, *got)
        sent.append((got[0], got[4], member.sum_of_ranks(lambda _: member.own.x)))
    for rows, handle, expected in sent:
        check(buffer.combine(rows, handle)[0], expected)


@on_each_topology
def test_a_buffer_grows_and_its_handles_survive(job, device, topology):
    job.run_program(replace(SPEC, device=device, **topology), growth)


@rank_program
def outgrow_a_captured_size(member):
    buffer, spec = member.buffer(), member.spec

    def send(tokens, worst):
        x = torch.ones(tokens, spec.hidden, dtype=torch.bfloat16)
        ids = torch.full((tokens, spec.top_k), -1)
        ids[:3, 0] = 0
        rows, *_, handle = normal_dispatch(buffer, x, ids, ids.float(), spec.experts, num_worst_tokens=worst)
        check(buffer.combine(rows, handle)[0], x * (ids[:, :1] == 0))

    send(8, 64)
    with pytest.raises(ValueError, match=r"room for 64: .* without num_worst_tokens first"):
        send(100, 64)
    for group in buffer.runtime:
        if group.communicator:
            group.communicator.has_captured = True
    send(200, 0)
    with pytest.raises(ValueError, match=r"room for 64: .* CUDA graph .* another num_worst_tokens"):
        send(100, 64)
    send(100, 65)
    send(8, 64)


def test_too_many_tokens_for_num_worst_tokens_are_refused_with_the_cause_and_a_cure(job):
    job.run_program(SPEC, outgrow_a_captured_size)
