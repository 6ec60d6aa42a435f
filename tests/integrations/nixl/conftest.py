"""The fixtures that make NIXL agents."""

import contextlib

import pytest
from harness.process import Pool

from integrations.nixl.agent import Agent


@pytest.fixture(scope="package")
def pool():
    """These helpers load NIXL, so the other folders' tests must not reuse them."""
    with contextlib.closing(Pool()) as processes:
        yield processes


@pytest.fixture
def make_agent(cluster, route, hosts):
    """Returns a function that makes an agent in a namespace with no route out.

    An agent named "decode" gets the route's local kind of memory, and any other gets the remote kind.
    """
    cluster.hosts = hosts[0], hosts[0]

    def make(name, seed=0, process=None, **parameters):
        memory = route.local if name == "decode" else route.remote
        if route.transports:
            parameters["transports"] = ",".join(route.transports)
        return (process or cluster.process(memory)).run(Agent, name, memory, seed, parameters)

    return make
