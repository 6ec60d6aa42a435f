"""Bad input, and ranks that die, stop or fall out of step."""

import time
from pathlib import Path

import crossdock
import pytest
import torch

from ep.faults import SHORT_TIMEOUT, assert_all_raise, failing_round, only_dispatch
from ep.member import TOPOLOGIES, Member, Spec, on_each_topology, process_group


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("hidden", 128),
        ("dtype", torch.float16),
        ("num_experts", 12),
        ("top_k", 2),
        ("max_tokens", 21),
        ("fp8", True),
    ],
)
def test_ranks_that_disagree_are_all_told_the_field(job, field, value):
    for error in job.start(Spec(ranks=3), {2: {field: value}}):
        assert isinstance(error, ValueError)
        assert f"disagree on {field}: " in str(error)
        assert str(error).endswith("on rank 2")


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ({"top_k": 33}, "top_k must be from 1 to 32, not 33"),
        ({"hidden": 0}, "hidden must be from 1"),
        ({"hidden": 2.5}, "hidden must be a whole number"),
        ({"num_experts": 4098}, "num_experts must be from 1 to 4,096"),
        ({"output_hidden": 0}, "output_hidden must be a positive whole number"),
        ({"num_local_experts": 11}, "at least 12, for 24 experts on 2 ranks"),
        ({"dtype": torch.int8}, "not int8"),
        ({"device": "meta"}, "'meta'"),
        ({"transports": ["pigeon"]}, "'pigeon'"),
        ({"align": 4, "expand": False}, "align needs expand"),
    ],
)
def test_one_ranks_bad_argument_is_raised_by_all(job, override, words):
    for error in job.start(Spec(), {1: override}):
        assert isinstance(error, ValueError)
        assert str(error).startswith("on rank 1, ")
        assert words in str(error)


def test_the_ranks_must_have_room_for_the_experts_and_share_a_transport(job):
    with pytest.raises(ValueError, match="a multiple of the ranks, must be from 1 to 4,096, not 4098"):
        job.start(Spec(ranks=3, experts=4096))
    for error in job.start(Spec(transports=("tcp",)), {1: {"transports": ["shm"]}}):
        assert isinstance(error, crossdock.NoRoute)


def make_bad_calls(member):
    group = member.group
    x, experts, weights = member.batches(1, [20, 20])[member.rank].to(member.spec.device)
    for arguments, error, words in [
        ((x.float(), experts, weights), TypeError, "x must be of dtype bfloat16, not float32"),
        ((x, weights, weights), TypeError, "topk_idx must be of dtype int64 or int32"),
        ((x[:, :8], experts, weights), ValueError, r"x must have the shape \[any, 256\]"),
        ((x, experts[1:], weights), ValueError, r"topk_idx must have the shape \[20, 4\]"),
        ((x.to("meta"), experts, weights), ValueError, "not on meta"),
        ((x.tolist(), experts, weights), TypeError, "not list"),
    ]:
        with pytest.raises(error, match=words):
            group.dispatch(*arguments)
    with pytest.raises(ValueError, match=r"40 tokens.*max_tokens is 20"):
        group.dispatch(*(part.repeat(2, 1) for part in (x, experts, weights)), exact=False)

    first, second = (group.dispatch(x, experts, weights, wait=False) for _ in range(2))
    routed = second.wait()
    with pytest.raises(ValueError, match="at most two are in flight"):
        group.dispatch(x, experts, weights)
    first.wait()
    with pytest.raises(TypeError, match="not Pending"):
        group.combine(routed.tokens, first)
    with pytest.raises(ValueError, match="expert_output must have the shape"):
        group.combine(routed.tokens[1:], routed)
    member.kept = routed


def combine_what_was_kept(member):
    return member.group.combine(member.kept.tokens, member.kept)


def test_a_bad_call_names_its_cause_and_leaves_the_group_working(job, device):
    job.start(Spec(device=device))
    job.run(make_bad_calls)
    job.run(Member.round, 2)
    job.run(Member.rejoin, job.new_store())
    with pytest.raises(ValueError, match="stale"):
        job.run(combine_what_was_kept)
    job.run(Member.round, 3)


