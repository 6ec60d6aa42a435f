"""Caches whose layers differ, states that ranks split, and views that share an allocation."""

import contextlib
import itertools
import random

import numpy as np
import pytest
from crossdock import kv
from harness.waiting import MAX_WAIT

from kv.conftest import in_both_modes, on_each_device


def on(device, array):
    if device == "cpu":
        return array.copy()
    import torch

    return torch.from_numpy(array.copy()).cuda()


def to_numpy(tensor):
    return tensor if isinstance(tensor, np.ndarray) else tensor.cpu().numpy()


def held(heads, rank, size):
    """The heads of a rank, where one of `heads` and `size` divides the other."""
    return list(range(rank * heads // size, -(-(rank + 1) * heads // size)))


def hand_off(endpoint, sources, targets, theirs, ours, mode):
    """Offers a request from one list of caches to another, layer by layer. Returns the bytes that moved."""
    with contextlib.ExitStack() as stack:
        senders, receivers = (
            [stack.enter_context(kv.Worker(endpoint, cache)) for cache in side] for side in (sources, targets)
        )
        manifests = [worker.manifest for worker in senders]
        received = [worker.connect(manifests).claim("r", ours) for worker in receivers]
        sent = [worker.offer("r", theirs, mode=mode, stream=True, checksum=True) for worker in senders]
        for handoff, cache in zip(sent, sources, strict=True):
            for layer in reversed(cache.layers):
                handoff.ready(layer)
        for handoff in sent + received:
            handoff.wait(MAX_WAIT)
        return sum(handoff.nbytes for handoff in received)


# For each tensor of each layer: its heads, the size of a head, and its dtype.
LAYERS = [
    [(8, 32, "int16")],
    [(2, 64, "int16")],
    [],
    [(8, 32, "int16")],
    [(1, 24, "uint8"), (4, 1, "float32"), (4, 0, "uint8")],
]


@on_each_device
@in_both_modes
@pytest.mark.parametrize("sizes", [(1, 1), (1, 4), (4, 2), (8, 1)])
def test_layers_of_several_shapes_give_what_indexing_gives(endpoint, device, mode, sizes):
    rng = np.random.default_rng(0)
    model = [
        [rng.integers(1, 100, (6, 2, 4, *shape)).astype(dtype) for *shape, dtype in layer] for layer in LAYERS
    ]

    def share(whole, rank, size):
        return whole[:, :, :, held(whole.shape[3], rank, size)]

    def instance(size, scale, order):
        """Odd layers have their axes in the given order."""
        orders = [order if index % 2 else range(5) for index in range(len(model))]
        axes = [" ".join(np.take(["block", "kv", "token", "head", "dim"], each)) for each in orders]
        kv_heads = [[heads for heads, _, _ in layer] for layer in LAYERS]
        ranks = [
            [
                [on(device, (share(whole, rank, size) * scale).transpose(each)) for whole in layer]
                for layer, each in zip(model, orders, strict=True)
            ]
            for rank in range(size)
        ]
        where = {"model": "m", "kv_heads": kv_heads, "tp_size": size}
        return (
            ranks,
            orders,
            [kv.Cache(layers, axes, tp_rank=rank, **where) for rank, layers in enumerate(ranks)],
        )

    *_, sources = instance(sizes[0], 1, (1, 0, 3, 2, 4))
    ranks, orders, targets = instance(sizes[1], 0, (0, 3, 1, 2, 4))
    moved = hand_off(endpoint, sources, targets, kv.Blocks([5, 1]), kv.Blocks([0, 3], tokens=7), mode)
    for rank, layers in enumerate(ranks):
        for tensors, wholes, order in zip(layers, model, orders, strict=True):
            for tensor, whole in zip(tensors, wholes, strict=True):
                values = share(whole, rank, sizes[1])
                expected = np.zeros_like(values)
                expected[0], expected[3, :, :3] = values[5], values[1, :, :3]
                assert np.array_equal(to_numpy(tensor), expected.transpose(order))
                moved -= values[0].nbytes * 7 // 4
    assert moved == 0


def test_a_layer_that_differs_is_named(endpoint):
    def worker(widths):
        return kv.Worker(
            endpoint, kv.Cache([np.zeros((2, width)) for width in widths], "block dim", model="m")
        )

    refusal = pytest.raises(kv.Mismatch, match=r"head size .* \[8\] here, and \[4\] at .*, in layer 2")
    with worker([8, 4, 8]) as one, worker([8, 4, 4]) as other, refusal:
        one.connect(other.manifest)


@on_each_device
@pytest.mark.parametrize("groups", [1, 2, 8])
def test_mamba_state_goes_between_any_tensor_parallel_sizes(endpoint, device, groups):
    """The convolution's state is x, B and C end to end, and B and C have `groups` heads."""
    rng, choices = np.random.default_rng(0), random.Random(groups)
    pieces = [(8, 3), (groups, 5), (groups, 5)]
    conv = [rng.integers(1, 999, (2, 4, heads, size, 3)).astype(np.int16) for heads, size in pieces]
    ssm, middle, same = (rng.random((2, 4, *shape), np.float32) for shape in ((8, 3, 5), (2, 8, 3), (7,)))

    def shares(rank, size, transposed):
        """Each array is [layer, slot, ...]."""
        parts = [piece[:, :, held(piece.shape[2], rank, size)].reshape(2, 4, -1, 3) for piece in conv]
        channels, heads = np.concatenate(parts, axis=2), held(8, rank, size)
        return (
            channels.swapaxes(2, 3) if transposed else channels,
            ssm[:, :, heads],
            middle[:, :, :, heads],
            same,
        )

    def instance(size, scale):
        transposed = choices.random() < 0.5
        split = [
            kv.Split(-1 if transposed else 1, pieces),
            kv.Split(1, [(8, 1)]),
            kv.Split(2, [(8, 1)]),
            None,
        ]
        values = [shares(rank, size, transposed) for rank in range(size)]
        ranks = [[on(device, array * scale) for array in arrays] for arrays in values]
        caches = [
            kv.State(list(zip(*arrays, strict=True)), model="m", split=split, tp_rank=rank, tp_size=size)
            for rank, arrays in enumerate(ranks)
        ]
        return values, ranks, caches

    for sizes in itertools.product([1, 2, 4], repeat=2):
        (*_, sources), (values, ranks, targets) = instance(sizes[0], 1), instance(sizes[1], 0)
        hand_off(
            endpoint, sources, targets, kv.Blocks([3, 0]), kv.Blocks([1, 2]), choices.choice(["push", "pull"])
        )
        for tensor, array in zip(itertools.chain(*ranks), itertools.chain(*values), strict=True):
            expected = np.zeros_like(array)
            expected[:, [1, 2]] = array[:, [3, 0]]
            assert np.array_equal(to_numpy(tensor), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": kv.Split(1, [(4, 3)]), "tp_size": 2}, "holds 6 entries .* axis 1 of its tensor has 12"),
        ({"split": kv.Split(0, [(4, 3)])}, "axis must be one of the slot's"),
        ({"split": kv.Split(3, [(4, 3)])}, "axis must be one of the slot's"),
        ({"split": kv.Split(1, [(4, 0)])}, "must be positive"),
        ({"split": [None, None]}, "2 entries for the 1 tensors"),
        ({"split": [1]}, "must be a kv.Split"),
        ({"split": kv.Split(1, [(4, 3)]), "replicated": True}, "not both"),
    ],
)
def test_a_bad_split_is_explained(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        kv.State([np.zeros((4, 12, 3))], model="m", **options)


@on_each_device
@pytest.mark.parametrize("library", ["native", "torch"])
def test_the_views_of_one_allocation_are_one_region(endpoint, device, library):
    """Blocks are outermost, so each layer's view spans nearly the whole allocation."""
    values = np.random.default_rng(0).integers(1, 99, (8, 6, 4, 16)).astype(np.int16)
    pools = [on(device, values), on(device, values * 0)]
    if library == "torch":
        import torch

        pools = list(map(torch.as_tensor, pools))

    def worker(pool):
        attention = kv.Cache([pool[:, layer] for layer in (3, 0, 2, 1)], "block token dim", model="m")
        return kv.Worker(endpoint, {"attention": attention, "state": kv.State([pool[:, 4:]], model="m")})

    with worker(pools[0]) as sender, worker(pools[1]) as receiver:
        for each in (sender, receiver):
            assert [region.nbytes for region in each._requests.parts["state"].registrations._regions] == [
                values.nbytes
            ]
        sender.offer("r", {"attention": kv.Blocks([7, 0]), "state": kv.Blocks([2])})
        ours = {"attention": kv.Blocks([1, 7]), "state": kv.Blocks([7])}
        receiver.connect(sender.manifest).claim("r", ours).wait(MAX_WAIT)
    expected = np.zeros_like(values)
    expected[[1, 7], :4], expected[7, 4:] = values[[7, 0], :4], values[2, 4:]
    assert np.array_equal(to_numpy(pools[1]), expected)


def test_any_view_of_a_region_fails_once_it_has_other_memory(endpoint):
    import torch

    layers = list(torch.ones(2, 4, 8))
    with kv.Worker(endpoint, kv.Cache(layers, "block dim", model="m")) as worker:
        layers[1].data = layers[1] + 1
        sent = worker.offer("r", kv.Blocks([0]))
        worker.connect(worker.manifest).claim("r", kv.Blocks([1]))
        with pytest.raises(Exception, match="has other memory"):
            sent.wait(MAX_WAIT)
