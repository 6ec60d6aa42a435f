"""The calls that vLLM and SGLang make of DeepEP, and the rest of its contract, bit for bit."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import crossdock
import pytest
import torch
from crossdock import deep_ep
from crossdock.deep_ep import Buffer, Config

from experts import reference
from experts.deep_ep_rank import check, pack_exponents, quantize_rounded, scenario
from experts.member import Spec

SPEC = Spec(ranks=3, experts=12, hidden=512, top_k=4, max_tokens=20)
in_each_topology = pytest.mark.parametrize(
    "topology", [{}, {"transports": ("tcp",)}, {"nodes": (0, 0, 1)}], ids=["one node", "tcp", "two nodes"]
)


def aligned(count, unit):
    return -(-count // unit) * unit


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


def check_slabs(player, got, counts, handle, casts, absent=()):
    spec, slab = player.spec, player.spec.ranks * player.spec.max_tokens
    parts, expected = (got, casts(player.x)) if casts else ([got], [player.x])
    assert parts[0].shape == (player.local, slab, spec.hidden)
    assert parts[0].is_contiguous()
    if casts:
        words = expected[1].shape[1]
        assert (parts[1].shape, parts[1].stride()[:2]) == ((player.local, slab, words), (slab * words, 1))
        assert words == 1 or parts[1].stride(2) == slab
    assert handle[2:] == (spec.max_tokens, spec.hidden, spec.experts)
    for expert, found in enumerate(player.by_expert):
        tokens = found[:, 0][
            ~torch.isin(player.sources[found[:, 0]], torch.tensor(absent, dtype=torch.int64))
        ]
        assert counts[expert] == len(tokens)
        for part, wanted in zip(parts, expected, strict=True):
            check(part[expert, : len(tokens)], wanted[tokens])
        check(handle[0][expert, : len(tokens)], player.indices[tokens].int())
        each = torch.bincount(player.sources[tokens], minlength=spec.ranks)
        check(handle[1][expert], (each.cumsum(0) - each) << 32 | each)


def run_slabs(player, rows):
    ids = player.rank * player.local + torch.arange(player.local, device=player.device)
    return reference.run_expert(rows.flatten(0, 1), ids.repeat_interleave(rows.shape[1])).view(rows.shape)


def low_latency_buffer(player, **options):
    spec = player.spec
    size = Buffer.get_low_latency_rdma_size_hint(spec.max_tokens, spec.hidden, spec.ranks, spec.experts)
    return player.buffer(0, size, True, player.local, allow_mnnvl=False, **options)


@scenario
def low_latency_casts(player):
    spec, buffer = player.spec, low_latency_buffer(player, use_fabric=False)
    totals = torch.zeros(player.local, dtype=torch.int32, device=player.device)
    waits = torch.zeros(spec.ranks, dtype=torch.int64, device=player.device)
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
        x, ids, _ = player.draw(seed, [20, 0, 9] if seed else None)
        buffer.clean_low_latency_buffer(spec.max_tokens, spec.hidden, spec.experts)
        got, counts, handle, event, hook = buffer.low_latency_dispatch(
            x, ids, spec.max_tokens, spec.experts, totals, waits, **options
        )
        assert (hook is not None) == ("return_recv_hook" in options)
        with event:
            hook and hook()
        check_slabs(player, got, counts, handle, cast)
        received += counts.cpu()
    check(totals, received)
    assert waits.sum() > 0


@in_each_topology
@pytest.mark.parametrize("hidden", [512, 8704])
def test_low_latency_casts_and_their_scales(team, device, topology, hidden):
    team.play(replace(SPEC, device=device, hidden=hidden, **topology), low_latency_casts)


@scenario
def low_latency_round_trips(player):
    spec, buffer = player.spec, low_latency_buffer(player)

    def dispatch(seed, **options):
        x, ids, weights = player.draw(seed, routing="skewed" if seed % 2 else "random")
        x = x.clone()
        rows, counts, handle, _, hook = buffer.low_latency_dispatch(
            x, ids, spec.max_tokens, spec.experts, use_fp8=False, **options
        )
        x.zero_()  # it has been sent
        return rows, counts, (ids, weights, handle), hook

    for seed, options in enumerate([{}, {"async_finish": True}, {"zero_copy": True}]):
        rows, counts, route, _ = dispatch(seed)
        check_slabs(player, rows, counts, route[2], None)
        results = run_slabs(player, rows)
        if "zero_copy" in options:
            room = buffer.get_next_low_latency_combine_buffer(route[2])
            assert room.stride(1) == spec.hidden + spec.hidden // 64
            room[:], results = results, torch.zeros_like(results)
        tokens, event, _ = buffer.low_latency_combine(results, *route, **options)
        with event:
            pass
        check(tokens, player.weighted_sum(player.own.x))
    assert buffer.get_next_low_latency_combine_buffer(route[2]).data_ptr() != room.data_ptr()

    # Two micro-batches, each sent before the other is received.
    batches = []
    for seed in (3, 4):
        batches.append((*dispatch(seed, return_recv_hook=True), player.weighted_sum(player.own.x)))
    hooks = []
    for rows, _, route, hook, expected in batches:
        hook()
        out, results = torch.empty_like(expected, device=player.device), run_slabs(player, rows)
        tokens, _, hook = buffer.low_latency_combine(results, *route, return_recv_hook=True, out=out)
        results.zero_()
        assert tokens is out
        hooks.append((hook, out, expected))
    for hook, out, expected in hooks:
        hook()
        check(out, expected)


@in_each_topology
def test_low_latency_round_trips(team, device, topology):
    team.play(replace(SPEC, device=device, **topology), low_latency_round_trips)


@scenario
def shrinking(player):
    spec, buffer = player.spec, low_latency_buffer(player, enable_shrink=True)
    status = torch.zeros(spec.ranks, dtype=torch.int32, device=player.device)

    def masks():
        buffer.low_latency_query_mask_buffer(status)
        return status.tolist()

    def round_trip(seed, absent=()):
        x, ids, weights = player.draw(seed, [9, 20, 13])
        rows, counts, handle, _, _ = buffer.low_latency_dispatch(
            x, ids, spec.max_tokens, spec.experts, use_fp8=False
        )
        check_slabs(player, rows, counts, handle, None, absent)
        check(
            buffer.low_latency_combine(run_slabs(player, rows), ids, weights, handle)[0],
            player.weighted_sum(player.own.x, absent),
        )

    # A mask that no call has met is local, before the first call and after it.
    for seed in range(2):
        if player.rank == 0:
            buffer.low_latency_update_mask_buffer(1, True)
            assert masks() == [0, 1, 0]
            buffer.low_latency_update_mask_buffer(1, False)
        assert masks() == [0, 0, 0]
        round_trip(seed)

    for asked in (True, False):
        if asked:
            buffer.low_latency_update_mask_buffer(2, True)
        if player.rank != 2:
            round_trip(5, absent=[2])
            assert masks() == [0, 0, 1]
            with pytest.raises(ValueError, match="clean_mask_buffer"):
                buffer.low_latency_update_mask_buffer(2, False)
        player.group.barrier().wait()
        if player.rank == 2 and asked:  # otherwise it never learns that it was masked
            with pytest.raises((AssertionError, crossdock.Error)):
                round_trip(5)
        # As vLLM recovers.
        buffer.get_local_buffer_tensor(dtype=torch.int8, use_rdma_buffer=True).zero_()
        buffer.low_latency_clean_mask_buffer()
        assert masks() == [0, 0, 0]
        round_trip(6)


@pytest.mark.parametrize("transports", [None, ("tcp",)])
def test_masked_ranks_are_left_out_and_come_back(team, device, transports):
    team.play(
        replace(SPEC, device=device, transports=transports, timeout=1 if device == "cpu" else 4), shrinking
    )


@scenario
def waiting_briefly(player):
    buffer = player.elastic(num_max_tokens_per_rank=player.spec.max_tokens, num_gpu_timeout_secs=2)
    x, ids, weights = player.draw(0)

    def dispatch():
        buffer.dispatch(x, topk_idx=ids, topk_weights=weights, num_experts=player.spec.experts)

    dispatch()
    if player.rank == 0:
        with pytest.raises(crossdock.Timeout):
            dispatch()
    player.group.barrier().wait()


def test_a_timeout_that_is_given_beats_the_environments(team):
    team.play(replace(SPEC, device="cpu", timeout=3600), waiting_briefly)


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


@scenario
def graphs(player):
    spec, buffer = player.spec, low_latency_buffer(player)
    elastic = player.elastic(num_max_tokens_per_rank=spec.max_tokens)
    x, ids, weights = player.draw(0, [16] * 3)

    def step():
        rows, _, handle, _, hook = buffer.low_latency_dispatch(
            x, ids, spec.max_tokens, spec.experts, use_fp8=False, return_recv_hook=True
        )
        hook()
        first, event, _ = buffer.low_latency_combine(
            run_slabs(player, rows), ids, weights, handle, async_finish=True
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
        for static, fresh in zip((x, ids, weights), player.draw(seed, [16] * 3), strict=True):
            static.copy_(fresh)
        graph.replay()
        check(first, player.weighted_sum(player.own.x))
        check(second, player.sum_of_ranks(lambda _: player.own.x, by_slot=True))
        check(ends, player.source_ends())
        # The graph outlives the engine's growth.
        buffer.low_latency_dispatch(x, ids, spec.max_tokens << seed, spec.experts)


@pytest.mark.gpu
def test_decode_steps_replay_in_a_graph(team):
    team.play(replace(SPEC, device="cuda"), graphs)


@scenario
def overlapping_streams(player):
    """The next dispatch runs ahead of a slow reader of the last one's rows, which have been freed."""
    buffer, experts, reads = player.buffer(), player.spec.experts, []
    batches = [player.draw(seed, [20] * 3) for seed in range(6)]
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
        player.draw(seed, [20] * 3)
        check(rows, player.x[player.arrived])


