"""Caches that can't match, bad arguments, and damaged manifests and messages."""

import contextlib
import random
import subprocess
import sys
from dataclasses import replace

import crossdock
import numpy as np
import pytest
from crossdock import kv
from crossdock._native import WIRE_VERSION
from harness.waiting import MAX_WAIT, eventually
from msgspec import msgpack

from kv.rank import Shape, connect

STATE = Shape(axes="block dim", kv_heads=1, block_tokens=1, opaque=True)


@pytest.mark.parametrize(
    ("ours", "theirs", "field"),
    [
        (Shape(), Shape(model="other"), "model"),
        (Shape(), Shape(dtype="float16"), "dtype"),
        (Shape(), Shape(total_layers=4), "total_layers"),
        (Shape(), Shape(widths=(32,)), "head size"),
        (Shape(), Shape(kv_heads=8), "kv_heads"),
        (Shape(), Shape(axes="block token head dim"), "number of tensors"),
        (Shape(), STATE, "kind"),
        (STATE, replace(STATE, widths=(8,)), "slot size"),
        (STATE, replace(STATE, kv_heads=2, tp_size=2), "tp_size"),
    ],
)
def test_caches_that_cant_match_are_refused_by_field(local_rank, ours, theirs, field):
    with pytest.raises(kv.Mismatch, match=f"the {field}.* of part 'kv' is .* here, and .* at 'decode'"):
        local_rank(ours).connect(local_rank(theirs, name="decode").worker.manifest)


@pytest.mark.parametrize(
    ("ours", "theirs", "matches"),
    [
        ((3, 8), (8, 3), False),
        ((2, 3, 4), (2, 4, 3), False),
        ((3, 8), (3, 8), True),
        ((3, 8), (3, 1, 8), True),
        ((3, 8), (24,), True),
    ],
)
def test_slots_of_one_size_must_have_one_shape_unless_one_is_flat(endpoint, ours, theirs, matches):
    def worker(shape):
        return kv.Worker(endpoint, kv.State([(np.zeros((2, 5)), np.zeros((2, *shape)))], model="m"))

    with worker(ours) as first, worker(theirs) as second:
        for one, other in ((first, second), (second, first)):
            refusal = pytest.raises(kv.Mismatch, match=r"the slot shape of part 'kv' is \[.*\] here, and \[")
            with contextlib.nullcontext() if matches else refusal:
                one.connect(other.manifest)


@pytest.mark.parametrize("kind", [bytearray, memoryview, lambda manifest: [bytearray(manifest)]])
def test_arguments_are_taken_in_the_forms_that_the_endpoint_takes(local_rank, kind):
    sender, receiver = local_rank(), local_rank()
    sender.connect(kind(receiver.worker.manifest))
    receiver.connect(kind(sender.worker.manifest))
    for request, checksum in (("a", np.True_), (np.str_("b"), np.str_("kv"))):
        sent = sender.other.send(request, kv.Blocks([1]), lease=np.float32(MAX_WAIT), checksum=checksum)
        sent.renew(np.int64(MAX_WAIT))
        receiver.other.renew(request, np.float16(MAX_WAIT))
        receiver.other.receive(request, kv.Blocks([1]), lease=np.array(MAX_WAIT)).wait(np.uint8(MAX_WAIT))
        sent.wait(MAX_WAIT)


def test_all_ranks_must_be_given_once(local_rank):
    rank = local_rank()
    first, second = (local_rank(shape).worker.manifest for shape in Shape().sharded(2))
    for manifests, message in (
        ([first], "tp_ranks 0 of 2$"),
        ([first, first], "tp_ranks 0 of 2, 0 of 2"),
        ([first, second, local_rank().worker.manifest], "0 of 1"),
        ([local_rank(Shape(layers=range(2))).worker.manifest], "layer 2 .* none"),
        ([local_rank({"other": Shape()}).worker.manifest], r"\['kv'\].*\['other'\]"),
        ([], r"\[\]"),
    ):
        with pytest.raises(kv.Mismatch, match=message):
            rank.connect(manifests)


LAYER = np.zeros((2, 8, 4, 2, 16), np.float16)
AXES = "kv block token head dim"


