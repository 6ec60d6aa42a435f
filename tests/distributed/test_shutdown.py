"""Destroying a group, and losing a rank. These tests end the processes that they use."""

import gc
import logging
import os
import socket
import subprocess
import sys
import threading
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from crossdock.distributed import GroupError, RankLost
from harness.waiting import eventually

from distributed.rank import LARGE, leave


def use_groups():
    for group in (None, dist.new_group([0, 1])):
        dist.all_reduce(torch.ones(LARGE), group=group, async_op=True).get_future().wait()
    leave()
    del group
    gc.collect()


def threads_and_descriptors():
    threads = [thread.name for thread in threading.enumerate()]
    threads += [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
    return [name for name in threads if name.startswith("crossdock")], len(os.listdir("/proc/self/fd"))


def test_destroying_the_groups_leaves_no_thread_or_descriptor(world):
    world.form(2).run(use_groups)
    assert eventually(lambda: not any(threads for threads, _ in world.run(threads_and_descriptors)))
    before = world.run(threads_and_descriptors)
    world.form(2).run(use_groups)
    assert eventually(
        lambda: all(now <= then for now, then in zip(world.run(threads_and_descriptors), before, strict=True))
    )


def prepare():
    """Makes a group for each way of waiting, because a group's first failure ends that group."""
    groups = [dist.new_group([1, 2]) for _ in range(4)]
    if dist.get_rank() == 0:
        return None
    return groups, torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2), process_group=groups[3])


def post_receive(group):
    return dist.irecv(torch.zeros(LARGE), 2, group)


def send_to_the_dead(group):
    dist.send(torch.zeros(1), 2, group)


def receive_from_any(group):
    dist.recv(torch.zeros(1), group=group)


def train(model):
    model(torch.ones(1, 2)).sum().backward()


def exit_with_a_call_pending(rank):
    dist.irecv(torch.zeros(1), 1 - rank, tag=rank)
    sys.exit()


def test_a_dead_rank_is_named_and_the_others_can_exit(world):
    first, second, third = world.form(3).processes
    _, (groups, model), _ = world.run(prepare)
    work = second.run(post_receive, groups[0])
    third.kill()

    calls = (work.wait,), (send_to_the_dead, groups[1]), (receive_from_any, groups[2]), (train, model)
    for call in calls:
        second.send(*call)
        error = world.outcome(second)
        assert isinstance(error, RuntimeError if call[0] is train else RankLost)
        assert "rank 2 has died" in str(error)

    first.run(dist.send, torch.zeros(1), 1)
    second.run(dist.recv, torch.zeros(1), 0)
    for rank, process in enumerate((first, second)):
        process.send(exit_with_a_call_pending, rank)
    assert first.exit_status() == second.exit_status() == 0


def leave_with_messages_undelivered():
    dist.group.WORLD.set_timeout(timedelta(seconds=0.2))
    for count in (1, LARGE):
        dist.isend(torch.zeros(count), 1)
    with pytest.raises(GroupError):
        dist.barrier()
    group, errors = dist.group.WORLD, []
    with (
        mock.patch.object(threading, "excepthook", errors.append),
        mock.patch.object(logging.getLogger("crossdock"), "handle", errors.append),
    ):
        group.shutdown()
    assert not errors
    with pytest.raises(ValueError, match="closed"):
        group._membership.endpoint.export({})


@pytest.mark.parametrize("fate", ["freeze", "kill"])
def test_leaving_beside_a_frozen_or_dead_rank_is_quiet(world, fate):
    first, second = world.form(2).processes
    getattr(second, fate)()
    try:
        first.run(leave_with_messages_undelivered)
    finally:
        if fate == "freeze":
            second.thaw()


@pytest.mark.slow
def test_the_example_runs_under_torchrun():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    example = Path(__file__).parents[2] / "examples" / "data_parallel.py"
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *options, example],
        capture_output=True,
        text=True,
        env=os.environ | {"CROSSDOCK_LISTEN": "127.0.0.1"},
    )
    assert done.returncode == 0, done.stderr
    assert "2 ranks hold the same weights" in done.stdout
