"""Runs the C++ tests of channels where they need more than `make test-engine` gives them."""

import os
import re
import subprocess

import pytest
from harness.routes import EFA_RULES, LIBFABRIC, RDMA
from harness.verbs_shim import BUILD


def run_tests(*command, **variables):
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"PASSED.* [1-9]\d* tests", done.stdout), done.stdout
    assert "SKIPPED" not in done.stdout


def run_over(route, *launcher):
    tests = BUILD / "engine_tests", "--gtest_filter=Channels/*"
    run_tests(*launcher, *route.launcher, *tests, CHANNEL_TESTS_TRANSPORT=route.transport)


@pytest.mark.rdma
@pytest.mark.timeout(400)
def test_channels_keep_their_promises_over_rdma():
    run_over(RDMA)


@pytest.mark.libfabric
@pytest.mark.parametrize("route", [LIBFABRIC, EFA_RULES], ids=lambda route: route.name)
def test_channels_keep_their_promises_over_libfabric(hosts, route):
    run_over(route, *hosts[0].launcher)


@pytest.mark.gpu
def test_channels_and_the_engines_driver_calls_under_the_cuda_shim():
    if not (BUILD / "gpu_tests").exists():
        pytest.skip("needs the C++ tests: run `make build`")
    run_tests(BUILD / "gpu_tests")
