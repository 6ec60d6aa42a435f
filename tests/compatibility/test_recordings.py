"""Each test plays one side from a recording, against today's other side.

A failure means that this release can't work with an earlier one. Mend the code: a recording never changes.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import msgpack
import numpy as np
import pytest
import zmq
from crossdock import directory, kv
from harness.waiting import PATIENCE

from compatibility import wire
from compatibility.wire import Greeting, StandIn, Ticket

ENTRY = directory.Entry("decode-0", "decode", b"its manifest")


@pytest.fixture(params=sorted(Path(__file__).parent.glob("version_*.json")), ids=lambda path: path.stem)
def said(request):
    return {name: bytes.fromhex(data) for name, data in json.loads(request.param.read_text()).items()}


@pytest.fixture
def stack():
    with ExitStack() as made:
        yield made


@pytest.fixture
def start(stack):
    return lambda name: stack.enter_context(wire.tcp_endpoint(name))


def assert_says(today, recorded, length_at=0):
    """A frame may gain fields at its end."""
    assert today[:length_at] == recorded[:length_at]
    assert today[length_at + 4 : len(recorded)] == recorded[length_at + 4 :]


def assert_greets(today, recorded, *fresh):
    values = {name: getattr(Greeting(today), name) for name in ("address", "boot_id", "key", *fresh)}
    assert_says(today, Greeting(recorded).encode(**values), wire.PREAMBLE_BYTES)


def assert_holds(today, recorded, *fresh):
    """A map may gain keys. Those in `fresh` differ from one run to the next."""
    assert type(today) is type(recorded)
    if isinstance(recorded, dict):
        for key, value in recorded.items():
            assert_holds(today[key], type(value)(today[key]) if key in fresh else value, *fresh)
    elif isinstance(recorded, list):
        for pair in zip(today, recorded, strict=True):
            assert_holds(*pair, *fresh)
    else:
        assert today == recorded


def assert_tells(today, recorded, *fresh):
    assert today[: StandIn.HEADER_BYTES] == recorded[: StandIn.HEADER_BYTES]
    assert_holds(StandIn.fields(today), StandIn.fields(recorded), "worker", *fresh)


def test_a_recorded_ticket_opens(said, stack, start):
    recorded = Ticket(said["ticket"])
    assert recorded.at(recorded.address) == said["ticket"]
    listener = wire.Listener(stack)
    remote = start("prefill-0").open(recorded.at(listener.address))
    assert (remote.peer.name, remote.peer.address, remote.access) == ("decode-0", listener.address, "rw")
    assert [(name, remote[name].nbytes) for name in remote.names] == [("cache", 64), ("signal", 8)]


def test_a_ticket_is_written_as_it_was(said, start):
    owner = start("decode-0")
    _, ticket = wire.export_cache(owner)
    today, recorded = Ticket(ticket), Ticket(said["ticket"])
    expected = recorded.at(owner.address)[:-8].replace(recorded.incarnation, today.incarnation)
    assert ticket.startswith(expected.replace(recorded.credential, today.credential))


def test_an_owner_serves_a_recorded_holder(said, stack, start):
    owner = start("decode-0")
    cache, ticket = wire.export_cache(owner)
    today, recorded = Ticket(ticket), Ticket(said["ticket"])
    fresh = {"target": today.incarnation, "credential": today.credential}

    control = wire.dial(stack, owner.address)
    control.send(Greeting(said["hello"]).encode(address=wire.Listener(stack).address, **fresh))
    welcome = control.greeting()
    assert_greets(welcome, said["welcome"])
    control.send(said["open call"].replace(recorded.credential, today.credential))
    assert_says(control.frame(), said["open answer"])

    lane = wire.dial(stack, owner.address)
    lane.send(said["lane hello"].replace(Greeting(said["welcome"]).key, Greeting(welcome).key))
    lane.send(said["lane request"].replace(recorded.credential, today.credential))
    assert lane.read(8) == said["lane reply"]
    assert cache.tobytes() == wire.LANDED


def test_a_holder_writes_to_a_recorded_owner(said, stack, start):
    listener, holder = wire.Listener(stack), start("prefill-0")
    transfer = wire.write_blocks(holder, holder.open(Ticket(said["ticket"]).at(listener.address)))

    control = listener.accept()
    hello = control.greeting()
    assert_greets(hello, said["hello"], "source")
    control.send(Greeting(said["welcome"]).encode(address=listener.address))
    assert_says(control.frame(), said["open call"])
    control.send(said["open answer"])

    lane = listener.accept()
    expected = said["lane hello"].replace(Greeting(said["hello"]).source, Greeting(hello).source)
    assert_says(lane.greeting(), expected, wire.PREAMBLE_BYTES)
    assert lane.write_request() == said["lane request"]
    lane.send(said["lane reply"])
    transfer.wait(PATIENCE)


def test_a_worker_receives_from_a_recorded_sender(said, stack, start):
    layers, cache = wire.decode_cache()
    sender = StandIn(start("prefill"))
    worker = stack.enter_context(kv.Worker(start("decode"), cache))
    manifests = worker.manifest, said["kv receiver's manifest"]
    assert_holds(*map(msgpack.unpackb, manifests), "worker", "ticket")
    other = worker.connect(sender.adopt(said["kv sender's manifest"]))
    receiving = other.receive("request-7", wire.DECODE_BLOCKS)

    sender.tell(worker, said["kv offer"])
    accept = sender.hear()
    assert_tells(accept, said["kv accept"], "ticket")
    values = np.frombuffer(said["kv values"], np.uint8).copy()
    sender.endpoint.write(values, sender.endpoint.open(sender.ticket_in(accept))).wait()
    sender.tell(worker, said["kv written"])
    assert_tells(sender.hear(), said["kv commit"])
    receiving.wait()

    received = np.concatenate([layers[:, 2], layers[:, 0]], axis=2)
    assert (received == wire.prefill_cache()[0][:, :, 1].swapaxes(2, 3)).all()


def test_a_worker_sends_to_a_recorded_receiver(said, stack, start):
    receiver = StandIn(start("decode"))
    worker = stack.enter_context(kv.Worker(start("prefill"), wire.prefill_cache()[1]))
    other = worker.connect(receiver.adopt(said["kv receiver's manifest"]))
    sending = other.send("request-7", wire.PREFILL_BLOCKS)

    offer = receiver.hear()
    assert_tells(offer, said["kv offer"], "serial")
    serial = receiver.fields(offer)["serial"]
    values = np.zeros(len(said["kv values"]), np.uint8)
    accept = receiver.with_ticket(said["kv accept"], receiver.endpoint.export(values, "w"))
    receiver.tell(worker, receiver.edited(accept, serial=serial))
    assert_tells(receiver.hear(), said["kv written"], "serial")
    assert values.tobytes() == said["kv values"]
    receiver.tell(worker, receiver.edited(said["kv commit"], serial=serial))
    sending.wait()


def test_a_directory_serves_a_recorded_client(said, stack):
    server = stack.enter_context(directory.Server("127.0.0.1:0"))
    client = wire.zmq_socket(stack, zmq.DEALER)
    client.connect(f"tcp://{server.address}")
    for operation in "register", "list", "unregister":
        client.send(said[f"directory {operation}"])
        replies = client.recv(), said[f"directory {operation} reply"]
        assert_holds(*map(msgpack.unpackb, replies), "run", "uptime", "heard")


def test_a_client_uses_a_recorded_directory(said, stack):
    server = wire.zmq_socket(stack, zmq.ROUTER)
    address = f"127.0.0.1:{server.bind_to_random_port('tcp://127.0.0.1')}"

    def visit():
        with directory.Client(address, timeout=PATIENCE) as client:
            client.register(ENTRY.name, role=ENTRY.role, manifest=ENTRY.manifest)
            return client.find(role="decode")

    visiting = stack.enter_context(ThreadPoolExecutor(1)).submit(visit)
    operation = None
    while operation != "unregister":
        sender, packed = server.recv_multipart()
        request = msgpack.unpackb(packed)
        if (operation := request["op"]) == "heartbeat":  # only if the test is slow
            reply = wire.changed(said["directory unregister reply"], unknown=[])
        else:
            assert_holds(request, msgpack.unpackb(said[f"directory {operation}"]), "id", "owner")
            reply = said[f"directory {operation} reply"]
        server.send_multipart([sender, wire.changed(reply, id=request["id"])])
    assert visiting.result() == [ENTRY]
