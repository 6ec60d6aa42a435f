"""Mistakes and malformed offers are refused by name, before anything moves."""

import base64
import os
import zlib

import numpy as np
import pytest
from crossdock import weights
from crossdock.weights import _plan
from harness.routes import MAPPED, on_route
from msgspec import msgpack

from weights.model import SHAPES, altered, chunks, whole_tensors

ZEROS = np.zeros((4, 6), np.float16)


@pytest.mark.parametrize("in_place", [False, True])
def test_offers_that_do_not_fit_leave_the_sink_and_its_offer_as_they_were(ranks, in_place):
    halves = [ranks.trainer(chunks(0, 2, rank)) for rank in range(2)]
    one, two = ([each.publish(version) for each in halves] for version in (1, 2))
    replica = ranks.replica()
    replica.sink.fetch(one, in_place=in_place).commit()
    relayed, started = replica.sink.offer(), replica.endpoint.stats()["transfers"]["started"]

    def offer_of(whole):
        return weights.Source(halves[0].endpoint, whole).publish(2)

    for offers, message in [
        (two[:1], r"no offer has \[384:\d+, 0:512\] of 'embed'"),
        ([], "no offer has 'embed'"),
        ([one[0], two[1]], "mix versions: the first is of 1, but 'embed' is offered in 2"),
        (offer_of({"embed": whole_tensors(2)["embed"]}), "no offer has 'epoch'"),
        (offer_of(whole_tensors(2, SHAPES | {"layer.o": (768, 512)})), r"'layer.o' is float16 \[512, 768\]"),
        ([*two, offer_of(whole_tensors(2, dtype=np.int16))], "'embed' is float16 .* as 'int16'"),
        ([two[0], two[1][:-1]], "the offer is malformed"),
        ([two[0], base64.b64encode(two[1])], "base64"),
        ([two[0], altered(two[1], ticket=b"junk")], "ticket"),
        ([two[0], altered(two[1], ticket=halves[0].endpoint.export(ZEROS))], "does not cover"),
        ([two[0], altered(two[1], wire_version=0)], "the same release"),
    ]:
        with pytest.raises(ValueError, match=message):
            replica.sink.fetch(offers, in_place=in_place)
    assert replica.is_at(1)
    assert replica.endpoint.stats()["transfers"]["started"] == started
    ranks.replica().sink.fetch(relayed).commit()


def with_contents(offer, **fields):
    return altered(offer, contents=msgpack.decode(offer)["contents"] | fields)


def test_no_number_in_an_offers_boxes_is_trusted(ranks):
    endpoint = ranks.endpoint()
    offer = weights.Source(endpoint, {"w": ZEROS}).publish(1)
    sink = weights.Sink(endpoint, {"w": ZEROS.copy()})
    packed = msgpack.decode(offer)["contents"]["boxes"]
    box = np.frombuffer(zlib.decompress(packed), np.int64)
    assert box.tolist() == [0, 0, 0, 0, 0, 4, 6]
    for row in (0, 1, 3, 4, 5, 6):
        for value in (-(2**63), -1, 17, 2**32, 2**62, 2**63 - 1):
            wrong = box.copy()
            wrong[row] = value
            with pytest.raises(ValueError, match="the offer is malformed"):
                sink.fetch(with_contents(offer, boxes=zlib.compress(wrong.tobytes())))
    for fields in [
        {"nbytes": 47},
        {"axes": 0},
        {"axes": 3},
        {"boxes": packed[:-1]},
        {"boxes": packed + b"\0"},
        {"boxes": zlib.compress(bytes(56 << 19), 1)},
        {"catalog": zlib.compress(b"junk")},
    ]:
        with pytest.raises(ValueError, match="the offer is malformed"):
            sink.fetch(with_contents(offer, **fields))


