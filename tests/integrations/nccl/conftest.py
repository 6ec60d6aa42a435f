"""The fixtures that start the driver's ranks."""

import contextlib
import functools

import pytest

from integrations.nccl import job


@pytest.fixture
def start_rank(pool):
    with contextlib.ExitStack() as stack:
        yield functools.partial(job.start_rank, stack, pool)


@pytest.fixture(scope="module")
def ranks(pool, hosts):
    """Two ranks on two hosts, which the tests of a file share."""
    with contextlib.ExitStack() as stack:
        yield [job.start_rank(stack, pool, host) for host in hosts]
