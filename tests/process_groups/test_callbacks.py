"""What a future's callback may do."""

import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from crossdock.distributed import GroupError, RankTimeout
from harness.waiting import PATIENCE, eventually, linger
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook


def summed(value):
    return dist.all_reduce(torch.tensor(value), async_op=True).get_future()


def sum_in_a_callback(_):
    return summed(1).wait()[0].item()


def post_before_the_callback_does():
    chained = summed(0).then(sum_in_a_callback)
    return chained, dist.all_reduce(torch.tensor(100), async_op=True)


def post_after_the_callback_does():
    dist.all_reduce(torch.tensor(0))
    with pytest.raises(GroupError, match=r"rank 0 gave up: .* may disagree on their order"):
        dist.all_reduce(torch.tensor(1))


def test_an_order_that_ranks_could_disagree_on_fails_before_any_sum_is_wrong(world):
    first, second = world.form(2).processes
    chained, work = first.run(post_before_the_callback_does)
    second.run(post_after_the_callback_does)
    with pytest.raises(RuntimeError, match="may disagree on their order"):
        chained.wait()
    with pytest.raises(GroupError, match="may disagree on their order"):
        work.wait()


def post_around_a_nested_callback():
    """The outer callback has called its collective in time, and sets up the inner one too late."""
    called, overtaken = threading.Event(), threading.Event()

    def outer(_):
        work = dist.all_reduce(torch.tensor(1), async_op=True)
        called.set()
        overtaken.wait(PATIENCE)
        work.get_future().then(sum_in_a_callback)

    return summed(0).then(outer), called, overtaken


def post_sum():
    return dist.all_reduce(torch.tensor(100), async_op=True)


def test_a_collective_waits_also_for_the_callbacks_that_a_callback_sets_up(world):
    first, second = world.form(2).processes
    chained, called, overtaken = first.run(post_around_a_nested_callback)
    second.run(dist.all_reduce, torch.tensor(0))
    assert called.wait(PATIENCE)
    work = first.run(post_sum)
    overtaken.set()
    chained.wait()
    second.send(post_and_wait_twice)
    with pytest.raises(GroupError, match="may disagree on their order"):
        work.wait()
    assert isinstance(world.outcome(second), GroupError)


def post_and_wait_twice():
    for _ in range(2):
        dist.all_reduce(torch.tensor(1))


def post_behind_a_slow_callback():
    gate = threading.Event()
    summed(0).then(lambda _: gate.wait(PATIENCE))
    return gate, post_sum()


@pytest.mark.parametrize("returns", [True, False])
def test_a_collective_waits_for_earlier_callbacks_until_its_timeout(world, returns):
    first, second = world.form(2).processes
    gate, work = first.run(post_behind_a_slow_callback)
    second.run(dist.all_reduce, torch.tensor(0))
    second.run(post_sum)
    linger()
    assert not work.is_completed()
    if returns:
        gate.set()
        assert work.result()[0].item() == 200
    else:
        with pytest.raises(RankTimeout, match="the callback of an earlier future"):
            work.wait(timedelta(seconds=0.01))
        gate.set()


def one_bucket_at_a_time(state, bucket):
    future = powerSGD_hook(state, bucket)
    future.wait()
    return future


def train_with_power_sgd():
    torch.manual_seed(dist.get_rank())
    layers = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(3)))
    model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.001)
    model.register_comm_hook(PowerSGDState(None, start_powerSGD_iter=2), one_bucket_at_a_time)
    for _ in range(4):
        model.zero_grad()
        model(torch.randn(4, 32)).square().mean().backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).tolist()


def test_a_hook_that_waits_for_its_callbacks_may_call_collectives_in_them(world):
    first, second = world.form(2).run(train_with_power_sgd)
    assert first == second


def wait_for_each_other(count):
    group, meeting = dist.group.WORLD, threading.Barrier(count, timeout=PATIENCE)
    futures = [
        group.recv(torch.zeros(1), 0).get_future().then(lambda _: meeting.wait()) for _ in range(count)
    ]
    for _ in range(count):
        group.send(torch.zeros(1), 0).wait()
    assert sorted(future.wait() for future in futures) == list(range(count))


def test_any_number_of_callbacks_may_wait_at_once(world):
    world.form(1).run(wait_for_each_other, 70)


def chain_without_the_executor():
    dist.group.WORLD._driver._callbacks.shutdown()  # as Python does when the main thread returns
    return summed(0).then(sum_in_a_callback)


def test_a_callback_may_wait_after_the_main_thread_has_returned(world):
    first, second = world.form(2).processes
    chained = first.run(chain_without_the_executor)
    second.run(post_and_wait_twice)
    assert eventually(chained.done)
    assert chained.wait() == 2
