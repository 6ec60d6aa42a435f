"""The fixtures that all folders share, the rules for skipping, and the grouping of tests for xdist."""

import contextlib
import ctypes
import functools
import os
import socket
from pathlib import Path

import crossdock
import pytest
from harness import network
from harness.cluster import Cluster
from harness.ecmp import EcmpRig
from harness.process import Pool
from harness.routes import Network
from harness.softroce import IN_VM

NO_GPU = "needs a CUDA device"
# The tests of each of these folders reuse processes that have loaded torch, so one worker runs the folder.
WHOLE_FOLDERS = "ep", "deep_ep_api", "distributed"
# Long groups start first, so that the run doesn't end with one worker busy.
LONG_GROUPS = (
    *WHOLE_FOLDERS,
    "integrations/ray",
    "cli/test_demo",
    "docs/test_docs",
    "conformance/test_liveness",
)

# By default Ray lowers its workers' priority, and the other tests would then starve those workers.
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112
# By default torch's threads spin while they wait for each other, which takes the cores from the other tests.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@functools.cache
def why_no_gpu():
    """Asks the driver directly, because a broken CUDA backend must fail its tests and not skip them."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "the NVIDIA driver is not installed"
    count = ctypes.c_int()
    if status := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return f"the NVIDIA driver answered with error {status}"
    return None if count.value else "the NVIDIA driver sees none"


@functools.cache
def why_unusable(transport):
    (row,) = (row for row in crossdock.info()["transports"] if row["name"] == transport)
    return None if row["usable"] else row["detail"]


def group_of(item):
    path = item.path.relative_to(Path(__file__).parent)
    return path.parts[0] if path.parts[0] in WHOLE_FOLDERS else str(path.with_suffix(""))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Groups the tests for `--dist loadgroup`. A group is one file, or one of WHOLE_FOLDERS."""
    if config.getoption("loadgroup", False):
        items.sort(key=lambda item: [not group_of(item).startswith(name) for name in LONG_GROUPS])
        for item in items:
            item.add_marker(pytest.mark.xdist_group(group_of(item)))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := why_no_gpu()):
        pytest.skip(f"{NO_GPU}: {reason}")
    if item.get_closest_marker("rdma") and not IN_VM:
        pytest.skip("needs the Soft-RoCE machine: run `make test-rdma`")
    for transport in ("libfabric", "ucx"):
        if item.get_closest_marker(transport) and (reason := why_unusable(transport)):
            pytest.skip(f"needs {transport}: {reason}")


def forbid_skip_in_ci(report):
    if os.environ.get("CI") == "true" and report.skipped and NO_GPU not in str(report.longrepr):
        report.outcome = "failed"
        report.longrepr = f"with CI=true, only a missing GPU may skip a test: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return forbid_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return forbid_skip_in_ci((yield))


@pytest.fixture(scope="session")
def pool():
    """The idle helper processes, which tests reuse."""
    with contextlib.closing(Pool()) as processes:
        yield processes


@pytest.fixture(scope="session")
def hosts():
    """Two network namespaces that can reach each other, and nothing else."""
    with contextlib.ExitStack() as stack:
        try:
            yield network.connected_hosts(stack)
        except network.Unavailable as reason:
            pytest.skip(f"cannot make network namespaces: {reason}")


@pytest.fixture(scope="module")
def rig():
    """Two network namespaces with several rate-limited paths between them."""
    with contextlib.ExitStack() as stack:
        try:
            yield EcmpRig(stack)
        except network.Unavailable as reason:
            pytest.skip(f"cannot make network namespaces with several paths: {reason}")


def require_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError as reason:
        pytest.skip(f"no IPv6 on loopback: {reason}")


@pytest.fixture
def cluster(request, pool, route):
    """Makes endpoints in helper processes. A decorator from `harness.routes` supplies `route`."""
    if route.network is Network.IPV6:
        require_ipv6()
    pair = None
    if route.network in (Network.NAMESPACES, Network.ISOLATED):
        first, second = request.getfixturevalue("hosts")
        pair = first, second if route.network is Network.NAMESPACES else first
    with contextlib.closing(Cluster(pool, route, pair)) as made:
        yield made


@pytest.fixture
def endpoint():
    """An endpoint in the test's own process."""
    with crossdock.Endpoint("here", listen="127.0.0.1") as made:
        yield made
