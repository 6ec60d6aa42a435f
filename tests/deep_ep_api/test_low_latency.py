"""DeepEP's low-latency mode, as vLLM and SGLang call it, bit for bit."""

import copy
import time
from dataclasses import replace

import crossdock
import pytest
import torch
from ep import reference

from deep_ep_api.member import (
    SPEC,
    check,
    low_latency_buffer,
    on_each_topology,
    pack_exponents,
    quantize_rounded,
    rank_program,
    run_slabs,
)


def check_slabs(member, got, counts, handle, casts, absent=()):
    spec, slab = member.spec, member.spec.ranks * member.spec.max_tokens
    parts, expected = (got, casts(member.x)) if casts else ([got], [member.x])
    width = expected[0].shape[1]
    assert parts[0].shape == (member.local, slab, width)
    assert parts[0].is_contiguous()
    if casts:
        words = expected[1].shape[1]
        assert (parts[1].shape, parts[1].stride()[:2]) == ((member.local, slab, words), (slab * words, 1))
        assert words == 1 or parts[1].stride(2) == slab
    assert handle[2:] == (spec.max_tokens, width, spec.experts)
    for expert, found in enumerate(member.by_expert):
        tokens = found[:, 0][
            ~torch.isin(member.sources[found[:, 0]], torch.tensor(absent, dtype=torch.int64))
        ]
        assert counts[expert] == len(tokens)
        for part, wanted in zip(parts, expected, strict=True):
            check(part[expert, : len(tokens)], wanted[tokens])
        check(handle[0][expert, : len(tokens)], member.indices[tokens].int())
        each = torch.bincount(member.sources[tokens], minlength=spec.ranks)
        check(handle[1][expert], (each.cumsum(0) - each) << 32 | each)


@rank_program
def low_latency_casts(member):
    spec, buffer = member.spec, low_latency_buffer(member, use_fabric=False)
    totals = torch.zeros(member.local, dtype=torch.int32, device=member.device)
    waits = torch.zeros(spec.ranks, dtype=torch.int64, device=member.device)
    casts = {
        reference.quantize: {},
        quantize_rounded: {"round_scale": True, "async_finish": True},
        lambda x: (quantize_rounded(x)[0], pack_exponents(quantize_rounded(x)[1])): {
            "round_scale": True,
            "use_ue8m0": True,
            "return_recv_hook": True,
        },
    }
    received = 0
    for seed, (cast, options) in enumerate(casts.items()):
        x, ids, _ = member.make_batches(seed, [20, 0, 9] if seed else None)
        buffer.clean_low_latency_buffer(spec.max_tokens, spec.hidden, spec.experts)
        got, counts, handle, event, hook = buffer.low_latency_dispatch(
            x, ids, spec.max_tokens, spec.experts, totals, waits, **options
        )
        assert (hook is not None) == ("return_recv_hook" in options)
        with event:
            hook and hook()
        check_slabs(member, got, counts, handle, cast)
        received += counts.cpu()
    check(totals, received)
    assert waits.sum() > 0


@on_each_topology
@pytest.mark.parametrize("hidden", [512, 8704])
def test_low_latency_casts_and_their_scales(job, device, topology, hidden):
    job.run_program(replace(SPEC, device=device, hidden=hidden, **topology), low_latency_casts)


@rank_program
def low_latency_round_trips(member):
    spec, buffer = member.spec, low_latency_buffer(member)

    def dispatch(seed, **options):
        x, ids, weights = member.make_batches(seed, routing="skewed" if seed % 2 else "random")
        x = x.clone()
        rows, counts, handle, _, hook = buffer.low_latency_dispatch(
            x, ids, spec.max_tokens, spec.experts, use_fp8=False, **options
        )
        x.zero_()  # The tokens have been sent, so this must not matter.
        return rows, counts, (ids, weights, handle), hook

    for seed, options in enumerate([{}, {"async_finish": True}, {"zero_copy": True}]):
        rows, counts, routing_args, _ = dispatch(seed)
        check_slabs(member, rows, counts, routing_args[2], None)
        results = run_slabs(member, rows)
        if "zero_copy" in options:
            results_buffer = buffer.get_next_low_latency_combine_buffer(routing_args[2])
            assert results_buffer.stride(1) == spec.hidden + spec.hidden // 64
            results_buffer[:], results = results, torch.zeros_like(results)
        tokens, event, _ = buffer.low_latency_combine(results, *routing_args, **options)
        with event:
            pass
        check(tokens, member.weighted_sum(member.own.x))
    assert buffer.get_next_low_latency_combine_buffer(routing_args[2]).data_ptr() != results_buffer.data_ptr()

    # Two micro-batches, each sent before the other is received.
    batches = []
    for seed in (3, 4):
        batches.append((*dispatch(seed, return_recv_hook=True), member.weighted_sum(member.own.x)))
    hooks = []
    for rows, _, routing_args, hook, expected in batches:
        hook()
        out, results = torch.empty_like(expected, device=member.device), run_slabs(member, rows)
        tokens, _, hook = buffer.low_latency_combine(results, *routing_args, return_recv_hook=True, out=out)
        results.zero_()
        assert tokens is out
        hooks.append((hook, out, expected))
    for hook, out, expected in hooks:
        hook()
        check(out, expected)


@on_each_topology
def test_low_latency_round_trips(job, device, topology):
    job.run_program(replace(SPEC, device=device, **topology), low_latency_round_trips)


