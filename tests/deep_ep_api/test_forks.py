"""What vLLM and SGLang take from DeepEP's forks: NVFP4, `overlap`, and quantized rows of any dtype."""

import threading
from dataclasses import replace

import crossdock
import pytest
import torch

from deep_ep_api.member import SPEC, check, low_latency_buffer, rank_program, run_slabs

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
# The slabs hold more than one tile of 128 rows, and end within one.
TILED = replace(SPEC, ranks=2, experts=4, hidden=192, top_k=2, max_tokens=100)


def quantize_nvfp4(x, global_scale):
    groups = x.float().unflatten(1, (-1, 16))
    scales = global_scale * (groups.abs().amax(2, keepdim=True) / torch.full((1, 1, 1), 6.0))
    scales = scales.clamp(max=448).to(torch.float8_e4m3fn)
    is_usable = scales.float() > 0
    scaled = (groups * (global_scale / scales.float())).where(is_usable, 0).flatten(1)
    # The even codes come first, so that each wins its ties.
    order = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])
    codes = order[(scaled.abs().clamp(max=6).double()[..., None] - E2M1[order]).abs().argmin(2)]
    codes += 8 * scaled.signbit()
    return (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8), scales[..., 0]


def unswizzled(scales):
    """The axes are row % 32, row % 128 // 32, row // 128, scale % 4, scale // 4 and the expert."""
    assert scales.permute(5, 2, 4, 0, 1, 3).is_contiguous()
    return scales.permute(5, 2, 1, 0, 4, 3).flatten(4).flatten(1, 3)


def check_parts(member, counts, parts, expected):
    for expert, found in enumerate(member.by_expert):
        tokens = found[:, 0].unique()
        assert counts[expert] == len(tokens)
        for part, wanted in zip(parts, expected, strict=True):
            assert part.dtype == wanted.dtype
            check(part[expert, : len(tokens)], wanted[tokens])


def combine_ones(member, buffer, handle):
    _, ids, weights = member.own.to(member.device)
    ones = torch.ones(*handle[0].shape, handle[3], dtype=torch.bfloat16, device=member.device)
    output = buffer.low_latency_combine(run_slabs(member, ones), ids, weights, handle)[0]
    check(output, member.weighted_sum(torch.ones_like(member.own.x, dtype=torch.bfloat16)))


@rank_program
def casting_to_nvfp4(member):
    spec, buffer = member.spec, low_latency_buffer(member)
    global_scale = torch.empty((), device=member.device)

    def dispatch(x, ids, **options):
        rows, counts, handle, event, hook = buffer.low_latency_dispatch(
            x, ids, 100, spec.experts, use_fp8=False, use_nvfp4=True, x_global_scale=global_scale, **options
        )
        with event:
            hook and hook()
        return *rows, counts, handle

    def check_cast(values, scales, counts, handle):
        assert (values.shape, scales.shape) == ((200, 96, 2), (32, 4, 2, 4, 3, 2))
        assert values.permute(2, 0, 1).is_contiguous()
        expected = quantize_nvfp4(member.x, global_scale.cpu())
        check_parts(member, counts, (values.permute(2, 0, 1), unswizzled(scales)), expected)
        combine_ones(member, buffer, handle)

    # These scales reach ties, subnormal scales, scales of zero, and saturation.
    for seed, (scale, options) in enumerate(
        [(1, {}), (448, {"return_recv_hook": True}), (0.37, {"async_finish": True})]
    ):
        global_scale.fill_(scale)
        x, ids, _ = member.make_batches(seed, [100, 0 if seed == 2 else 90], "all zero" if seed else "random")
        check_cast(*dispatch(x if seed else x.float(), ids, **options))

    x, ids, _ = member.make_batches(3, [100, 90], "all zero")
    if member.device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            outputs = dispatch(x, ids, return_recv_hook=True)
        global_scale.fill_(3)
        graph.replay()
        check_cast(*outputs)
    x[0, 17] = torch.nan
    scales = unswizzled(dispatch(x, ids)[1])
    assert member.rank == 1 or scales[0, 0].float().isnan().nonzero().tolist() == [[1]]


def test_tokens_are_cast_to_nvfp4_in_the_layout_of_the_gemm(job, device):
    job.run_program(replace(TILED, device=device), casting_to_nvfp4)


