"""DeepEP's ElasticBuffer, bit for bit."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from ep import reference

from deep_ep_api.member import (
    SPEC,
    aligned,
    check,
    on_each_topology,
    rank_program,
)


@rank_program
def elastic_by_rank(member):
    spec = member.spec
    buffer = member.elastic(num_max_tokens_per_rank=64, hidden=spec.hidden, num_topk=spec.top_k)
    assert buffer.get_physical_domain_size()[0] == len(set(member.nodes))
    sms = buffer.get_theoretical_num_sms(spec.experts, spec.top_k)
    assert sms >= 4
    buffer.barrier()
    for seed, options in enumerate(
        [{}, {"do_cpu_sync": False, "num_max_tokens_per_rank": 32}, {"expert_alignment": 8}]
    ):
        x, ids, weights = member.make_batches(seed)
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
        count, most = len(member.arrived), options.get("num_max_tokens_per_rank", 64)
        assert len(rows) == handle.num_recv_tokens == (spec.ranks * 32 if seed == 1 else count)
        check(rows[:count], member.x[member.arrived])
        check(got_ids[:count], member.local_ids())
        check(got_weights[:count], member.weights[member.arrived])
        counts = [aligned(len(found), handle.expert_alignment) for found in member.by_expert]
        assert handle.num_recv_tokens_per_expert_list == ([] if seed == 1 else counts)
        check(handle.psum_num_recv_tokens_per_expert, torch.tensor(counts).cumsum(0).int())
        check(handle.psum_num_recv_tokens_per_scaleup_rank, member.source_ends())
        check(
            handle.recv_src_metadata[:count, 0],
            (member.sources * most + member.indices)[member.arrived].int(),
        )
        assert handle.topk_idx is not ids
        check(handle.topk_idx, member.own.topk_idx)

        got_ids.fill_(0)  # A server may reuse this tensor.
        buffer.barrier(with_cpu_sync=True)
        again, _, no_weights, same, _ = buffer.dispatch(x * 2, handle=handle)
        assert (no_weights, same) == (None, handle)
        check(again[:count], member.x[member.arrived] * 2)
        tokens, sums, event = buffer.combine(
            member.scaled_by_rank(rows), handle, got_weights, bias=x, **overlapped
        )
        with event:
            pass
        check(
            tokens,
            member.sum_of_ranks(lambda rank: member.scaled_by_rank(member.own.x, rank), [x], by_slot=True),
        )
        check(sums, member.own.topk_weights.where(member.own.topk_idx >= 0, 0))


@on_each_topology
def test_elastic_with_a_row_for_each_rank(job, device, topology):
    job.run_program(replace(SPEC, device=device, **topology), elastic_by_rank)


@rank_program
def elastic_by_expert(member, reduces):
    spec = member.spec
    buffer = member.elastic(num_max_tokens_per_rank=spec.max_tokens, allow_multiple_reduction=reduces)
    for seed, (align, sync) in enumerate([(1, True), (16, True), (16, False)]):
        x, ids, weights = member.make_batches(seed, [0, 0, 0] if seed == 0 and not reduces else None)
        values, scales = (part.to(member.device) for part in reference.quantize(member.own.x))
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
        counts = torch.tensor([len(found) for found in member.by_expert])
        starts = aligned(counts, align).cumsum(0) - aligned(counts, align)
        used = int(aligned(counts, align).sum())
        worst = aligned(
            spec.ranks * spec.max_tokens * min(spec.top_k, member.local) + (align - 1) * member.local, align
        )
        assert len(rows) == handle.num_expanded_tokens == (used if sync else worst)
        assert no_ids is None
        assert not len(rows) or got_scales.stride() == (1, aligned(len(rows), 4))
        valid = torch.cat([start + torch.arange(count) for start, count in zip(starts, counts, strict=True)])
        tokens, slots = torch.cat(member.by_expert).T
        for got, wanted in zip(
            (rows.view(torch.uint8), got_scales, got_weights),
            (*reference.quantize(member.x[tokens]), member.weights[tokens, slots]),
            strict=True,
        ):
            padded = torch.zeros((used, *wanted.shape[1:]), dtype=got.dtype)
            padded[valid] = wanted.view(got.dtype)
            check(got[:used], padded)
        check(handle.num_unaligned_recv_tokens_per_expert, counts.int())
        check(handle.psum_num_recv_tokens_per_expert, (starts + counts).int())
        check(handle.psum_num_recv_tokens_per_scaleup_rank, member.source_ends())
        placed = torch.full(member.ids.shape, -1)
        placed[tokens, slots] = valid
        check(handle.recv_src_metadata[: len(member.arrived), 2:], placed[member.arrived].int())

        plain = buffer.dispatch(x, handle=handle, do_expand=True)[0]
        experts = torch.zeros(len(rows), dtype=torch.int64)
        experts[valid] = member.ids[tokens, slots]
        summed, sums, _ = buffer.combine(
            reference.run_expert(plain, experts.to(member.device)), handle, got_weights
        )
        own, ones = member.own, torch.ones_like(member.own.topk_weights)
        check(sums, own.topk_weights.where(own.topk_idx >= 0, 0))
        if reduces:
            check(
                summed,
                member.sum_of_ranks(
                    partial(reference.rank_sum, spec, own.x, own.topk_idx, ones), by_slot=True
                ),
            )
        else:
            member.own = replace(own, topk_weights=ones)
            check(summed, member.weighted_sum(own.x))


@on_each_topology
@pytest.mark.parametrize("reduces", [True, False])
def test_elastic_with_a_row_for_each_expert(job, device, topology, reduces):
    job.run_program(replace(SPEC, device=device, **topology), elastic_by_expert, reduces=reduces)
