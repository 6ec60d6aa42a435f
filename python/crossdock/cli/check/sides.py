"""What the server and the client of `crossdock check` each do over their bootstrap connection."""

import json
from functools import partial
from typing import Any

import crossdock
from crossdock.cli.check.messages import Digest, Machine, MessageStream, Refill, Tickets
from crossdock.cli.check.verification import ScratchBuffer, TransportResult, digest, verify_transport

GPU_ONLY = ("cuda_ipc", "nccl")

# One side's buffers, by device type: "cpu" and "cuda".
Buffers = dict[str, ScratchBuffer]


def run_server(
    stream: MessageStream, endpoint: crossdock.Endpoint, buffers: Buffers, machine: dict[str, Any]
) -> None:
    """Raises EOFError when the client has finished."""
    stream.send(Tickets({name: endpoint.export(buffer.region) for name, buffer in buffers.items()}))
    stream.send(Machine(json.dumps(machine)))
    while True:
        request = stream.receive(Refill)
        if (buffer := buffers.get(request.device_type)) is None:
            raise crossdock.Error("the other side asks for memory that it wasn't given")
        reply = Digest(digest(buffer.load()))
        buffer.fill(request.seed)
        stream.send(reply)


def run_client(
    stream: MessageStream, host: str | None, transports: list[str], buffers: Buffers
) -> tuple[list[TransportResult], Any]:
    """Returns the results, and the server's description of its machine."""

    def refill_remote(device_type: str, seed: int) -> str:
        stream.send(Refill(device_type, seed))
        return stream.receive(Digest).sha256

    tickets = stream.receive(Tickets).by_device_type
    try:
        server = json.loads(stream.receive(Machine).description)
    except (ValueError, RecursionError):
        raise crossdock.Error("the other side's description of its machine is not JSON") from None
    results = [
        verify_transport(transport, host, buffer, tickets[device_type], partial(refill_remote, device_type))
        for transport in transports
        for device_type, buffer in buffers.items()
        if device_type in tickets and (device_type == "cuda" or transport not in GPU_ONLY)
    ]
    return results, server
