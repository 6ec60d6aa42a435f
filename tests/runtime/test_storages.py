"""A tensor's memory cannot be freed or moved while a region, a ticket or a transfer uses it."""

import mmap
import pickle
import socket
import weakref

import crossdock
import numpy as np
import pytest
import torch
from crossdock import kv
from crossdock._runtime import storages
from torch._subclasses.fake_tensor import FakeTensorMode

COUNT = 1 << 16
on_every_device = pytest.mark.parametrize(
    "device", ["cpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("pinned", "cuda"))]
)


def numbers(device="cpu"):
    tensor = torch.arange(COUNT, dtype=torch.float32)
    return tensor.pin_memory() if device == "pinned" else tensor.to(device)


def read_back(endpoint, ticket):
    seen = torch.zeros(COUNT)
    endpoint.read(endpoint.open(ticket), seen).wait()
    return seen


# Each of these functions starts one use of the tensor, and returns a function that ends the use.


def by_region(endpoint, tensor):
    region = endpoint.register(tensor)
    return region.close


def by_dropped_region(endpoint, tensor):
    ticket = endpoint.export(endpoint.register(tensor))
    return lambda: endpoint.revoke(ticket)


def by_ticket(endpoint, tensor):
    ticket = endpoint.export({"all": [tensor]})
    return lambda: endpoint.revoke(ticket)


def by_transfer(endpoint, tensor):
    with crossdock.Endpoint(listen="127.0.0.1") as gone:
        ticket, (host, _, port) = gone.export(bytes(tensor.nbytes), "r"), gone.address.rpartition(":")
    silent = socket.create_server((host, int(port)))
    transfer = endpoint.read(endpoint.open(ticket), tensor)

    def end():
        with silent:
            assert transfer.cancel()

    return end


def by_cache(endpoint, tensor):
    return kv.Worker(endpoint, kv.Cache([tensor.view(-1, 16, 64)], "block token dim", model="m")).close


def by_endpoint(_, tensor):
    other = crossdock.Endpoint(listen="127.0.0.1")
    region = other.register(tensor)
    return lambda: (other.close(), region)


RESIZES = [
    lambda tensor: tensor.untyped_storage().resize_(0),
    lambda tensor: torch.UntypedStorage.resize_(tensor.untyped_storage(), 0),
    lambda tensor: tensor[:1].resize_(2 * COUNT),
    lambda tensor: torch.ones(2 * COUNT, device=tensor.device, out=tensor[:0]),
    lambda tensor: tensor.new_empty(0).set_(tensor.untyped_storage(), 0, (2 * COUNT,)),
    lambda tensor: torch.ops.inductor.resize_storage_bytes_(tensor, 0),
]


@on_every_device
@pytest.mark.parametrize(
    "hold", [by_region, by_dropped_region, by_ticket, by_transfer, by_cache, by_endpoint]
)
def test_a_storage_is_resizable_only_once_it_is_released(endpoint, device, hold):
    tensor = numbers(device)
    address, resizable = tensor.data_ptr(), tensor.untyped_storage().resizable()
    assert resizable or device == "pinned"  # torch never makes pinned storage resizable.
    release = hold(endpoint, tensor)
    for resize in RESIZES:
        with pytest.raises(RuntimeError, match=r"not resizable|close its regions"):
            resize(tensor)
    if not tensor.is_cuda:
        with pytest.raises(RuntimeError, match="shared memory while crossdock uses it"):
            tensor.share_memory_()
    assert tensor.data_ptr() == address
    assert torch.equal(tensor.cpu(), numbers())
    release()
    assert tensor.untyped_storage().resizable() == resizable
    assert not resizable or tensor.untyped_storage().resize_(0).nbytes() == 0
    assert not vars(tensor.untyped_storage())


def test_a_storage_is_resizable_as_soon_as_its_transfer_is_seen_to_end(endpoint):
    remote = endpoint.open(endpoint.export(bytearray(4 << 20)))
    for wait in [crossdock.Transfer.wait, lambda transfer: crossdock.wait([transfer])] * 20:
        tensor = torch.ones(1 << 20)
        wait(endpoint.write(tensor, remote))
        assert tensor.untyped_storage().resizable()


def test_a_storage_is_held_until_its_last_user_releases_it(endpoint):
    tensor = numbers()
    users = [by_region(endpoint, tensor[:8]), by_endpoint(endpoint, tensor), by_ticket(endpoint, tensor[8:])]
    for release in users:
        assert not tensor.untyped_storage().resizable()
        release()
    assert tensor.untyped_storage().resizable()
    assert tensor.share_memory_().is_shared()


def test_a_storage_that_was_not_resizable_stays_so(endpoint):
    tensor = torch.from_numpy(np.ones(8))
    endpoint.register(tensor).close()
    assert not tensor.untyped_storage().resizable()


@pytest.mark.parametrize("kind", ["plain", "parameter", "inference"])
def test_a_resize_that_was_refused_can_be_made_later(endpoint, kind):
    with torch.inference_mode(kind == "inference"):
        tensor = torch.nn.Parameter(numbers(), requires_grad=False) if kind == "parameter" else numbers()
        region = endpoint.register(tensor)
        with pytest.raises(RuntimeError, match="not resizable"):
            tensor.resize_(2, COUNT)
    region.close()
    assert tensor.shape == (COUNT,)
    with torch.inference_mode(kind == "inference"):
        assert tensor.resize_(2, COUNT).untyped_storage().nbytes() == 8 * COUNT


def test_a_held_tensor_can_be_copied_saved_and_shared_again(endpoint):
    tensor = numbers().share_memory_()
    ticket = endpoint.export(tensor)
    assert tensor.share_memory_().is_shared()
    copy = pickle.loads(pickle.dumps(tensor))
    assert torch.equal(copy, read_back(endpoint, ticket))
    assert (
        copy.untyped_storage().resize_(0).nbytes()
        == tensor.clone().untyped_storage().resize_(0).nbytes()
        == 0
    )


def test_the_fields_of_torch_are_found_under_any_mode():
    expected = storages.find_fields()
    with FakeTensorMode(), torch.device("meta"), torch.inference_mode():
        assert storages.find_fields() == expected


MOVES = {
    "data": lambda tensor: setattr(tensor, "data", torch.zeros_like(tensor)),
    "set_": lambda tensor: tensor.set_(torch.zeros_like(tensor)),
    "offset": lambda tensor: setattr(tensor, "data", tensor.data[1:]),
    "module": lambda tensor: torch.nn.ParameterList([tensor]).half(),
}


@on_every_device
@pytest.mark.parametrize("move", MOVES)
def test_a_region_fails_once_its_tensor_has_other_memory(endpoint, device, move):
    tensor = torch.nn.Parameter(numbers(device), requires_grad=False)
    region = endpoint.register(tensor)
    ticket, remote = endpoint.export(region), endpoint.open(endpoint.export({"w": torch.zeros(COUNT)}))
    earlier = region.blocks([0], region.nbytes)
    MOVES[move](tensor)
    for span in (region, earlier, region[:], [region], {"w": earlier}):
        for use in (
            endpoint.export,
            lambda it: endpoint.write(it, remote),
            lambda it: endpoint.read(remote, it),
        ):
            with pytest.raises(ValueError, match=r"has other memory.*register it again"):
                use(span)
    assert torch.equal(read_back(endpoint, ticket), numbers())
    assert endpoint.export(endpoint.register(tensor))


def test_a_region_outlives_its_tensor_and_a_change_of_view(endpoint):
    tensor = numbers()
    region, alive = endpoint.register(tensor), weakref.ref(tensor)
    tensor.data = tensor.view(2, -1)
    assert endpoint.export(region)
    del tensor
    assert alive() is None
    assert torch.equal(read_back(endpoint, endpoint.export(region)), numbers())


def test_a_tensor_can_be_swapped_only_once_its_region_is_closed(endpoint):
    tensor = numbers()
    with endpoint.register(tensor), pytest.raises(RuntimeError, match="Cannot swap"):
        torch.utils.swap_tensors(tensor, torch.ones(1))
    torch.utils.swap_tensors(tensor, torch.ones(1))
    assert tensor.tolist() == [1]


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_cache_fails_once_its_tensor_has_other_memory(endpoint, when):
    layers = [torch.ones(4, 16, 8), torch.zeros(4, 16, 8)]
    caches = [kv.Cache([layer], "block token dim", model="m") for layer in layers]

    def hand_off():
        if when == "before":
            layers[0].data = layers[0] + 1
        with kv.Worker(endpoint, caches[0]) as sender, crossdock.Endpoint(listen="127.0.0.1") as other:
            layers[0].data = layers[0] + 1
            with kv.Worker(other, caches[1]) as receiver:
                incoming = receiver.connect([sender.manifest]).receive("r", kv.Blocks([1]))
                sender.connect([receiver.manifest]).send("r", kv.Blocks([1])).wait()
                incoming.wait()

    with pytest.raises((ValueError, crossdock.Error), match="has other memory"):
        hand_off()
    assert not layers[1].any()


def grow_array(array):
    array.resize(COUNT, refcheck=False)


@pytest.mark.parametrize(
    ("make", "view", "resize"),
    [
        (lambda: np.ones(64), lambda owner: owner, grow_array),
        (lambda: np.ones(64), lambda owner: owner[8:].view(np.uint8), grow_array),
        (lambda: np.ones(64), lambda owner: memoryview(owner[8:]), grow_array),
        (lambda: np.ones(64), lambda owner: np.lib.stride_tricks.as_strided(owner[8:]), grow_array),
        (lambda: bytearray(64), lambda owner: owner, bytearray.clear),
        (lambda: bytearray(64), lambda owner: np.frombuffer(owner), bytearray.clear),
        (lambda: bytearray(64), lambda owner: np.ndarray(8, buffer=owner), bytearray.clear),
        (lambda: mmap.mmap(-1, 64), lambda owner: owner, lambda owner: owner.resize(COUNT)),
        (lambda: mmap.mmap(-1, 64), lambda owner: np.ndarray(8, buffer=owner)[1:], mmap.mmap.close),
        (lambda: torch.ones(64), lambda owner: owner.numpy()[1:], torch.Tensor.share_memory_),
    ],
)
def test_the_base_of_a_view_is_resizable_only_once_it_is_released(endpoint, make, view, resize):
    owner = make()
    ticket = endpoint.export(view(owner))
    with pytest.raises((ValueError, BufferError, RuntimeError), match=r"resize|re-sized|exported|crossdock"):
        resize(owner)
    endpoint.revoke(ticket)
    resize(owner)


@pytest.mark.gpu
def test_the_allocator_treats_a_held_tensor_as_any_other(endpoint):
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    side, before = torch.cuda.Stream(), torch.cuda.memory_allocated()
    tensor = torch.ones(32 << 20, dtype=torch.uint8, device="cuda")
    address = tensor.data_ptr()
    with endpoint.register(tensor):
        assert torch.cuda.memory_allocated() == before + tensor.nbytes
        tensor.record_stream(side)
    with torch.cuda.stream(side):
        torch.cuda._sleep(1 << 30)
    del tensor
    assert torch.cuda.memory_allocated() == before
    assert torch.empty(32 << 20, dtype=torch.uint8, device="cuda").data_ptr() != address
    side.synchronize()


def negate(tensor):
    tensor.neg_()
    torch.cuda.synchronize()


@pytest.mark.gpu
def test_a_held_tensor_can_be_shared_over_cuda_ipc(endpoint):
    tensor = numbers("cuda")
    with endpoint.register(tensor) as region:
        child = torch.multiprocessing.get_context("spawn").Process(target=negate, args=(tensor,))
        child.start()
        child.join()
        assert torch.equal(read_back(endpoint, endpoint.export(region)), -numbers())
    assert tensor.untyped_storage().resize_(0).nbytes() == 0