@pytest.mark.parametrize(
    ("layers", "axes", "options", "message"),
    [
        ([], AXES, {}, "at least one layer"),
        ([LAYER], "kv token head dim", {}, "must name 'block'"),
        ([LAYER], "kv block token head heads", {}, "must name 'block'"),
        ([LAYER], "block token head dim", {}, "names 4 axes"),
        ([LAYER], "block kv token head dim", {}, "'kv' axis has 8"),
        ([LAYER, LAYER[:, :, :2]], AXES, {}, "layer 1 has blocks of 2 tokens .* has blocks of 4"),
        ([(LAYER, LAYER[:, :, :2])], AXES, {}, "layer 0 has blocks of 2 tokens"),
        ([LAYER, LAYER], [AXES], {}, "axes has 1 entries for the 2 layers"),
        ([LAYER], AXES, {"kv_heads": [(2, 2)]}, "kv_heads has 2 entries for the 1 tensors of layer 0"),
        ([LAYER], AXES, {"cp_rank": 2, "cp_size": 2}, "cp_rank must be"),
        ([LAYER], AXES, {"cp_size": 2, "cp_interleave": 0}, "cp_interleave must be"),
        ([(LAYER,) * 9], AXES, {}, "may have 16 tensors"),
        ([LAYER[..., :0]], AXES, {}, "at least one layer"),
        ([LAYER[:, ::-1]], AXES, {}, "runs backwards"),
        ([np.broadcast_to(LAYER[:1], LAYER.shape)], AXES, {}, "overlaps itself"),
        ([LAYER[:, :0]], AXES, {}, "is empty"),
        ([LAYER], AXES, {"tp_size": 2}, "give kv_heads"),
        ([LAYER], AXES, {"tp_size": 2, "kv_heads": 8}, "holds 4 of 8 kv_heads, but its tensors have 2"),
        ([LAYER], AXES, {"tp_rank": 1}, "tp_rank"),
        ([LAYER], AXES, {"first_layer": 3, "total_layers": 3}, "total_layers"),
        (["tensor"], AXES, {}, "layer 0 must be a torch tensor"),
    ],
)
def test_a_bad_description_is_explained(layers, axes, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        kv.Cache(layers, axes, model="m", **options)


@pytest.mark.parametrize(
    ("blocks", "options", "message"),
    [
        (kv.Blocks([0, 32]), {}, "block 1 of part 'kv' has the id 32, but the cache has 32 blocks"),
        (kv.Blocks([-1]), {}, "the id -1"),
        (kv.Blocks([1, 2, 1]), {}, "block 1 twice"),
        (kv.Blocks([1, 2, 1], tokens=11, start=2), {}, "block 1 twice"),
        (kv.Blocks([1], tokens=5), {}, "don't hold the tokens"),
        (kv.Blocks([1], tokens=2, start=3), {}, "don't hold the tokens"),
        (kv.Blocks([0.5]), {}, "integers"),
        (kv.Blocks([1], tokens=True), {}, "not a bool"),
        ([1], {}, "must be a kv.Blocks"),
        ({"draft": kv.Blocks([1])}, {}, "parts that both sides have"),
        (kv.Blocks([1]), {"mode": "shove"}, "mode must be"),
        (kv.Blocks([1]), {"lease": float("nan")}, "lease must be"),
        (kv.Blocks([1]), {"lease": "60"}, "lease must be"),
        (kv.Blocks([1]), {"lease": np.True_}, "lease must be"),
        (kv.Blocks([1]), {"checksum": ["draft"]}, "checksum must be"),
        (kv.Blocks([1]), {"after": 7}, "after must be"),
    ],
)
def test_a_bad_request_is_refused_before_anything_moves(local_rank, blocks, options, message):
    sender, receiver = local_rank(), local_rank()
    connect([sender], [receiver])
    with pytest.raises((ValueError, TypeError), match=message):
        sender.other.send("r", blocks, **options)
    sender.other.send("r", kv.Blocks([1]))
    receiver.other.receive("r", kv.Blocks([1])).wait(MAX_WAIT)


def test_a_name_or_a_layer_cant_be_used_twice(local_rank):
    sender, receiver = local_rank(), local_rank()
    connect([sender], [receiver])
    sent = sender.other.send("r", kv.Blocks([1]), stream=True)
    with pytest.raises(crossdock.Error, match="under way"):
        sender.other.send("r", kv.Blocks([2])).wait(MAX_WAIT)
    sent.ready(1)
    for layers in (1, 3, range(2), range(1 << 60)):
        with pytest.raises(ValueError, match="ready already, or is not this rank's"):
            sent.ready(layers)
    sent.ready()
    receiver.other.receive("r", kv.Blocks([1])).wait(MAX_WAIT)


def test_damaged_manifests_are_refused_or_harmless(local_rank):
    rank, manifest, rng = local_rank(), local_rank().worker.manifest, random.Random(0)
    fields = msgpack.decode(manifest)
    (part,) = fields["parts"]
    shapes = [{"planes": [plane | {"new": 1} for plane in shape["planes"]]} for shape in part["shapes"]]
    for damaged, message in (
        (b"", "malformed"),
        (manifest[:-1], "malformed"),
        (msgpack.encode(fields | {"version": WIRE_VERSION + 1, "new": 1}), f"version {WIRE_VERSION + 1}"),
        (msgpack.encode(fields | {"new": 1}), "unknown field `new`"),
        (msgpack.encode(fields | {"parts": [part | {"new": 1}]}), "unknown field `new`"),
        (msgpack.encode(fields | {"parts": [part | {"shapes": shapes}]}), "unknown field `new`"),
        (msgpack.encode(fields | {"parts": [part | {"layers": [0, 0, 1]}]}), "a shape that is not listed"),
        (b"\x80\x04N.", "malformed"),
    ):
        with pytest.raises(ValueError, match=message):
            rank.connect(damaged)
    refused = 0
    for _ in range(1000):
        damaged = bytearray(manifest)
        damaged[rng.randrange(len(damaged))] = rng.randrange(256)
        try:
            rank.connect(bytes(damaged))
        except ValueError:
            refused += 1
    assert refused > 800


def accept(start, tickets, stop=4):
    return {"kind": "accept", "parts": [{"name": "kv", "start": start, "stop": stop, "tickets": tickets}]}


@pytest.mark.parametrize(
    ("make_body", "message"),
    [
        (lambda _: {"kind": "commit"}, "'commit' out of turn"),
        (lambda _: {"kind": "offer", "pull": False, "parts": []}, "'offer' out of turn"),
        (lambda _: {"kind": "accept", "parts": []}, "other parts"),
        (lambda _: accept(99, []), "other tokens"),
        (lambda _: accept(0, [], stop=5), "other tokens"),
        (lambda _: accept(0, []), "tickets that don't fit"),
        (lambda _: accept(0, [b"junk"]), "ticket"),
        (lambda endpoint: accept(0, [endpoint.export(np.zeros(8), "w")]), "ticket that doesn't fit"),
        (lambda _: {"kind": "renew", "seconds": "for ever"}, r"malformed.*\.seconds"),
        (lambda _: {"kind": "renew", "seconds": 1, "new": 1}, "unknown field `new`"),
        (lambda _: {"kind": "new"}, r"malformed.*\.kind"),
    ],
)
def test_a_message_that_makes_no_sense_fails_only_its_hand_off(local_rank, caplog, make_body, message):
    sender, receiver = local_rank(), local_rank()
    connect([sender], [receiver])
    theirs, ours = (msgpack.decode(rank.worker.manifest) for rank in (sender, receiver))
    peer, prefix = receiver.endpoint.open(theirs["ticket"]).peer, b"\0crossdock.kv" + theirs["worker"]
    affected, unaffected = (sender.other.send(name, kv.Blocks([1])) for name in ("r", "other"))
    assert eventually(lambda: receiver.other.renew("r", 1))
    header = {"worker": ours["worker"], "request": "r", "sending": False, "serial": affected._state.serial}
    receiver.endpoint.notify(peer, prefix + b"\xc1")
    receiver.endpoint.notify(peer, prefix + msgpack.encode(header | {"body": make_body(receiver.endpoint)}))
    with pytest.raises(crossdock.Error, match=f"the hand-off failed: .*{message}"):
        affected.wait(MAX_WAIT)
    assert eventually(lambda: "ignoring a message" in caplog.text)
    receiver.other.receive("other", kv.Blocks([1])).wait(MAX_WAIT)
    unaffected.wait(MAX_WAIT)


def test_kv_needs_neither_zmq_nor_torch_and_exits_with_nothing_closed():
    program = """
import sys
sys.modules["zmq"] = sys.modules["torch"] = None
import crossdock, numpy
from crossdock import kv
endpoint = crossdock.Endpoint(listen="127.0.0.1")
worker = kv.Worker(endpoint, kv.State([numpy.arange(8).reshape(2, 4)], model="m"))
itself = worker.connect(worker.manifest)
itself.send("r", kv.Blocks([0]), checksum=True)
itself.receive("r", kv.Blocks([1])).wait()
itself.receive("never", kv.Blocks([1]))
print("done")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=MAX_WAIT)
    assert (done.returncode, done.stdout, done.stderr) == (0, "done\n", "")
