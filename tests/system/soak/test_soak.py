"""A short soak. `make soak` runs a long one."""

import pytest

from system.soak.driver import Soak


@pytest.mark.libfabric
@pytest.mark.ucx
@pytest.mark.timeout(300)
@pytest.mark.slow
def test_every_promise_holds_through_random_faults(hosts):
    Soak(hosts, seed=1, pause=0.8, fault_interval=0.8).run(seconds=7)
