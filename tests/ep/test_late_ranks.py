"""How long a rank is waited for, and how Ctrl-C ends the wait."""

import contextlib
import datetime
import logging
import signal
import sys
import time
from unittest import mock

import crossdock
import pytest
import torch
import torch.distributed as dist
from crossdock.ep import ExpertGroup
from crossdock.ep._open_groups import open_groups
from crossdock.ep._process_group import timeout_of
from harness.waiting import eventually

from ep.faults import SHORT_TIMEOUT, assert_all_raise, failing_round, only_dispatch
from ep.member import TOPOLOGIES, Member, Spec, on_each_topology, process_group

AN_HOUR = 3600  # A test hangs if it ever waits for this timeout.


def remake(member, store, group_timeout):
    member.group.close()
    members = process_group(store, member.rank, member.spec.ranks)
    # The group then treats the short timeout of its spec as if that were the default one.
    with (
        mock.patch("crossdock.ep._group.is_timeout_set", return_value=False),
        mock.patch("ep.member.process_group", return_value=members),
    ):
        if group_timeout:
            members.barrier().wait()
            members.options._timeout = datetime.timedelta(seconds=group_timeout)
        member.group = Member(member.rank, member.spec, store).group


def start_with_default_timeouts(job, spec, group_timeout=None):
    job.start(spec)
    job.run(remake, job.new_store(), group_timeout)
    job.run(Member.round, 0)


def run_round_with_late_rank(job, seconds, **options):
    """Runs a round, before which rank 1 holds the GIL for that long."""
    for rank, process in enumerate(job.processes):
        if rank != 1:
            process.send(Member.round, job.members[rank], 1)
    with job.processes[1].gil_held():
        time.sleep(seconds)
    job.run(Member.round, 1, ranks=[1], **options)
    for process in job.processes[:1] + job.processes[2:]:
        process.receive()


def test_by_default_a_rank_may_be_later_than_the_endpoints_timeout(job):
    job.start(Spec(timeout=None))
    run_round_with_late_rank(job, 11)


@on_each_topology
def test_a_late_rank_is_waited_for_in_a_dispatch_and_in_a_combine(job, device, topology):
    start_with_default_timeouts(job, Spec(device=device, timeout=SHORT_TIMEOUT[device], **topology))
    run_round_with_late_rank(job, 1.3 * SHORT_TIMEOUT[device], delay=1.3 * SHORT_TIMEOUT[device])


@pytest.mark.parametrize("name", ["mapped", "tcp"])
@pytest.mark.parametrize(("fault", "kind"), [("kill", crossdock.PeerLost), ("freeze", crossdock.Timeout)])
def test_a_late_rank_does_not_hide_a_dead_or_frozen_one(job, device, name, fault, kind):
    start_with_default_timeouts(
        job, Spec(device=device, timeout=SHORT_TIMEOUT[device], **TOPOLOGIES[name] | {"ranks": 3}), AN_HOUR
    )
    getattr(job.processes[2], fault)()
    assert_all_raise(job.try_run(failing_round, ranks=[0]), kind, "rank 2 ")


def test_a_late_rank_gets_only_as_long_as_the_process_group_would_give_it(job, device):
    start_with_default_timeouts(job, Spec(device=device, timeout=SHORT_TIMEOUT[device]), group_timeout=4)
    errors = job.try_run(failing_round, ranks=[0])
    assert_all_raise(errors, crossdock.Timeout, "rank 1 kept rank 0 waiting for as long as the process group")


def go_on_alone(member):
    member.absent = (1,)
    member.round(1)
    return member.group.masked


def test_masking_and_a_timeout_that_is_set_do_not_wait_for_a_late_rank(job):
    start_with_default_timeouts(job, Spec(timeout=SHORT_TIMEOUT["cpu"], mask_failures=True), AN_HOUR)
    assert job.run(go_on_alone, ranks=[0]) == [[1]]
    job.start(Spec(timeout=SHORT_TIMEOUT["cpu"]))
    errors = job.try_run(failing_round, ranks=[0])
    assert_all_raise(errors, crossdock.Timeout, "rank 1 kept rank 0 waiting for 1.5 s")


def read_timeouts(member):
    dist.init_process_group(
        "gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=datetime.timedelta(hours=2)
    )
    try:
        groups = dist.group.WORLD, dist.new_group(timeout=datetime.timedelta(seconds=77)), None
        return [timeout_of(group, torch.device(kind)) for group in groups for kind in ("cpu", "cuda")]
    finally:
        dist.destroy_process_group()


def test_the_timeout_is_the_process_groups_or_else_torchs_default(job):
    job.start(Spec(ranks=1))
    assert job.run(read_timeouts) == [[7200, 7200, 77, 77, 1800, 1800]]


@contextlib.contextmanager
def signal_soon(handler):
    previous = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.3)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def press_ctrl_c(member, call):
    group, batches = member.group, member.batches(1)
    calls = {
        "dispatch": lambda: member.dispatch(batches),
        "wait": lambda: member.dispatch(batches, wait=False).wait(),
        "combine": lambda: group.combine(member.kept.tokens, member.kept),
        "close": lambda: None,
    }
    with mock.patch.object(logging.getLogger("crossdock"), "log") as log:
        with signal_soon(signal.default_int_handler), pytest.raises(KeyboardInterrupt), group:
            calls[call]()
        group.close()
    assert [entry for entry in log.call_args_list if entry.args[0] >= logging.WARNING] == []


