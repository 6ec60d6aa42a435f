"""Records what this release says, by standing between two of its endpoints, workers, and so on.

A new version of a format gets a new file, and the old ones stay:

    cd tests && python -m compatibility.record compatibility/version_2.json
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import msgpack
import numpy as np
import zmq
from crossdock import directory, kv

from compatibility import wire


def record_engine(stack):
    owner, holder = (stack.enter_context(wire.tcp_endpoint(name)) for name in ("decode-0", "prefill-0"))
    _, ticket = wire.export_cache(owner)
    listener = wire.Listener(stack)
    transfer = wire.write_blocks(holder, holder.open(wire.Ticket(ticket).at(listener.address)))
    said = {"ticket": ticket}

    def relay(name, data, target):
        said[name] = data
        target.send(data)

    near, far = listener.accept(), wire.dial(stack, owner.address)
    relay("hello", near.greeting(), far)
    relay("welcome", far.greeting(), near)
    relay("open call", near.frame(), far)
    relay("open answer", far.frame(), near)
    near, far = listener.accept(), wire.dial(stack, owner.address)
    relay("lane hello", near.greeting(), far)
    relay("lane request", near.write_request(), far)
    relay("lane reply", far.read(8), near)
    transfer.wait()
    for name in "hello", "welcome":
        said[name] = wire.Greeting(said[name]).encode(boot_id=b"00000000-0000-4000-8000-000000000000")
    return said


def record_hand_off(stack):
    endpoints = [stack.enter_context(wire.tcp_endpoint(name)) for name in ("prefill", "decode", "between")]
    sender = stack.enter_context(kv.Worker(endpoints[0], wire.prefill_cache()[1]))
    receiver = stack.enter_context(kv.Worker(endpoints[1], wire.decode_cache()[1]))
    between = wire.StandIn(endpoints[2])
    said = {"kv sender's manifest": sender.manifest, "kv receiver's manifest": receiver.manifest}
    sending = sender.connect(between.adopt(receiver.manifest)).send("request-7", wire.PREFILL_BLOCKS)
    receiving = receiver.connect(between.adopt(sender.manifest)).receive("request-7", wire.DECODE_BLOCKS)

    said["kv offer"] = between.hear()
    between.tell(receiver, said["kv offer"])
    said["kv accept"] = between.hear()
    target = between.endpoint.open(between.ticket_in(said["kv accept"]))
    values = np.zeros(target.nbytes, np.uint8)
    between.tell(sender, between.with_ticket(said["kv accept"], between.endpoint.export(values, "w")))
    said["kv written"], said["kv values"] = between.hear(), values.tobytes()
    between.endpoint.write(values, target).wait()
    between.tell(receiver, said["kv written"])
    said["kv commit"] = between.hear()
    between.tell(sender, said["kv commit"])
    sending.wait()
    receiving.wait()
    return said


def record_directory(stack):
    near, far = wire.zmq_socket(stack, zmq.ROUTER), wire.zmq_socket(stack, zmq.DEALER)
    far.connect(f"tcp://{stack.enter_context(directory.Server('127.0.0.1:0')).address}")
    address = f"127.0.0.1:{near.bind_to_random_port('tcp://127.0.0.1')}"
    pool = stack.enter_context(ThreadPoolExecutor(1))

    def visit():
        with directory.Client(address) as client:
            client.register("decode-0", role="decode", manifest=b"its manifest")
            client.find(role="decode")

    visiting, said = pool.submit(visit), {}
    while "directory unregister" not in said:
        sender, request = near.recv_multipart()
        far.send(request)
        name = f"directory {msgpack.unpackb(request)['op']}"
        said[name], said[f"{name} reply"] = request, far.recv()
        near.send_multipart([sender, said[f"{name} reply"]])
    visiting.result()
    return said


if __name__ == "__main__":
    recorded = {}
    for scene in record_engine, record_hand_off, record_directory:
        with ExitStack() as resources:
            recorded |= {name: data.hex() for name, data in scene(resources).items()}
    with open(sys.argv[1], "x") as file:
        print(json.dumps(recorded, indent=2), file=file)
