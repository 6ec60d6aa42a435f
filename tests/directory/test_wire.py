"""The directory's messages and its authentication, through raw ZeroMQ sockets."""

import hmac
from concurrent.futures import ThreadPoolExecutor

import crossdock
import pytest
import zmq
from crossdock._native import WIRE_VERSION
from crossdock.directory import Entry, Server, new_key
from crossdock.directory._curve import CurveKeys
from crossdock.directory._key_file import make_default_key_file
from harness.waiting import MAX_WAIT
from msgspec import msgpack
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

from directory.conftest import names

HEADER = {"version": WIRE_VERSION, "id": 1}
REGISTER = HEADER | {"op": "register", "client_id": bytes(16), "registration_id": 2}
REGISTER |= {"name": "a", "role": "decode", "manifest": b""}
LIST = HEADER | {"op": "list", "role": "", "name": "", "server_id": 0, "newest_serial": 0, "count": 0}


@pytest.fixture
def raw(stack):
    context = zmq.Context()
    stack.callback(context.destroy, linger=0)
    keys = CurveKeys(make_default_key_file().read_text())

    def make(kind=zmq.DEALER):
        socket = context.socket(kind)
        if kind == zmq.DEALER:
            keys.secure_client(socket)
        else:
            socket.curve_server, socket.curve_secretkey = True, keys._server
        socket.rcvtimeo = int(1000 * MAX_WAIT)
        stack.callback(socket.close, linger=0)
        return socket

    return make


def ask(socket, request):
    socket.send(request if isinstance(request, bytes) else msgpack.encode(request))
    return msgpack.decode(socket.recv())


def test_malformed_requests_are_refused_and_the_server_goes_on(serve, connect, raw):
    address = serve().address
    socket = raw()
    socket.connect(f"tcp://{address}")
    socket.send_multipart([b"two", b"frames"])
    requests = [b"", b"\xc1", b"\x90", b"\x91" * 5000, b"\xdd\xff\xff\xff\xff", msgpack.encode(REGISTER)[:-1]]
    requests += [REGISTER | {field: wrong} for field in REGISTER for wrong in (None, True, -1, [[]])]
    requests += [
        REGISTER | wrong
        for wrong in (
            {"name": ""},
            {"role": "r" * 256},
            {"role": "é" * 128},
            {"client_id": bytes(17)},
            {"manifest": bytes(65537)},
            {"op": "format"},
            {"extra": msgpack.Ext(-1, bytes(4))},
        )
    ]
    requests += [
        HEADER | {"op": "list"},
        LIST | {"name": "é" * 128},
        *({key: value for key, value in REGISTER.items() if key != absent} for absent in REGISTER),
        HEADER | {"op": "heartbeat", "client_id": bytes(16), "registration_ids": [0] * 8193},
    ]
    for request in requests:
        assert ask(socket, request)["status"] == "refused", request
    newer = REGISTER | {"version": WIRE_VERSION + 1, "new": 1}
    assert f"version {WIRE_VERSION} of the protocol, not {WIRE_VERSION + 1}" in ask(socket, newer)["reason"]
    assert "unknown field `new`" in ask(socket, REGISTER | {"new": 1})["reason"]
    assert connect(address).find(count=0) == []
    assert ask(socket, REGISTER)["status"] == "ok"
    assert ask(socket, REGISTER | {"name": "b"})["status"] == "refused"
    assert names(connect(address).find()) == ["a"]


def test_no_reply_to_a_quick_client_is_dropped(serve, raw):
    address = serve().address
    for _ in range(800):
        with raw() as socket:
            socket.connect(f"tcp://{address}")
            assert all(ask(socket, b"")["status"] == "refused" for _ in range(25))


def test_an_oversized_request_ends_only_its_connection(serve, connect, raw):
    address = serve().address
    socket = raw()
    with socket.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
        socket.connect(f"tcp://{address}")
        socket.send(bytes(1 << 20))
        assert monitor.poll(1000 * MAX_WAIT)
        socket.disable_monitor()
    assert connect(address).find(count=0) == []


def test_a_request_that_arrives_after_a_newer_one_changes_nothing(serve, connect, raw):
    address = serve().address
    socket = raw()
    socket.connect(f"tcp://{address}")
    ask(socket, REGISTER | {"manifest": b"new"})
    ask(socket, REGISTER | {"manifest": b"old", "registration_id": 1})
    assert (
        ask(socket, HEADER | {"op": "unregister", "client_id": bytes(16), "registration_ids": [1]})["status"]
        == "ok"
    )
    assert connect(address).find()[0].manifest == b"new"


def test_a_client_that_never_reads_holds_up_nobody(serve, connect, raw):
    address = serve().address
    client, socket = connect(address), raw()
    client.register("a", role="decode", manifest=bytes(65536))
    socket.rcvhwm = 1
    socket.connect(f"tcp://{address}")
    for _ in range(800):
        socket.send(msgpack.encode(LIST))
    socket.send(msgpack.encode(REGISTER | {"name": "b"}))
    assert names(client.find(count=2)) == ["a", "b"]


@pytest.mark.parametrize(
    ("version", "error", "words"),
    [
        (WIRE_VERSION + 1, crossdock.Error, f"speaks version {WIRE_VERSION + 1}"),
        (WIRE_VERSION, ValueError, "unknown field `new`"),
    ],
)
def test_a_client_refuses_a_reply_of_another_format(connect, raw, version, error, words):
    router = raw(zmq.ROUTER)
    client = connect(f"127.0.0.1:{router.bind_to_random_port('tcp://127.0.0.1')}")
    with ThreadPoolExecutor() as threads:
        found = threads.submit(client.find)
        routing_id, request = router.recv_multipart()
        reply = {"version": version, "id": msgpack.decode(request)["id"], "status": "ok", "new": 1}
        router.send_multipart([routing_id, msgpack.encode(reply)])
        with pytest.raises(error, match=words):
            found.result(MAX_WAIT)


def test_only_clients_with_the_key_are_served(serve, connect):
    key = new_key()
    address = serve(key=key).address
    for wrong in (None, new_key()):
        with pytest.raises(crossdock.Timeout, match="same key"):
            connect(address, key=wrong, timeout=0.2).register("stranger", role="decode")
    client = connect(address, key=key)
    client.register("a", role="decode")
    assert names(client.find()) == ["a"]


def test_the_servers_public_key_is_not_enough(serve, raw):
    key = new_key()
    socket = raw()
    secret = hmac.digest(bytes.fromhex(key), b"crossdock directory server", "sha256")
    socket.curve_serverkey = zmq.curve_public(z85.encode(secret))
    socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
    with socket.get_monitor_socket(
        zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    ) as monitor:
        socket.connect(f"tcp://{serve(key=key).address}")
        assert recv_monitor_message(monitor)["event"] == zmq.EVENT_HANDSHAKE_FAILED_AUTH
        socket.disable_monitor()


def test_secrets_stay_out_of_messages():
    assert "secret" not in repr(Entry("a", "decode", b"secret"))
    for key in ("", "secret"):
        with pytest.raises(ValueError, match="64 hex digits") as refusal:
            Server(key=key)
        assert "secret" not in str(refusal.value)
