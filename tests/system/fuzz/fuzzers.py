"""Fuzzes the package's parsers: fuzzers.py TARGET CORPUS [libFuzzer's flags].

If CORPUS is a folder, the target's seeds are written to it first. A parser may raise only the exception that
it promises. Any other exception is a failure.
"""

import contextlib
import gc
import sys
import zlib
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Annotated, Any

import atheris
import crossdock
import numpy as np
from crossdock._native import WIRE_VERSION
from crossdock._runtime.messages import MAX_INTEGER, Count, Decoder, Message, Name, Positive, Seconds, encode
from crossdock.directory import _messages
from crossdock.directory._listing import Listing
from crossdock.directory._service import Service
from crossdock.kv import Expired
from crossdock.kv._layout import LayerShape, Layout, Plane, TokenShare, replicas_of, require_match
from crossdock.kv._manifest import Manifest
from crossdock.kv._plan import claimants_of, make_plan
from crossdock.kv._protocol import (
    Abort,
    Accept,
    AcceptedPart,
    Checksum,
    Claim,
    Commit,
    Decline,
    Grant,
    Hold,
    Offer,
    OfferedPart,
    Packet,
    Refuse,
    Renew,
    Skip,
    Unclaim,
    decode_header,
    decode_packet,
)
from crossdock.weights import Shard
from crossdock.weights._inventory import Inventory
from crossdock.weights._matching import Matcher, offsets_and_sizes
from crossdock.weights._offer import START, Delta, Progress, decode_offer, encode_offer
from crossdock.weights._plan import make_buckets
from crossdock.weights._plan import make_plan as plan_weights
from msgspec import Meta, msgpack

EDGE_CASES = [0, 1, -1, 4096, 4097, MAX_INTEGER, 2**64 - 1, 0.5, float("nan"), float("inf"), True, None]
EDGE_CASES += ["", "\0", "é" * 128, b"", bytes(17), [], [[]], [{}], {}]
UNTYPED = Decoder(Any, "the input", 1 << 20)


def mutate(data, max_size, seed):
    """Half the time, replaces one value with an edge case. Most changes to bytes only break the msgpack."""
    seed, by_value = divmod(seed, 2)
    with contextlib.suppress(ValueError, TypeError, OverflowError, RecursionError):
        if by_value and (found := list(slots(tree := UNTYPED.decode(data)))):
            seed, index = divmod(seed, len(found))
            container, key = found[index]
            container[key] = EDGE_CASES[seed % len(EDGE_CASES)]
            return msgpack.encode(tree)[:max_size]
    return atheris.Mutate(data, max_size)


def with_variants(seeds):
    """Yields each seed, and each way to replace one of its values with an edge case."""
    for seed in seeds:
        yield seed
        for container, key in list(slots(tree := msgpack.decode(seed))):
            original = container[key]
            for edge in EDGE_CASES:
                container[key] = edge
                yield msgpack.encode(tree)
            container[key] = original


def slots(value, depth=10):
    """Yields the container and the key of each value in a decoded message."""
    if depth and isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from slots(value[key], depth - 1)


class Item(Message):
    count: Count


class Sample(Message):
    """Has a field of each type that the package's messages use."""

    positive: Positive
    seconds: Seconds
    flag: bool
    name: Name
    blob: Annotated[bytes, Meta(max_length=16)]
    counts: Annotated[list[Count], Meta(max_length=4)]
    items: Annotated[list[Item], Meta(max_length=4)]


SAMPLE = Decoder(Sample, "the input", 2048)


def message_seeds():
    return [encode(Sample(7, 0.5, True, "text", b"bytes", [1, 2], [Item(1)]))]


def fuzz_message(data):
    try:
        sample = SAMPLE.decode(data)
    except ValueError as error:
        assert str(error).isprintable()  # noqa: PT017
        return
    assert 1 <= sample.positive <= MAX_INTEGER
    assert 0 <= sample.seconds < float("inf")
    assert type(sample.flag) is bool
    assert len(sample.name) <= 255
    assert len(sample.blob) <= 16
    assert max(len(sample.counts), len(sample.items)) <= 4
    for count in (*sample.counts, *(item.count for item in sample.items)):
        assert type(count) is int
        assert 0 <= count <= MAX_INTEGER
    assert SAMPLE.decode(encode(sample)) == sample


