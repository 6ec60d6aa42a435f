"""A tensor whose values are not its own memory is refused, in every place where one is given."""

from dataclasses import replace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from ep.deep_ep_rank import SPEC, check, scenario
from ep.member import Spec


class Wrapper(torch.Tensor):
    """As a DTensor is, it has a shape and a device, but no memory."""

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise AssertionError(f"{function} was called on a tensor that should have been refused")


def impostors(tensor):
    freed = tensor.clone()
    freed.untyped_storage().resize_(0)
    yield freed
    yield torch.Tensor._make_wrapper_subclass(Wrapper, tensor.shape, dtype=tensor.dtype, device=tensor.device)
    yield FakeTensorMode().from_tensor(tensor)
    yield tensor.to("meta")
    yield tensor._neg_view()


def refuses_each(function, **arguments):
    """Returns the result of the call with the real tensors, which shows that nothing was sent before."""
    for name, value in arguments.items():
        for impostor in impostors(value) if isinstance(value, torch.Tensor) else ():
            with pytest.raises((TypeError, ValueError), match=name):
                function(**arguments | {name: impostor})
    return function(**arguments)


def give_impostors(member):
    group, batches = member.group, member.batches(1, [5])
    x, ids, weights = batches[0].to(member.spec.device)
    routed = refuses_each(group.dispatch, x=x, topk_idx=ids, topk_weights=weights)
    member.check_sums(
        batches, refuses_each(group.combine, expert_output=member.compute(routed), routed=routed)
    )
    with pytest.raises(ValueError, match="can't be traced"):
        make_fx(lambda x: group.dispatch(x, ids, weights).tokens)(x)

    routed = group.dispatch(x.requires_grad_(), ids, weights)
    with pytest.raises(ValueError, match="gradient of the output"):
        group.combine(routed.tokens, routed).backward(next(impostors(x.detach())))


def test_an_expert_group_refuses_them(team, device):
    team.form(Spec(ranks=1, device=device))
    team.run(give_impostors)


@scenario
def give_deep_ep_impostors(player):
    spec, buffer = player.spec, player.buffer(enable_shrink=True)
    x, ids, weights = player.draw(0, [5])
    totals = torch.zeros(spec.experts, dtype=torch.int32, device=player.device)
    waits = torch.zeros(1, dtype=torch.int64, device=player.device)
    choices = {"topk_idx": ids, "topk_weights": weights}

    _, _, per_expert, in_rank, _ = refuses_each(buffer.get_dispatch_layout, topk_idx=ids, num_experts=12)
    rows, _, got_weights, _, handle, _ = refuses_each(
        buffer.dispatch, x=x, is_token_in_rank=in_rank, num_tokens_per_expert=per_expert, **choices
    )
    refuses_each(buffer.combine, x=rows, handle=handle, topk_weights=got_weights, bias=x)
    refuses_each(
        lambda x: buffer.dispatch((ids.to(torch.uint8), x), handle=handle), x=weights[:, 0].contiguous()
    )

    elastic = player.elastic(num_max_tokens_per_rank=8)
    rows, _, got_weights, handle, _ = refuses_each(
        elastic.dispatch, x=x, num_experts=12, cumulative_local_expert_recv_stats=totals, **choices
    )
    refuses_each(elastic.combine, x=rows, handle=handle, topk_weights=got_weights, bias=x)

    sizes = {"num_max_dispatch_tokens_per_rank": 8, "num_experts": 12, "use_fp8": False}
    stats = {"cumulative_local_expert_recv_stats": totals, "dispatch_wait_recv_cost_stats": waits}
    rows, _, handle, _, _ = refuses_each(buffer.low_latency_dispatch, x=x, topk_idx=ids, **sizes, **stats)
    out = torch.empty_like(x)
    refuses_each(
        buffer.low_latency_combine,
        x=rows,
        handle=handle,
        out=out,
        combine_wait_recv_cost_stats=waits,
        **choices,
    )
    refuses_each(buffer.low_latency_query_mask_buffer, mask_status=waits.int())

    # An output that is freed between a call and its hook.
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


def test_deep_ep_refuses_them(team, device):
    team.play(replace(SPEC, ranks=1, device=device), give_deep_ep_impostors)
