"""Real NCCL on the plugin, under torch. The ranks share one GPU, and NCCL takes each for another host."""

import contextlib

import pytest
from harness.memory import MIB
from harness.process import Process, ProcessSpec
from harness.waiting import MAX_WAIT

from integrations.nccl.job import PLUGIN, together

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(300)]


def make_rank(rank, size):
    from integrations.nccl.torch_rank import TorchRank

    return TorchRank(rank, size)


@pytest.fixture
def start_job(tmp_path):
    """Returns a function that starts ranks. Rank n logs to n.log."""

    def start(size, **variables):
        variables = {
            "NCCL_NET_PLUGIN": PLUGIN,
            "NCCL_NET": "crossdock",
            "NCCL_SOCKET_IFNAME": "lo",
            "NCCL_DEBUG": "INFO",
            "CROSSDOCK_TRANSPORTS": "tcp",
            "CROSSDOCK_TIMEOUT": MAX_WAIT,
        } | variables
        processes = []
        for rank in range(size):
            own = variables | {"NCCL_DEBUG_FILE": tmp_path / f"{rank}.log"}
            launcher = "env", *(f"{name}={value}" for name, value in own.items())
            processes.append(Process(ProcessSpec(torch=True, launcher=launcher)))
            stack.callback(processes[-1].kill)
        ranks = [process.run(make_rank, rank, size) for rank, process in enumerate(processes)]
        together(*((rank.join, str(tmp_path / "store")) for rank in ranks))
        return ranks

    with contextlib.ExitStack() as stack:
        yield start


@pytest.mark.parametrize(("protocol", "size"), [("Simple", 2), ("Simple", 3), ("LL", 2), ("LL", 3)])
def test_every_collective_is_right_and_its_bytes_cross_the_plugin(start_job, tmp_path, protocol, size):
    ranks = start_job(size, NCCL_PROTO=protocol)
    for count in 1, 1001, 300_007:
        assert together(*((rank.wrong_collectives, count) for rank in ranks)) == [[]] * size
    before = ranks[0].bytes_read()
    together(*((rank.all_reduce, 16 * MIB) for rank in ranks))
    # Every rank needs at least that much. The margin is for short sends, which are not read.
    assert ranks[0].bytes_read() - before > 8 * MIB
    assert "Using network crossdock" in (tmp_path / "0.log").read_text()


def test_nccl_loads_the_plugin_again_for_a_later_group(start_job, tmp_path):
    ranks = start_job(2)
    together(*((rank.all_reduce, MIB) for rank in ranks))
    together(*((rank.leave,) for rank in ranks))
    together(*((rank.join, str(tmp_path / "later-store")) for rank in ranks))
    before = ranks[0].bytes_read()
    assert together(*((rank.wrong_collectives, 300_007) for rank in ranks)) == [[], []]
    assert ranks[0].bytes_read() > before


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_a_killed_or_frozen_rank_is_an_error(start_job, tmp_path, fault):
    # With a blocking wait, torch raises the error, and does not end the process.
    survivor, victim = ranks = start_job(2, TORCH_NCCL_BLOCKING_WAIT=1, CROSSDOCK_TIMEOUT=10)
    together(*((rank.all_reduce, 16 * MIB) for rank in ranks))
    getattr(victim.process, fault)()
    assert survivor.error_of_all_reduce(16 * MIB)
    assert f"nccl-{victim.process.pid}" in (tmp_path / "0.log").read_text()