def test_offers_cannot_make_a_plan_of_any_size(ranks, monkeypatch):
    monkeypatch.setattr(_plan, "MAX_CELLS", 1000)
    endpoint, shape = ranks.endpoint(), (40, 40)
    diagonal = [weights.Shard(np.zeros((1, 1)), shape, (at, at)) for at in range(40)]
    with pytest.raises(ValueError, match="more than 1,000 pieces"):
        weights.Sink(endpoint, {"w": np.zeros(shape)}).fetch(
            weights.Source(endpoint, {"w": diagonal}).publish(1)
        )


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        (weights.Shard(ZEROS, (8, 6), (5, 0)), ValueError, "does not lie within"),
        (weights.Shard(ZEROS, (8, 6), (-1, 0)), ValueError, "does not lie within"),
        (weights.Shard(ZEROS, (8, 6), (4,)), ValueError, "does not lie within"),
        (weights.Shard(ZEROS, (24,)), ValueError, "does not lie within"),
        (weights.Shard(ZEROS, offset=(4, 0)), ValueError, "needs the whole tensor's shape"),
        (weights.Shard(ZEROS, (2**40, 2**40)), ValueError, "more than"),
        (weights.Shard(ZEROS, (8, True)), TypeError, "must be an integer"),
        ([weights.Shard(ZEROS, (8, 6)), weights.Shard(ZEROS, (9, 6))], ValueError, "differ"),
        (np.zeros(2, np.complex128), ValueError, "16 bytes"),
        ("text", TypeError, "must be a torch tensor"),
    ],
)
@pytest.mark.parametrize("side", [weights.Source, weights.Sink])
def test_a_wrong_shard_is_refused_by_name(endpoint, side, value, error, message):
    with pytest.raises(error, match=message) as raised:
        side(endpoint, {"w": value})
    assert "'w'" in str(raised.value)


def test_a_sinks_tensors_may_interleave_but_not_overlap(endpoint):
    fused = ZEROS.copy()
    weights.Sink(endpoint, {"q": fused[:, :3], "k": fused[:, 3:]})
    for tensors, message in [
        ({"q": fused[:, :4], "k": fused[:, 3:]}, "'q' and 'k' overlap"),
        ({"q": np.broadcast_to(fused[0], (4, 6))}, "'q' overlaps itself"),
        ({"q": np.frombuffer(bytes(8))}, "'q' is read-only"),
        ({}, "at least one element"),
    ]:
        with pytest.raises(ValueError, match=message):
            weights.Sink(endpoint, tensors)


def test_tensors_that_only_the_sink_ties_are_refused(endpoint):
    offer = weights.Source(endpoint, {"embed": ZEROS, "head": ZEROS + 1}).publish(1)
    tied = ZEROS.copy()
    with pytest.raises(ValueError, match="'head' is tied to 'embed' in this sink"):
        weights.Sink(endpoint, {"embed": tied, "head": tied}).fetch(offer)


def test_a_source_never_gives_two_snapshots_one_version(ranks):
    source = ranks.trainer().source
    source.publish(5)
    source.retire(5)
    for version, message in [(5, "must rise"), (4, "must rise"), (-1, "must be 0 to")]:
        with pytest.raises(ValueError, match=message):
            source.publish(version)
    with pytest.raises(ValueError, match="floating-point"):
        weights.Source(ranks.endpoint(), {}, dtype=np.int16)


def publish_in_a_child(endpoint):
    """The child shares the memory of its parent's snapshots, so it must not write there."""
    source = weights.Source(endpoint, {"w": ZEROS})
    offer = source.publish(1)
    if (child := os.fork()) == 0:
        source.close()
        try:
            source.publish(2)
        except ValueError as error:
            os._exit("forked child" not in str(error))
        os._exit(1)
    status = os.waitpid(child, 0)[1]
    return status, weights.Sink(endpoint, {"w": ZEROS.copy()}).fetch(offer).wait().nbytes


@on_route(MAPPED)
def test_a_forked_child_cannot_use_or_close_its_parents_source(cluster):
    owner = cluster.owner()
    assert owner.run(publish_in_a_child, owner) == (0, ZEROS.nbytes)


def test_the_tensors_of_offers_can_be_listed_unless_the_offers_disagree(endpoint):
    offers = [
        weights.Source(endpoint, each).publish(1) for each in ({"a": ZEROS}, {"b": ZEROS[0]}, {"a": ZEROS.T})
    ]
    assert weights.tensors_in(offers[:2]) == {"a": ("float16", (4, 6)), "b": ("float16", (6,))}
    with pytest.raises(ValueError, match="shape of 'a'"):
        weights.tensors_in(offers)


def test_a_registry_refuses_an_address_in_place_of_a_client():
    with pytest.raises(TypeError, match=r"must be a directory\.Client, not str"):
        weights.Registry("127.0.0.1:1", "model")
