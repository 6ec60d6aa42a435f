"""Any sharding goes to any other, with the bits that plain indexing gives, and no byte is read twice."""

import numpy as np
import pytest
from crossdock import weights
from crossdock.weights import _plan

from weights.conftest import on_every_device
from weights.model import SHAPES, Replica, Trainer, chunks, random_box, random_partition, step, whole_tensors

DTYPES = [np.float16, np.float32, np.int8, np.int64]


def random_job(random, largest):
    """Returns the shapes, and the boxes of each trainer rank. Some boxes are replicated, and some overlap."""
    shapes = {}
    for number in range(random.integers(1, 6)):
        axes = random.choice([0, 1, 2, 2, 2, 3, 4, 6])
        shapes[f"t{number}"] = tuple(random.integers(1, 2 + largest ** (1 / max(axes, 1)), axes).tolist())
    held = [{} for _ in range(random.integers(1, 5))]
    for name, shape in shapes.items():
        boxes = random_partition(random, shape)
        boxes += [boxes[0]] * random.integers(3) + [random_box(random, shape)] * random.integers(2)
        for box in boxes:
            held[random.integers(len(held))].setdefault(name, []).append(box)
    return shapes, held


@on_every_device
@pytest.mark.parametrize("transport", ["default", "tcp"])
def test_random_layouts_arrive_as_plain_indexing_gives_them(ranks, monkeypatch, caplog, device, transport):
    """Each job goes through a relay with another layout, and then takes a second version as a delta."""
    monkeypatch.setattr(_plan, "MIN_BUCKET_BYTES", 4096)
    allowed = ["tcp"] if transport == "tcp" else None
    first, second = (ranks.endpoint(transports=allowed) for _ in range(2))
    saved = 0
    for seed in range(40 if device is None else 8):
        random = np.random.default_rng([seed, len(str(device)), transport == "tcp"])
        shapes, held = random_job(random, 20_000)
        dtype = DTYPES[seed % len(DTYPES)]
        blank, one = (whole_tensors(version, shapes, dtype) for version in (0, 1))
        two = step(one, seed=seed)
        wanted = {name: [random_box(random, shape) for _ in range(2)] for name, shape in shapes.items()}
        trainers = [Trainer(first, boxes, blank, random, device) for boxes in held]
        relayed = {name: random_partition(random, shape) for name, shape in shapes.items()}
        relay = Replica(second, relayed, blank, random, device)
        replica = Replica(first, wanted, blank, random, device)

        offers = [each.publish(1, one) for each in trainers]
        offer = relay.relay(offers, in_place=random.random() < 0.5)
        update = replica.sink.fetch([offer], in_place=random.random() < 0.5)
        for rank, its_update in ((relay, relay.update), (replica, update)):
            its_update.commit()
            assert (rank.sink.version, its_update.nbytes) == (1, rank.nbytes), seed
            assert rank.holds(one), seed

        offers = [each.publish(2, two, delta=True) for each in trainers]
        for rank in (relay, replica):
            update = rank.sink.fetch(offers, in_place=random.random() < 0.5)
            update.commit()
            assert rank.holds(two), seed
            saved += rank.nbytes - update.nbytes
            rank.sink.close()
        for each in trainers:
            each.source.close()
    assert saved > 0
    warnings = [record for record in caplog.records if record.name == "crossdock.weights"]
    assert not warnings, "no checksum is wrong, and no source fails"
    assert first.stats()["tickets"] == second.stats()["tickets"] == 0


def test_a_gap_in_a_random_layout_is_found_exactly_when_an_element_has_no_holder(ranks):
    endpoint, outcomes = ranks.endpoint(), set()
    for seed in range(150):
        random = np.random.default_rng(seed)
        shape = tuple(random.integers(1, 7, random.integers(1, 4)).tolist())
        whole, covered = whole_tensors(1, {"w": shape}), np.zeros(shape, bool)
        held, wanted = [random_box(random, shape) for _ in range(5)], random_box(random, shape)
        for box in held:
            covered[box] = True
        offers = [Trainer(endpoint, {"w": [box]}, whole).source.publish(1) for box in held]
        replica = Replica(endpoint, {"w": [wanted]}, whole_tensors(0, {"w": shape}))
        outcomes.add(is_covered := bool(covered[wanted].all()))
        if is_covered:
            replica.sink.fetch(offers).commit()
            assert replica.holds(whole)
        else:
            with pytest.raises(ValueError, match=r"no offer has \[.*\] of 'w'"):
                replica.sink.fetch(offers)
    assert outcomes == {False, True}


def test_replicated_slices_are_read_once_and_spread_over_their_owners(ranks, sent, monkeypatch):
    monkeypatch.setattr(_plan, "MIN_BUCKET_BYTES", 1)
    names = [f"{replica}.{shard}" for replica in range(2) for shard in range(2)]
    offers = [ranks.trainer(chunks(1, 2, int(name[-1])), name=name).publish(1) for name in names]
    replica = ranks.replica()
    update = replica.sink.fetch(offers + offers)
    update.commit()
    assert replica.is_at(1)
    assert update.nbytes == replica.nbytes == sum(map(sent, names))
    assert all(0.2 < sent(name) / replica.nbytes < 0.3 for name in names)


def test_a_stage_takes_only_its_own_layers_and_an_expert_needs_no_axis_of_its_own(ranks):
    endpoint = ranks.endpoint()
    whole = whole_tensors(1, SHAPES | {"experts": (4, 6, 8)})
    expert, norm = np.zeros((6, 8), np.float16), np.zeros(512, np.float16)
    sink = weights.Sink(
        endpoint, {"experts": weights.Shard(expert, (4, 6, 8), (2, 0, 0)), "layer.norm": norm}
    )
    update = sink.fetch(weights.Source(endpoint, whole).publish(1))
    update.commit()
    assert (expert.tobytes(), norm.tobytes()) == (
        whole["experts"][2].tobytes(),
        whole["layer.norm"].tobytes(),
    )
    assert update.nbytes == expert.nbytes + norm.nbytes


def test_tied_tensors_are_copied_once_and_read_once(ranks):
    endpoint = ranks.endpoint()
    values, (tied, head) = np.arange(64, dtype=np.float32), np.zeros((2, 64), np.float16)
    offer = weights.Source(endpoint, {"embed": values, "head": values}, dtype=np.float16).publish(1)
    for tensors in ({"embed": tied, "head": tied}, {"head": head}):
        update = weights.Sink(endpoint, tensors).fetch(offer)
        update.commit()
        assert update.nbytes == 128
    assert tied.tolist() == head.tolist() == values.tolist()


def test_a_shard_far_into_a_huge_tensor_is_found(ranks):
    endpoint, shape = ranks.endpoint(), (1 << 20, 1 << 20)
    values, found = np.arange(64, dtype=np.int32).reshape(8, 8), np.zeros((2, 3), np.int32)
    source = weights.Source(endpoint, {"w": weights.Shard(values, shape, (1_000_000, 1_000_000))})
    sink = weights.Sink(endpoint, {"w": weights.Shard(found, shape, (1_000_001, 1_000_004))})
    sink.fetch(source.publish(1)).commit()
    assert np.array_equal(found, values[1:3, 4:7])
