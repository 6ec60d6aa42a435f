"""A call follows the work on its caller's stream, and what comes after its wait follows the call."""

import pytest
import torch
import torch.distributed as dist

from process_groups.rank import LARGE, SMALL, all_gather_single

pytestmark = pytest.mark.gpu

CYCLES = 100_000_000  # about 50 ms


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
