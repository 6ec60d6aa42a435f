"""The rounds of large groups: their results, and how their bytes and peers grow.

These tests play the rounds of all ranks in one thread, so that a group can have hundreds of ranks.
`test_large_groups.py` runs the same rounds over endpoints.
"""

import pytest
import torch
from crossdock.distributed import _algorithms, _routing
from crossdock.distributed._calls import Calls
from crossdock.distributed._tensors import as_bytes

from distributed.rank import assert_same_bits, noise


class Traffic:
    """Plays one call of each rank. As with a large tensor, a send ends only once it has been received."""

    def __init__(self, size, make_call):
        self.sent = [0] * size
        self.peers = [set() for _ in range(size)]
        self.informed = [{rank} for rank in range(size)]  # The ranks that each has heard from, at any remove.
        calls = [make_call(Calls(rank, size, str), rank) for rank in range(size)]
        assert len({call.text for call in calls}) == 1
        sends, receives = ([{} for _ in calls] for _ in range(2))
        unfinished, known = set(range(size)), {}
        while unfinished:
            idle = [rank for rank in unfinished if not (sends[rank] or receives[rank])]
            assert idle, "the ranks wait for each other"
            for rank in idle:
                if (round_ := next(calls[rank].rounds, None)) is None:
                    unfinished.remove(rank)
                    continue
                sends[rank], receives[rank] = dict(round_.sends), dict(round_.receives)
                known[rank] = set(self.informed[rank])
                if round_.while_in_flight:
                    round_.while_in_flight()
            for source in range(size):
                for target in [target for target in sends[source] if source in receives[target]]:
                    self._move(source, sends[source].pop(target), target, receives[target].pop(source))
                    self.informed[target] |= known[source]

    def _move(self, source, data, target, into):
        nbytes = 0 if data is None else data.nbytes
        assert nbytes == (0 if into is None else into.nbytes)
        if nbytes:
            assert data.is_contiguous()
            assert into.is_contiguous()
            as_bytes(into).copy_(as_bytes(data))
        self.sent[source] += nbytes
        self.peers[source].add(target)
        self.peers[target].add(source)


def played(size, make_call):
    traffic = Traffic(size, make_call)
    assert all(len(ranks) == size for ranks in traffic.informed)
    return traffic


def check_every_collective(size, count, root):
    rows = noise(size, size * size * count, torch.float16).view(size, size, count)
    total = rows[0].clone()
    for row in rows[1:]:
        total += row
    own = rows[:, 0]

    out = rows.clone()
    played(size, lambda calls, rank: calls.all_reduce(out[rank], None))
    assert_same_bits(out, total.expand_as(out))
    out, expected = rows.clone(), rows.clone()
    expected[root] = total
    played(size, lambda calls, rank: calls.reduce(out[rank], root, None))
    assert_same_bits(out, expected)
    out = rows.clone()
    played(size, lambda calls, rank: calls.broadcast(out[rank], root))
    assert_same_bits(out, rows[root].expand_as(out))
    played(size, lambda calls, rank: calls.all_gather_single(out[rank], own[rank]))
    assert_same_bits(out, own.expand_as(out))
    played(size, lambda calls, rank: calls.all_to_all_single(out[rank], rows[rank], None, None))
    assert_same_bits(out, rows.transpose(0, 1))
    out = torch.zeros_like(own)
    played(size, lambda calls, rank: calls.reduce_scatter_single(out[rank], rows[rank], None))
    assert_same_bits(out, total)
    played(size, lambda calls, rank: calls.scatter(out[rank], list(rows[root]), root))
    assert_same_bits(out, rows[root])
    played(size, lambda calls, rank: calls.gather(list(out), own[rank], root))
    assert_same_bits(out, own)

    def uneven(tensors):
        return [tensor[: rank % 3] for rank, tensor in enumerate(tensors)]

    out = torch.zeros_like(rows)
    played(size, lambda calls, rank: calls.all_gather(uneven(out[rank]), uneven(own)[rank]))
    for each in out:
        assert_same_bits(torch.cat(uneven(each)), torch.cat(uneven(own)))
    played(size, lambda calls, rank: calls.reduce_scatter(uneven(out[0])[rank], uneven(rows[rank]), None))
    assert_same_bits(torch.cat(uneven(out[0])), torch.cat(uneven(total)))
    played(size, lambda calls, _: calls.monitored_barrier())


@pytest.mark.parametrize(("radix", "size"), [(8, 9), (8, 17), (2, 3), (2, 8), (2, 11), (3, 14)])
@pytest.mark.parametrize("is_large", [(), ("tensor",), ("tensor", "block")], ids="+".join)
def test_every_collective_is_right_with_any_number_of_levels(monkeypatch, radix, size, is_large):
    monkeypatch.setattr(_routing, "RADIX", radix)
    if "tensor" in is_large:
        monkeypatch.setattr(_algorithms, "_WHOLE_REDUCTION_BYTES", 0)
        monkeypatch.setattr(_routing, "_WHOLE_BROADCAST_BYTES", 0)
    if "block" in is_large:
        monkeypatch.setattr(_routing, "_DIRECT_BLOCK_BYTES", 0)
    for count, root in ((0, 0), (3, size - 2)):
        check_every_collective(size, count, root)


@pytest.mark.parametrize(("size", "peers", "reduction_bytes"), [(16, 15, 2.4), (64, 27, 2.8), (128, 29, 3.3)])
def test_a_ranks_peers_and_bytes_grow_with_the_logarithm_of_the_group(size, peers, reduction_bytes):
    whole = torch.zeros(size, 1 << 15)
    parts, nbytes = torch.zeros(size, whole.shape[1] // size), whole[0].nbytes
    for make_call, most in (
        (lambda calls, _: calls.barrier(), 0),
        (lambda calls, rank: calls.broadcast(whole[rank], 5), 2),
        (lambda calls, rank: calls.all_gather_single(whole[rank], parts[rank]), 1),
        (lambda calls, rank: calls.all_reduce(whole[rank], None), reduction_bytes),
    ):
        traffic = played(size, make_call)
        assert max(traffic.sent) <= most * nbytes
        for rank, found in enumerate(traffic.peers):
            assert sorted(found) == _routing.neighbours(rank, size)
            assert len(found) <= peers


def test_a_reduction_of_large_blocks_sends_each_byte_only_twice(monkeypatch):
    monkeypatch.setattr(_routing, "_DIRECT_BLOCK_BYTES", 4096)
    whole = torch.zeros(20, 20 * 1024)
    assert max(played(20, lambda calls, rank: calls.all_reduce(whole[rank], None)).sent) < 2 * whole[0].nbytes
