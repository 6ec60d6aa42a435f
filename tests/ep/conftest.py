"""The fixtures of this folder, which tests/deep_ep_api uses too."""

import contextlib

import pytest
from harness.process import Pool

from ep.job import Job


@pytest.fixture(scope="package")
def torch_processes():
    """A pool of this folder's own, since its processes load torch."""
    with contextlib.closing(Pool("torch")) as processes:
        yield processes


@pytest.fixture
def job(torch_processes, tmp_path):
    made = Job(torch_processes, tmp_path)
    yield made
    made.stop()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
