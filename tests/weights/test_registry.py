"""Offers through the directory."""

import contextlib
import secrets

import crossdock
import numpy as np
import pytest
from crossdock import directory, weights
from harness.waiting import MAX_WAIT, eventually

from weights.model import chunks


@pytest.fixture
def client():
    key = directory.new_key()
    with (
        directory.Server(key=key, timeout=600) as server,
        directory.Client(server.address, key=key, timeout=MAX_WAIT) as made,
    ):
        yield made


@pytest.fixture
def registry(client):
    """Makes registries, as each process would have one."""
    with contextlib.ExitStack() as stack:
        yield lambda model="policy": stack.enter_context(weights.Registry(client, model))


def test_a_sink_takes_the_newest_version_that_covers_it(ranks, registry):
    halves, replica = [ranks.trainer(chunks(0, 2, rank)) for rank in range(2)], ranks.replica()
    theirs = registry()
    for version, trainers in ((1, halves), (2, halves), (3, halves[:1])):
        for trainer in trainers:
            theirs.add(trainer.publish(version))
    registry("another model").add(ranks.trainer().publish(9))
    ours = registry()
    ours.fetch(replica.sink, timeout=MAX_WAIT).commit()
    assert replica.is_at(2)
    with pytest.raises(crossdock.Timeout, match=r"in version 3, no offer has .* of 'embed'"):
        ours.fetch(replica.sink, timeout=0.05)
    theirs.add(halves[1].publish(3))
    ours.fetch(replica.sink, timeout=MAX_WAIT).commit()
    assert replica.is_at(3)
    ours.fetch(replica.sink, 1, in_place=True, timeout=MAX_WAIT).wait()
    assert replica.is_at(1)
    assert [len(ours.offers(version)) for version in (1, 2, 3)] == [3, 2, 2], "a sink has one offer"


def test_a_late_joiner_finds_a_relay_once_the_trainer_has_gone(ranks, registry):
    trainer, relay, late = ranks.trainer(), ranks.replica(), ranks.replica(chunks(1, 2, 0))
    (theirs := registry()).add(trainer.publish(1))
    registry().fetch(relay.sink, timeout=MAX_WAIT).commit()
    trainer.source.retire(1)
    theirs.remove(1)
    assert len(theirs.offers(1)) == 1
    registry().fetch(late.sink, timeout=MAX_WAIT).commit()
    assert late.is_at(1)


def test_sinks_whose_fetches_have_failed_take_an_older_version(ranks, registry):
    trainer, replicas = ranks.trainer(), [ranks.replica() for _ in range(2)]
    (listed := registry()).add(trainer.publish(8))
    trainer.source.retire(8)
    for replica in replicas:
        with pytest.raises(crossdock.Error):
            listed.fetch(replica.sink, timeout=MAX_WAIT).wait()
    listed.remove(8)
    listed.add(ranks.trainer().publish(7))
    assert eventually(lambda: not listed.offers(8))
    for replica in replicas:
        registry().fetch(replica.sink, timeout=MAX_WAIT).commit()
        assert replica.is_at(7)


def test_a_sink_does_not_choose_a_version_that_only_it_offers(ranks, registry):
    replica, listed = ranks.replica(), registry()
    replica.sink.fetch(ranks.trainer().publish(8)).wait()
    listed.add(replica.sink.offer())
    listed.add(ranks.trainer().publish(7))
    listed.fetch(replica.sink, timeout=MAX_WAIT).commit()
    assert replica.is_at(7)


def test_sinks_that_start_at_once_form_a_chain(ranks, registry, sent):
    """None of them is listed when the others start, so each finds the one before it during its fetch."""
    (theirs := registry()).add(ranks.trainer().publish(1))
    replicas, updates = [ranks.replica(name=str(number)) for number in range(4)], []
    for replica in replicas:
        replica.pause_after(0)
        updates.append(registry()._start(replica.sink, 1, False, MAX_WAIT))
    for replica in replicas:
        theirs.add(replica.sink.offer())
    for number, update in enumerate(updates[1:]):
        before = updates[number]._fetch.started
        assert eventually(lambda update=update, before=before: update._fetch._used[0].offer.started == before)
    for replica in replicas:
        replica.pause_after(None)
    for replica, update in zip(replicas, updates, strict=True):
        update.commit()
        assert replica.is_at(1)
    assert [sent(name) for name in ("trainer", "0", "1", "2", "3")] == [replicas[0].nbytes] * 4 + [0]


def test_an_offer_may_be_longer_than_a_manifest_and_junk_is_ignored(endpoint, client, registry):
    names = [secrets.token_hex(100) for _ in range(800)]
    offer = weights.Source(endpoint, {name: np.ones(1) for name in names}).publish(1)
    assert len(offer) > 64 << 10
    for name in ("junk", "junk/0/1", "half/0/2"):
        client.register(name, role="weights/policy", manifest=b"junk")
    with registry() as listed:
        listed.add(offer)
        assert listed.offers(1) == [offer]
        listed.fetch(weights.Sink(endpoint, {names[-1]: (found := np.zeros(1))}), timeout=MAX_WAIT).commit()
        assert found == 1
        with pytest.raises(ValueError, match="is float32"):
            listed.fetch(weights.Sink(endpoint, {names[0]: np.zeros(1, np.float32)}), timeout=MAX_WAIT)
    assert registry().offers(1) == []
