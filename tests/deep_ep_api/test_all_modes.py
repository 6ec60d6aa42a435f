"""What all of DeepEP's modes share: graphs, streams, events and refusals."""

import itertools
from dataclasses import replace
from functools import partial

import crossdock
import pytest
import torch
from crossdock import deep_ep
from crossdock.deep_ep import Buffer
from ep.member import read_slowly

from deep_ep_api.member import (
    SPEC,
    check,
    low_latency_buffer,
    on_each_topology,
    rank_program,
    run_slabs,
)


@rank_program
def graphs(member):
    spec, buffer = member.spec, low_latency_buffer(member)
    elastic = member.elastic(num_max_tokens_per_rank=spec.max_tokens)
    x, ids, weights = member.make_batches(0, [16] * 3)

    def step():
        rows, _, handle, _, hook = buffer.low_latency_dispatch(
            x, ids, spec.max_tokens, spec.experts, use_fp8=False, return_recv_hook=True
        )
        hook()
        first, event, _ = buffer.low_latency_combine(
            run_slabs(member, rows), ids, weights, handle, async_finish=True
        )
        event.current_stream_wait()
        rows, _, _, handle, _ = elastic.dispatch(x, ids, weights, num_experts=spec.experts, do_cpu_sync=False)
        second, _, event = elastic.combine(
            rows, handle, async_with_compute_stream=True, allocate_on_comm_stream=True
        )
        event.current_stream_wait()
        return first, second, handle.psum_num_recv_tokens_per_scaleup_rank

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        first, second, ends = step()
    for seed in range(1, 4):
        for static, fresh in zip((x, ids, weights), member.make_batches(seed, [16] * 3), strict=True):
            static.copy_(fresh)
        graph.replay()
        check(first, member.weighted_sum(member.own.x))
        check(second, member.sum_of_ranks(lambda _: member.own.x, by_slot=True))
        check(ends, member.source_ends())
        # The graph outlives the buffer's growth.
        buffer.low_latency_dispatch(x, ids, spec.max_tokens << seed, spec.experts)


@pytest.mark.gpu
def test_decode_steps_replay_in_a_graph(job):
    job.run_program(replace(SPEC, device="cuda"), graphs)


@rank_program
def replay_after_growth(member):
    spec, buffer = member.spec, low_latency_buffer(member, enable_shrink=True)
    x, ids, weights = member.make_batches(0, [16] * 3)

    def normal(x, ids, weights, **options):
        _, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, spec.experts)
        rows, *_, handle, _ = buffer.dispatch(
            x, None, None, None, in_rank, per_expert, ids, weights, **options
        )
        return buffer.combine(rows, handle)[0]

    def low_latency():
        rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, 20, spec.experts, use_fp8=False)
        return buffer.low_latency_combine(run_slabs(member, rows), ids, weights, handle)[0]

    def captured(step):
        """Rank 0 has no graph. On the CPU, the other ranks only say that they have."""
        step()
        if member.rank == 0:
            return step
        if member.device == "cpu":
            for group in buffer.runtime:
                group.communicator.has_captured = True
            return step
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            output = step()
        return lambda: (graph.replay(), output)[1]

    low_latency()
    replays = captured(lambda: normal(x, ids, weights, num_worst_tokens=60)), captured(low_latency)
    hook = buffer.low_latency_dispatch(x, ids, 20, spec.experts, return_recv_hook=True)[4]
    with pytest.raises(ValueError, match="call the hook first"):
        buffer.low_latency_dispatch(x, ids, 100, spec.experts)
    hook()
    buffer.low_latency_dispatch(x.repeat(1, 2), ids, 100, 20 * spec.experts)
    normal(*member.make_batches(1, [300, 0, 1]))

    for static, fresh in zip((x, ids, weights), member.make_batches(2, [16] * 3), strict=True):
        static.copy_(fresh)
    check(replays[0](), member.sum_of_ranks(lambda _: member.own.x))
    check(replays[1](), member.weighted_sum(member.own.x))
    member.group.barrier().wait()
    if member.rank != 2:
        buffer.low_latency_update_mask_buffer(2, True)
        check(replays[1](), member.weighted_sum(member.own.x, [2]))
    member.group.barrier().wait()


