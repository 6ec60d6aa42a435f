"""A sink's version number always names what its tensors hold, whatever races with the fetch."""

import threading

import crossdock
import pytest
from crossdock.weights._batch_size import BatchSize
from harness.waiting import eventually

from weights.conftest import on_every_device
from weights.model import chunks, whole_tensors

BUCKETS = 6


@on_every_device
def test_a_snapshot_outlasts_training_and_the_model_changes_only_at_the_commit(ranks, device):
    trainer, replica = ranks.trainer(device=device), ranks.replica(device=device)
    offers = {version: trainer.publish(version) for version in (1, 2)}
    trainer.load(whole_tensors(3))
    assert (replica.sink.version, replica.buckets, trainer.source.versions) == (None, BUCKETS, [1, 2])
    for version, before in ((2, 0), (1, 2)):
        update = replica.sink.fetch([offers[version]]).wait()
        assert (update.done(), update.error, update.version) == (True, None, version)
        assert replica.holds(whole_tensors(before))
        update.commit()
        update.commit()
        assert replica.is_at(version)


@on_every_device
def test_reads_that_are_kept_from_an_earlier_fetch_take_the_new_offer(ranks, device, monkeypatch):
    monkeypatch.setattr(BatchSize, "record", lambda size, buckets, seconds: setattr(size, "buckets", BUCKETS))
    trainer, replica = ranks.trainer(device=device), ranks.replica(device=device)
    kept = []
    for version in (1, 2, 3):
        replica.sink.fetch(offer := trainer.publish(version)).commit()
        assert replica.is_at(version)
        kept.append(replica.sink._store.single_batch)
    assert kept[2] is kept[1] is not None

    trainer.source.retire(3)
    with pytest.raises(crossdock.AccessDenied):
        replica.sink.fetch(offer).wait()
    assert replica.is_at(3)


def test_in_place_there_is_no_version_until_all_has_arrived(ranks):
    trainer, replica = ranks.trainer(), ranks.replica()
    replica.sink.fetch(trainer.publish(1), in_place=True).wait()
    assert replica.is_at(1)
    assert replica.sink._store._memory.region.nbytes < 100, "nothing is staged"
    replica.relay(trainer.publish(2), 2, in_place=True)
    assert eventually(lambda: replica.arrived() == 2)
    assert replica.sink.version is None
    replica.pause_after(None)
    replica.update.wait()
    assert replica.is_at(2)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("transports", [None, ["tcp"]])
def test_a_snapshot_that_is_retired_and_reused_at_any_step_fails_the_fetch(
    ranks, before_bucket, in_place, transports
):
    ranks.options["transports"] = transports
    trainer, replica = ranks.trainer(), ranks.replica()
    for bucket in range(BUCKETS):
        version = 10 * (bucket + 1)
        replica.sink.fetch(trainer.publish(version)).commit()

        def reuse(version=version):
            trainer.source.retire(version + 1)
            trainer.publish(version + 2)

        before_bucket(bucket, reuse)
        update = replica.sink.fetch(trainer.publish(version + 1), in_place=in_place)
        with pytest.raises(crossdock.AccessDenied, match="without that source, no offer has '"):
            update.commit()
        assert replica.sink.version is None if in_place else replica.is_at(version)


def test_a_trainer_and_relays_that_never_wait_give_no_mix_of_versions(ranks):
    """Any fetch may fail here. One that succeeds must have the bits of its version."""
    versions = [whole_tensors(version) for version in range(3)]
    trainer, relay, replica = ranks.trainer(), ranks.replica(), ranks.replica(chunks(1, 2, 1))
    latest, stopped = {}, threading.Event()

    def train():
        for version in range(1, 100_000):
            trainer.source.retire(version - 2)
            offer = trainer.publish(version, versions[version % 3], delta=version % 4 == 0)
            latest["offers"] = [offer, relay.relay(offer, in_place=version % 5 < 3)]
            relay.update.commit()
            # The pauses grow, so that even on a busy machine some fetches succeed.
            if stopped.wait(version % 7 * version * 2e-5):
                return

    (thread := threading.Thread(target=train)).start()
    try:
        assert eventually(lambda: latest)
        successes = attempts = 0
        while successes < 40:
            assert thread.is_alive()
            attempts += 1
            try:
                replica.sink.fetch(latest["offers"][attempts % 2 :], in_place=attempts % 3 == 0).commit()
                successes += 1
            except crossdock.Error:
                pass
            if (version := replica.sink.version) is not None:
                assert replica.holds(versions[version % 3])
    finally:
        stopped.set()
        thread.join()


def test_a_later_fetch_ends_the_earlier_update(ranks):
    trainer, replica = ranks.trainer(), ranks.replica()
    finished = replica.sink.fetch(trainer.publish(1)).wait()
    replica.relay(trainer.publish(2), 1)
    with pytest.raises(ValueError, match="has fetched again"):
        finished.commit()
    running = replica.update
    replica.relay(trainer.publish(3), 1)
    assert isinstance(running.error, crossdock.Cancelled)
    assert replica.holds(whole_tensors(0))
    replica.pause_after(None)
    replica.update.commit()
    assert replica.is_at(3)


@pytest.mark.parametrize("ending", ["timeout", "cancel", "sink", "endpoint"])
def test_a_fetch_that_is_cut_short_ends_and_leaves_the_model(ranks, ending):
    trainer, replica = ranks.trainer(), ranks.replica()
    replica.sink.fetch(trainer.publish(1)).commit()
    update = replica.sink.fetch(ranks.replica().relay(trainer.publish(2), 3))
    assert eventually(lambda: replica.arrived() == 3)
    if ending == "timeout":
        with pytest.raises(crossdock.Timeout, match="version 2 did not arrive"):
            update.wait(0.01)
    else:
        {"cancel": update.cancel, "sink": replica.sink.close, "endpoint": replica.endpoint.close}[ending]()
    with pytest.raises(crossdock.Cancelled):
        update.commit()
    assert replica.is_at(1)


def test_a_commit_that_is_interrupted_leaves_no_version_and_can_be_repeated(ranks, monkeypatch):
    trainer, replica = ranks.trainer(), ranks.replica()
    replica.sink.fetch(trainer.publish(1)).commit()
    update = replica.sink.fetch(trainer.publish(2))

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr("crossdock.weights._store.copy", interrupt)
        update.commit()
    assert replica.sink.version is None
    update.commit()
    assert replica.is_at(2)


def test_many_steps_leave_no_more_tickets_or_regions_than_a_few(ranks):
    trainer, relay, replica = ranks.trainer(), ranks.replica(), ranks.replica()
    counts = []
    for version in range(1, 21):
        offer = trainer.publish(version, delta=True)
        trainer.source.retire(version - 1)
        replica.sink.fetch(relay.relay(offer)).commit()
        relay.update.commit()
        stats = [each.endpoint.stats() for each in (trainer, relay, replica)]
        counts.append(sum(each["tickets"] + each["regions"] for each in stats))
    assert max(counts) <= 16
