"""These tests run in the cluster's driver, and hand this module's functions to its actors."""

import os
import signal

import pytest

pytest.importorskip("ray")

import crossdock.ray
import ray
import torch
from harness.waiting import MAX_WAIT, eventually
from ray.experimental import set_target_device_for_ref, set_target_for_ref, wait_tensor_freed
from ray.experimental.rdt.util import get_tensor_transport_manager
from torch.multiprocessing.reductions import StorageWeakRef

from integrations.ray.driver import actor_state, assert_same, check, expect_reads, frozen, noise, on, stats


def test_a_tensor_too_large_for_the_object_store_reaches_another_actor(actors):
    count = 32 << 20
    with expect_reads(actors.reader, 4 * count):
        ref = actors.source.send.remote(noise, count)
        on(actors.reader, check, ref, noise, count)
    assert ray.experimental.get_local_object_locations([ref])[ref]["object_size"] < 1 << 16


def awkward(device="cpu"):
    grid = noise(48, device=device).view(6, 8)
    complex_ = torch.view_as_complex(grid.view(24, 2))
    return {
        "plain": grid,
        "transposed": grid.T,
        "square": grid[:, :6],
        "square, transposed": grid[:, :6].T,
        "gaps": grid[1::2, 1::3],
        "row": grid[2:3].T,
        "expanded": grid[0].expand(3, 8),
        "scalar": grid[3, 3],
        "empty": grid[:0],
        "another empty": torch.empty(3, 0, dtype=torch.int8, device=device),
        "odd bytes": (grid > 0.5).view(-1)[1:4],
        "reinterpreted": grid.view(torch.int32),
        "bfloat16": grid.bfloat16(),
        "complex": complex_,
        "conjugate": complex_.conj(),
        "negative": complex_.conj().imag,
        "in a graph": grid.clone().requires_grad_() * 2,
        "parameter": torch.nn.Parameter(grid + 1),
        "nested": [{"on the host": noise(5)}, 7],
    }


def test_every_layout_and_type_arrives_in_one_read(actors):
    tensors = [value for value in awkward().values() if isinstance(value, torch.Tensor)]
    with expect_reads(actors.reader, sum(tensor.nbytes for tensor in tensors) + 20):
        on(actors.reader, check, actors.source.send.remote(awkward), awkward)


def many():
    return {f"layer{index}": noise(1 + index % 7, seed=index) for index in range(2000)}


def test_thousands_of_tensors_take_one_ticket_and_one_read(actors):
    assert eventually(lambda: on(actors.source, stats)["tickets"] == 0)
    ref = actors.source.send.remote(many)
    with expect_reads(actors.reader, sum(tensor.nbytes for tensor in many().values())):
        on(actors.reader, check, ref, many)
    assert on(actors.source, stats)["tickets"] == 1


def no_tensors():
    return {"step": 7}


def only_empty():
    return [torch.empty(0), torch.empty(2, 0)]


@pytest.mark.parametrize("make", [no_tensors, only_empty])
def test_an_object_without_bytes_needs_no_read(actors, make):
    ref = actors.source.send.remote(make)
    with expect_reads(actors.reader, 0, transfers=0):
        on(actors.reader, check, ref, make)
    check(ray.get(ref), make)


def tied():
    weight = noise(1000)
    return [weight, noise(10, seed=1), weight.detach()]


def check_tied(found):
    check(found, tied)
    assert found[0].data_ptr() == found[2].data_ptr()


def test_tied_tensors_move_once_and_stay_tied(actors):
    with expect_reads(actors.reader, 4040):
        on(actors.reader, check_tied, actors.source.send.remote(tied))


def check_and_zero(found):
    check(found, noise, 1000)
    found.zero_()


def test_each_reader_of_a_reference_gets_its_own_copy(actors):
    ref = actors.source.send.remote(noise, 1000)
    with expect_reads(actors.reader, 8000, transfers=2), expect_reads(None, 4000):
        calls = [actors.reader.call.remote(check_and_zero, ref) for _ in range(2)]
        check_and_zero(ray.get(ref))
        ray.get(calls)
    check(ray.get(ref), noise, 1000)


def test_the_driver_gets_several_references_at_once(actors):
    refs = [actors.source.send.remote(noise, 1000, seed) for seed in range(4)]
    with expect_reads(None, 16000, transfers=4):
        assert_same(ray.get(refs), [noise(1000, seed) for seed in range(4)])


def put(make, *arguments):
    return [ray.put(make(*arguments), _tensor_transport="crossdock")]


def get_and_check(refs, make, *arguments):
    check(ray.get(refs[0]), make, *arguments)


@pytest.mark.parametrize("owner", ["driver", "actor"])
def test_what_is_put_is_read_and_then_released(actors, owner):
    source = actors.source if owner == "actor" else None
    refs = on(source, put, noise, 1000)
    with expect_reads(actors.reader, 8000, transfers=2):
        on(actors.reader, check, refs[0], noise, 1000)
        on(actors.reader, get_and_check, refs, noise, 1000)
    del refs
    assert eventually(lambda: on(source, stats)["tickets"] == 0)


