"""What a future's callback may do, and the order that its collectives get."""

import contextlib
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from crossdock.distributed import GroupError, RankTimeout
from harness.waiting import MAX_WAIT, eventually, pause_briefly
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power_sgd

from distributed.rank import assert_same_bits


def summed(value):
    return dist.all_reduce(torch.tensor(value), async_op=True).get_future()


def sum_in_a_callback(_):
    return summed(1).wait()[0].item()


def post_sum():
    return dist.all_reduce(torch.tensor(100), async_op=True)


def sum_twice_in_callbacks(_):
    future = summed(10)
    if dist.get_rank() == 0:
        future.wait()
    return future.then(sum_in_a_callback).wait()


def post_behind(callback, at_once):
    future = summed(0)
    if at_once:
        future.wait()
    return future.then(callback), post_sum()


@pytest.mark.parametrize("callback", [sum_in_a_callback, sum_twice_in_callbacks])
def test_a_callback_that_waits_keeps_the_place_of_one_that_runs_at_once(world, callback):
    *early, last = world.form(3).processes
    posted = [process.run(post_behind, callback, False) for process in early]
    for chained, work in [*posted, last.run(post_behind, callback, True)]:
        assert (chained.wait(), work.result()[0].item()) == (3, 300)


def attach_late(derived):
    future = summed(0).then(lambda _: None) if derived else summed(0)
    work = post_sum()
    return future.then(sum_in_a_callback), work


@pytest.mark.parametrize("derived", [False, True])
def test_an_order_that_ranks_could_disagree_on_fails_before_any_sum_is_wrong(world, derived):
    first, second = world.form(2).processes
    chained, work = first.run(attach_late, derived)
    second.run(dist.all_reduce, torch.tensor(0))
    with pytest.raises(GroupError, match="may disagree on their order"):
        second.run(sum_and_check, [100, 1])
    with pytest.raises(RuntimeError, match="may disagree on their order"):
        chained.wait()
    with contextlib.suppress(GroupError):
        assert work.result()[0].item() == 200


def sum_and_check(values):
    for value in values:
        tensor = torch.tensor(value)
        dist.all_reduce(tensor)
        assert tensor.item() == 2 * value


def attach_one_callback_out_of_order():
    done, pending = dist.barrier(async_op=True), []
    done.wait()

    def later(_):
        pending.append(post_sum())

    chained = summed(0).then(later)
    done.get_future().then(later)
    return chained


def test_a_callback_does_not_overtake_another_run_of_itself(world):
    first, second = world.form(2).processes
    first.send(attach_one_callback_out_of_order)
    second.run(dist.barrier)
    chained = first.receive()
    second.run(summed, 0)
    with pytest.raises(RuntimeError, match="may disagree on their order"):
        chained.wait()


def wait_for_a_later_collective(way):
    earlier = summed(0) if way == "future" else summed(0).then(lambda _: None)
    work = post_sum()
    wait = work.get_future().wait if way == "future" else work.result
    return earlier.then(lambda _: wait()[0].item())


@pytest.mark.parametrize("way", ["future", "work"])
def test_a_callback_may_wait_for_a_later_collective(world, way):
    first, second = world.form(2).processes
    chained = first.run(wait_for_a_later_collective, way)
    second.run(sum_and_check, [0, 100])
    assert chained.wait() == 200


def post_and_wait_twice():
    for _ in range(2):
        dist.all_reduce(torch.tensor(1))


def post_behind_a_slow_callback():
    may_return = threading.Event()
    summed(0).then(lambda _: may_return.wait(MAX_WAIT))
    return may_return, post_sum()


@pytest.mark.parametrize("returns", [True, False])
def test_a_collective_waits_for_earlier_callbacks_until_its_timeout(world, returns):
    first, second = world.form(2).processes
    may_return, work = first.run(post_behind_a_slow_callback)
    second.run(dist.all_reduce, torch.tensor(0))
    second.run(post_sum)
    pause_briefly()
    assert not work.is_completed()
    if returns:
        may_return.set()
        assert work.result()[0].item() == 200
    else:
        with pytest.raises(RankTimeout, match="the callback of an earlier future"):
            work.wait(timedelta(seconds=0.01))
        may_return.set()


def one_bucket_at_a_time(hook):
    def waiting(state, bucket):
        future = hook(state, bucket)
        future.wait()
        return future

    return waiting


def gradients_with(hook, state, device):
    torch.manual_seed(dist.get_rank())
    layers = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(4))).to(device)
    model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.001)
    model.register_comm_hook(state, hook)
    for inputs in torch.randn(5, 4, 32).to(device):
        model.zero_grad()
        model(inputs).square().mean().backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def train_with_torchs_hooks(device):
    def state():
        return power_sgd.PowerSGDState(None, start_powerSGD_iter=2)

    results = []
    for hook, make in (
        (power_sgd.powerSGD_hook, state),
        (default_hooks.fp16_compress_wrapper(power_sgd.powerSGD_hook), state),
        (default_hooks.fp16_compress_hook, lambda: None),
        (post_localSGD_hook.post_localSGD_hook, lambda: post_localSGD_hook.PostLocalSGDState(None, None, 9)),
    ):
        actual = gradients_with(hook, make(), device)
        assert_same_bits(actual, gradients_with(one_bucket_at_a_time(hook), make(), device))
        results.append(actual.tolist())
    return results


def test_torchs_hooks_work_unchanged(world, device):
    first, second = world.form(2, device).run(train_with_torchs_hooks, device)
    assert first == second


def wait_for_each_other(count):
    group, barrier = dist.group.WORLD, threading.Barrier(count, timeout=MAX_WAIT)
    futures = [
        group.recv(torch.zeros(1), 0).get_future().then(lambda _: barrier.wait()) for _ in range(count)
    ]
    for _ in range(count):
        group.send(torch.zeros(1), 0).wait()
    assert sorted(future.wait() for future in futures) == list(range(count))


def test_any_number_of_callbacks_may_wait_at_once(world):
    world.form(1).run(wait_for_each_other, 70)


def chain_without_the_executor():
    # Python does this when the main thread returns.
    dist.group.WORLD._progress.callback_threads._executor.shutdown()
    return summed(0).then(sum_in_a_callback)


def test_a_callback_may_wait_after_the_main_thread_has_returned(world):
    first, second = world.form(2).processes
    chained = first.run(chain_without_the_executor)
    second.run(post_and_wait_twice)
    assert eventually(chained.done)
    assert chained.wait() == 2