@rank_program
def packed_rows_and_wider_results(member):
    spec, buffer = member.spec, low_latency_buffer(member)
    assert copy.deepcopy(buffer) is buffer

    def pack(x):
        return x.view(torch.uint8)[:, :288], x.view(torch.int32)[:, :3]

    def dispatch(cast):
        got, counts, handle, _, _ = buffer.low_latency_dispatch(cast(x), ids, spec.max_tokens, spec.experts)
        check_slabs(member, got, counts, handle, cast)
        return handle

    for seed in range(2):  # The first combine makes the buffer grow.
        x, ids, weights = member.make_batches(seed, [20, 3, 9])
        handle = dispatch(pack)
        ones = torch.ones(*handle[0].shape, spec.hidden, dtype=spec.dtype, device=member.device)
        output = buffer.low_latency_combine(run_slabs(member, ones), ids, weights, handle)[0]
        check(output, member.weighted_sum(torch.ones_like(member.own.x)))


@on_each_topology
def test_low_latency_rows_may_be_quantized_already_and_their_results_wider(job, device, topology):
    job.run_program(replace(SPEC, device=device, **topology), packed_rows_and_wider_results)


@rank_program
def recover_as_vllm_does(member):
    spec, buffer = member.spec, low_latency_buffer(member, enable_shrink=True)
    status = torch.zeros(spec.ranks, dtype=torch.int32, device=member.device)

    def round_trip(seed, absent):
        x, ids, weights = member.make_batches(seed, [9, 20, 13])
        rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, 20, spec.experts, use_fp8=False)
        output = buffer.low_latency_combine(run_slabs(member, rows), ids, weights, handle)[0]
        check(output, member.weighted_sum(member.own.x, absent))
        buffer.low_latency_query_mask_buffer(status)
        assert status.nonzero()[:, 0].tolist() == absent

    round_trip(0, [])
    member.group.barrier().wait()
    if member.rank == 2:
        return  # Its buffer is destroyed, and it never uses the process group again.
    round_trip(1, [2])
    buffer.get_local_buffer_tensor(torch.int8, use_rdma_buffer=True).zero_()
    buffer.low_latency_clean_mask_buffer()
    buffer.low_latency_update_mask_buffer(2, True)
    round_trip(2, [2])


def test_the_masks_are_cleaned_without_a_rank_that_has_gone_or_the_process_group(job, device):
    job.run_program(replace(SPEC, device=device), recover_as_vllm_does)


@rank_program
def shrinking(member):
    spec, buffer = member.spec, low_latency_buffer(member, enable_shrink=True)
    status = torch.zeros(spec.ranks, dtype=torch.int32, device=member.device)

    def masks():
        buffer.low_latency_query_mask_buffer(status)
        return status.tolist()

    def round_trip(seed, absent=()):
        x, ids, weights = member.make_batches(seed, [9, 20, 13])
        rows, counts, handle, _, _ = buffer.low_latency_dispatch(
            x, ids, spec.max_tokens, spec.experts, use_fp8=False
        )
        check_slabs(member, rows, counts, handle, None, absent)
        check(
            buffer.low_latency_combine(run_slabs(member, rows), ids, weights, handle)[0],
            member.weighted_sum(member.own.x, absent),
        )

    # A mask that no call has met is local, before the first call and after it.
    for seed in range(2):
        if member.rank == 0:
            buffer.low_latency_update_mask_buffer(1, True)
            assert masks() == [0, 1, 0]
            buffer.low_latency_update_mask_buffer(1, False)
        assert masks() == [0, 0, 0]
        round_trip(seed)

    for asked in (True, False):
        member.group.barrier().wait()  # A rank that is masked fails even the round that it is finishing.
        if asked:
            buffer.low_latency_update_mask_buffer(2, True)
        if member.rank != 2:
            round_trip(5, absent=[2])
            assert masks() == [0, 0, 1]
            with pytest.raises(ValueError, match="clean_mask_buffer"):
                buffer.low_latency_update_mask_buffer(2, False)
        member.group.barrier().wait()
        if member.rank == 2 and asked:  # Otherwise the rank never learns that it was masked.
            with pytest.raises((AssertionError, crossdock.Error)):
                round_trip(5)
        if member.rank == 2 and asked:  # A masked rank may come later than the buffer's timeout.
            time.sleep(1.3 * spec.timeout)
        # These are the calls with which vLLM recovers.
        buffer.get_local_buffer_tensor(dtype=torch.int8, use_rdma_buffer=True).zero_()
        buffer.low_latency_clean_mask_buffer()
        assert masks() == [0, 0, 0]
        round_trip(6)


@pytest.mark.parametrize("transports", [None, ("tcp",)])
def test_masked_ranks_are_left_out_and_come_back(job, device, transports):
    job.run_program(replace(SPEC, device=device, transports=transports, timeout=4), shrinking)


@rank_program
def waiting_briefly(member):
    buffer = member.elastic(num_max_tokens_per_rank=member.spec.max_tokens, num_gpu_timeout_secs=2)
    x, ids, weights = member.make_batches(0)

    def dispatch():
        buffer.dispatch(x, topk_idx=ids, topk_weights=weights, num_experts=member.spec.experts)

    dispatch()
    if member.rank == 0:
        with pytest.raises(crossdock.Timeout):
            dispatch()
    member.group.barrier().wait()


def test_a_timeout_that_is_given_beats_the_environments(job):
    job.run_program(replace(SPEC, device="cpu", timeout=3600), waiting_briefly)
