"""A call runs after the work on its caller's stream, and work that follows its wait runs after the call."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from crossdock.distributed import RankTimeout, _reductions, _tensors

from distributed.rank import LARGE, SMALL, all_gather_single

pytestmark = pytest.mark.gpu

CYCLES = 100_000_000  # A GPU sleeps for about 50 ms.


def late(tensor, value):
    torch.cuda._sleep(CYCLES)
    return tensor.fill_(value)


def behind_slow_work():
    rank = dist.get_rank()
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        for count in (SMALL, 40 * LARGE):
            with torch.cuda.stream(stream):
                tensor, whole = torch.zeros(count, device="cuda"), torch.zeros(2 * count, device="cuda")
                dist.all_reduce(late(tensor, rank + 1))
                assert tensor.unique().tolist() == [3]

                all_gather_single(late(whole, -1), tensor.fill_(rank))
                assert whole.view(2, -1).sum(1).tolist() == [0, count]

                if rank == 0:
                    dist.send(late(tensor, 5), 1)
                    tensor.fill_(-1)
                else:
                    torch.cuda._sleep(3 * CYCLES)
                    before = tensor.clone()
                    dist.recv(tensor, 0)
                    assert (before.unique().tolist(), tensor.unique().tolist()) == ([1], [5])


def test_a_call_reads_and_writes_only_after_earlier_work(world):
    world.form(2, "cuda").run(behind_slow_work)


def on_another_stream():
    first, second = torch.cuda.Stream(), torch.cuda.Stream()
    for finish in (lambda work: work.wait(), lambda work: work.get_future().wait()):
        with torch.cuda.stream(first):
            tensor = torch.zeros(40 * LARGE, 2, device="cuda")[:, 0]
            work = dist.all_reduce(late(tensor, 2), async_op=True)
        with torch.cuda.stream(second):
            finish(work)
            assert tensor.unique().tolist() == [4]
    with torch.cuda.stream(first):
        future = dist.all_reduce(late(tensor, 2), async_op=True).get_future()
        assert future.then(lambda done: late(done.value()[0], 9)).wait().unique().tolist() == [9]


def test_results_are_valid_on_whichever_stream_waits(world):
    world.form(2, "cuda").run(on_another_stream)


def behind_a_stuck_stream():
    tensor = torch.ones(SMALL, device="cuda")
    dist.all_reduce(tensor)  # A first call may wait for the GPU while kernels are loaded.
    torch.cuda._sleep(30 * CYCLES)
    unstuck = torch.cuda.current_stream().record_event()
    with pytest.raises(RankTimeout, match="this rank's own work"):
        dist.all_reduce(tensor, async_op=True).wait(timedelta(seconds=0.01))
    assert not unstuck.query()
    torch.cuda.synchronize()


def test_a_call_times_out_while_its_callers_stream_is_stuck(world):
    world.form(1, "cuda").run(behind_a_stuck_stream)


def launch_beside_a_running_kernel():
    dtypes = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
    dtypes += (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    pairs = [torch.ones(2, 16, dtype=dtype, device="cuda").unbind() for dtype in dtypes]
    dist.group.WORLD._membership.endpoint.register(pairs[0][0]).close()  # This prepares the GPU.
    with torch.cuda.stream(slow := torch.cuda.Stream()):
        torch.cuda._sleep(30 * CYCLES)
    for first, second in pairs:
        _reductions.reduction_for("a test", None, first.dtype).reduce([first, second], 0, first, None)
        _tensors.fill_from(second, first)
    assert not slow.query()
    torch.cuda.synchronize()
    assert all(second.tolist() == [2] * 16 for _, second in pairs)


def test_the_first_launch_of_a_collectives_kernel_waits_for_no_other_kernel(world):
    world.form(1, "cuda").run(launch_beside_a_running_kernel)


def send_from_a_slow_stream_first():
    if dist.get_rank() == 0:
        slow = dist.isend(late(torch.zeros(SMALL, device="cuda"), 1), 1)
        dist.send(torch.full((SMALL,), 2.0), 1)
        slow.wait()
        return
    for value in (1, 2):
        tensor = torch.zeros(SMALL, device="cuda")
        dist.recv(tensor, 0)
        assert tensor.tolist() == [value] * SMALL


def test_a_send_that_is_ready_does_not_overtake_one_that_is_not(world):
    world.form(2, "cuda").run(send_from_a_slow_stream_first)


def ask_a_callback_for_its_device():
    group, last, seen = dist.group.WORLD, torch.cuda.device_count() - 1, []
    future = group.recv(torch.zeros(SMALL, device=f"cuda:{last}"), 0).get_future()
    chained = future.then(lambda _: seen.append(torch.cuda.current_device()))
    group.send(torch.ones(SMALL), 0).wait()
    chained.wait()
    assert seen == [last]


def test_a_callback_runs_on_its_tensors_device(world):
    """This test can fail only on a machine with two GPUs."""
    world.form(1, "cuda").run(ask_a_callback_for_its_device)


def capture():
    tensor = torch.ones(SMALL, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        tensor.add_(1)
        with pytest.raises(NotImplementedError, match="CUDA graph"):
            dist.all_reduce(tensor)
    dist.all_reduce(tensor)
    assert tensor.unique().tolist() == [2]


def test_a_call_in_a_graph_capture_is_refused(world):
    world.form(2, "cuda").run(capture)
