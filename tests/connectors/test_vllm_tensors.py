"""A rank's side of the connector: torch's tensors and streams, and each kind of recurrent state."""

import contextlib
import time

import crossdock
import numpy as np
import pytest
from crossdock import kv
from crossdock.connectors.vllm._groups import Group, Kind
from crossdock.connectors.vllm._messages import Connect, Load, Offer, Place, Step
from crossdock.connectors.vllm._params import Prefiller
from crossdock.connectors.vllm._parts import Layer, Parts, Ranks, outline
from crossdock.connectors.vllm._rank import Rank
from crossdock.connectors.vllm._splits import state_splits

from connectors.toy_model import LEASE


def make_rank(caches):
    layers = {
        0: [Layer(str(number), (cache,), kv_heads=2, streams=True) for number, cache in enumerate(caches)]
    }
    parts = Parts("toy", {0: Group(Kind.FULL, 16)}, layers, Ranks(0, 1, 0, [outline(layers)]))
    return contextlib.closing(Rank("toy", parts, LEASE))


@pytest.mark.parametrize("push", [False, True])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_hand_off_follows_the_work_that_the_model_has_queued(device, push):
    """The layers share one allocation, with blocks outermost. On a GPU, each fill follows a slow kernel."""
    import torch

    source, target = (torch.ones(8, 3, 2, 16, 64, dtype=torch.bfloat16, device=device) for _ in range(2))
    prefiller = Prefiller("", "", 1)

    def fill(tensor, value):
        if device == "cuda":
            torch.cuda._sleep(100_000_000)
        tensor.fill_(value)

    with make_rank(source.unbind(1)) as sender, make_rank(target.unbind(1)) as receiver:
        if device == "cuda":
            torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            fill(target, 0)  # vLLM clears new blocks.
            load = Load("request", prefiller, "name", {0: Place([5, 2], 0, 20)})
            receiver.begin_step(Step([Connect(prefiller, [sender.manifest]), load]))
            sender.begin_step(Step([], [Offer(0, "name", {0: Place([1, 7], 0, 20)}, True, push)]))
            for layer in range(3):
                fill(source[:, layer], layer + 2)
                if layer < 2:  # The last layer is one of which vLLM says nothing.
                    sender.layer_computed(str(layer))
            sender.end_step()
        deadline = time.monotonic() + 90
        while (loaded := receiver.poll()) is None:
            assert time.monotonic() < deadline, "the load has not ended"
            time.sleep(0.001)
    assert (loaded.loads, loaded.failed_loads) == ({"request"}, set())
    expected = torch.zeros_like(target)
    expected[5], expected[2, :, :, :4] = source[1], source[7, :, :, :4]
    assert torch.equal(target, expected)


# The sizes of the pieces of the convolution's channels, and the shape of the other state, in the whole model.
STATES = {
    "MAMBA1": ([8], (8, 3)),
    "MAMBA2": ([12, 10, 10], (4, 3, 5)),
    "GDN_ATTN": ([6, 6, 20], (4, 5, 3)),
    "SHORT_CONV": ([8], None),
    "LINEAR": (None, (4, 3, 3)),
}


def states_of(kind, rank, ranks, dim_first):
    """Each rank has its share of each piece of the channels, and of the first axis of the other state."""
    pieces, shape = STATES[kind]
    states = []
    if pieces:
        whole = np.split(np.arange(1.0, 1 + 3 * sum(pieces)).reshape(-1, 3), np.cumsum(pieces)[:-1])
        conv = np.concatenate([np.split(piece, ranks)[rank] for piece in whole])
        states.append(conv if dim_first else conv.T)
    if shape:
        states.append(np.split(np.arange(1.0, 1 + np.prod(shape)).reshape(shape), ranks)[rank])
    return tuple(state[None].copy() for state in states)


@pytest.mark.parametrize("dim_first", [False, True])
@pytest.mark.parametrize("kind", STATES)
def test_two_ranks_of_a_recurrent_state_make_one(kind, dim_first):
    def worker(states, rank, ranks):
        splits = state_splits(kind, [state.shape[1:] for state in states], ranks, dim_first, groups=2)
        state = kv.State([states], model="toy", tp_rank=rank, tp_size=ranks, split=splits)
        return stack.enter_context(kv.Worker(endpoint, state))

    with crossdock.Endpoint() as endpoint, contextlib.ExitStack() as stack:
        whole = states_of(kind, 0, 1, dim_first)
        target = tuple(map(np.zeros_like, whole))
        senders = [worker(states_of(kind, rank, 2, dim_first), rank, 2) for rank in range(2)]
        for sender in senders:
            sender.offer("name", kv.Blocks([0]))
        worker(target, 0, 1).connect([sender.manifest for sender in senders]).claim(
            "name", kv.Blocks([0])
        ).wait()
    assert all(map(np.array_equal, target, whole))


def test_a_state_of_an_unknown_shape_is_not_resharded():
    assert state_splits("MAMBA2", [(3, 12), (4, 3, 5)], 2, False, groups=2) is None
    assert state_splits("CUSTOM", [(3, 12), (4, 3, 5)], 2, False, groups=None) is None
