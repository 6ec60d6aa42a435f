"""Bad calls, ranks that disagree, and ranks that are late."""

import os
import struct
from datetime import timedelta

import crossdock
import pytest
import torch
import torch.distributed as dist
from crossdock._native import WIRE_VERSION
from crossdock.distributed import GroupError, Mismatch, RankLost, RankTimeout
from crossdock.distributed._group import ProcessGroup
from crossdock.distributed._messages import Ack, Eager, Leave, pack
from harness.tickets import with_checksum
from harness.waiting import eventually, pause_briefly
from torch._subclasses import FakeTensorMode
from torch.distributed.tensor import DeviceMesh, DTensor

from distributed.rank import LARGE, SMALL, all_gather_single, leave, reduce_scatter_single

SHORT_TIMEOUT = timedelta(seconds=0.2)


def call_badly():
    one, two = torch.ones(4), [torch.ones(4), torch.ones(4)]
    freed = torch.ones(4)
    freed.untyped_storage().resize_(0)
    missing = {
        "all_reduce of 2 tensors": lambda: dist.group.WORLD.allreduce(two),
        "all_reduce of sparse tensors with MAX": lambda: dist.all_reduce(one.to_sparse(), dist.ReduceOp.MAX),
        "broadcast of sparse": lambda: dist.broadcast(one.to_sparse(), 0),
        "all_reduce with BAND of float32": lambda: dist.all_reduce(one, dist.ReduceOp.BAND),
        "all_reduce with AVG of int64": lambda: dist.all_reduce(one.long(), dist.ReduceOp.AVG),
        "all_reduce with PREMUL_SUM": lambda: dist.all_reduce(one, dist._make_nccl_premul_sum(2.0)),
    }
    for name, call in missing.items():
        with pytest.raises(NotImplementedError, match=f"crossdock has no {name}"):
            call()
    wrong = {
        "for each of 2 ranks": lambda: dist.all_gather([one], one),
        "must have 8 elements": lambda: all_gather_single(torch.ones(7), one),
        "one dtype": lambda: reduce_scatter_single(one, torch.ones(8).double()),
        "split evenly": lambda: dist.all_to_all_single(torch.ones(3), torch.ones(3)),
        "add up to 4": lambda: dist.all_to_all_single(one, one, [5, -1], [2, 2]),
        "sends itself": lambda: dist.all_to_all_single(one, one, [1, 3], [2, 2]),
        "sends itself 4 elements and expects 3": lambda: dist.all_to_all([torch.ones(3)] * 2, two),
        "1 inputs and 2 outputs": lambda: dist.group.WORLD.all_gather_single_coalesced(two, [one]),
        "must have 1 tensors": lambda: dist.group.WORLD.allgather_coalesced([two, two], [one]),
        "needs one device": lambda: dist.group.WORLD.allreduce_coalesced([one, one.to("meta")]),
        "reduce names rank 2": lambda: dist.group.WORLD.reduce(one, 2),
        "expanded": lambda: dist.all_reduce(torch.ones(1).expand(4)),
        "freed or resized": lambda: dist.all_reduce(freed),
        "rank 2 of a group of 2": lambda: dist.send(one, 2),
    }
    for text, call in wrong.items():
        with pytest.raises(ValueError, match=text):
            call()
    with FakeTensorMode():
        fake = torch.ones(4)
    for tensor in (fake, DTensor.from_local(one, DeviceMesh.from_group(dist.group.WORLD, "cpu"))):
        with pytest.raises(TypeError, match=f"all_reduce is of the class {type(tensor).__name__}"):
            dist.group.WORLD.allreduce([tensor])
    dist.all_reduce(one)
    assert one.tolist() == [2] * 4


def test_a_bad_call_raises_by_name_and_leaves_the_group_usable(world):
    world.form(2).run(call_badly)


DISAGREEMENTS = {
    "size": lambda t, differs: dist.all_reduce(t[differs:]),
    "dtype": lambda t, differs: dist.broadcast(t.view(torch.int32) if differs else t, 0),
    "op": lambda t, differs: dist.all_reduce(t, dist.ReduceOp.MAX if differs else dist.ReduceOp.SUM),
    "root": lambda t, differs: dist.broadcast(t, differs),
    "call": lambda t, differs: dist.barrier() if differs else dist.all_reduce(t),
    "coalesced": lambda t, differs: dist.group.WORLD.allreduce_coalesced(
        t.tensor_split([2 + differs])
    ).wait(),
    "part": lambda t, differs: dist.all_gather([t[differs:].clone() for _ in range(3)], t[differs:]),
}


