"""A delta moves only what changed, and a sink never keeps a result that has the wrong checksum."""

import numpy as np
import pytest
from crossdock.weights import _delta, _tiles

from weights.conftest import on_every_device, on_torch_devices
from weights.model import altered, chunks, step, whole_tensors


@on_every_device
@pytest.mark.parametrize("axis", [0, 1])
def test_a_delta_of_one_percent_moves_under_a_twentieth(ranks, monkeypatch, device, axis):
    monkeypatch.setattr(_delta, "_HOST_STEP", 50_000)
    monkeypatch.setattr(_delta, "_GROUP_BYTES", 100_000)
    trainers = [ranks.trainer(chunks(0, 3, rank), device=device) for rank in range(3)]
    replica, whole = ranks.replica(chunks(axis, 4, 1), device=device), whole_tensors(1)
    for version, in_place in enumerate([False, False, True, True, False]):
        whole = step(whole, seed=version)
        for trainer in trainers if version == 3 else ():
            trainer.source.retire(version - 1)
        offers = [each.publish(version, whole, delta=True) for each in trainers]
        update = replica.sink.fetch(offers, in_place=in_place)
        update.commit()
        assert replica.holds(whole)
        assert update.nbytes < replica.nbytes / 20 if version else update.nbytes == replica.nbytes


def test_a_sink_without_the_previous_version_gets_it_all(ranks):
    trainer, behind, new = ranks.trainer(), ranks.replica(), ranks.replica()
    behind.sink.fetch(trainer.publish(1)).commit()
    trainer.publish(2)
    offer = trainer.publish(3, whole := step(whole_tensors(2)), delta=True)
    for replica in (behind, new):
        update = replica.sink.fetch(offer)
        update.commit()
        assert replica.holds(whole)
        assert update.nbytes == replica.nbytes


def test_values_that_have_nearly_all_changed_are_read_in_full(ranks):
    trainer, replica = ranks.trainer(), ranks.replica()
    replica.sink.fetch(trainer.publish(1)).commit()
    update = replica.sink.fetch(trainer.publish(2, delta=True))
    update.commit()
    assert replica.is_at(2)
    assert update.nbytes < 1.02 * replica.nbytes


@on_every_device
@pytest.mark.parametrize("in_place", [False, True])
def test_a_base_with_the_right_number_and_one_wrong_bit_is_mended(ranks, caplog, device, in_place):
    """So it is when a trainer restarts from a checkpoint, and uses a version number again."""
    before, after, replica = ranks.trainer(), ranks.trainer(), ranks.replica(device=device)
    base = whole_tensors(1)
    base["layer.o"].view(np.uint16)[100, 7] ^= 0x8000
    replica.sink.fetch(before.publish(1, base), in_place=in_place).commit()
    after.publish(1)
    update = replica.sink.fetch(
        after.publish(2, whole := step(whole_tensors(1)), delta=True), in_place=in_place
    )
    update.commit()
    assert replica.holds(whole)
    assert update.nbytes < replica.nbytes / 4
    assert "wrong checksum for 'layer.o'" in caplog.text


def test_a_damaged_delta_never_gives_a_wrong_value(ranks):
    trainer, replica, relay = ranks.trainer(), ranks.replica(chunks(1, 2, 1)), ranks.replica()
    endpoint, one = trainer.endpoint, trainer.publish(1)
    two = trainer.publish(2, whole := step(whole_tensors(1)), delta=True)
    relay.sink.fetch(two).wait()
    remote = endpoint.open(trainer.source._snapshots[2].tickets[1])
    endpoint.read(remote, intact := np.zeros(remote.nbytes, np.uint8)).wait()
    for seed in range(30):
        random, data = np.random.default_rng(seed), intact.copy()
        data[random.integers(len(data), size=1 << seed % 10)] = random.choice([0, 1, 3, 128, 255])
        ticket = endpoint.export(data[: random.integers(1, len(data))] if seed % 7 == 0 else data)
        replica.sink.fetch(one).commit()
        damaged = altered(two, delta={"base": 1, "ticket": ticket})
        replica.sink.fetch([damaged, relay.sink.offer()], in_place=seed % 2 == 0).commit()
        assert replica.holds(whole), seed


@on_torch_devices
def test_checksums_are_the_same_in_every_library_and_see_swaps_and_signs(device):
    import torch

    rows = np.tile(whole_tensors(1, {"w": (_tiles.TILE_ELEMENTS,)}, np.int16)["w"], (5, 1))
    rows[1, [3, 7]] ^= np.int16(-0x8000)
    rows[2] ^= np.int16(-0x8000)
    rows[3, :8] = np.roll(rows[3, :8], 4)
    rows[4, 0] += 1
    found = _tiles.checksums(rows)
    assert len(set(found)) == len(rows)
    assert np.array_equal(found, _tiles.checksums(torch.from_numpy(rows).to(device)))