@pytest.mark.parametrize("tie", [False, True])
def test_target_buffers_are_filled_in_place(actors, tie):
    targets = [torch.zeros(1000), torch.nn.Parameter(torch.zeros(10))]
    targets.append(targets[0].detach() if tie else torch.zeros(1000))
    ref = actors.source.send.remote(tied)
    set_target_for_ref(ref, targets)
    with expect_reads(None, 4040 if tie else 8040):
        assert all(found is target for found, target in zip(ray.get(ref), targets, strict=True))
    check(targets, tied)


def test_target_buffers_that_would_overwrite_each_other_are_refused(actors):
    memory = torch.zeros(1000)
    targets = [memory, memory[990:], torch.zeros(1000)]
    ref = actors.source.send.remote(tied)
    set_target_for_ref(ref, targets)
    with pytest.raises(ValueError, match="buffers 0 and 1 share memory"):
        ray.get(ref)
    assert not memory.any()


def fused_step(weight):
    weight.grad = torch.ones_like(weight)
    torch.optim.Adam([weight], lr=1.0, fused=True).step()


CHANGES = {
    "in place": lambda weight: weight.detach().add_(1),
    "through data": lambda weight: weight.data.add_(1),
    "by a fused optimizer": fused_step,
    "through its storage": lambda weight: weight.untyped_storage().fill_(0),
    "by freeing it": lambda weight: weight.untyped_storage().resize_(0),
}


def weights(device):
    return {name: noise(1 << 15, seed, device) for seed, name in enumerate(CHANGES)}


def publish(device):
    actor_state["model"] = torch.nn.ParameterDict(weights(device))
    return dict(actor_state["model"].state_dict())


def train():
    for name, change in CHANGES.items():
        change(actor_state["model"][name])
    del actor_state["model"]


def check_and_zero_weights(found, device):
    check(found, weights, device)
    for tensor in found.values():
        tensor.zero_()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_readers_get_the_values_as_returned_however_they_change_later(actors, device):
    ref = actors.source.send.remote(publish, device)
    on(actors.source, train)
    on(actors.source, check_and_zero_weights, ref, device)
    on(actors.reader, check, ref, weights, device)
    check(ray.get(ref), weights, device)


def test_what_is_put_keeps_its_values_even_for_its_own_process(actors):
    with torch.inference_mode():
        tensor = noise(1000)
        ref = ray.put(tensor, _tensor_transport="crossdock")
        tensor.numpy().fill(0)
    check(ray.get(ref), noise, 1000)
    on(actors.reader, check, ref, noise, 1000)


def sparse():
    return torch.eye(3).to_sparse()


def meta():
    return torch.empty(3, device="meta")


def without_storage():
    tensor = torch.ones(3)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "message"), [(sparse, "sparse"), (meta, "not on meta"), (without_storage, "freed or resized")]
)
def test_a_tensor_that_cannot_travel_fails_its_task_and_its_reader(actors, make, message):
    with pytest.raises(ValueError, match=message):
        on(actors.reader, len, actors.source.send.remote(make))


def test_only_the_cpu_and_cuda_can_be_chosen():
    with pytest.raises(ValueError, match="not 'meta'"):
        crossdock.ray.set_device("meta")


def watched(name, tensor):
    actor_state[name] = StorageWeakRef(tensor.untyped_storage())
    return tensor


def make_watched():
    return watched("sent", noise(1 << 16))


def receive_watched(tensor, name):
    watched(name, tensor)


def freed(name):
    return actor_state[name].expired()


def test_memory_is_released_when_the_reference_dies(actors):
    ref = actors.source.send.remote(make_watched)
    on(actors.source, receive_watched, ref, "snapshot")
    on(actors.reader, receive_watched, ref, "received")
    assert eventually(lambda: on(actors.reader, freed, "received"))
    assert not on(actors.source, freed, "snapshot")
    del ref
    assert eventually(lambda: on(actors.source, freed, "sent") and on(actors.source, freed, "snapshot"))


def free_list_bytes():
    return crossdock.ray._snapshot.free_list.nbytes


def test_each_version_of_an_object_arrives_intact_in_the_memory_of_the_last(actors):
    assert eventually(lambda: on(actors.source, stats)["tickets"] == 0)
    count = 1 << 20
    for seed in range(3):
        ref = actors.source.send.remote(noise, count, seed)
        on(actors.reader, check, ref, noise, count, seed)
        assert on(actors.source, free_list_bytes) < 4 * count
        del ref
        assert eventually(lambda: on(actors.source, free_list_bytes) >= 4 * count)


def transport():
    return get_tensor_transport_manager("CROSSDOCK")