@on_each_topology
def test_replays_eager_calls_and_masks_stay_one_group_when_a_buffer_grows(job, device, topology):
    job.run_program(replace(SPEC, device=device, **topology), replay_after_growth)


@rank_program
def grow_alone(member):
    x, ids, _ = member.make_batches(0, [8] * 3)
    elastic = member.elastic()
    for dispatch in (
        partial(member.buffer().low_latency_dispatch, x, ids),
        lambda most, experts: elastic.dispatch(x, ids, None, None, experts, most),
    ):
        dispatch(8, 12)
        with pytest.raises(crossdock.Error, match="different"):
            dispatch(16 if member.rank == 1 else 8, 12)


def test_a_rank_that_would_grow_alone_gives_every_rank_an_error(job):
    job.run_program(SPEC, grow_alone)


@rank_program
def repeat_experts(member):
    spec, buffer = member.spec, low_latency_buffer(member)
    elastics = [member.elastic(allow_multiple_reduction=reduces) for reduces in (True, False)]
    for routing in ("all zero", "repeats"):
        x, ids, weights = member.make_batches(1, [20, 20], routing)
        rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, 20, spec.experts, use_fp8=False)
        output = buffer.low_latency_combine(run_slabs(member, rows), ids, weights, handle)[0]
        check(output, member.weighted_sum(member.own.x))

        expected = x.float() * weights.where(ids >= 0, 0).sum(1, keepdim=True)
        for elastic, sync in itertools.product(elastics, (True, False)):
            rows, _, row_weights, handle, _ = elastic.dispatch(
                x.float(), ids, weights, None, spec.experts, 20, do_expand=True, do_cpu_sync=sync
            )
            torch.testing.assert_close(elastic.combine(rows * row_weights[:, None], handle)[0], expected)


@pytest.mark.parametrize("transports", [None, ("tcp",)])
def test_repeated_experts_give_the_weighted_sum(job, device, transports):
    job.run_program(replace(SPEC, ranks=2, experts=6, device=device, transports=transports), repeat_experts)


@rank_program
def overlapping_streams(member):
    """The next dispatch runs ahead of a slow reader of the last one's rows, which have been freed."""
    buffer, experts, reads = member.buffer(), member.spec.experts, []
    batches = [member.make_batches(seed, [20] * 3) for seed in range(6)]
    layouts = [buffer.get_dispatch_layout(ids, experts) for _, ids, _ in batches]
    ready = Buffer.capture()
    for (x, ids, weights), (_, _, per_expert, in_rank, _) in zip(batches, layouts, strict=True):
        rows, *_, event = buffer.dispatch(
            x, None, None, None, in_rank, per_expert, ids, weights, previous_event=ready, async_finish=True
        )
        event.current_stream_wait()
        torch.cuda._sleep(200_000_000)
        reads.append(rows.clone())
        del rows
    for seed, rows in enumerate(reads):
        member.make_batches(seed, [20] * 3)
        check(rows, member.x[member.arrived])


@pytest.mark.gpu
def test_freed_rows_are_not_reused_under_a_stream_that_reads_them(job):
    job.run_program(replace(SPEC, device="cuda"), overlapping_streams)


@rank_program
def recorded_streams(member):
    buffer, elastic = member.buffer(), member.elastic(num_max_tokens_per_rank=20)
    side, reads = torch.cuda.Stream(), []
    for seed in range(12):
        x, ids, weights = member.make_batches(seed, [20] * 3)
        if seed % 2:
            rows = elastic.dispatch(x, ids, weights, num_experts=12)[0]
        else:
            _, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, 12)
            rows = buffer.dispatch(x, None, None, None, in_rank, per_expert, ids, weights)[0]
        reads.append((read_slowly(rows, side), member.x[member.arrived]))
        del rows
    side.synchronize()
    for rows, expected in reads:
        check(rows, expected)


@pytest.mark.gpu
def test_record_stream_keeps_freed_rows(job):
    job.run_program(replace(SPEC, device="cuda"), recorded_streams)


