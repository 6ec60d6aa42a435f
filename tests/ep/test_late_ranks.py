"""How long a rank is waited for, and how Ctrl-C ends the wait."""

import contextlib
import datetime
import logging
import signal
import sys
import time
from dataclasses import replace
from unittest import mock

import crossdock
import pytest
import torch
import torch.distributed as dist
from crossdock.ep import ExpertGroup
from crossdock.ep._engines import engines
from crossdock.ep._process_group import timeout_of
from harness.waiting import eventually

from ep import deep_ep_rank
from ep.member import Member, Spec, process_group
from ep.test_failures import SHORT, assert_all_blame, only_dispatch, unchecked_round
from ep.test_results import GROUPINGS, on_each_grouping

AN_HOUR = 3600  # a test in which such a timeout matters hangs


def as_if_by_default(module):
    """A short timeout stands for the default one."""
    return mock.patch(f"crossdock.{module}.is_timeout_set", return_value=False)


def remake(member, store, group_timeout):
    member.group.close()
    members = process_group(store, member.rank, member.spec.ranks)
    with as_if_by_default("ep._group"), mock.patch("ep.member.process_group", return_value=members):
        if group_timeout:
            members.barrier().wait()
            members.options._timeout = datetime.timedelta(seconds=group_timeout)
        member.group = Member(member.rank, member.spec, store).group


def form_by_default(team, spec, group_timeout=None):
    team.form(spec)
    team.run(remake, team.new_store(), group_timeout)
    team.run(Member.round, 0)


def play_round_with_late_rank(team, seconds, **options):
    """Rank 1 holds the GIL for that long first."""
    for rank, process in enumerate(team.processes):
        if rank != 1:
            process.send(Member.round, team.members[rank], 1)
    with team.processes[1].gil_held():
        time.sleep(seconds)
    team.run(Member.round, 1, ranks=[1], **options)
    for process in team.processes[:1] + team.processes[2:]:
        process.receive()


def test_by_default_a_rank_may_be_later_than_the_endpoints_timeout(team):
    team.form(Spec(timeout=None))
    play_round_with_late_rank(team, 11)


@on_each_grouping
def test_a_late_rank_is_waited_for_in_a_dispatch_and_in_a_combine(team, device, grouping):
    form_by_default(team, Spec(device=device, timeout=SHORT[device], **grouping))
    play_round_with_late_rank(team, 1.3 * SHORT[device], delay=1.3 * SHORT[device])


@pytest.mark.parametrize("name", ["mapped", "tcp"])
@pytest.mark.parametrize(("fate", "kind"), [("kill", crossdock.PeerLost), ("freeze", crossdock.Timeout)])
def test_a_late_rank_does_not_hide_a_dead_or_frozen_one(team, device, name, fate, kind):
    form_by_default(
        team, Spec(device=device, timeout=SHORT[device], **GROUPINGS[name] | {"ranks": 3}), AN_HOUR
    )
    getattr(team.processes[2], fate)()
    assert_all_blame(team.attempt(unchecked_round, ranks=[0]), kind, "rank 2 ")


def test_a_late_rank_gets_only_as_long_as_the_process_group_would_give_it(team, device):
    form_by_default(team, Spec(device=device, timeout=SHORT[device]), group_timeout=4)
    errors = team.attempt(unchecked_round, ranks=[0])
    assert_all_blame(errors, crossdock.Timeout, "rank 1 kept rank 0 waiting for as long as the process group")


def go_on_alone(member):
    member.absent = (1,)
    member.round(1)
    return member.group.masked


def test_masking_and_a_timeout_that_is_set_do_not_wait_for_a_late_rank(team):
    form_by_default(team, Spec(timeout=SHORT["cpu"], mask_failures=True), AN_HOUR)
    assert team.run(go_on_alone, ranks=[0]) == [[1]]
    team.form(Spec(timeout=SHORT["cpu"]))
    errors = team.attempt(unchecked_round, ranks=[0])
    assert_all_blame(errors, crossdock.Timeout, "rank 1 kept rank 0 waiting for 1.5 s")


