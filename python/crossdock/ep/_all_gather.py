"""An all-gather of one number that needs no process group, since it is made of dispatches."""

import torch

from crossdock.ep._calls import Dispatch
from crossdock.ep._communicator import Communicator
from crossdock.ep._handle import Routing


def all_gather_number(communicator: Communicator, limits: Routing, number: int) -> dict[int, int]:
    """Returns the signed 64-bit number of each rank that is not masked. No call may be in flight."""
    ranks, device = communicator.num_ranks, communicator.device
    top_k = min(limits.top_k, ranks)
    tokens = min(limits.max_tokens, -(-ranks // top_k))
    routing = Routing(ranks, top_k, tokens, expand=False)
    targets = torch.arange(ranks + -ranks % (tokens * top_k), device=device)
    # Even the narrowest group has room for one word in a row, and one in its scales.
    words = torch.tensor([[number]] * tokens, device=device).view(torch.int32)
    row, scale = words[:, :1].clone().view(torch.uint8), words[:, 1:]
    numbers: dict[int, int] = {}
    for ids in targets.where(targets < ranks, -1).view(-1, tokens, top_k):
        received = Dispatch(
            communicator, routing, row, ids, None, exact=True, single_phase=True, input_scales=scale
        ).receive()
        assert received.scales is not None
        values = torch.cat([received.tokens.view(torch.int32), received.scales], 1).view(torch.int64)
        sources = received.offsets.diff().nonzero()
        numbers |= zip(sources.flatten().tolist(), values.flatten().tolist(), strict=True)
    communicator.check()
    return numbers
