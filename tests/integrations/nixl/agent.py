"""A NIXL agent that runs in a helper process. As in vLLM, its memory is one tensor for each layer."""

import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from crossdock.cli.nixl import PLUGIN
from harness.memory import RandomBytes, address_of, bare_tensor, difference, load, store
from harness.routes import CROSS_MEMORY, TCP, on_routes
from harness.waiting import MAX_WAIT, eventually

LAYERS, SLOTS, BLOCK = 3, 256, 8192
LAYER_BYTES = SLOTS * BLOCK
on_host_and_gpu = on_routes(
    lambda route: route in (CROSS_MEMORY, TCP) or route.name in ("cuda-legacy", "host-to-cuda")
)


def contents(seed):
    """Returns an agent's bytes for the seed, with one row for each block of each layer."""
    return RandomBytes(seed).take(LAYERS * LAYER_BYTES).reshape(LAYERS * SLOTS, BLOCK)


class Agent:
    def __init__(self, name, memory, seed, parameters=None):
        os.environ.update(NIXL_PLUGIN_DIR=str(PLUGIN.parent), NIXL_LOG_LEVEL="FATAL")
        from nixl_cu13 import nixl_agent, nixl_agent_config

        self.nixl = nixl_agent(name, nixl_agent_config(backends=[] if parameters else ["CROSSDOCK"]))
        if parameters:
            self.nixl.create_backend("CROSSDOCK", parameters)
        self.kind = "VRAM" if memory.on_device else "DRAM"
        self.layers = [bare_tensor(memory, LAYER_BYTES) for _ in range(LAYERS)]
        self.fill(seed)
        self.bases = [address_of(layer) for layer in self.layers]
        self.registered = self.nixl.register_memory(
            [(base, LAYER_BYTES, 0, "") for base in self.bases], self.kind
        )
        self.peers = {name: (self.bases, self.kind)}
        self.ours = self.nixl.prep_xfer_dlist("NIXL_INIT_AGENT", self.blocks(name, range(LAYERS * SLOTS)))
        self.name, self.prepared = name, {}

    def fill(self, seed):
        for layer, part in zip(self.layers, contents(seed).reshape(LAYERS, -1), strict=True):
            store(layer, part)

    def differs_from(self, expected):
        return difference(np.concatenate([load(layer) for layer in self.layers]), expected.ravel())

    def metadata(self):
        """Returns what another agent passes to `add`."""
        return self.nixl.get_agent_metadata(), self.name, self.bases, self.kind

    def add(self, metadata):
        nixl_metadata, name, bases, kind = metadata
        self.nixl.add_remote_agent(nixl_metadata)
        self.peers[name] = bases, kind
        self.prepared.pop(name, None)

    def blocks(self, name, ids, length=BLOCK):
        bases, kind = self.peers[name]
        return self.nixl.get_xfer_descs(
            [(bases[n // SLOTS] + n % SLOTS * BLOCK, length, 0) for n in ids], kind
        )

    def request(self, operation, peer, ours, theirs, notification=b""):
        """Makes a request as vLLM does, from indices into prepared lists of all blocks."""
        if peer not in self.prepared:
            self.prepared[peer] = self.nixl.prep_xfer_dlist(peer, self.blocks(peer, range(LAYERS * SLOTS)))
        ours, theirs = (np.asarray(ids, np.int32) for ids in (ours, theirs))
        return self.nixl.make_prepped_xfer(
            operation, self.ours, ours, self.prepared[peer], theirs, notification
        )

    def finish(self, request, state="PROC"):
        """Returns "DONE", or the name of NIXL's exception."""
        deadline = time.monotonic() + MAX_WAIT
        try:
            while state == "PROC" and time.monotonic() < deadline:
                time.sleep(0.0005)
                state = self.nixl.check_xfer_state(request)
        except Exception as error:
            return type(error).__name__
        return state

    def post(self, request, notification=b""):
        try:
            return self.finish(request, self.nixl.transfer(request, notification))
        except Exception as error:
            return type(error).__name__

    def move(self, operation, peer, ours, theirs, notification=b""):
        request = self.request(operation, peer, ours, theirs, notification)
        state = self.post(request)
        request.release()
        return state

    def write_ranges(self, peer, ranges):
        """Writes as SGLang does, with addresses and lengths for each request, and no notification."""
        sides = [
            self.nixl.get_xfer_descs(
                [(bases[layer] + start, length, 0) for layer, start, length in ranges], kind
            )
            for bases, kind in (self.peers[self.name], self.peers[peer])
        ]
        return self.post(self.nixl.initialize_xfer("WRITE", *sides, peer))

    def move_in_threads(self, peer, rounds):
        def work(half):
            ids = range(half, LAYERS * SLOTS, 2)
            self.nixl.get_new_notifs()
            return {
                self.move("WRITE" if half else "READ", peer, ids, ids, b"%d" % half) for _ in range(rounds)
            }

        self.request("READ", peer, [0], [0]).release()
        with ThreadPoolExecutor(2) as threads:
            return set.union(*threads.map(work, range(2))) == {"DONE"}

    def notifications(self, count):
        found = []

        def enough():
            for name, payloads in self.nixl.get_new_notifs().items():
                found.extend((name, payload) for payload in payloads)
            return len(found) >= count

        eventually(enough)
        return found


def connected_pair(make_agent, **parameters):
    """Returns a decoder and a prefiller. Only the decoder loads the other agent's metadata."""
    decode, prefill = make_agent("decode", 1, **parameters), make_agent("prefill", 2)
    decode.add(prefill.metadata())
    return decode, prefill


def with_log(function, *args):
    """Returns the call's result, and what the call wrote to standard error."""
    with tempfile.TemporaryFile("w+") as log:
        before = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            result = function(*args)
        finally:
            os.dup2(before, 2)
            os.close(before)
        log.seek(0)
        return result, log.read()


def error_name(function, *args):
    """Returns the name of the exception that the call raises, or None."""
    try:
        function(*args)
    except Exception as error:
        return type(error).__name__
