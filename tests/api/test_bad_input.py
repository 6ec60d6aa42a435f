"""Bad input raises at the call, with a message that names the cause, and changes nothing."""

import pickle
from types import SimpleNamespace

import crossdock
import numpy as np
import pytest
import torch

MOST_SEGMENTS = 1 << 22


def read_only(nbytes):
    return np.frombuffer(bytes(nbytes), np.uint8)


# Each case has an expression over the `objects` fixture, its error, and a pattern for the message.
CASES = [
    ("local[:101]", ValueError, r"\[0:101\] reaches past the end .*100 bytes"),
    ("remote[90:110]", ValueError, "past the end of the span of here"),
    ("local[-1:]", ValueError, "negative"),
    ("local[5:2]", ValueError, "ends before it starts"),
    ("local[::2]", ValueError, "step"),
    ("local[3]", TypeError, "slice"),
    ("local[0.5:]", TypeError, "integer"),
    ("remote['nope']", KeyError, "nope"),
    ("remote.blocks([0, 10], 10)", ValueError, r"block 1 \(id 10\) ends at byte 110.*block size"),
    ("local.blocks([1, -1], 10)", ValueError, "block 1 has a negative id"),
    ("local.blocks([2**62], 4)", ValueError, "past the end"),
    ("local.blocks([2**64], 4)", ValueError, "out of range"),
    ("local.blocks(np.array([2**63], np.uint64), 2)", ValueError, "out of range"),
    ("local.blocks([1], 8, stride=2**64 - 1, offset=1)", ValueError, "past the end"),
    ("local.blocks([0], 0)", ValueError, "positive"),
    ("local.blocks([0], 4, 1, axes=[(2, 97)])", ValueError, "ends at byte 101"),
    ("local.blocks([0], 4, 1, axes=[(3, 2**63)])", ValueError, "overflows"),
    ("local.blocks([0], 4, 1, axes=[(0, 8)])", ValueError, "axis 0 must be positive"),
    ("local.blocks([0], 4, axes=[(2, 8)])", ValueError, "need a stride"),
    ("local.blocks([0], 1, 1, axes=[(2, 2)] * 5)", ValueError, "at most 4 axes"),
    ("local.blocks([0, 0], 1, 1, axes=[(2**31, 0)])", ValueError, "runs; split"),
    ("local.blocks([0], 1, 1, axes=[2, 8])", TypeError, "pair"),
    ("local.blocks([0], -4)", ValueError, "negative"),
    ("local.blocks([1.0], 4)", TypeError, "integer"),
    ("local.blocks([True], 4)", TypeError, "integer"),
    ("local.blocks(np.ones(2), 4)", TypeError, "float64"),
    ("local.blocks(np.ones(2, bool), 4)", TypeError, "bool"),
    ("local.blocks(list(np.ones(2, bool)), 4)", TypeError, "bool"),
    ("local.blocks(torch.ones(2).bool(), 4)", TypeError, "bool"),
    ("local.blocks(list(torch.arange(2).bool()), 4)", TypeError, "not a bool"),
    ("remote.blocks([torch.tensor([False])], 4)", TypeError, "not a bool"),
    ("local.blocks(np.ma.array([0, 1], mask=[0, 1]), 4)", TypeError, "masked"),
    ("local.blocks([0], torch.tensor(True))", TypeError, "size.*not a bool"),
    ("local.segments([0], [torch.tensor(True)])", TypeError, "lengths.*not a bool"),
    ("local[torch.tensor(True) :]", TypeError, "not a bool"),
    ("e.fetch_add(remote[:8], torch.tensor(True))", TypeError, "not a bool"),
    ("local.blocks(3, 4)", TypeError, "list or array"),
    ("local.blocks(np.zeros((2, 2), int), 4)", ValueError, "one axis"),
    ("local.blocks([0])", TypeError, "size"),
    ("local.blocks([0], 1, size=1)", TypeError, "size"),
    ("local.blocks([0], 1, step=1)", TypeError, "step"),
    ("local.blocks(np.zeros(MOST_SEGMENTS + 1, int), 1)", ValueError, "4,194,304 segments"),
    (
        "e.write([local.blocks(np.zeros(MOST_SEGMENTS, int), 1)] * 2, remote)",
        ValueError,
        "4,194,304 segments",
    ),
    ("local.segments([0, 1], [1])", ValueError, "2 offsets and 1 lengths"),
    ("local.segments([0, 99], [1, 2])", ValueError, "segment 1 .* past the end"),
    ("local.segments([2**63 - 1], [2**63 - 1])", ValueError, "past the end"),
    ("local.segments([5], [-1])", ValueError, "negative"),
    ("e.write(local[:99], remote)", ValueError, "source has 99 bytes and the target has 100"),
    ("e.read(remote[:1], local)", ValueError, "source has 1 bytes and the target has 100"),
    ("e.write(remote, local)", TypeError, r"\(source, target\)"),
    ("e.write(local, local)", TypeError, "remote span"),
    ("e.notify('here', b'')", TypeError, "must be a Peer, such as remote.peer.* not str"),
    ("crossdock.Endpoint(listen='tcp://127.0.0.1:0')", ValueError, "expected host or host:port"),
    ("e.write(None, remote)", TypeError, "NoneType"),
    ("e.write([], [])", ValueError, "no peer"),
    ("e.write(np.ones(200, np.uint8)[::2], remote)", ValueError, "gaps"),
    ("e.write(np.ones(100, np.uint8)[::-1], remote)", ValueError, "reversed"),
    ("e.write(np.broadcast_to(np.uint8(1), 100), remote)", ValueError, "repeats"),
    ("e.register(np.array([None]))", TypeError, "Python objects"),
    ("e.register('text')", TypeError, "str"),
    ("e.read(remote, bytes(100))", ValueError, "read-only"),
    ("e.read(remote, e.register(read_only(100)))", ValueError, "read-only"),
    ("e.export(read_only(8))", ValueError, "read-only"),
    ("e.export(local, 'x')", ValueError, "access"),
    ("e.export({1: local})", TypeError, "name"),
    ("e.export({'n' * 256: local})", ValueError, "255"),
    ("e.write({'a': local[:40]}, named)", ValueError, "span named 'b'"),
    ("e.write({'a': local[:40], 'b': local[40:], 'c': b''}, named)", ValueError, "no span named 'c'"),
    ("e.write({'a': local[:60], 'b': local[60:]}, named)", ValueError, "'a' has 60 bytes here and 40"),
    ("e.write(local, remote, notify='text')", TypeError, "bytes"),
    ("e.write(local, remote, notify=bytes(2**20 + 1))", ValueError, "1,048,576"),
    ("e.write(local, remote, signal=remote[:4])", ValueError, "8 adjacent bytes"),
    ("e.write(local, remote, signal=remote[1:9])", ValueError, "aligned"),
    ("e.write(local, remote, after=3)", TypeError, "after"),
    ("e.write(local, remote, b'positional')", TypeError, "argument"),
    ("e.fetch_add(remote[:8], 2**64)", ValueError, "2\\*\\*64"),
    ("e.compare_swap(remote[:8], 0.0, 1)", TypeError, "expected"),
    ("e.wait_signal(local[1:9], 1)", ValueError, "aligned"),
    ("e.notifications(timeout=-1)", ValueError, "timeout"),
    ("e.notifications(timeout=float('nan'))", ValueError, "timeout"),
    ("crossdock.wait([1])", TypeError, "Transfer"),
    ("e.open(ticket.hex())", TypeError, "bytes"),
    ("e.open(b'')", ValueError, "not a crossdock ticket"),
    ("e.open(ticket[:4] + b'c' + ticket[5:])", ValueError, "version 99"),
    ("e.allocate(-1)", ValueError, "negative"),
    ("e.allocate(2**45)", crossdock.Error, "available|allocate"),
    ("e.allocate(8, 'tpu')", ValueError, "device"),
    ("other.revoke(ticket)", ValueError, "only its owner"),
    ("other.write(local, other.open(ticket))", ValueError, "another endpoint"),
    ("other.write(bytes(100), remote)", ValueError, "another endpoint"),
    ("e.write(local, [remote[:50], e.open(other.export(bytearray(50)))])", ValueError, "both"),
    ("crossdock.Endpoint('')", ValueError, "name"),
    ("crossdock.Endpoint(listen='127.0.0.1:70000')", ValueError, "port"),
    ("crossdock.Endpoint(listen=e.address)", crossdock.Error, "in use"),
    ("crossdock.Endpoint(transports=['pigeon'])", ValueError, "pigeon.*shm"),
    ("crossdock.Endpoint(transports=[])", ValueError, "empty"),
    ("crossdock.Endpoint(timeout=0)", ValueError, "positive"),
    ("pickle.dumps(e, 0)", TypeError, "send a ticket"),
    ("pickle.dumps(remote.peer)", TypeError, "send a ticket"),
    ("object.__new__(crossdock.Endpoint)", TypeError, "not safe"),
    ("crossdock.Peer.__new__(crossdock.Peer)", TypeError, "not safe|cannot create"),
    ("crossdock.Span.__repr__(3)", TypeError, "argument"),
    ("e.notify(None, b'')", TypeError, "must be a Peer.* not NoneType"),
    ("crossdock.Span()", TypeError, "cannot create"),
    ("type('Mine', (crossdock.Endpoint,), {})", TypeError, "base type"),
]


