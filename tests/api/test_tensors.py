"""Which objects can be registered, how a region is viewed, and how long tensors and regions live."""

import array
import gc
import socket
import weakref

import crossdock
import numpy as np
import pytest
import torch
from harness.waiting import eventually


def bytes_of(endpoint, tensor):
    remote = endpoint.open(endpoint.export(tensor, "r"))
    seen = bytearray(remote.nbytes)
    endpoint.read(remote, seen).wait()
    return bytes(seen)


class OnlyDlpack:
    def __init__(self, tensor):
        self.__dlpack__ = tensor.__dlpack__


NUMBERS = np.arange(24, dtype=np.int16)


@pytest.mark.parametrize(
    "tensor",
    [
        NUMBERS,
        NUMBERS.tobytes(),
        memoryview(NUMBERS),
        array.array("h", NUMBERS),
        NUMBERS.view("datetime64[s]"),
        NUMBERS.reshape(2, 3, 4).transpose(2, 0, 1),
        torch.from_numpy(NUMBERS).view(2, 1, 3, 4).permute(3, 1, 0, 2),
        torch.from_numpy(NUMBERS).view(torch.bfloat16).requires_grad_(),
        torch.from_numpy(NUMBERS).view(torch.float8_e4m3fn),
        torch.from_numpy(np.r_[np.int16(9), NUMBERS])[1:],
        OnlyDlpack(NUMBERS.reshape(4, 6).T),
        OnlyDlpack(torch.from_numpy(NUMBERS)),
    ],
    ids=lambda tensor: type(tensor).__name__,
)
def test_a_dense_tensor_is_addressed_in_storage_order(endpoint, tensor):
    assert bytes_of(endpoint, tensor) == NUMBERS.tobytes()


@pytest.mark.parametrize("tensor", [torch.zeros(0, 3), np.zeros((0, 3))[:, ::2], b""], ids=type)
def test_an_empty_tensor_is_an_empty_span(endpoint, tensor):
    assert bytes_of(endpoint, tensor) == b""


@pytest.mark.parametrize(
    ("tensor", "words"),
    [
        (torch.zeros(4, 4)[:, :2], "gaps"),
        (torch.zeros(1).expand(4), "repeats"),
        (torch.zeros(4, device="meta"), "CPU or a CUDA"),
        (torch.zeros(4).to_sparse(), "dense"),
        (torch.zeros(4, dtype=torch.complex64).conj(), "lazy"),
        (OnlyDlpack(np.zeros(8)[::2]), "gaps"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_tensor_that_is_not_plain_bytes_is_refused(endpoint, tensor, words):
    with pytest.raises(ValueError, match=words):
        endpoint.register(tensor)


def test_a_tensor_larger_than_its_storage_is_refused(endpoint):
    tensor = torch.zeros(1000)
    tensor.untyped_storage().resize_(3999)
    with pytest.raises(ValueError, match="larger than its storage"):
        endpoint.register(tensor)


def test_allocated_memory_is_zeroed_and_its_views_outlive_it(endpoint):
    region = endpoint.allocate(5000)
    assert (region.nbytes, region.device, region.closed) == (5000, "cpu", False)
    views = [np.asarray(region), np.from_dlpack(region), torch.from_dlpack(region).numpy()]
    assert not views[0].any()
    views[0][-1] = 7
    region.close()
    endpoint.close()
    assert [view[-1] for view in views] == [7, 7, 7]
    with pytest.raises(BufferError, match="closed"):
        np.asarray(region)


@pytest.mark.parametrize("held_by", ["region", "ticket"])
def test_a_tensor_is_kept_alive_until_it_is_closed_or_revoked(endpoint, held_by):
    tensor = np.zeros(8)
    alive = weakref.ref(tensor)
    reference = endpoint.register(tensor) if held_by == "region" else endpoint.export(tensor)
    del tensor
    gc.collect()
    assert alive() is not None
    reference.close() if held_by == "region" else endpoint.revoke(reference)
    assert alive() is None


def test_an_ended_transfer_releases_its_tensor_with_no_further_call(endpoint):
    tensor = np.ones(1 << 20, np.uint8)
    alive = weakref.ref(tensor)
    endpoint.write(tensor, endpoint.open(endpoint.export(np.zeros_like(tensor))))
    del tensor
    assert eventually(lambda: alive() is None)


def test_a_failure_to_close_does_not_hide_the_exception_that_left_the_block(endpoint):
    ticket = endpoint.export(bytearray(8))
    endpoint.revoke(ticket)

    def fail():
        with crossdock.Endpoint(listen="127.0.0.1") as holder:
            holder.write(bytes(8), holder.open(ticket))
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine") as raised:
        fail()
    assert "revoked" in raised.value.__notes__[0]


def test_an_endpoint_serves_for_as_long_as_one_of_its_regions_is_held(endpoint):
    def export_region():
        owner = crossdock.Endpoint(listen="127.0.0.1")
        region = owner.allocate(8)
        owner.register(np.asarray(region))  # This must not make the endpoint keep itself alive.
        return region, owner.export(region)

    region, ticket = export_region()
    gc.collect()
    word = endpoint.open(ticket)
    endpoint.fetch_add(word, 1).wait()
    del region
    with pytest.raises(crossdock.PeerLost):
        endpoint.fetch_add(word, 1).wait()


def test_the_cache_counts_hits_and_forgets_host_memory_with_its_region(endpoint):
    tensor = np.zeros(100, np.uint8)
    remote = endpoint.open(endpoint.export(endpoint.allocate(10)))

    def counts():
        cache = endpoint.stats()["registration_cache"]
        return cache["hits"], cache["misses"], cache["entries"]

    with endpoint.register(tensor):
        endpoint.write(tensor[20:30], remote).wait()
        assert counts() == (1, 1, 2)
    endpoint.write(tensor[20:30], remote).wait()
    assert counts() == (1, 2, 1)


def test_waiting_for_the_first_returns_while_others_are_pending(endpoint):
    with crossdock.Endpoint(listen="127.0.0.1") as gone:
        ticket, address = gone.export({}), gone.address
    host, _, port = address.rpartition(":")
    with socket.create_server((host, int(port))):  # This server never answers the handshake.
        stuck = endpoint.notify(endpoint.open(ticket).peer, b"")
        quick = endpoint.write(bytes(1 << 22), endpoint.open(endpoint.export(bytearray(1 << 22))))
        assert crossdock.wait([stuck, quick], first=True) == ([quick], [stuck])
        assert not stuck.done()
