"""The two processes. One ticket passes through a pipe; all else goes through the endpoints."""

import json
import multiprocessing
import time
from dataclasses import asdict, dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

import crossdock
from crossdock._demo.model import Model, Recipe
from crossdock._demo.paged import PagedCache, Shape


@dataclass(frozen=True)
class Outcome:
    text: str
    tokens: list[int]
    expected: list[int]
    prompt_tokens: int
    device: str
    transport: str | None
    path: str | None
    blocks: int
    nbytes: int
    seconds: float

    @property
    def matches(self) -> bool:
        return self.tokens == self.expected


def _next_note(endpoint: crossdock.Endpoint, other: BaseProcess | None) -> crossdock.Notification:
    while True:
        alive = other is not None and other.is_alive()
        if notes := endpoint.notifications(timeout=0.2):
            return notes[0]
        if not alive:
            raise crossdock.PeerLost("the demo's other process has ended")


def _decode(pipe: Connection, recipe: Recipe, most: int, transports: list[str] | None) -> None:
    model, parent = Model(recipe), multiprocessing.parent_process()
    with crossdock.Endpoint("decode", listen="127.0.0.1", transports=transports) as endpoint:
        pipe.send_bytes(endpoint.export({}))
        request = _next_note(endpoint, parent)
        paged = PagedCache(endpoint, Shape(**json.loads(request.payload)), recipe.device)
        ticket = endpoint.export(paged.spans, access="w")
        endpoint.notify(request.peer, ticket)

        first = int(_next_note(endpoint, parent).payload)
        endpoint.revoke(ticket)
        endpoint.notify(request.peer, json.dumps(model.decode(paged.load(), first, most)).encode()).wait()


def _prefill(
    endpoint: crossdock.Endpoint, model: Model, prompt: str, most: int, pipe: Connection, decoder: BaseProcess
) -> Outcome:
    tokens = model.encode(prompt)
    expected = model.generate_alone(tokens, most)
    cache, first = model.prefill(tokens)
    paged = PagedCache(endpoint, Shape.of(cache), model.device)
    paged.store(cache)

    try:
        peer = endpoint.open(pipe.recv_bytes()).peer
    except EOFError:
        raise crossdock.PeerLost("the decode process ended before it was ready") from None
    endpoint.notify(peer, json.dumps(asdict(Shape.of(cache))).encode()).wait()
    remote = endpoint.open(_next_note(endpoint, decoder).payload)
    # A server connects and maps once, not for each request, so one byte goes first and isn't timed.
    name = remote.names[0]
    endpoint.write(paged.spans[name][:1], remote[name][:1]).wait()

    start = time.perf_counter()
    transfer = endpoint.write(paged.spans, remote)
    transfer.wait()
    seconds = time.perf_counter() - start
    endpoint.notify(peer, b"%d" % first).wait()

    decoded = json.loads(_next_note(endpoint, decoder).payload)
    return Outcome(
        text=model.text_of(decoded),
        tokens=decoded,
        expected=expected,
        prompt_tokens=len(tokens),
        device=model.device,
        transport=transfer.transport,
        path=transfer.path,
        blocks=len(paged.table) * len(paged.spans),
        nbytes=transfer.nbytes,
        seconds=seconds,
    )


def run(recipe: Recipe, prompt: str, most: int, transports: list[str] | None) -> Outcome:
    with crossdock.Endpoint("prefill", listen="127.0.0.1", transports=transports) as endpoint:
        model = Model(recipe)  # first, so that any download happens once
        ours, theirs = multiprocessing.Pipe(duplex=False)
        decoder = multiprocessing.get_context("spawn").Process(
            target=_decode, args=(theirs, recipe, most, transports)
        )
        decoder.start()
        theirs.close()
        try:
            outcome = _prefill(endpoint, model, prompt, most, ours, decoder)
            decoder.join(endpoint.timeout)
            return outcome
        finally:
            decoder.kill()
            decoder.join()