@pytest.fixture
def objects(endpoint):
    ours, theirs = np.full(100, 1, np.uint8), np.full(100, 2, np.uint8)
    ticket = endpoint.export(theirs)
    with crossdock.Endpoint("other", listen="127.0.0.1") as other:
        yield SimpleNamespace(
            e=endpoint,
            other=other,
            ours=ours,
            theirs=theirs,
            ticket=ticket,
            local=endpoint.register(ours),
            remote=endpoint.open(ticket),
            named=endpoint.open(endpoint.export({"a": theirs[:40], "b": theirs[40:]})),
        )


@pytest.mark.parametrize(("call", "error", "words"), CASES, ids=[case[0] for case in CASES])
def test_bad_input_is_named_and_changes_nothing(objects, call, error, words):
    with pytest.raises(error, match=words):
        eval(call, globals() | {"pickle": pickle, "torch": torch}, vars(objects))
    assert objects.e.stats()["transfers"]["started"] == 0
    assert (set(objects.ours), set(objects.theirs)) == ({1}, {2})
    objects.e.write(objects.local, objects.remote).wait()
    assert set(objects.theirs) == {1}


def test_any_damage_to_a_ticket_is_noticed(objects):
    ticket = objects.ticket
    flipped = [
        ticket[:at] + bytes([ticket[at] ^ 1 << at % 8]) + ticket[at + 1 :] for at in range(len(ticket))
    ]
    for damaged in [*flipped, *(ticket[:at] for at in range(len(ticket))), ticket + b"\0"]:
        with pytest.raises(ValueError, match="ticket"):
            objects.e.open(damaged)