@pytest.mark.gpu
def test_freed_rows_are_not_reused_under_a_stream_that_reads_them(team):
    team.play(replace(SPEC, device="cuda"), overlapping_streams)


@scenario
def refusals(player):
    spec, buffer, elastic = (
        player.spec,
        low_latency_buffer(player),
        player.elastic(num_max_tokens_per_rank=20),
    )
    x, ids, weights = player.draw(0, [5, 5, 5])

    def dispatch(x=x, ids=ids, most=spec.max_tokens, **options):
        return buffer.low_latency_dispatch(x, ids, most, spec.experts, **options)

    rows, _, handle, _, _ = dispatch(use_fp8=False, use_nvfp4=False, x_global_scale=None)

    other = low_latency_buffer(player)
    _, _, hooked, _, hook = other.low_latency_dispatch(
        x, ids, spec.max_tokens, spec.experts, return_recv_hook=True
    )

    def combine(**options):
        return buffer.low_latency_combine(run_slabs(player, rows), ids, weights, handle, **options)

    for call, error, words in [
        (lambda: dispatch(use_nvfp4=True), NotImplementedError, "use_nvfp4"),
        (lambda: dispatch(x_global_scale=x), NotImplementedError, "x_global_scale"),
        (lambda: combine(use_logfmt=True), NotImplementedError, "use_logfmt"),
        (lambda: combine(overlap=True), NotImplementedError, "overlap"),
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
    check(combine(overlap=False, block_m=64, num_sms=3)[0], player.weighted_sum(player.own.x))
    buffer.destroy()
    with pytest.raises(ValueError, match="destroyed"):
        dispatch()


def test_what_is_not_implemented_or_wrong_is_refused_by_name(team):
    team.play(SPEC, refusals)


@scenario
def disagreement(player):
    x, ids, _ = player.draw(0)
    with pytest.raises(crossdock.Error, match="different"):
        low_latency_buffer(player).low_latency_dispatch(x, ids[:, : 4 - player.rank % 2], 20, 12)


def test_ranks_that_give_different_shapes_get_an_error(team):
    team.play(SPEC, disagreement)


def test_events_fire_their_hook_once():
    event, fired = deep_ep.Buffer.capture(), []
    event.register_hook_after_wait(lambda: fired.append(1))
    event.current_stream_wait()
    event.current_stream_wait(release_handle=True)
    assert (fired, event.event) == ([1], None)
    with pytest.raises(AssertionError, match="no event"):
        event.current_stream_wait()
