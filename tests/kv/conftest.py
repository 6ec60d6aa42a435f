"""Fixtures that make KV workers, in the test's own process or in others."""

import pytest
from crossdock import kv
from harness.routes import CROSS_MEMORY, MAPPED, TCP, on_routes

from kv.rank import Rank, Shape, connect, make_rank

in_both_modes = pytest.mark.parametrize("mode", ["push", "pull"])
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
on_some_routes = on_routes(lambda route: route in (MAPPED, CROSS_MEMORY, TCP) or route.name == "cuda-legacy")

BLOCKS = kv.Blocks([3, 9, 4], tokens=10)
SPECULATIVE = {
    "target": Shape(),
    "draft": Shape(layers=range(1), total_layers=1, model="draft"),
    "hidden": Shape(
        axes="block dim", kv_heads=1, block_tokens=1, layers=range(1), total_layers=1, opaque=True
    ),
}
ALL_PARTS = {"target": BLOCKS, "draft": kv.Blocks([7, 1, 2], tokens=10), "hidden": kv.Blocks([5])}


@pytest.fixture
def local_rank():
    """Makes ranks in the test's own process."""
    made = []

    def make(shapes=None, device="cpu", name="here", **options):
        made.append(make_rank(name, shapes or Shape(), device, **options))
        return made[-1]

    yield make
    for rank in made:
        rank.close()
        rank.endpoint.close()


@pytest.fixture
def local_pair(local_rank):
    """Makes a connected sender and receiver in the test's own process."""

    def make(shapes=None):
        sender, receiver = local_rank(shapes, name="prefill"), local_rank(shapes, name="decode")
        connect([sender], [receiver])
        return sender, receiver

    return make


@pytest.fixture
def process_pair(cluster):
    """Makes a connected sender and receiver, each in a process of its own, on the test's route."""

    def make(shapes=None, **options):
        ranks = [
            node.run(Rank, node, shapes or Shape(), device_of(node))
            for node in (cluster.holder(**options), cluster.owner(**options))
        ]
        connect(ranks[:1], ranks[1:])
        return ranks

    return make


def large_receives(process_pair, timeout):
    """Yields a sender, a receiver and the receiver's hand-off, each time at another point of the copy.

    A test freezes the sender each time, until it has caught one in the middle of a copy.
    """
    sender, receiver = process_pair(Shape(widths=(512,), block_tokens=16, blocks=256), timeout=timeout)
    blocks = kv.Blocks(range(256))
    for attempt in range(200):
        received = receiver.other.receive(str(attempt), blocks)
        sent = sender.other.send(str(attempt), blocks)
        for _ in range(attempt % 20):
            sent.done()
        yield sender, receiver, received
    pytest.fail("the sender was never frozen in the middle of a copy")


def device_of(node):
    return "cuda" if node.memory.on_device else "mapped" if node.memory.name == "SHARED" else "cpu"


def blocks_in_use(call):
    """Returns the BlocksInUse that the call raises, or None."""
    try:
        call()
    except kv.BlocksInUse as error:
        return error
    return None


def is_caught_in_mid_copy(received):
    """Aborts the hand-off. A stalled thread can outlast one short timeout too, but not four."""
    return all(blocks_in_use(received.abort) for _ in range(4))
