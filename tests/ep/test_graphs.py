"""CUDA graphs, streams and SMs, which only a GPU has."""

import crossdock
import pytest
import torch

from ep.member import Member, Spec, on_each_topology

pytestmark = pytest.mark.gpu


class Graph:
    def __init__(self, member, count, wait):
        self.member, self.count = member, count
        self.inputs = member.batches(0, [count] * member.spec.ranks)[member.rank].to("cuda")
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            routed = member.group.dispatch(*self.inputs, exact=False, wait=wait)
            self.routed = routed if wait else routed.wait()
            output = member.group.combine(member.compute(self.routed), self.routed, wait=wait)
            self.output = output if wait else output.wait()

    def replay(self, seed, counts):
        batches = self.member.batches(seed, counts)
        for static, fresh in zip(self.inputs, batches[self.member.rank].to("cuda"), strict=True):
            static.copy_(fresh)
        self.graph.replay()
        self.member.check_sums(batches, self.output)
        self.member.check_rows(batches, self.routed, False)


def capture(member):
    member.round(0)
    member.graphs = {count: Graph(member, count, wait=count == 20) for count in (20, 7)}


def mix_graphs_and_eager_calls(member):
    """A rank with 3 tokens has no graph for them."""
    for seed in range(1, 12):
        counts = [(20, 7, 3)[(seed // 3 + rank) % 3] for rank in range(member.spec.ranks)]
        graph = member.graphs.get(counts[member.rank])
        graph.replay(seed, counts) if graph else member.round(seed, counts)
        if seed % 3 == 0:
            member.dispatch(member.batches(seed))  # This makes the number of steps odd.


@on_each_topology
@pytest.mark.parametrize(
    "options", [{}, {"fp8": True}, {"buffer_bytes": 0}], ids=["plain", "fp8", "streamed"]
)
def test_ranks_replay_graphs_of_different_sizes_between_eager_calls(job, topology, options):
    job.start(Spec(device="cuda", **options, **topology))
    job.run(capture)
    job.run(mix_graphs_and_eager_calls)
    job.run(Member.rejoin, job.new_store())
    job.run(mix_graphs_and_eager_calls)


def replay_without_the_peer(member):
    graph = member.graphs[20]
    for _ in range(50):  # Only the first replay waits for the timeout.
        graph.graph.replay()
    assert graph.output.isnan().all()
    assert not graph.routed.counts.any()
    with pytest.raises(crossdock.Timeout, match=r"^rank 1 "):
        member.group.check()


def replay_after_close(member):
    member.group.close()
    graph = member.graphs[7]
    graph.graph.replay()
    assert graph.output.isnan().all()


def test_a_replay_that_fails_or_follows_a_close_gives_nan(job):
    job.start(Spec(device="cuda", timeout=3))
    job.run(capture)
    job.run(replay_without_the_peer, ranks=[0])
    job.run(replay_after_close)


def replay_over_a_pending_call(member):
    pending = member.dispatch(member.batches(1), exact=False, wait=False)
    member.graphs[20].graph.replay()
    assert pending.wait().tokens.isnan().all()
    with pytest.raises(crossdock.Error, match="replayed a graph while a call was in flight"):
        member.group.check()


def test_a_replay_over_a_call_in_flight_fails_and_gives_it_no_wrong_rows(job):
    job.start(Spec(ranks=1, device="cuda"))
    job.run(capture)
    job.run(replay_over_a_pending_call)


def capture_two_batches_on_two_streams(member):
    member.round(0)
    pair = [member.batches(seed) for seed in range(2)]
    inputs = [batches[member.rank].to("cuda") for batches in pair]
    graph, streams, outputs = torch.cuda.CUDAGraph(), [torch.cuda.Stream() for _ in pair], []
    with torch.cuda.graph(graph):
        for stream in streams:
            stream.wait_stream(torch.cuda.current_stream())
        for stream, batch in zip(streams, inputs, strict=True):
            with torch.cuda.stream(stream):
                routed = member.group.dispatch(*batch, exact=False)
                outputs.append(member.group.combine(member.compute(routed), routed))
        for stream in streams:
            torch.cuda.current_stream().wait_stream(stream)
    graph.replay()
    for batches, output in zip(pair, outputs, strict=True):
        member.check_sums(batches, output)


def test_calls_on_forked_streams_keep_their_order_in_a_graph(job):
    job.start(Spec(device="cuda"))
    job.run(capture_two_batches_on_two_streams)


def capture_exact_sizes(member):
    inputs = member.batches(0)[member.rank].to("cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(ValueError, match="needs exact=False"):
        member.group.dispatch(inputs[0] + 1, *inputs[1:])


def test_exact_sizes_cannot_be_captured(job):
    job.start(Spec(device="cuda"))
    job.run(capture_exact_sizes)
    job.run(Member.round, 1)


def send_and_find_the_gpu_idle(member):
    member.pending = member.dispatch(member.batches(1), exact=False, wait=False)
    torch.cuda.synchronize()


def receive(member):
    member.check_rows(member.batches(1), member.pending.wait(), False)


@on_each_topology
def test_sending_waits_for_no_peer(job, topology):
    spec = Spec(device="cuda", **topology)
    job.start(spec)
    for rank in range(spec.ranks):
        job.run(send_and_find_the_gpu_idle, ranks=[rank])
    job.run(receive)


def change_streams(member):
    for seed in range(4):
        batches = member.batches(seed)
        with torch.cuda.stream(torch.cuda.Stream()):
            inputs = batches[member.rank].to("cuda")
            torch.cuda._sleep(20_000_000)
            pending = member.group.dispatch(*inputs, exact=False, wait=False)
        routed = pending.wait()
        member.check_sums(batches, member.group.combine(member.compute(routed), routed))


def test_calls_on_different_streams_keep_their_order(job):
    job.start(Spec(device="cuda"))
    job.run(change_streams)


def sms_of(member):
    return member.group.stats()["sms"], torch.cuda.get_device_properties().multi_processor_count


def test_ranks_that_share_a_gpu_divide_its_sms(job):
    job.start(Spec(ranks=3, device="cuda"), {2: {"max_sms": 5}})
    (first, total), (second, _), (third, _) = job.run(sms_of)
    assert (first, second, third) == (total // 3, total // 3, 5)
