"""A hand-off between any two layouts gives the values that plain indexing gives."""

import contextlib
import itertools
import random
from dataclasses import replace

import numpy as np
import pytest
from crossdock import kv
from harness.routes import on_routes

from kv.conftest import device_of, on_each_device
from kv.rank import Rank, Shape, connect, make_rank


def random_side(rng, model, planes):
    """The shapes of all ranks of one instance."""
    names = ["block", "token"] + ["head"] * (model.kv_heads > 1 or rng.random() < 0.5)
    widths = model.widths
    if planes == "equal":
        names, widths = rng.choice([([*names, "kv"], widths), (names, widths * 2)])
    rng.shuffle(names)
    names.insert(len(names) if rng.random() < 0.8 else rng.randrange(len(names)), "dim")
    edges = sorted({0, model.total_layers, *rng.sample(range(model.total_layers), rng.randrange(2))})
    shape = replace(
        model,
        axes=" ".join(names),
        widths=widths,
        block_tokens=rng.choice([1, 3, 4, 8, 16]),
        padding=rng.choice([0, 0, 1]),
        cp_interleave=rng.choice([1, 1, 2, 4, 6]),
    )
    sizes = rng.choice([(1, 1), (2, 1), (3, 1), (4, 1), (1, 2), (1, 3), (1, 4), (2, 2)])
    return [
        rank
        for edge in itertools.pairwise(edges)
        for rank in replace(shape, layers=range(*edge)).sharded(*sizes)
    ]