@pytest.mark.parametrize("expert", [24, -2, 1 << 32])
def test_an_expert_out_of_range_is_refused_at_the_call_on_the_cpu(job, expert):
    job.start(Spec())
    with pytest.raises(ValueError, match=f"token 3 has the expert id {expert}, outside -1 to 23"):
        job.run(failing_round, expert, ranks=[1])
    job.run(Member.round, 1)


@pytest.mark.gpu
@on_each_topology
@pytest.mark.parametrize(("expert", "exact"), [(24, True), (1 << 32, False)])
def test_an_expert_out_of_range_fails_the_round_on_every_gpu(job, topology, expert, exact):
    job.start(Spec(device="cuda", **topology))
    errors = job.try_run(failing_round, exact=exact, each={1: {"bad_expert": expert}})
    assert_all_raise(errors, crossdock.Error, "rank 1 gave an expert id outside -1 to 23")
    job.run(Member.rejoin, job.new_store())
    job.run(Member.round, 1)


def combine_one_of_two(member):
    batches = member.batches(1, [5] * member.spec.ranks)
    routed = [member.dispatch(batches), member.dispatch(batches)][member.rank == 1]
    assert member.group.combine(routed.tokens, routed).isnan().all()
    member.group.check()


@on_each_topology
def test_ranks_that_combine_different_dispatches_get_an_error_and_no_sums(job, device, topology):
    job.start(Spec(device=device, **topology))
    for error in job.try_run(combine_one_of_two):
        assert "combined different dispatches" in str(error)


def fail_to_combine(member):
    assert combine_what_was_kept(member).isnan().all()
    member.group.check()


@on_each_topology
@pytest.mark.parametrize(("fault", "kind"), [("kill", crossdock.PeerLost), ("freeze", crossdock.Timeout)])
@pytest.mark.parametrize("before", ["dispatch", "combine"])
def test_every_survivor_names_a_dead_or_silent_rank(job, device, topology, fault, kind, before):
    spec = Spec(device=device, timeout=SHORT_TIMEOUT[device], **topology)
    job.start(spec)
    job.run(Member.round, 1)
    if before == "combine":
        job.run(only_dispatch)
    getattr(job.processes[2], fault)()
    survivors = [rank for rank in range(spec.ranks) if rank != 2]
    errors = job.try_run(failing_round if before == "dispatch" else fail_to_combine, ranks=survivors)
    assert_all_raise(errors, kind, "rank 2 ")
    assert_all_raise(job.try_run(Member.round, 2, ranks=survivors), kind, "rank 2 ")


def receive_after_the_send_has_timed_out(member):
    pending = member.dispatch(member.batches(1), wait=False)
    time.sleep(1.3 * member.spec.timeout)
    pending.wait()


def test_a_rank_whose_transfers_time_out_is_called_silent_and_not_dead(job):
    job.start(Spec(timeout=SHORT_TIMEOUT["cpu"], transports=("tcp",)))
    job.processes[1].freeze()
    errors = job.try_run(receive_after_the_send_has_timed_out, ranks=[0])
    assert_all_raise(errors, crossdock.Timeout, "rank 1 ")


def go_on_without(member, absent):
    member.absent = absent
    try:
        member.every_kind_of_round(1)
    finally:
        assert set(member.group.masked) <= set(absent), "a rank was masked for being slow"
    return member.group.masked