@rank_program
def sending_nvfp4(member):
    spec, buffer = member.spec, low_latency_buffer(member)

    def parts_of(x):
        return (
            x.view(torch.uint8)[:, :96],
            x.view(torch.float8_e4m3fn)[:, 97:109],
            x.view(torch.float32)[:, 50],
        )

    for seed, (swizzle, with_token_scales) in enumerate([(True, True), (False, False)]):
        x, ids, _ = member.make_batches(seed, [100, 0 if seed else 60], "random" if seed else "all zero")
        values, scales, token_scales = parts_of(x)
        (values, scales, token_scales), counts, handle, _, hook = buffer.low_latency_dispatch_fp4(
            values,
            scales,
            ids,
            100,
            spec.experts,
            per_token_scale=token_scales if with_token_scales else None,
            return_recv_hook=True,
            swizzle_scales=swizzle,
        )
        hook()
        assert (values.shape, token_scales is not None) == ((2, 200, 96), with_token_scales)
        parts = [values, unswizzled(scales) if swizzle else scales, token_scales][: 2 + with_token_scales]
        check_parts(member, counts, parts, parts_of(member.x)[: len(parts)])
        combine_ones(member, buffer, handle)


def test_nvfp4_tokens_travel_with_both_kinds_of_scales(job, device):
    job.run_program(replace(TILED, device=device), sending_nvfp4)


@rank_program
def sending_any_dtype(member):
    spec, buffer, elastic = member.spec, member.buffer(), member.elastic(num_max_tokens_per_rank=100)
    x, ids, weights = member.make_batches(0, [100, 9])
    _, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, spec.experts)
    layout = {"is_token_in_rank": in_rank, "num_tokens_per_expert": per_expert}
    for rows_dtype, scales_dtype, count in [
        (torch.int32, torch.uint8, 6),
        (torch.bfloat16, torch.float32, 2),
    ]:
        pair, everyones = (
            (each.view(rows_dtype)[:, :24], each.view(scales_dtype)[:, 1 : 1 + count])
            for each in (x, member.x)
        )
        got, counts, _, _, hook = buffer.low_latency_dispatch(
            pair, ids, 100, spec.experts, return_recv_hook=True
        )
        hook()
        check_parts(member, counts, got, everyones)
        for got, *_ in [
            buffer.dispatch(pair, topk_idx=ids, topk_weights=weights, **layout),
            elastic.dispatch(pair, ids, weights, num_experts=spec.experts),
        ]:
            for actual, expected in zip(got, everyones, strict=True):
                check(actual, expected[member.arrived])


def test_every_mode_takes_rows_and_scales_of_any_dtype(job, device):
    job.run_program(replace(TILED, device=device), sending_any_dtype)


def beside(member, work):
    """Starts the work, late, on another thread or stream. Returns the function that waits for it."""
    if member.device == "cpu":
        thread = threading.Timer(0.05, work)
        thread.start()
        return thread.join
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)
        work()
    return stream.synchronize


@rank_program
def combining_beside_the_gemm(member):
    spec, buffer = member.spec, low_latency_buffer(member)

    def round_trip(name, dtype, block_rows, **options):
        x, ids, weights = member.make_batches(block_rows, [100, 40], "skewed")
        rows, counts, handle, _, _ = buffer.low_latency_dispatch(x, ids, 100, spec.experts, use_fp8=False)
        finished, results = run_slabs(member, rows), torch.zeros_like(rows)
        # As in DeepGEMM, a block without rows gets no signal.
        has_rows = torch.arange(0, 200, block_rows, device=member.device) < counts[:, None]
        raised = 7 * has_rows.flatten().int()
        signals = torch.zeros_like(raised)
        join = beside(member, lambda: (results.copy_(finished), signals.copy_(raised)))
        output, _, hook = buffer.low_latency_combine(
            results,
            ids,
            weights,
            handle,
            overlap=True,
            return_recv_hook=True,
            **{name: signals.view(dtype)},
            **options,
        )
        hook()
        join()
        check(output, member.weighted_sum(member.own.x))

    for _ in range(2):  # Loading a kernel may wait for the device, so only a second round is a real test.
        round_trip("comp_signal", torch.int32, 64, block_m=64, threshold=7, num_sms=3, packed_recv_count=None)
        round_trip("src_signals", torch.uint32, 200, src_signal_expect_value=7)


def test_a_combine_with_overlap_waits_for_the_signals_of_the_gemm(job, device):
    job.run_program(replace(TILED, device=device), combining_beside_the_gemm)


@rank_program
def waiting_in_vain(member):
    buffer = low_latency_buffer(member)
    x, ids, weights = member.make_batches(0, [9], "all zero")
    rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, 100, 4, use_fp8=False)

    def go_on():
        signals = {"src_signals": torch.zeros_like(ids[0, 0].int().repeat(4)), "src_signal_expect_value": 1}
        assert (
            buffer.low_latency_combine(rows, ids, weights, handle, overlap=True, **signals)[0].isnan().all()
        )
        buffer.low_latency_dispatch(x, ids, 100, 4)

    with pytest.raises(crossdock.Timeout, match="waited in vain for its signals"):
        go_on()
    combine_ones(member, buffer, handle)


def test_signals_that_never_come_give_an_error_and_no_unfinished_results(job, device):
    job.run_program(replace(TILED, ranks=1, device=device, timeout=2), waiting_in_vain)
