"""The plugin on Soft-RoCE. One rank has the NIC rxe0, and the other rxe2."""

import pytest
from harness.memory import KIB
from harness.softroce import unplugged
from harness.waiting import eventually

from integrations.nccl.job import connect, exchange
from integrations.nccl.library import Failure

SIZES = [100, 0, 64 * KIB, 256 * KIB]


@pytest.mark.rdma
@pytest.mark.timeout(300)
def test_a_connection_goes_from_rdma_to_tcp_when_the_nic_fails_and_then_reports_a_killed_rank(start_rank):
    source, target = ranks = [
        start_rank(
            CROSSDOCK_TRANSPORTS="rdma,tcp", CROSSDOCK_RDMA_DEVICES=nic, CROSSDOCK_RDMA_RETRY_TIMEOUT="1"
        )
        for nic in ("rxe0", "rxe2")
    ]
    assert target.plugin.properties()["speed"] > 0
    ends = connect(source, target)

    def is_carried_by(transport):
        before = target.bytes_read(transport)
        exchange(ranks, ends, SIZES)
        return target.bytes_read(transport) > before

    assert eventually(lambda: is_carried_by("rdma"))
    with unplugged(2):
        assert is_carried_by("tcp")
    assert target.stats()[0]["failovers"] > 0

    (receiver,) = ends[1]
    receive = receiver.post(KIB)
    source.process.kill()
    with pytest.raises(Failure, match="REMOTE_ERROR"):
        target.wait([receive])
    target.close([receiver])