@pytest.mark.parametrize("name", ["mapped", "tcp"])
@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_a_masked_rank_is_left_out_and_rejoins(job, device, name, fault):
    spec = Spec(
        device=device,
        timeout=max(SHORT_TIMEOUT.values()),
        mask_failures=True,
        **TOPOLOGIES[name] | {"ranks": 3},
    )
    job.start(spec)
    assert job.run(go_on_without, ()) == [[]] * 3
    getattr(job.processes[1], fault)()
    assert job.run(go_on_without, (1,), ranks=[0, 2]) == [[1]] * 2

    store = job.new_store()
    if fault == "freeze":
        time.sleep(1.2 * spec.timeout)  # By now, everything that was sent to the rank has timed out.
        job.processes[1].thaw()
        assert_all_raise(job.try_run(failing_round, ranks=[1]), crossdock.Timeout, "rank 1 was too slow")
        job.run(go_on_without, (1,), ranks=[0, 2])
        job.run(Member.rejoin, store)
    else:
        job.processes[1] = job.new_process(spec)
        job.processes[1].send(Member, 1, spec, store)
        job.run(Member.rejoin, store, ranks=[0, 2])
        job.members[1] = job.processes[1].receive()
    assert job.run(go_on_without, ()) == [[]] * 3


def rejoin_as_before(member, store):
    group, communicator = member.group, member.group._communicator
    words = group._sizes.handle_words
    group.rejoin(process_group(store, member.rank, 2), num_local_experts=group.num_local_experts)
    assert group._communicator is communicator
    return group._sizes.handle_words - words


def test_a_rank_may_come_back_on_another_node(job, device):
    spec = Spec(device=device, nodes=(0, 0))
    job.start(spec)
    job.run(Member.round, 1)
    job.processes[1].kill()
    store = job.new_store()
    job.processes[1] = job.new_process(spec)
    job.processes[1].send(Member, 1, spec, store, node=1)
    (growth,) = job.run(rejoin_as_before, store, ranks=[0])
    job.members[1] = job.processes[1].receive()
    assert growth > 0, "a handle also indexes the rows that pass between nodes"
    job.run(Member.round, 2)


def send_only(member):
    member.pending = member.dispatch(member.batches(1, [20] * 3), exact=False, wait=False)
    if member.spec.device == "cuda":
        torch.cuda.synchronize()


def receive_late(member):
    assert member.pending.wait().tokens.isnan().all()
    member.group.check()


def test_a_masked_rank_that_wakes_gets_an_error_and_not_the_rows_of_later_rounds(job, device):
    job.start(Spec(ranks=3, device=device, timeout=SHORT_TIMEOUT[device], mask_failures=True))
    job.run(send_only, ranks=[1])
    job.run(only_dispatch, ranks=[0, 2])
    job.run(go_on_without, (1,), ranks=[0, 2])
    assert_all_raise(job.try_run(receive_late, ranks=[1]), crossdock.Timeout, "rank 1 was too slow")


def keep_a_pending_call(member):
    member.kept = member.dispatch(member.batches(1), wait=False)


def wait_for_what_was_kept(member):
    member.dispatch(member.batches(2), wait=False).wait()
    with pytest.raises(ValueError, match="stale"):
        member.kept.wait()
    del member.kept


def test_a_call_from_before_a_rejoin_is_stale_and_harmless(job, device):
    job.start(Spec(device=device))
    job.run(keep_a_pending_call)
    job.run(Member.rejoin, job.new_store())
    job.run(wait_for_what_was_kept)
    job.run(Member.round, 3)


def drop_a_call(member):
    member.dispatch(member.batches(1, [5, 5]), wait=False)


def test_a_call_that_is_never_waited_for_fails_the_group_on_every_rank(job, device):
    job.start(Spec(device=device))
    job.run(drop_a_call, ranks=[1])
    assert_all_raise(job.try_run(failing_round), crossdock.Error, "rank 1 abandoned a call")


def make_and_drop_groups(member, stores):
    def threads():
        return sum("crossdock" in (task / "comm").read_text() for task in Path("/proc/self/task").iterdir())

    counts = []
    for store in stores:
        Member(member.rank, member.spec, store).round(1)
        counts.append(threads())
    Member(member.rank, member.spec, f"{store}-last").group.close()
    return counts


def test_a_group_that_is_dropped_is_closed_when_the_next_is_made(job):
    job.start(Spec())
    for counts in job.run(make_and_drop_groups, [job.new_store() for _ in range(4)]):
        assert len(set(counts)) == 1