def manifest_seeds():
    plane = Plane("bfloat16", 2, 8, 64, 8192, 512, 128, 2)
    shapes = LayerShape((plane, plane), 4096), LayerShape((plane,))
    cache = Layout("llama", False, 32, 8, 1, 2, TokenShare(1, 2, 4), 16, shapes, (0, 1, 0))
    slot = LayerShape((Plane("bfloat16", 2, 1, 64, 8192, 512, 128, 2, slot_shape=(4, 16)),))
    state = Layout("llama", True, 4, 0, 3, 4, TokenShare(), 1, (slot,), (0, 0, 0, 0))
    return [
        Manifest(bytes(16), b"ticket", layouts).encode()
        for layouts in ({"kv": cache}, {"kv": cache, "state": state})
    ]


def fuzz_manifest(data):
    try:
        manifest = Manifest.decode(data)
    except ValueError:
        return
    assert Manifest.decode(manifest.encode()) == manifest
    for name, layout in manifest.layouts.items():
        for plane in (plane for shape in layout.shapes for plane in shape.planes):
            heads, replicas = layout.heads(plane), replicas_of(plane.kv_heads, layout.tp_rank, layout.tp_size)
            assert 0 <= heads.start < heads.stop <= plane.kv_heads
            assert layout.tp_rank in replicas
            assert replicas.stop <= layout.tp_size
        assert layout.block_tokens > 0
        require_match(layout, layout, name, "itself")
        assert claimants_of(layout, layout) == {layout.rank}
        assert bool(make_plan(layout, layout)) == any(layout.shape(layer).planes for layer in layout.layers)


def handoff_seeds():
    bodies = [
        Offer(False, [OfferedPart("kv", 0, 100, True)]),
        Accept([AcceptedPart("kv", 0, 100, [b"ticket"])]),
        Grant("kv", 0, 4, b"ticket"),
        Checksum("kv", bytes(8)),
        Commit(),
        Renew(5.0),
        Abort.of(Expired("the lease ran out")),
        Skip(),
        Claim(b"manifest", 5.0),
        Refuse("it has been claimed already"),
        Unclaim(Abort.of(Expired("the lease ran out"))),
        Hold(5.0),
        Decline(),
    ]
    return [encode(Packet(bytes(16), "request-7", True, 3, body)) for body in bodies]


def fuzz_handoff(data):
    try:
        header, packet = decode_header(data), decode_packet(data)
    except ValueError:
        return
    assert (header.key, header.serial) == (packet.key, packet.serial)
    assert decode_packet(encode(packet)) == packet
    match body := packet.body:
        case Offer():
            assert all(len(range(part.start, part.stop)) <= MAX_INTEGER for part in body.parts)
        case Grant():
            assert 0 < len(range(body.first_layer, body.first_layer + body.layers)) <= MAX_INTEGER
        case Renew() | Hold():
            assert 0 <= body.seconds < float("inf")
        case Abort() | Refuse():
            error = body.error("peer")
            assert isinstance(error, crossdock.Error)
            assert str(error).isprintable()


def request(op, **fields):
    return msgpack.encode({"version": WIRE_VERSION, "id": 1, "op": op} | fields)


REGISTER = request(
    "register", client_id=bytes(16), registration_id=1, name="decode-0", role="decode", manifest=b"m"
)
LIST = request("list", role="", name="", server_id=0, newest_serial=0, count=0)


def serve(*requests):
    replies = []
    service = Service(10.0, lambda _peer, reply: replies.append(reply))
    service._server_id = 1  # The id is not random here, so that an input can name it.
    for one in requests:
        service.handle(b"client", one)
        service.tick()
    return replies


def list_from(reply):
    """Returns the entries that a client reads from a reply, or None if the client asks for another page."""
    decoded = _messages.REPLIES[_messages.ListReply].decode(reply)
    if isinstance(decoded, _messages.Refused):
        raise ValueError(decoded.reason)
    replies = iter([decoded])
    with contextlib.suppress(StopIteration):
        return Listing(SimpleNamespace(call=lambda *_: next(replies)), "", "").refresh(0)


