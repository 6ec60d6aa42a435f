import pytest

from kv.rank import Rank, Shape, connect, make_rank


@pytest.fixture
def here():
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
def pair(cluster):
    """Makes a prefiller and a decoder, each in a process of its own, on the test's route."""

    def make(shapes=None, **options):
        ranks = [
            node.run(Rank, node, shapes or Shape(), device_of(node))
            for node in (cluster.holder(**options), cluster.owner(**options))
        ]
        connect(ranks[:1], ranks[1:])
        return ranks

    return make


def device_of(node):
    return "cuda" if node.memory.on_device else "mapped" if node.memory.name == "SHARED" else "cpu"
