"""DeepEP's ElasticBuffer, bit for bit."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from ep import reference
from ep.deep_ep_rank import (
    SPEC,
    aligned,
    check,
    in_each_topology,
    scenario,
)


@scenario
def elastic_by_rank(player):
    spec = player.spec
    buffer = player.elastic(num_max_tokens_per_rank=64, hidden=spec.hidden, num_topk=spec.top_k)
    assert buffer.get_physical_domain_size()[0] == len(set(player.nodes))
    sms = buffer.get_theoretical_num_sms(spec.experts, spec.top_k)
    assert sms >= 4
    buffer.barrier()
    for seed, options in enumerate(
        [{}, {"do_cpu_sync": False, "num_max_tokens_per_rank": 32}, {"expert_alignment": 8}]
    ):
        x, ids, weights = player.draw(seed)
        overlapped = {"async_with_compute_stream": seed == 2, "allocate_on_comm_stream": seed == 2}
        rows, got_ids, got_weights, handle, event = buffer.dispatch(
            x,
            ids,
            weights,
            num_experts=spec.experts,
            previous_event=buffer.capture() if seed == 2 else None,
            **options,
            **overlapped,
        )
        with event(release_handle=True):
            pass
        count, most = len(player.arrived), options.get("num_max_tokens_per_rank", 64)
        assert len(rows) == handle.num_recv_tokens == (spec.ranks * 32 if seed == 1 else count)
        check(rows[:count], player.x[player.arrived])
        check(got_ids[:count], player.local_ids())
        check(got_weights[:count], player.weights[player.arrived])
        counts = [aligned(len(found), handle.expert_alignment) for found in player.by_expert]
        assert handle.num_recv_tokens_per_expert_list == ([] if seed == 1 else counts)
        check(handle.psum_num_recv_tokens_per_expert, torch.tensor(counts).cumsum(0).int())
        check(handle.psum_num_recv_tokens_per_scaleup_rank, player.source_ends())
        check(
            handle.recv_src_metadata[:count, 0],
            (player.sources * most + player.indices)[player.arrived].int(),
        )
        assert handle.topk_idx is not ids
        check(handle.topk_idx, player.own.topk_idx)

        got_ids.fill_(0)  # as a server may
        buffer.barrier(with_cpu_sync=True)
        again, _, no_weights, same, _ = buffer.dispatch(x * 2, handle=handle)
        assert (no_weights, same) == (None, handle)
        check(again[:count], player.x[player.arrived] * 2)
        tokens, sums, event = buffer.combine(
            player.scaled_by_rank(rows), handle, got_weights, bias=x, **overlapped
        )
        with event:
            pass
        check(
            tokens,
            player.sum_of_ranks(lambda rank: player.scaled_by_rank(player.own.x, rank), [x], by_slot=True),
        )
        check(sums, player.own.topk_weights.where(player.own.topk_idx >= 0, 0))


@in_each_topology
def test_elastic_with_a_row_for_each_rank(team, device, topology):
    team.play(replace(SPEC, device=device, **topology), elastic_by_rank)


@scenario
def elastic_by_expert(player, reduces):
    spec = player.spec
    buffer = player.elastic(num_max_tokens_per_rank=spec.max_tokens, allow_multiple_reduction=reduces)
    for seed, (align, sync) in enumerate([(1, True), (16, True), (16, False)]):
        x, ids, weights = player.draw(seed, [0, 0, 0] if seed == 0 and not reduces else None)
        values, scales = (part.to(player.device) for part in reference.quantize(player.own.x))
        (rows, got_scales), no_ids, got_weights, handle, _ = buffer.dispatch(
            (values, scales),
            topk_idx=ids,
            topk_weights=weights,
            num_experts=spec.experts,
            expert_alignment=align,
            do_expand=True,
            do_cpu_sync=sync,
            do_zero_padding=True,
            use_tma_aligned_col_major_sf=True,
        )
        counts = torch.tensor([len(found) for found in player.by_expert])
        starts = aligned(counts, align).cumsum(0) - aligned(counts, align)
        used = int(aligned(counts, align).sum())
        worst = aligned(
            spec.ranks * spec.max_tokens * min(spec.top_k, player.local) + (align - 1) * player.local, align
        )
        assert len(rows) == handle.num_expanded_tokens == (used if sync else worst)
        assert no_ids is None
        assert not len(rows) or got_scales.stride() == (1, aligned(len(rows), 4))
        live = torch.cat([start + torch.arange(count) for start, count in zip(starts, counts, strict=True)])
        tokens, slots = torch.cat(player.by_expert).T
        for got, wanted in zip(
            (rows.view(torch.uint8), got_scales, got_weights),
            (*reference.quantize(player.x[tokens]), player.weights[tokens, slots]),
            strict=True,
        ):
            padded = torch.zeros((used, *wanted.shape[1:]), dtype=got.dtype)
            padded[live] = wanted.view(got.dtype)
            check(got[:used], padded)
        check(handle.num_unaligned_recv_tokens_per_expert, counts.int())
        check(handle.psum_num_recv_tokens_per_expert, (starts + counts).int())
        check(handle.psum_num_recv_tokens_per_scaleup_rank, player.source_ends())
        placed = torch.full(player.ids.shape, -1)
        placed[tokens, slots] = live
        check(handle.recv_src_metadata[: len(player.arrived), 2:], placed[player.arrived].int())

        plain = buffer.dispatch(x, handle=handle, do_expand=True)[0]
        experts = torch.zeros(len(rows), dtype=torch.int64)
        experts[live] = player.ids[tokens, slots]
        summed, sums, _ = buffer.combine(
            reference.run_expert(plain, experts.to(player.device)), handle, got_weights
        )
        own, ones = player.own, torch.ones_like(player.own.topk_weights)
        check(sums, own.topk_weights.where(own.topk_idx >= 0, 0))
        if reduces:
            check(
                summed,
                player.sum_of_ranks(
                    partial(reference.share_of, spec, own.x, own.topk_idx, ones), by_slot=True
                ),
            )
        else:
            player.own = replace(own, topk_weights=ones)
            check(summed, player.weighted_sum(own.x))


@in_each_topology
@pytest.mark.parametrize("reduces", [True, False])
def test_elastic_with_a_row_for_each_expert(team, device, topology, reduces):
    team.play(replace(SPEC, device=device, **topology), elastic_by_expert, reduces=reduces)
