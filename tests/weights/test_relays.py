"""A sink passes each bucket on as it arrives, so that the trainer sends about once."""

import crossdock
import pytest
from harness.waiting import eventually

from weights.conftest import on_every_device
from weights.model import chunks, whole_tensors


@on_every_device
@pytest.mark.parametrize("in_place", [False, True])
def test_a_chain_moves_bucket_by_bucket_and_the_trainer_sends_once(ranks, sent, device, in_place):
    offers = [ranks.trainer(device=device).publish(1)]
    chain = [ranks.replica(name=str(number), device=device) for number in range(4)]
    for replica in chain:
        offers.append(replica.relay(offers, 0 if replica is chain[0] else None, in_place=in_place))
    for buckets in range(1, chain[0].buckets):
        chain[0].pause_after(buckets)
        assert eventually(lambda buckets=buckets: chain[-1].arrived() == buckets)
        assert not chain[-1].update.done()
    chain[0].pause_after(None)
    for replica in chain:
        replica.update.commit()
        assert replica.is_at(1)
    assert [sent(name) for name in ("trainer", "0", "1", "2", "3")] == [chain[0].nbytes] * 4 + [0]


def test_a_sink_follows_relays_of_another_sharding_and_takes_the_rest_from_the_trainer(ranks, sent):
    offer = ranks.trainer().publish(1)
    relays = [ranks.replica(chunks(1, 3, rank)) for rank in range(2)]
    replica = ranks.replica(chunks(0, 2, 1))
    update = replica.sink.fetch([offer, *(relay.relay(offer, 1) for relay in relays)])
    for relay in relays:
        relay.pause_after(None)
    update.commit()
    assert replica.is_at(1)
    assert 0.6 < sent("replica") / replica.nbytes < 0.7


@pytest.mark.parametrize("in_place", [False, True])
def test_a_late_joiner_gets_the_relays_version_until_the_relay_fetches_again(ranks, in_place):
    trainer, relay, late = ranks.trainer(), ranks.replica(), ranks.replica(chunks(1, 2, 0))
    with pytest.raises(ValueError, match="no version to offer"):
        relay.sink.offer()
    relay.sink.fetch(trainer.publish(1), in_place=in_place).commit()
    trainer.source.retire(1)
    offer = relay.sink.offer()
    late.sink.fetch(offer).commit()
    assert late.is_at(1)
    relay.sink.fetch(trainer.publish(2), in_place=in_place).commit()
    with pytest.raises(crossdock.AccessDenied):
        late.sink.fetch(offer).commit()
    assert late.is_at(1)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_relay_that_moves_on_at_any_step_is_replaced_by_the_trainer(ranks, in_place):
    trainer, relay, replica = ranks.trainer(), ranks.replica(), ranks.replica()
    for bucket in range(relay.buckets):
        offer = trainer.publish(version := 2 * bucket + 1)
        update = replica.sink.fetch([offer, relay.relay(offer, bucket, in_place=in_place)])
        assert eventually(lambda bucket=bucket: replica.arrived() == bucket)
        relay.update.cancel()
        relay.relay(trainer.publish(version + 1), in_place=in_place)
        relay.update.commit()
        update.commit()
        assert replica.is_at(version)
        assert update.nbytes == replica.nbytes


def test_a_relay_whose_fetch_fails_tells_its_readers_and_then_offers_its_old_version(ranks):
    trainer, relay, replica = ranks.trainer(), ranks.replica(), ranks.replica()
    relay.sink.fetch(trainer.publish(1)).commit()
    update = replica.sink.fetch(relay.relay(trainer.publish(2), 2))
    assert eventually(lambda: replica.arrived() == 2)
    trainer.source.retire(2)
    relay.pause_after(None)
    with pytest.raises(crossdock.Error, match="a relay's own fetch has failed"):
        update.wait()
    with pytest.raises(crossdock.AccessDenied):
        relay.update.wait()
    assert replica.holds(whole_tensors(0))
    replica.sink.fetch(relay.sink.offer()).commit()
    assert replica.is_at(1)