def close_and_report_if_still_open(member):
    member.group.close()
    return member.group._communicator.native in open_groups._open


@pytest.mark.parametrize(
    ("call", "frozen", "transports"),
    [
        ("dispatch", False, None),
        ("dispatch", True, ("tcp",)),
        ("wait", True, None),
        ("combine", False, ("tcp",)),
        ("combine", True, None),
        ("close", False, None),
        ("close", True, None),
        ("close", True, ("tcp",)),
    ],
)
def test_ctrl_c_ends_a_wait_and_the_close_that_follows(job, device, call, frozen, transports):
    job.start(Spec(device=device, timeout=AN_HOUR, transports=transports))
    job.run(only_dispatch)
    if frozen:
        job.processes[1].freeze()
    job.run(press_ctrl_c, call, ranks=[0])
    job.processes[1].thaw()
    assert_all_raise(job.try_run(failing_round, ranks=[1]), crossdock.Error, "rank 0 ")
    # The memory that the other rank had mapped is released in the end.
    job.run(close_and_report_if_still_open, ranks=[1])
    assert eventually(lambda: job.run(close_and_report_if_still_open, ranks=[0]) == [False])


@pytest.mark.parametrize("name", ["mapped", "tcp"])
@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_a_rank_exits_quietly_beside_a_dead_or_frozen_one(job, capfd, name, fault):
    spec = Spec(timeout=SHORT_TIMEOUT["cpu"], **TOPOLOGIES[name] | {"ranks": 2})
    job.launcher = ("env",)  # A launcher forces new processes, whose standard error is this test's.
    job.start(spec)
    getattr(job.processes[1], fault)()
    assert_all_raise(job.try_run(failing_round, ranks=[0]), crossdock.Error, "rank 1 ")
    job.processes[0].send(sys.exit)
    assert job.processes[0].exit_status() == 0
    job.processes[1].kill()
    assert capfd.readouterr().err == ""


def press_ctrl_c_in_the_set_up(rank, spec, store):
    members = process_group(store, rank, spec.ranks)
    if rank == 0:
        with signal_soon(signal.default_int_handler), pytest.raises(KeyboardInterrupt):
            ExpertGroup(members, 2, 8, 1, 1, device="cpu", listen="127.0.0.1")
        dist.FileStore(f"{store}-done", 2).set("done", "")
    else:
        dist.FileStore(f"{store}-done", 2).wait(["done"])


def test_ctrl_c_ends_the_set_up(job):
    job.run_program(Spec(), press_ctrl_c_in_the_set_up)


def close_from_a_signal_handler(member, rejoins):
    def handler(*details):
        assert rejoins or member.group.stats()["nodes"] == [0, 0]
        member.group.close()

    with signal_soon(handler), pytest.raises(crossdock.Cancelled, match="closed while"):
        member.group.rejoin(member.next_group) if rejoins else member.round(1)
    with pytest.raises(ValueError, match="closed"):
        member.round(1)


def make_next_process_group(member, store):
    member.next_group = process_group(store, member.rank, member.spec.ranks)
    member.next_group.barrier().wait()


@pytest.mark.parametrize("rejoins", [False, True], ids=["call", "rejoin"])
def test_a_signal_handler_may_close_a_group_that_is_waiting(job, device, rejoins):
    job.start(Spec(device=device, timeout=AN_HOUR))
    job.run(Member.round, 0)
    job.run(make_next_process_group, job.new_store())
    job.run(close_from_a_signal_handler, rejoins, ranks=[0])
    assert job.run(close_and_report_if_still_open, ranks=[1]) == [False]


def close_over_a_waiting_kernel(member, how):
    """The kernel is not on the closing stream. For a graph, it is on one that the group has never seen."""
    inputs = member.batches(1, [20, 20])[member.rank].to("cuda")
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    if how == "graph":
        with torch.cuda.graph(graph):
            routed = member.group.dispatch(*inputs, exact=False)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        if how == "graph":
            graph.replay()
        else:
            routed = member.group.dispatch(*inputs, exact=False)
    if how == "ctrl-c":
        with signal_soon(signal.default_int_handler), pytest.raises(KeyboardInterrupt):
            member.group.close()
        member.group.close()
    else:
        with pytest.raises(crossdock.Cancelled, match="closed while"):
            member.group.close()
    assert routed.tokens.isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["call", "graph", "ctrl-c"])
def test_close_does_not_wait_for_a_late_rank_beyond_the_timeout(job, how):
    start_with_default_timeouts(job, Spec(device="cuda", timeout=SHORT_TIMEOUT["cuda"]), AN_HOUR)
    job.run(close_over_a_waiting_kernel, how, ranks=[0])
    assert_all_raise(job.try_run(failing_round, ranks=[1]), crossdock.Error, "rank 0 ")