def directory_seeds():
    return [
        REGISTER,
        request(
            "register",
            client_id=b"another",
            registration_id=2,
            name="prefill-0",
            role="prefill",
            manifest=b"",
        ),
        request("heartbeat", client_id=bytes(16), registration_ids=[1, 2]),
        request("unregister", client_id=bytes(16), registration_ids=[1]),
        request("list", role="decode", name="decode-0", server_id=1, newest_serial=1, count=1),
        LIST,
    ]


def fuzz_directory(data):
    """Whatever one client says, the server raises nothing, and the others can still read its listing."""
    replies = serve(REGISTER, data, data, LIST)
    for reply in replies:
        _messages.REPLY_ENVELOPE.decode(reply)
        if msgpack.decode(reply)["status"] != "ok":
            _messages.REPLIES[_messages.Reply].decode(reply)
    assert list_from(replies[-1]) is not None


def listing_seeds():
    return serve(LIST, *directory_seeds()[:2], LIST)[::3]


def fuzz_listing(data):
    try:
        entries = list_from(data) or {}
    except ValueError:
        return
    for name, entry in entries.items():
        assert 0 < len(name.encode()) <= 255
        assert entry.role


WEIGHTS = Inventory({"w": Shard(np.zeros((3, 2), np.int16), (4, 6), (1, 2)), "b": np.zeros(5, np.int16)})


def offer_seeds():
    """A seed has its catalog and boxes unpacked, so that a change to one of their values is no zlib error."""
    halves = [Shard(np.zeros((2, 6), np.int16), (4, 6), (top, 0)) for top in (0, 2)]
    contents = Inventory({"w": halves, "b": np.zeros(5, np.int16)}).contents(with_tied=True)
    packed = encode_offer(7, 100, b"ticket", contents, Delta(6, b"ticket"), Progress(b"ticket", [64, 192]))
    tree = msgpack.decode(packed)
    tree["contents"]["catalog"] = msgpack.decode(zlib.decompress(contents.catalog))
    tree["contents"]["boxes"] = contents.table().ravel().tolist()
    return [packed, msgpack.encode(tree)]


def fuzz_offer(data):
    """Whatever an offer says, a plan reads each wanted element once, from within the offer's bytes."""
    with contextlib.suppress(ValueError, TypeError, LookupError, OverflowError, RecursionError):
        contents = (tree := UNTYPED.decode(data))["contents"]
        contents["catalog"] = zlib.compress(msgpack.encode(contents["catalog"]))
        contents["boxes"] = zlib.compress(np.array(contents["boxes"], np.int64).tobytes())
        data = msgpack.encode(tree)
    try:
        contents = decode_offer(data).contents
        pieces = plan_weights(WEIGHTS, make_buckets(WEIGHTS)[0], [Matcher(WEIGHTS).table(contents)], [0], 0)
    except ValueError as error:
        assert str(error).isprintable()  # noqa: PT017
        return
    low, size = offsets_and_sizes(pieces.held)
    assert pieces.size.prod(axis=0).sum() == 11
    assert ((low <= pieces.low) & (pieces.low + pieces.size <= low + size)).all()
    for start, elements in zip(pieces.held[START].tolist(), size.prod(axis=0).tolist(), strict=True):
        assert 0 <= start < start + 2 * elements <= contents.nbytes


TARGETS = {
    "message": (message_seeds, fuzz_message),
    "manifest": (manifest_seeds, fuzz_manifest),
    "handoff": (handoff_seeds, fuzz_handoff),
    "directory": (directory_seeds, fuzz_directory),
    "listing": (listing_seeds, fuzz_listing),
    "offer": (offer_seeds, fuzz_offer),
}


def instrument():
    """Instruments each function by hand, because atheris's import hook misses an editable install."""
    for function in [one for one in gc.get_objects() if type(one) is FunctionType]:
        if str(function.__module__).startswith("crossdock."):
            atheris.instrument_func(function)


def main():
    instrument()
    seeds, run = TARGETS[sys.argv.pop(1)]
    if (corpus := Path(sys.argv[1])).is_dir():
        for number, seed in enumerate(with_variants(seeds())):
            (corpus / f"seed-{number}").write_bytes(seed)
    atheris.Setup(sys.argv, run, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