def random_table(rng, shape, tokens):
    return rng.sample(range(shape.blocks), -(-len(shape.held(tokens)) // shape.block_tokens))


def hand_off_and_check(senders, receivers, sources, targets, rng, most_tokens=30, name="r"):
    """The senders send a request in some chunks, or offer it. The receivers take some range of its tokens."""
    length = rng.randrange(most_tokens + 1)
    tokens = rng.choice([length, rng.randrange(length + 1)])
    cached = rng.choice([0, rng.randrange(tokens + 1)])
    edges = [0, *sorted(rng.randrange(length + 1) for _ in range(rng.choice([0, 0, 1, 3]))), length]
    is_open = rng.random() < 0.5
    options = {
        "mode": rng.choice(["push", "pull"]),
        "stream": rng.random() < 0.5,
        "checksum": rng.random() < 0.5,
    }
    received, sent = {}, []

    def receive(rank, shape):
        blocks = kv.Blocks(random_table(rng, shape, tokens), tokens, cached)
        rank.expect(name, blocks)
        received[shape] = (rank.other.claim if is_open else rank.other.receive)(name, blocks)

    def send(rank, shape):
        table = random_table(rng, shape, length)
        rank.fill(name, kv.Blocks(table, length))
        for number, (start, stop) in enumerate(itertools.pairwise(edges), 2):
            call = rank.worker.offer if is_open else rank.other.send
            sent.append(call(name, kv.Blocks(table, stop, start), last=number == len(edges), **options))
            for layer in rng.sample(shape.layers, len(shape.layers)) if options["stream"] else []:
                sent[-1].ready(layer)

    calls = [(receive, *pair) for pair in zip(receivers, targets, strict=True)]
    calls += [(send, *pair) for pair in zip(senders, sources, strict=True)]
    for call, rank, shape in rng.sample(calls, len(calls)):
        call(rank, shape)
    handoffs = [received[shape] for shape in targets] + sent
    for handoff in handoffs:
        handoff.wait(60)

    assert all(rank.matches() and rank.tickets() == 0 for rank in senders + receivers)
    # Only what is missing is sent, and only by one of the ranks that have it.
    widths = (
        sum(targets[0].widths) * (2 if "kv" in targets[0].axes else 1) * np.dtype(targets[0].dtype).itemsize
    )
    needed = [
        sum(shape.held(tokens) >= cached) * len(shape.heads) * len(shape.layers) * widths for shape in targets
    ]
    assert [handoff.nbytes for handoff in handoffs[: len(targets)]] == needed
    assert sum(handoff.nbytes for handoff in handoffs[len(targets) :]) == sum(needed)
    return handoffs


@on_each_device
@pytest.mark.parametrize("seed", range(6))
def test_random_layouts_give_what_indexing_gives(seed, device):
    rng = random.Random(seed)
    for _ in range(25 if device == "cpu" else 6):
        planes = rng.choice(["equal", "equal", "unequal", "latent"])
        width = rng.choice([1, 5, 8, 64])
        model = Shape(
            widths=(width, 7) if planes == "unequal" else (width,),
            kv_heads=1 if planes == "latent" else rng.choice([1, 2, 3, 4, 8]),
            dtype=rng.choice(["uint8", "int16", "float32"]),
            total_layers=rng.randint(1, 4),
        )
        sources, targets = random_side(rng, model, planes), random_side(rng, model, planes)
        transports = rng.choice([None, None, ["tcp"]])
        with contextlib.ExitStack() as stack:
            ranks = [make_rank("rank", shape, device, transports=transports) for shape in sources + targets]
            for rank in ranks:
                stack.enter_context(rank.endpoint)
                stack.enter_context(rank.worker)
            senders, receivers = ranks[: len(sources)], ranks[len(sources) :]
            connect(senders, receivers)
            hand_off_and_check(senders, receivers, sources, targets, rng)


@on_routes(lambda route: (not route.variant and route.transport != "rdma") or route.name == "cuda-expandable")
def test_large_requests_are_resharded_between_processes(cluster):
    """The requests are large enough to be split into slices, chunks and kernels' tiles."""
    rng = random.Random(1)
    model = Shape(widths=(128,), kv_heads=4, block_tokens=16, blocks=80)
    one = [replace(model, axes="block kv token head dim", block_tokens=32)]
    two = replace(model, axes="kv block head token dim").sharded(2)
    nodes = [cluster.owner(), cluster.holder(), cluster.holder()]
    ranks = [
        node.run(Rank, node, shape, device_of(node)) for node, shape in zip(nodes, one + two, strict=True)
    ]
    connect(ranks[:1], ranks[1:])
    used = set()
    directions = (ranks[:1], ranks[1:], one, two), (ranks[1:], ranks[:1], two, one)
    for name, sides in zip("abcd", directions * 2, strict=True):
        used.update(*(handoff.routes for handoff in hand_off_and_check(*sides, rng, 1280, name)))
    assert {transport for transport, _ in used} == {cluster.route.transport}


@on_each_device
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
def test_torch_views_of_one_allocation_across_layers(endpoint, device, dtype):
    import torch

    values = torch.randint(0, 120, (6, 3, 2, 4, 2, 16), dtype=torch.uint8, device=device)
    source = values.view(getattr(torch, dtype))  # block, layer, kv, token, head, dim
    target = torch.zeros_like(values).view(source.dtype).permute(1, 2, 0, 4, 3, 5)
    with (
        kv.Worker(endpoint, kv.Cache(source.unbind(1), "block kv token head dim", model="m")) as sender,
        kv.Worker(
            endpoint, kv.Cache([tuple(layer) for layer in target], "block head token dim", model="m")
        ) as receiver,
    ):
        sender.connect(receiver.manifest).send("r", kv.Blocks([5, 1]), checksum=True)
        receiver.connect(sender.manifest).receive("r", kv.Blocks(torch.tensor([0, 3]))).wait(60)
    found = target.permute(2, 0, 1, 4, 3, 5).view(torch.uint8)
    assert torch.equal(found[[0, 3]], values[[5, 1]])
    assert not found[[1, 2, 4, 5]].any()


def test_a_sliding_window_ignores_the_blocks_that_it_has_dropped(local_rank):
    sender, receiver = local_rank(), local_rank()
    connect([sender], [receiver])
    theirs, ours = kv.Blocks([-1, -1, 7, 3], 15, start=9), kv.Blocks([0, 0, 1, 2], 15, start=10)
    sender.fill("r", theirs)
    receiver.expect("r", ours)
    sender.other.send("r", theirs)
    receiver.other.receive("r", ours).wait(60)
    assert receiver.matches()


def test_a_ring_may_end_in_the_block_in_which_it_starts(local_pair):
    sender, receiver = local_pair()
    theirs, ours = kv.Blocks([1, 2, 1], 10, start=2), kv.Blocks([5, 6, 5], 10, start=3)
    sender.fill("r", theirs)
    receiver.expect("r", ours)
    sender.other.send("r", theirs)
    receiver.other.receive("r", ours).wait(60)
    assert receiver.matches()


def test_replicas_divide_the_receivers_among_them(local_rank):
    latent = Shape(axes="block token dim", kv_heads=1)
    senders, receivers = ([local_rank(shape) for shape in latent.sharded(size)] for size in (4, 2))
    connect(senders, receivers)
    sent = [rank.other.send("r", kv.Blocks([0])) for rank in senders]
    received = [rank.other.receive("r", kv.Blocks([1])) for rank in receivers]
    for handoff in sent + received:
        handoff.wait(60)
    assert sorted(handoff.nbytes for handoff in sent) == [0, 0, received[0].nbytes, received[1].nbytes]
