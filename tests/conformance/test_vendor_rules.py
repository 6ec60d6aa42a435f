"""The verbs backend on Soft-RoCE, under the rules of each vendor that tests/shims/verbs.cc imposes."""

import os
import subprocess
from functools import partial

import crossdock
import numpy as np
import pytest
from harness.cluster import grant
from harness.memory import KIB, MIB, RandomBytes
from harness.verbs_shim import BROADCOM, BUILD, INFINIBAND, ROCE, ROUTES, shim_value, under
from harness.waiting import eventually

from conformance import test_arrival, test_atomics, test_revocation

# Between them these use every kind of work request, and revoke with requests in flight. `make
# test-rdma-profiles` runs the whole suite under each profile.
PROMISES = {
    "packed": partial(
        test_arrival.test_scattered_blocks_arrive_in_their_slots_and_nowhere_else, size=24, count=5000
    ),
    "segments": test_arrival.test_the_two_sides_may_have_different_segments_at_any_alignment,
    "signals": test_atomics.test_signals_count_transfers,
    "revoke": test_revocation.test_a_reader_never_sees_what_was_stored_after_the_revoke,
}


@under(*ROUTES)
@pytest.mark.parametrize("promise", PROMISES)
def test_the_promises_hold_under_each_vendors_rules(cluster, promise):
    PROMISES[promise](cluster)


def connected_pair(cluster, holder_device="rxe0", owner_device="rxe2", **variables):
    holder = cluster.holder(environment={"CROSSDOCK_RDMA_DEVICES": holder_device} | variables)
    owner = cluster.owner(environment={"CROSSDOCK_RDMA_DEVICES": owner_device} | variables)
    pair = grant(holder, owner, 64 * KIB, local=RandomBytes(1))
    pair.write().wait()
    assert not pair.owned.differs_from(RandomBytes(1))
    return pair


def write_each_length(holder, local, remote):
    for length in range(1, 160):
        start = length * (length - 1) // 2
        holder.write(local[start : start + length], remote[start : start + length]).wait()


def check_inline_writes(cluster, inline_bytes, **variables):
    pair = connected_pair(cluster, **variables)
    small = grant(pair.holder, pair.owner, 159 * 160 // 2, local=RandomBytes(2))
    before = pair.holder.run(shim_value, "inline requests")
    pair.holder.run(write_each_length, pair.holder, small.local.span, small.remote)
    assert not small.owned.differs_from(RandomBytes(2))
    assert pair.holder.run(shim_value, "inline requests") - before == inline_bytes


@under(*ROUTES)
def test_writes_go_inline_only_as_far_as_the_nic_grants(cluster, route):
    check_inline_writes(cluster, 128 if route in (INFINIBAND, ROCE) else 64)


@under(ROCE)
def test_a_nic_that_grants_less_than_was_asked_is_believed(cluster):
    check_inline_writes(cluster, 32, VERBS_SHIM="hisilicon")


@under(*ROUTES)
def test_gathered_blocks_fill_each_request_and_each_queue_no_further_than_granted(cluster):
    pair = grant(cluster.holder(), cluster.owner(), MIB, local=RandomBytes(1))
    ids = np.random.default_rng(0).permutation(MIB // KIB)
    pair.holder.write(pair.local.span.blocks(ids, KIB), pair.remote).wait()
    pair.local.fill(0)
    transfer = pair.holder.read(pair.remote, pair.local.span.blocks(ids, KIB))
    transfer.wait()
    assert (transfer.path, pair.holder.stats()["failovers"]) == ("one-sided", 0)
    assert not pair.local.differs_from(RandomBytes(1))


@under(INFINIBAND)
@pytest.mark.parametrize(
    ("ours", "theirs", "header"), [("rxe0", "rxe2", 1), ("rxe1", "rxe3", 1), ("rxe1", "rxe2", 0)]
)
def test_both_ends_send_the_global_header_if_either_port_demands_it(cluster, ours, theirs, header):
    pair = connected_pair(cluster, ours, theirs)
    for side in (pair.holder, pair.owner):
        assert (side.run(shim_value, "global header"), side.run(shim_value, "pkey")) == (header, 0x8012)


@under(INFINIBAND)
@pytest.mark.parametrize("variable", [{"CROSSDOCK_RDMA_PKEY": "0x34"}, {"CROSSDOCK_RDMA_PKEY_INDEX": "3"}])
def test_the_partition_can_be_set(cluster, variable):
    assert connected_pair(cluster, **variable).holder.run(shim_value, "pkey") == 0x8034


@under(INFINIBAND)
def test_a_partition_that_the_port_lacks_is_named(cluster):
    with pytest.raises(crossdock.NoRoute, match="rxe0 is in no partition 0x56"):
        cluster.holder(environment={"CROSSDOCK_RDMA_PKEY": "0x56"})


@under(ROCE)
@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, (106, 0, 17)),
        ({"NCCL_IB_TC": "160", "UCX_IB_SL": "5", "CROSSDOCK_RDMA_RETRY_TIMEOUT": "30"}, (160, 5, 20)),
    ],
)
def test_the_sites_class_and_the_retry_timeout_reach_the_nic(cluster, variables, expected):
    holder = connected_pair(cluster, **variables).holder
    assert (
        tuple(holder.run(shim_value, name) for name in ("traffic class", "service level", "timeout"))
        == expected
    )


@under(BROADCOM)
def test_rails_share_completion_channels_and_served_rails_have_none(cluster):
    holder, process = cluster.holder(environment={"CROSSDOCK_THREADS": "1"}), cluster.process(side=1)
    before = [side.run(shim_value, "ibv_create_comp_channel") for side in (holder, process)]
    for _ in range(3):
        pair = grant(holder, cluster.owner(process=process), 128 * KIB)
        pair.write().wait()
        assert eventually(lambda pair=pair: pair.remote.peer.explain().count("rdma: up from") == 2)
    after = [side.run(shim_value, "ibv_create_comp_channel") for side in (holder, process)]
    assert np.subtract(after, before).tolist() == [2, 0]  # The holder has two NICs and one worker.


@under(ROCE)
def test_data_direct_goes_with_the_pcie_mapping(route):
    command = [*route.launcher, BUILD / "engine_tests", "--gtest_filter=Verbs.*"]
    done = subprocess.run(command, env=os.environ | route.environment, capture_output=True, text=True)
    assert "[  PASSED  ] 1 test" in done.stdout, done.stdout + done.stderr