def test_a_tensor_that_ray_calls_freed_can_no_longer_be_read(actors):
    tensor = noise(1000)
    ref = ray.put(tensor, _tensor_transport="crossdock")
    # A retried task makes this call too.
    metadata = transport().extract_tensor_transport_metadata(ref.hex(), [tensor])
    assert_same(on(actors.reader, receive, metadata), [tensor])
    del ref
    wait_tensor_freed(tensor, MAX_WAIT)
    with pytest.raises(crossdock.AccessDenied):
        on(actors.reader, receive, metadata)


def receive(metadata):
    return transport().recv_multiple_tensors("", metadata, transport().get_communicator_metadata(None, None))


def ready(actor):
    ref = actor.send.remote(noise, 1000)
    ray.wait([ref])
    return ref


def test_a_frozen_source_gives_an_error_and_can_be_read_once_it_thaws(actors):
    ref, target = ready(actors.source), torch.zeros(1000)
    with frozen(actors.source):
        with pytest.raises(ray.exceptions.ObjectFetchTimedOutError):
            ray.get(ref)
        set_target_for_ref(ref, [target])
        for timeout in (0.1, 0):
            with pytest.raises(ray.exceptions.GetTimeoutError):
                ray.get(ref, timeout=timeout)
            assert stats()["transfers"]["active"] == 0
    assert not target.any()
    check(ray.get(ref), noise, 1000)


def on_abort_thread(actor, function, *arguments):
    """Calls a function on the thread that Ray aborts from, which is free while the actor waits for a read."""
    method = actor.call.options(concurrency_group="_ray_system_error")
    return ray.get(method.remote(function, *arguments))


def start_reading(reader, ref):
    call = reader.call.remote(len, ref)
    assert eventually(lambda: on_abort_thread(reader, stats)["transfers"]["active"] == 1)
    return call


def test_a_read_that_ray_aborts_fails_its_task_and_spares_both_actors(actors):
    ref = ready(actors.source)
    constants = ray._private.ray_constants
    with frozen(actors.source), pytest.MonkeyPatch.context() as patch:
        patch.setattr(constants, "RDT_FETCH_FAIL_TIMEOUT_SECONDS", 1)
        with pytest.raises(crossdock.Cancelled):
            on(actors.reader, len, ref)
    on(actors.reader, check, ref, noise, 1000)


def test_a_killed_source_fails_reads_in_progress_and_later_ones(actors):
    ref = ready(actors.to_kill)
    on(actors.reader, check, ref, noise, 1000)
    with frozen(actors.to_kill) as pid:
        call = start_reading(actors.reader, ref)
        os.kill(pid, signal.SIGKILL)
    with pytest.raises(crossdock.PeerLost):
        ray.get(call)
    with pytest.raises(crossdock.PeerLost):
        on(actors.reader, len, ref)
    with pytest.raises(crossdock.PeerLost):
        ray.get(ref)
    on(actors.reader, check, actors.source.send.remote(noise, 1000), noise, 1000)


@pytest.mark.gpu
def test_cuda_tensors_arrive_on_the_gpu_and_host_tensors_on_the_host(actors):
    on(actors.reader, check, actors.source.send.remote(awkward, "cuda"), awkward, "cuda")
    assert on(actors.reader, stats)["transports"]["cuda_ipc"]["bytes_read"] > 0


def late(count):
    """Returns while the GPU has yet to write the values."""
    values, tensor = noise(count, device="cuda"), torch.zeros(count, device="cuda")
    tensor.view(2, -1).T.contiguous()  # A kernel's first launch may wait for the GPU.
    torch.cuda._sleep(1 << 29)
    tensor.copy_(values)
    return [tensor, tensor.view(2, -1).T]


def get_behind_queued_work(refs, count):
    target = torch.ones(count, device="cuda").zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(1 << 29)
        target.zero_()
        set_target_for_ref(refs[0], [target])
        ray.get(refs[0])
    torch.cuda.synchronize()
    check(target, noise, count, 0, "cuda")


@pytest.mark.gpu
def test_a_read_follows_the_gpu_work_queued_on_both_sides(actors):
    count = 1 << 20
    for _ in range(2):  # The first read is slow anyway, because it maps the memory.
        on(actors.reader, check, actors.source.send.remote(late, count), late, count)
        on(actors.reader, get_behind_queued_work, on(actors.source, put, noise, count, 0, "cuda"), count)


def get_on(refs, device, expected):
    set_target_device_for_ref(refs[0], device)
    check(ray.get(refs[0]), noise, 1000, 0, expected)


@pytest.mark.gpu
def test_a_reader_can_choose_the_device(actors):
    on(actors.reader, get_on, on(actors.source, put, noise, 1000, 0, "cuda"), "cpu", "cpu")
    on(actors.reader, get_on, on(actors.source, put, noise, 1000), "cuda", "cuda")
    on(actors.reader, crossdock.ray.set_device, "cpu")
    try:
        on(actors.reader, check, actors.source.send.remote(noise, 1000, 0, "cuda"), noise, 1000)
    finally:
        on(actors.reader, crossdock.ray.set_device, None)
