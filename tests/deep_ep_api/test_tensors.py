"""Every call of every buffer refuses a tensor whose values are not its own memory."""

from dataclasses import replace

import pytest
import torch
from ep.invalid_tensors import refuses_each

from deep_ep_api.member import SPEC, check, rank_program


@rank_program
def pass_invalid_tensors(member):
    spec, buffer = member.spec, member.buffer(enable_shrink=True)
    x, ids, weights = member.make_batches(0, [5])
    totals = torch.zeros(spec.experts, dtype=torch.int32, device=member.device)
    waits = torch.zeros(1, dtype=torch.int64, device=member.device)
    choices = {"topk_idx": ids, "topk_weights": weights}

    _, _, per_expert, in_rank, _ = refuses_each(buffer.get_dispatch_layout, topk_idx=ids, num_experts=12)
    rows, _, got_weights, _, handle, _ = refuses_each(
        buffer.dispatch, x=x, is_token_in_rank=in_rank, num_tokens_per_expert=per_expert, **choices
    )
    refuses_each(buffer.combine, x=rows, handle=handle, topk_weights=got_weights, bias=x)
    refuses_each(
        lambda x: buffer.dispatch((ids.to(torch.uint8), x), handle=handle), x=weights[:, 0].contiguous()
    )

    elastic = member.elastic(num_max_tokens_per_rank=8)
    rows, _, got_weights, handle, _ = refuses_each(
        elastic.dispatch, x=x, num_experts=12, cumulative_local_expert_recv_stats=totals, **choices
    )
    refuses_each(elastic.combine, x=rows, handle=handle, topk_weights=got_weights, bias=x)

    sizes = {"num_max_dispatch_tokens_per_rank": 8, "num_experts": 12}
    fp4 = {
        "x": x.view(torch.uint8)[:, :32],
        "x_scales": ids.to(torch.uint8),
        "per_token_scale": weights[:, 0],
    }
    refuses_each(buffer.low_latency_dispatch_fp4, topk_idx=ids, **fp4, **sizes)
    sizes["use_fp8"] = False
    nvfp4 = {"use_nvfp4": True, "x_global_scale": weights[0, 0]}
    refuses_each(buffer.low_latency_dispatch, x=x, topk_idx=ids, **nvfp4, **sizes)
    stats = {"cumulative_local_expert_recv_stats": totals, "dispatch_wait_recv_cost_stats": waits}
    rows, _, handle, _, _ = refuses_each(buffer.low_latency_dispatch, x=x, topk_idx=ids, **sizes, **stats)
    out = torch.empty_like(x)
    refuses_each(
        buffer.low_latency_combine,
        x=rows,
        handle=handle,
        out=out,
        combine_wait_recv_cost_stats=waits,
        overlap=True,
        src_signals=totals,
        **choices,
    )
    refuses_each(buffer.low_latency_query_mask_buffer, mask_status=waits.int())

    # A hook refuses an output whose storage has been freed since its call.
    expected = out.cpu().clone()
    for freed, _, hook in [
        buffer.low_latency_combine(rows, ids, weights, handle, out=out, return_recv_hook=True),
        buffer.low_latency_dispatch(x, ids, **sizes, return_recv_hook=True)[::2],
    ]:
        nbytes = freed.untyped_storage().nbytes()
        freed.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match="freed"):
            hook()
        freed.untyped_storage().resize_(nbytes)
        hook()
    check(out, expected)


def test_the_buffers_refuse_invalid_tensors(job, device):
    job.run_program(replace(SPEC, ranks=1, device=device), pass_invalid_tensors)
