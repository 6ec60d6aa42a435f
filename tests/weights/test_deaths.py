"""A source or a relay that is killed or frozen, in a process of its own, at each step of a fetch."""

import subprocess
import sys

import crossdock
import pytest
from crossdock.weights._fetch import Fetch
from harness.routes import MAPPED, TCP, on_route, on_routes
from harness.waiting import eventually

from weights.model import Replica, Trainer, chunks, step, whole_tensors

on_host_routes = on_routes(lambda route: route in (MAPPED, TCP))
# The first bucket, one in the middle and the last are the steps that differ.
at_each_step = pytest.mark.parametrize("bucket", [0, 3, 5])


def remote(cluster, kind, *arguments):
    endpoint = cluster.owner()
    return endpoint.run(kind, endpoint, *arguments)


@on_host_routes
@at_each_step
def test_a_source_that_is_killed_is_replaced_by_its_replica(cluster, ranks, before_bucket, bucket):
    ranks.options["transports"] = cluster.route.transports
    doomed, spare, replica = remote(cluster, Trainer), ranks.trainer(), ranks.replica()
    before_bucket(bucket, doomed.process.kill)
    replica.sink.fetch([doomed.publish(1), spare.publish(1)]).commit()
    assert replica.is_at(1)


@on_route(TCP)
@at_each_step
def test_a_source_that_is_killed_with_no_replica_leaves_the_model(cluster, ranks, before_bucket, bucket):
    halves = remote(cluster, Trainer, chunks(1, 2, 0)), ranks.trainer(chunks(1, 2, 1))
    replica = ranks.replica()
    replica.sink.fetch([each.publish(1) for each in halves]).commit()
    before_bucket(bucket, halves[0].process.kill)
    update = replica.sink.fetch([each.publish(2) for each in halves])
    with pytest.raises(crossdock.PeerLost, match=r"no offer has .* of '(embed|layer.o)'"):
        update.commit()
    assert replica.is_at(1)


@on_host_routes
@at_each_step
def test_a_relay_that_is_killed_is_replaced_by_the_one_before_it(cluster, ranks, sent, bucket):
    ranks.options["transports"] = cluster.route.transports
    first, doomed, last = ranks.replica(name="first"), remote(cluster, Replica), ranks.replica()
    offers = [ranks.trainer().publish(1)]
    offers.append(first.relay(offers))
    offers.append(doomed.relay(offers, bucket))
    update = last.sink.fetch(offers)
    assert eventually(lambda: last.arrived() == bucket)
    doomed.process.kill()
    update.commit()
    assert last.is_at(1)
    assert update.nbytes == last.nbytes == sent("trainer")


@on_route(TCP)
@pytest.mark.parametrize("reads", [0, 1])
def test_a_source_that_is_killed_during_a_delta_is_replaced(cluster, ranks, monkeypatch, reads):
    doomed, relay, replica = remote(cluster, Trainer), ranks.replica(), ranks.replica()
    replica.sink.fetch(doomed.publish(1)).commit()
    offer = doomed.publish(2, changed := step(whole_tensors(1)), delta=True)
    relay.sink.fetch(offer).wait()
    read_all, calls = Fetch._read_all, iter(range(100))

    def reading(*arguments):
        if next(calls) == reads:
            doomed.process.kill()
        return read_all(*arguments)

    monkeypatch.setattr(Fetch, "_read_all", reading)
    update = replica.sink.fetch([offer, relay.sink.offer()])
    update.commit()
    assert replica.holds(changed)
    assert update.nbytes >= replica.nbytes


@on_route(MAPPED)
def test_a_frozen_relay_is_given_up_though_its_memory_can_still_be_read(cluster, ranks, caplog):
    """If the machine stalls, the short timeout may end something else first. The test then tries again."""
    relay, endpoint = remote(cluster, Replica), ranks.endpoint(timeout=0.5)
    offers = [relay.relay(ranks.trainer().publish(1), 2), Trainer(endpoint).publish(1)]
    replica = Replica(endpoint)

    def outlasts_the_freeze():
        update = replica.sink.fetch(offers)
        assert eventually(lambda: replica.arrived() >= 2)
        with relay.process.frozen():
            try:
                update.commit()
            except crossdock.Timeout:
                return False
        return "a relay has shown no sign of life" in caplog.text

    assert any(outlasts_the_freeze() for _ in range(30))
    relay.sink.close()
    assert replica.is_at(1)


EXITS_DURING_A_FETCH = """
import crossdock
from weights.model import Replica, Trainer
endpoint = crossdock.Endpoint(listen="127.0.0.1")
Replica(endpoint).sink.fetch(Replica(endpoint).relay(Trainer(endpoint).publish(1), 2))
"""


def test_a_process_may_exit_during_a_fetch(request):
    done = subprocess.run(
        [sys.executable, "-c", EXITS_DURING_A_FETCH], cwd=request.path.parents[1], capture_output=True
    )
    assert done.returncode == 0
    assert b"Traceback" not in done.stderr
