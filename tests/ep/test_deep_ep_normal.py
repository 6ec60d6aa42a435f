"""DeepEP's normal mode, as vLLM and SGLang call it, bit for bit."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from crossdock.deep_ep import Buffer, Config

from ep import reference
from ep.deep_ep_rank import (
    SPEC,
    aligned,
    check,
    in_each_topology,
    scenario,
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


def check_normal(player, rows, ids, weights, counts, handle, align=1):
    check(rows, player.x[player.arrived])
    check(ids, player.local_ids())
    check(weights, player.weights.where(player.is_local, 0)[player.arrived])
    assert counts == [aligned(len(found), align) for found in player.by_expert]
    assert len(handle) == 6
    check(handle[0][:, player.rank], player.source_ends())
    check(handle[3], player.indices[player.arrived].int())


@scenario
def normal_mode(player, framework):
    spec, buffer = player.spec, player.buffer(1 << 30, 0, low_latency_mode=False, num_qps_per_rank=1)
    options = {"config": Buffer.get_dispatch_config(spec.ranks)}
    if framework == "sglang":
        options = {"config": Config(num_sms=8), "async_finish": True, "allocate_on_comm_stream": True}
    align = 128 if framework == "sglang" else 1
    for seed, counts in enumerate([None, [0, 0, 0], [0, 20, 3]]):
        x, ids, weights = player.draw(seed, counts)
        rows, *_, got_weights, _, handle = got = normal_dispatch(
            buffer, x, ids, weights, spec.experts, expert_alignment=align, **options
        )
        check_normal(player, *got, align)
        biases = [x, x * 3][:seed]
        bias = None if not biases else biases[0] if seed == 1 else tuple(biases)
        tokens, sums, event = buffer.combine(
            player.scaled_by_rank(rows), handle, got_weights, bias, **options
        )
        if event.event:
            event.current_stream_wait()
        check(tokens, player.sum_of_ranks(lambda rank: player.scaled_by_rank(player.own.x, rank), biases))
        check(sums, player.own.topk_weights.where(player.own.topk_idx >= 0, 0))

        # FP8, with scales in column-major order as DeepGEMM's cast leaves them; then along the same route.
        values, scales = (part.to(player.device) for part in reference.quantize(player.own.x))
        expected = reference.quantize(player.x[player.arrived])
        fresh = normal_dispatch(buffer, (values, scales.T.contiguous().T), ids, weights, spec.experts)[0]
        again, *nothing, _ = buffer.dispatch((values, scales), handle=handle)
        assert nothing == [None] * 4
        for pair in (fresh, again):
            check(pair[0], expected[0])
            check(pair[1], expected[1])
            assert pair[1].is_contiguous()


@in_each_topology
@pytest.mark.parametrize("framework", ["vllm", "sglang"])
def test_normal_mode(team, device, topology, framework):
    team.play(replace(SPEC, device=device, **topology), normal_mode, framework=framework)


@scenario
@torch.inference_mode()
def layout_and_masks(player):
    spec, buffer = player.spec, player.buffer()
    x, ids, weights = player.draw(0, [7, 20, 11])
    per_rank, per_node, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids.int(), spec.experts)
    wanted = (player.owners(player.own.topk_idx)[..., None] == torch.arange(spec.ranks)).any(1)
    check(in_rank, wanted)
    check(per_rank, wanted.sum(0).int())
    check(per_expert, torch.bincount(player.own.topk_idx.flatten() + 1, minlength=spec.experts + 1)[1:].int())
    assert per_node is None

    layout = {"num_tokens_per_rank": per_rank, "num_tokens_per_expert": per_expert}
    check_normal(
        player,
        *buffer.dispatch(x, is_token_in_rank=in_rank.clone(), topk_idx=ids, topk_weights=weights, **layout)[
            :5
        ],
    )
    # The mask decides, not the ids.
    in_rank[:] = torch.arange(spec.ranks, device=player.device) != 1
    rows, no_ids, no_weights, _, handle, _ = buffer.dispatch(x, is_token_in_rank=in_rank, **layout)
    check(rows, player.x[: 0 if player.rank == 1 else None])
    assert no_ids is no_weights is None
    check(buffer.combine(rows, handle)[0], player.own.x * 2)
    rows = buffer.dispatch(x, is_token_in_rank=in_rank, topk_idx=ids, topk_weights=weights, **layout)[0]
    check(rows, player.x[: 0 if player.rank == 1 else None])

    rows, got_ids, _, counts, handle = normal_dispatch(
        buffer, x, ids, weights, spec.experts, num_worst_tokens=60
    )
    assert (len(rows), counts) == (60, [])
    check(got_ids, torch.cat([player.local_ids(), torch.full((60 - len(player.arrived), spec.top_k), -1)]))
    check(buffer.combine(rows, handle)[0], player.sum_of_ranks(lambda _: player.own.x))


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


def test_layouts_masks_and_worst_case_rows(team, device):
    team.play(replace(SPEC, device=device), layout_and_masks)


@scenario
def edit_ids_after_the_layout(player):
    """On every rank but the first, and in a way that no version shows."""
    buffer, experts = player.buffer(), player.spec.experts
    for mode in (False, True):
        with torch.inference_mode(mode):
            x, ids, weights = player.draw(0, [7, 20, 11])
            ids = ids.clone()
            _, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, experts)
            if player.rank > 0:
                ids.data.copy_((ids + 5) % (experts + 1) - 1)
            *got, handle, _ = buffer.dispatch(x, None, None, None, in_rank, per_expert, ids, weights)
            player.ids = player.ids.where(player.sources[:, None] == 0, (player.ids + 5) % (experts + 1) - 1)
            player.is_local = player.owners(player.ids) == player.rank
            check_normal(player, *got, handle)
            check(buffer.combine(got[0], handle)[0], player.sum_of_ranks(lambda _: player.own.x))


@in_each_topology
def test_the_layout_routes_and_ids_that_were_edited_since_only_travel(team, device, topology):
    team.play(replace(SPEC, device=device, **topology), edit_ids_after_the_layout)


@scenario
def growth(player):
    """Two batches in flight, of which the second outgrows the buffer on one rank alone."""
    buffer, sent = player.buffer(), []
    for seed, counts in enumerate([[3, 3, 3], [5, 300, 0], [1100, 1, 1]]):
        got = normal_dispatch(buffer, *player.draw(seed, counts), player.spec.experts)
        check_normal(player, *got)
        sent.append((got[0], got[4], player.sum_of_ranks(lambda _: player.own.x)))
    for rows, handle, expected in sent:
        check(buffer.combine(rows, handle)[0], expected)


@in_each_topology
def test_a_buffer_grows_and_its_handles_survive(team, device, topology):
    team.play(replace(SPEC, device=device, **topology), growth)


@scenario
def outgrow_a_captured_size(player):
    buffer, spec = player.buffer(), player.spec

    def send(tokens, worst):
        x = torch.ones(tokens, spec.hidden, dtype=torch.bfloat16)
        ids = torch.full((tokens, spec.top_k), -1)
        ids[:3, 0] = 0
        rows, *_, handle = normal_dispatch(buffer, x, ids, ids.float(), spec.experts, num_worst_tokens=worst)
        check(buffer.combine(rows, handle)[0], x * (ids[:, :1] == 0))

    send(8, 64)
    with pytest.raises(ValueError, match=r"room for 64: .* without num_worst_tokens first"):
        send(100, 64)
    for engine in buffer.runtime:
        if engine.rank:
            engine.rank.captured = True
    send(200, 0)
    with pytest.raises(ValueError, match=r"room for 64: .* CUDA graph .* another num_worst_tokens"):
        send(100, 64)
    send(100, 65)
    send(8, 64)


def test_too_many_tokens_for_num_worst_tokens_are_refused_with_the_cause_and_a_cure(team):
    team.play(SPEC, outgrow_a_captured_size)