def disagree(name, count, device):
    tensor = torch.ones(count, device=device)
    with pytest.raises(Mismatch, match="rank 1"):
        DISAGREEMENTS[name](tensor, int(dist.get_rank() == 1))
    assert tensor.unique().tolist() == [1]
    with pytest.raises(Mismatch, match="failed group"):
        dist.barrier()
    assert eventually(lambda: dist.group.WORLD.stats()["tickets"] == 0)


@pytest.mark.parametrize("name", DISAGREEMENTS)
def test_every_rank_learns_of_a_disagreement(world, device, name):
    for count in (SMALL, LARGE):
        world.form(3, device).run(disagree, name, count, device)
        world.run(leave)


def send_too_much():
    tensor = torch.full((LARGE + 1,), float(dist.get_rank()))
    with pytest.raises(Mismatch, match=r"rank 0 is in .*262,148 x float32.* rank 1 in .*262,147"):
        dist.send(tensor, 1) if dist.get_rank() == 0 else dist.recv(tensor[:-1], 0)
    assert tensor.unique().tolist() == [dist.get_rank()]


def test_a_receive_of_another_size_fails_both_sides(world):
    world.form(2).run(send_too_much)


@pytest.mark.parametrize("tensor", [torch.zeros(3), torch.zeros(2, dtype=torch.int32)], ids=["size", "dtype"])
def test_a_small_message_that_has_come_is_checked_too(world, tensor):
    first, second = world.form(2).processes
    first.run(dist.send, torch.ones(2), 1)
    with pytest.raises(Mismatch, match=r"rank 0 is in .*2 x float32"):
        second.run(dist.recv, tensor, 0)


def reduce_with_a_short_timeout(device):
    dist.group.WORLD.set_timeout(SHORT_TIMEOUT)
    dist.all_reduce(torch.ones(LARGE, device=device))


@pytest.mark.parametrize("frozen", [False, True])
def test_a_silent_rank_is_named_at_the_timeout(world, device, frozen):
    silent = world.form(3, device).processes[1]
    if frozen:
        silent.freeze()
    errors = world.attempt(reduce_with_a_short_timeout, device, ranks=[0, 2])
    silent.thaw()
    errors += world.attempt(reduce_with_a_short_timeout, device, ranks=[1])
    for error in errors:
        assert isinstance(error, RankTimeout)
    for error in errors[:2]:
        assert "after 0.2 s, waiting for rank" in str(error)
        assert "1" in str(error).rpartition("waiting for")[2]


def monitor(timeout):
    dist.group.WORLD.monitored_barrier(timeout)


def test_a_monitored_barrier_names_every_missing_rank(world):
    first, *_ = world.form(3).processes
    world.run(monitor, None)
    with pytest.raises(RankTimeout, match=r"Rank 0 timed out .* 0.2 s. Ranks 1, 2 failed to pass"):
        first.run(monitor, SHORT_TIMEOUT)


def join_alone():
    ProcessGroup(dist.HashStore(), 0, 3, SHORT_TIMEOUT)


def test_ranks_that_never_join_are_named(world):
    with pytest.raises(RankTimeout, match="ranks 1, 2 did not join"):
        world.form(1).run(join_alone)


def join_a_rank_of_another_version(version):
    with crossdock.Endpoint() as other:
        ticket = bytearray(other.export({})[:-8])
        struct.pack_into("<I", ticket, 4, version)
        store = dist.HashStore()
        store.set("crossdock/1", with_checksum(ticket))
        ProcessGroup(store, 0, 2)


def test_a_rank_of_another_wire_version_is_refused_at_once(world):
    world.form(1)
    for version in (WIRE_VERSION - 1, WIRE_VERSION + 1):
        with pytest.raises(
            Mismatch, match=f"rank 1 does not run the same release.* {version},.* {WIRE_VERSION}"
        ):
            world.run(join_a_rank_of_another_version, version)


