"""Fuzzes the package's parsers: fuzzers.py TARGET CORPUS [libFuzzer's flags].

A corpus that is a folder is given seeds. Any exception but the one that a parser promises is a failure.
"""

import contextlib
import gc
import sys
from pathlib import Path
from types import FunctionType, SimpleNamespace

import atheris
import crossdock
import msgpack
import msgspec
from crossdock._messages import MAX_INTEGER, pack, unpack
from crossdock._native import WIRE_VERSION
from crossdock._runtime.messages import encode
from crossdock.directory import _messages
from crossdock.directory._listing import Listing
from crossdock.directory._service import Service
from crossdock.kv import Expired
from crossdock.kv._layout import Layout, Plane, require_match
from crossdock.kv._manifest import Manifest
from crossdock.kv._protocol import (
    Abort,
    Accept,
    AcceptedPart,
    Checksum,
    Commit,
    Grant,
    Offer,
    OfferedPart,
    Packet,
    Renew,
    decode_header,
    decode_packet,
)

EDGES = [0, 1, -1, 4096, 4097, MAX_INTEGER, 2**64 - 1, 0.5, float("nan"), float("inf"), True, None]
EDGES += ["", "\0", "é" * 128, b"", bytes(17), [], [[]], [{}], {}]


def mutate(data, max_size, seed):
    """Half the time, replaces one value of a map: most changes to bytes only break the msgpack."""
    seed, by_value = divmod(seed, 2)
    with contextlib.suppress(ValueError, TypeError):
        if by_value and (found := list(places(whole := msgpack.unpackb(data)))):
            seed, index = divmod(seed, len(found))
            container, key = found[index]
            container[key] = EDGES[seed % len(EDGES)]
            return msgpack.packb(whole)[:max_size]
    return atheris.Mutate(data, max_size)


def with_variants(seeds):
    """Each seed, and each way to put an edge case in place of one of its values."""
    for seed in seeds:
        yield seed
        for container, key in list(places(whole := msgpack.unpackb(seed))):
            original = container[key]
            for edge in EDGES:
                container[key] = edge
                yield msgpack.packb(whole)
            container[key] = original


def places(value, depth=10):
    if depth and isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key], depth - 1)


def fields_seeds():
    return [pack({"v": value}) for value in (7, 0.5, True, "text", b"bytes", [1, 2], [{"v": [{"v": 1}]}])]


def fuzz_fields(data):
    try:
        fields = unpack(data, "the input", 2048)
    except ValueError:
        return
    for holds in (
        lambda: 1 <= fields.integer("v", 1, 9) <= 9,
        lambda: 0 <= fields.number("v") < float("inf"),
        lambda: type(fields.flag("v")) is bool,
        lambda: len(fields.text("v", 200).encode()) <= 200,
        lambda: len(fields.binary("v", 16)) <= 16,
        lambda: all(type(one) is int and 0 <= one <= MAX_INTEGER for one in fields.integers("v", 4)),
        lambda: len(fields.records("v", 4)) <= 4,
    ):
        with contextlib.suppress(ValueError):
            assert holds()


def manifest_seeds():
    plane = Plane("bfloat16", 2, 64, 8192, 512, 128, 2)
    cache = Layout("llama", False, 32, range(8, 16), 8, 1, 2, 16, (plane, plane), 4096)
    state = Layout(
        "llama", True, 4, range(4), 1, 3, 4, 1, (msgspec.structs.replace(plane, slot_shape=(4, 16)),), 0
    )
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
        assert 0 <= layout.heads.start < layout.heads.stop <= layout.kv_heads
        assert layout.tp_rank in layout.replicas
        assert layout.replicas.stop <= layout.tp_size
        assert layout.block_tokens > 0
        require_match(layout, layout, name, "itself")


def handoff_seeds():
    bodies = [
        Offer(False, [OfferedPart("kv", 0, 100, True)]),
        Accept([AcceptedPart("kv", 0, [b"ticket"])]),
        Grant("kv", 0, 4, b"ticket"),
        Checksum("kv", bytes(8)),
        Commit(),
        Renew(5.0),
        Abort.of(Expired("the lease ran out")),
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
        case Renew():
            assert 0 <= body.seconds < float("inf")
        case Abort():
            error = body.error("peer")
            assert isinstance(error, crossdock.Error)
            assert str(error).isprintable()


def request(op, **fields):
    return msgpack.packb({"version": WIRE_VERSION, "id": 1, "op": op} | fields)


REGISTER = request(
    "register", client_id=bytes(16), registration_id=1, name="decode-0", role="decode", manifest=b"m"
)
LIST = request("list", role="", name="", server_id=0, newest_serial=0, count=0)


def serve(*requests):
    replies = []
    service = Service(10.0, lambda _peer, reply: replies.append(reply))
    service._server_id = 1  # in place of a random one, so that an input can name it
    for one in requests:
        service.handle(b"client", one)
        service.tick()
    return replies


def list_from(reply):
    """What a client makes of a reply; None if it asks for a further page."""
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
        if msgpack.unpackb(reply)["status"] != "ok":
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


TARGETS = {
    "fields": (fields_seeds, fuzz_fields),
    "manifest": (manifest_seeds, fuzz_manifest),
    "handoff": (handoff_seeds, fuzz_handoff),
    "directory": (directory_seeds, fuzz_directory),
    "listing": (listing_seeds, fuzz_listing),
}


def instrument():
    """atheris's import hook doesn't see the modules of an editable install."""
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