def test_a_closed_endpoint_says_so_and_may_be_closed_again(objects):
    objects.e.close()
    assert objects.e.closed
    assert objects.local.closed
    for call in (
        "e.allocate(1)",
        "e.export({})",
        "e.open(ticket)",
        "e.write(local, remote)",
        "e.notifications()",
    ):
        with pytest.raises(ValueError, match="closed"):
            eval(call, {}, vars(objects))
    for closable in (objects.e, objects.local, objects.remote):
        closable.close()


def test_control_characters_in_a_peers_name_are_escaped_in_errors():
    with crossdock.Endpoint("%s{0}\x1b[2J\n", listen="127.0.0.1") as endpoint:
        remote = endpoint.open(endpoint.export(b"x", "r"))
        assert remote.peer.name == "%s{0}\x1b[2J\n"
        with pytest.raises(crossdock.AccessDenied) as raised:
            endpoint.write(b"y", remote).wait()
    assert "%s{0}\\x1b[2J\\x0a" in str(raised.value)


def test_a_lost_peers_name_cannot_add_a_line_to_the_error(endpoint):
    with crossdock.Endpoint('a"} 1\nforged_total{x="\\ %s {0} \x1b[2J', listen="127.0.0.1") as owner:
        remote = endpoint.open(owner.export(np.zeros(1)))
    with pytest.raises(crossdock.PeerLost, match="forged_total") as raised:
        endpoint.fetch_add(remote, 1).wait()
    assert str(raised.value).isprintable()
