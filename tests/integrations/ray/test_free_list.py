"""The memory of freed snapshots is used again, within bounds, and never under a reader."""

import pytest

pytest.importorskip("ray")

import crossdock.ray
import torch
from crossdock.ray import _snapshot, _transport
from crossdock.ray._free_list import MIN_BUFFER_BYTES, FreeList
from harness.waiting import eventually
from torch.multiprocessing.reductions import StorageWeakRef

SIZE = MIN_BUFFER_BYTES


@pytest.fixture
def free_list(monkeypatch):
    monkeypatch.setattr(_snapshot, "free_list", FreeList())
    return _snapshot.free_list


@pytest.fixture
def transport(monkeypatch):
    with crossdock.Endpoint(listen="127.0.0.1") as endpoint:
        monkeypatch.setattr("crossdock.ray._process._endpoint", endpoint)
        yield _transport.Transport()


def filled(value):
    return torch.full((SIZE,), value, dtype=torch.uint8)


def put(transport, name, value):
    """Does what Ray does with a new object. Returns the metadata, and the list that Ray would store."""
    tensors = [filled(value)]
    return transport.extract_tensor_transport_metadata(name, tensors), tensors


def read(transport, metadata):
    (tensor,) = transport.recv_multiple_tensors("", metadata, transport.get_communicator_metadata(None, None))
    return tensor.unique().tolist()


def address(transport, metadata):
    """The address of an object's snapshot, read without triggering its copy on write."""
    (exported,) = (each for each in transport._objects.values() if each.metadata is metadata)
    return torch._C._data_address(torch.empty(0, dtype=torch.uint8).set_(exported.host_buffers[0].storage))


def test_a_snapshot_reuses_the_memory_of_a_freed_one_whose_ticket_stays_revoked(transport, free_list):
    with torch.inference_mode():
        first, tensors = put(transport, "first", 1)
    before = address(transport, first)
    assert read(transport, first) == [1]
    transport.garbage_collect("first", first, tensors)
    assert free_list.nbytes == SIZE

    second, (local,) = put(transport, "second", 2)
    assert (free_list.nbytes, address(transport, second)) == (0, before)
    assert local.unique().tolist() == [2]
    local.zero_()
    assert read(transport, second) == [2]
    with pytest.raises(crossdock.AccessDenied):
        read(transport, first)


@pytest.mark.parametrize("cloned", [False, True])
def test_a_reader_in_the_same_process_keeps_its_values(transport, free_list, cloned):
    first, tensors = put(transport, "first", 1)
    # The transport can't see a lazy clone, so only copy on write protects that reader.
    local = torch._lazy_clone(tensors[0]) if cloned else tensors[0]
    transport.garbage_collect("first", first, tensors)
    assert free_list.nbytes == (SIZE if cloned else 0)
    second, _ = put(transport, "second", 2)
    assert (local.unique().tolist(), read(transport, second)) == ([1], [2])


def test_memory_that_could_not_be_fenced_is_not_reused(transport, free_list, monkeypatch):
    class FrozenReader:
        def revoke(self, ticket):
            raise crossdock.Timeout("a holder is frozen")

    first, tensors = put(transport, "first", 1)
    monkeypatch.setattr(_transport, "endpoint", FrozenReader)
    transport.garbage_collect("first", first, tensors)
    assert free_list.nbytes == 0
    put(transport, "second", 2)
    assert read(transport, first) == [1]


def test_idle_buffers_are_freed():
    free_list, references = FreeList(max_idle_seconds=0.05), []
    for _ in range(2):
        for size in (SIZE, 2 * SIZE):
            storage = torch.UntypedStorage(size)
            references.append(StorageWeakRef(storage))
            free_list.put([storage])
        del storage
        assert eventually(lambda: all(each.expired() for each in references))
        assert eventually(lambda: free_list.nbytes == 0)


def test_no_more_than_the_limit_is_kept():
    free_list = FreeList(max_bytes=3 * SIZE)
    free_list.put(torch.UntypedStorage(size) for size in (SIZE - 1, 2 * SIZE, 2 * SIZE, SIZE, SIZE))
    assert free_list.nbytes == 3 * SIZE


def test_a_new_size_frees_as_many_bytes_and_spares_the_buffers_that_match():
    free_list = FreeList()
    storages = [torch.UntypedStorage(size) for size in (SIZE, 2 * SIZE, 2 * SIZE, 2 * SIZE)]
    free_list.put(storages)
    missing, found = free_list.take([3 * SIZE, SIZE])
    assert (missing, found is storages[0], free_list.nbytes) == (None, True, 2 * SIZE)