@deep_ep_rank.scenario
def come_late_to_a_call_and_to_a_growth(player):
    with (
        as_if_by_default("deep_ep._engine"),
        mock.patch("crossdock.deep_ep._engine.DEFAULT_TIMEOUT", SHORT["cpu"]),
    ):
        buffer = player.buffer()
    x, ids, weights = player.draw(0)
    for most, delay in ((20, 0), (20, 1.3), (40, 1.3)):
        time.sleep(delay * SHORT["cpu"] * player.rank)
        rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, most, 12, use_fp8=False)
        output = buffer.low_latency_combine(deep_ep_rank.run_slabs(player, rows), ids, weights, handle)[0]
        deep_ep_rank.check(output, player.weighted_sum(x))


def test_deep_ep_waits_for_a_late_rank(team):
    team.play(replace(deep_ep_rank.SPEC, ranks=2), come_late_to_a_call_and_to_a_growth)


def read_timeouts(member):
    dist.init_process_group(
        "gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=datetime.timedelta(hours=2)
    )
    try:
        groups = dist.group.WORLD, dist.new_group(timeout=datetime.timedelta(seconds=77)), None
        return [timeout_of(group, torch.device(kind)) for group in groups for kind in ("cpu", "cuda")]
    finally:
        dist.destroy_process_group()


def test_the_timeout_is_the_process_groups_or_else_torchs_default(team):
    team.form(Spec(ranks=1))
    assert team.run(read_timeouts) == [[7200, 7200, 77, 77, 1800, 1800]]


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


def close_and_count_engines(member):
    member.group.close()
    return member.group._rank.native in engines._open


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
def test_ctrl_c_ends_a_wait_and_the_close_that_follows(team, device, call, frozen, transports):
    team.form(Spec(device=device, timeout=AN_HOUR, transports=transports))
    team.run(only_dispatch)
    if frozen:
        team.processes[1].freeze()
    team.run(press_ctrl_c, call, ranks=[0])
    team.processes[1].thaw()
    assert_all_blame(team.attempt(unchecked_round, ranks=[1]), crossdock.Error, "rank 0 ")
    # The memory that the other rank had mapped is released in the end.
    team.run(close_and_count_engines, ranks=[1])
    assert eventually(lambda: team.run(close_and_count_engines, ranks=[0]) == [False])


@pytest.mark.parametrize("name", ["mapped", "tcp"])
@pytest.mark.parametrize("fate", ["kill", "freeze"])
def test_a_rank_exits_quietly_beside_a_dead_or_frozen_one(team, capfd, name, fate):
    spec = Spec(timeout=SHORT["cpu"], **GROUPINGS[name] | {"ranks": 2})
    team.launcher = ("env",)  # a new process, whose standard error is this test's
    team.form(spec)
    getattr(team.processes[1], fate)()
    assert_all_blame(team.attempt(unchecked_round, ranks=[0]), crossdock.Error, "rank 1 ")
    team.processes[0].send(sys.exit)
    assert team.processes[0].exit_status() == 0
    team.processes[1].kill()
    assert capfd.readouterr().err == ""


def press_ctrl_c_in_the_set_up(rank, spec, store):
    members = process_group(store, rank, spec.ranks)
    if rank == 0:
        with signal_soon(signal.default_int_handler), pytest.raises(KeyboardInterrupt):
            ExpertGroup(members, 2, 8, 1, 1, device="cpu", listen="127.0.0.1")
        dist.FileStore(f"{store}-done", 2).set("done", "")
    else:
        dist.FileStore(f"{store}-done", 2).wait(["done"])


def test_ctrl_c_ends_the_set_up(team):
    team.play(Spec(), press_ctrl_c_in_the_set_up)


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
def test_a_signal_handler_may_close_a_group_that_is_waiting(team, device, rejoins):
    team.form(Spec(device=device, timeout=AN_HOUR))
    team.run(Member.round, 0)
    team.run(make_next_process_group, team.new_store())
    team.run(close_from_a_signal_handler, rejoins, ranks=[0])
    assert team.run(close_and_count_engines, ranks=[1]) == [False]


def close_over_a_waiting_kernel(member, how):
    """On another stream than the closer's; a graph's is one that the group has never seen."""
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
def test_close_does_not_wait_for_a_late_rank_beyond_the_timeout(team, how):
    form_by_default(team, Spec(device="cuda", timeout=SHORT["cuda"]), AN_HOUR)
    team.run(close_over_a_waiting_kernel, how, ranks=[0])
    assert_all_blame(team.attempt(unchecked_round, ranks=[1]), crossdock.Error, "rank 0 ")
