import contextlib

import pytest
from harness.process import Pool

from integrations.nixl.agent import Agent


@pytest.fixture(scope="package")
def pool():
    """Its own, since these processes load NIXL."""
    with contextlib.closing(Pool()) as processes:
        yield processes


@pytest.fixture
def make(cluster, route, hosts):
    """Makes an agent in a namespace with no route out: the decoder, or a prefiller."""
    cluster.hosts = hosts[0], hosts[0]

    def make_agent(name, seed=0, process=None, **parameters):
        memory = route.local if name == "decode" else route.remote
        if route.transports:
            parameters["transports"] = ",".join(route.transports)
        return (process or cluster.process(memory)).run(Agent, name, memory, seed, parameters)

    return make_agent