def sum_ones():
    tensor = torch.ones(LARGE)
    dist.all_reduce(tensor)
    return tensor.unique().tolist()


def shorten_the_endpoint_timeout():
    leave()
    os.environ["CROSSDOCK_TIMEOUT"] = "0.05"


def test_a_rank_that_is_late_or_frozen_for_a_while_is_waited_for(world):
    world.form(2).run(shorten_the_endpoint_timeout)
    first, second = world.form(2).processes
    with second.frozen():
        first.send(sum_ones)
        for _ in range(3):
            pause_briefly()
    pause_briefly()
    assert second.run(sum_ones) == first.receive() == [2]


def time_out(function, device):
    tensor = torch.zeros(LARGE, device=device)
    with pytest.raises(RankTimeout, match="waiting for rank 1"):
        function(tensor, 1).wait(SHORT_TIMEOUT)
    assert eventually(lambda: dist.group.WORLD.stats()["tickets"] == 0)
    return tensor.fill_(7)


def call_too_late(function, device):
    tensor = torch.ones(LARGE, device=device)
    with pytest.raises(RankTimeout, match="rank 0 gave up"):
        function(tensor, 0)
    assert tensor.unique().tolist() == [1]


@pytest.mark.parametrize(("early", "late"), [(dist.isend, dist.recv), (dist.irecv, dist.send)])
def test_nothing_moves_after_a_timeout(world, device, early, late):
    first, second = world.form(2, device).processes
    tensor = first.run(time_out, early, device)
    second.run(call_too_late, late, device)
    assert tensor.unique().tolist() == [7]


def post_barrier():
    return dist.barrier(async_op=True)


def test_ctrl_c_ends_a_wait_and_tells_the_others(world):
    first, second = world.form(2).processes
    work = first.run(post_barrier)
    first.send(work.wait)
    pause_briefly()
    first.interrupt()
    assert isinstance(world.outcome(first), KeyboardInterrupt)
    assert work.is_completed()
    with pytest.raises(GroupError, match=r"rank 0 gave up: .*KeyboardInterrupt"):
        second.run(dist.recv, torch.zeros(1), 0)


def test_a_rank_that_has_left_fails_only_what_needs_it(world):
    first, second, third = world.form(3).processes
    third.run(dist.send, torch.zeros(1), 0)
    third.run(leave)
    assert first.run(dist.recv, torch.zeros(1)) == 2
    first.send(dist.recv, torch.zeros(1))
    pause_briefly()
    second.run(dist.send, torch.zeros(1), 0)
    assert first.receive() == 1
    with pytest.raises(RankLost, match="rank 2 has left"):
        first.run(dist.barrier)


RECEIVE = "send/recv(256 x uint8, tag 0)"
MALFORMED = [
    ("sends 1 bytes where rank 0 expects 256", pack(Eager(0, 0, RECEIVE, b"x"))),
    ("sends 257 bytes where rank 0 expects 256", pack(Eager(0, 0, RECEIVE, b"x" * 257))),
    ("not plain msgpack", pack(Eager(0, 0, RECEIVE, b"x" * 256))[:-1]),
    ("not plain msgpack", pack(Eager(0, 0, RECEIVE, b"x" * 256)) + b"x"),
    ("an unknown sender", pack(Eager(1, 0, RECEIVE, b"x" * 256))),
    (r"malformed: .*sender", pack(Eager(-1, 0, RECEIVE, b"x" * 256))),
    (r"malformed: .*number", pack(Eager(0, 0, RECEIVE, b"x" * 256, -1))),
    ("an unknown serial", pack(Ack(0, 99))),
    (r"malformed: .*error", pack(Leave(0, 99, ""))),
    (r"malformed: .*kind", pack(Ack(0, 0)).replace(b"\xa3ack", b"\xa3nak")),
]


def receive_malformed_messages():
    for text, payload in MALFORMED:
        group, tensor = dist.new_group(), torch.zeros(256, dtype=torch.uint8)
        group._membership.notify(0, payload).wait()
        with pytest.raises(GroupError, match=text):
            group.recv([tensor], 0).wait()
        assert not tensor.any()


def test_a_malformed_message_fails_the_group_and_lands_nowhere(world):
    world.form(1).run(receive_malformed_messages)