@rank_program
def refusals(member):
    spec, buffer, elastic = (
        member.spec,
        low_latency_buffer(member),
        member.elastic(num_max_tokens_per_rank=20),
    )
    x, ids, weights = member.make_batches(0, [5, 5, 5])

    def dispatch(x=x, ids=ids, most=spec.max_tokens, **options):
        return buffer.low_latency_dispatch(x, ids, most, spec.experts, **options)

    rows, _, handle, _, _ = dispatch(use_fp8=False, use_nvfp4=False, x_global_scale=None)

    other = low_latency_buffer(member)
    _, _, hooked, _, hook = other.low_latency_dispatch(
        x, ids, spec.max_tokens, spec.experts, return_recv_hook=True
    )

    def combine(**options):
        return buffer.low_latency_combine(run_slabs(member, rows), ids, weights, handle, **options)

    for call, error, words in [
        (lambda: dispatch(use_nvfp4=True), ValueError, "needs use_fp8=False"),
        (lambda: dispatch(use_nvfp4=True, use_fp8=False), ValueError, "needs x_global_scale"),
        (lambda: dispatch(use_ue8m0_for_sf=True), NotImplementedError, "use_ue8m0_for_sf"),
        (lambda: combine(use_logfmt=True), NotImplementedError, "use_logfmt"),
        (lambda: combine(overlap=True), ValueError, "either src_signals or comp_signal"),
        (lambda: combine(overlap=True, comp_signal=ids[0, :3].int()), ValueError, "at least 4 values"),
        (lambda: elastic.engram_fetch(x), NotImplementedError, "engram_fetch"),
        (lambda: elastic.pp_send(x, 0), NotImplementedError, "pp_send"),
        (lambda: elastic.all_gather(x), NotImplementedError, "all_gather"),
        (lambda: dispatch(use_fp9=True), TypeError, "use_fp9"),
        (lambda: dispatch(use_ue8m0=True), ValueError, "needs round_scale"),
        (lambda: dispatch(async_finish=True, return_recv_hook=True), ValueError, "exclude"),
        (lambda: dispatch(most=4), ValueError, "5 tokens"),
        (lambda: dispatch(ids=ids[1:]), ValueError, r"topk_idx must have the shape \[5, any\]"),
        (lambda: dispatch(x=x.double()), TypeError, "dtype"),
        (lambda: combine(out=x[1:]), ValueError, "out must have the shape"),
        (lambda: other.low_latency_combine(rows, ids, weights, handle), ValueError, "another buffer's"),
        (lambda: other.low_latency_combine(rows, ids, weights, hooked), ValueError, "hook must be called"),
        (lambda: combine(zero_copy=True), ValueError, "get_next_low_latency_combine_buffer"),
        (lambda: buffer.combine(x, tuple(handle)), TypeError, "handle must be"),
        (lambda: buffer.get_dispatch_layout(ids, 13), ValueError, "multiple of the 3 ranks"),
        (lambda: buffer.low_latency_clean_mask_buffer(), ValueError, "enable_shrink"),
        (lambda: elastic.dispatch(x, ids), ValueError, "num_experts"),
    ]:
        with pytest.raises(error, match=words):
            call()
    hook()
    check(combine(overlap=False, block_m=64, num_sms=3)[0], member.weighted_sum(member.own.x))
    buffer.destroy()
    with pytest.raises(ValueError, match="destroyed"):
        dispatch()


def test_what_is_not_implemented_or_wrong_is_refused_by_name(job):
    job.run_program(SPEC, refusals)


@rank_program
def disagreement(member):
    x, ids, _ = member.make_batches(0)
    with pytest.raises(crossdock.Error, match="different"):
        low_latency_buffer(member).low_latency_dispatch(x, ids[:, : 4 - member.rank % 2], 20, 12)


def test_ranks_that_give_different_shapes_get_an_error(job):
    job.run_program(SPEC, disagreement)


def test_events_fire_their_hook_once():
    event, fired = deep_ep.Buffer.capture(), []
    event.register_hook_after_wait(lambda: fired.append(1))
    event.current_stream_wait()
    event.current_stream_wait(release_handle=True)
    assert (fired, event.event) == ([1], None)
    with pytest.raises(AssertionError, match="no event"):
        event.current_stream_wait()
