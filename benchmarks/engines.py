"""One interface for crossdock and the engines that it is compared with. Each is used as its docs suggest."""

import asyncio
import os
import pickle
import threading
from typing import Any, Protocol

import crossdock
import numpy as np
import torch
from crossdock.cli.nixl import PLUGIN

from benchmarks.workload import POOL_BYTES, Case, Ids, Op, make_pool


class Engine(Protocol):
    memory: torch.Tensor

    def metadata(self) -> Any:
        """Returns what the other side passes to `connect`."""

    def connect(self, metadata: Any) -> None: ...

    def prepare(self, case: Case) -> None:
        """Does the work that a server would do only once. This call is not timed."""

    def move(self, op: Op, size: int, local: Ids, remote: Ids) -> None:
        """Builds the request, posts it and waits."""


def use_nccl_on_one_gpu() -> None:
    """NCCL lets two ranks share a GPU only if their host ids differ. It then sends through sockets."""
    os.environ.update(NCCL_HOSTID=str(os.getpid()), NCCL_SOCKET_IFNAME="lo")


class Crossdock:
    def __init__(
        self, name: str, device: str, allocated: bool = False, only: str | None = None, encrypt: bool = False
    ) -> None:
        use_nccl_on_one_gpu()
        os.environ.update(UCX_TLS="tcp", CROSSDOCK_ENCRYPT=str(encrypt))
        self.endpoint = crossdock.Endpoint(name, listen="127.0.0.1", transports=[only] if only else None)
        if allocated or device == "pinned":
            self.region = self.endpoint.allocate(POOL_BYTES, device)
            self.memory = torch.from_dlpack(self.region)
        else:
            self.memory = make_pool(device)
            self.region = self.endpoint.register(self.memory)

    def metadata(self) -> Any:
        return self.endpoint.export(self.region)

    def connect(self, metadata: Any) -> None:
        self.remote = self.endpoint.open(metadata)

    def prepare(self, case: Case) -> None:
        pass

    def move(self, op: Op, size: int, local: Ids, remote: Ids) -> None:
        here, there = self.region.blocks(local, size), self.remote.blocks(remote, size)
        if op == "write":
            self.endpoint.write(here, there).wait()
        else:
            self.endpoint.read(there, here).wait()


class Nixl:
    def __init__(self, name: str, device: str, tcp: bool = False, backend: str = "UCX") -> None:
        # NIXL reads GPU memory slowly without GET_ZCOPY, and crashes at exit if UCX loads its `ib` module.
        os.environ.update(UCX_NET_DEVICES="lo", UCX_CUDA_IPC_ENABLE_GET_ZCOPY="on", UCX_MODULES="^ib")
        os.environ.update(NIXL_LOG_LEVEL="ERROR", UCX_WARN_UNUSED_ENV_VARS="n")
        if tcp:
            os.environ.update(UCX_TLS="tcp", CROSSDOCK_TRANSPORTS="tcp", CROSSDOCK_ENCRYPT="off")
        if backend == "CROSSDOCK":
            os.environ.update(NIXL_PLUGIN_DIR=str(PLUGIN.parent), CROSSDOCK_LISTEN="127.0.0.1")
        from nixl_cu13 import nixl_agent, nixl_agent_config

        self.agent = nixl_agent(name, nixl_agent_config(backends=[backend]))
        self.memory = make_pool(device)
        self.agent.register_memory(self.memory)

    def metadata(self) -> Any:
        return self.agent.get_agent_metadata(), self.memory.data_ptr()

    def connect(self, metadata: Any) -> None:
        self.peer, self.peer_base = self.agent.add_remote_agent(metadata[0]), metadata[1]

    def prepare(self, case: Case) -> None:
        def every_slot(agent: str, base: int) -> Any:
            table = np.zeros((case.slots, 3), np.uint64)
            table[:, 0] = base + case.size * np.arange(case.slots, dtype=np.uint64)
            table[:, 1] = case.size
            kind = "VRAM" if self.memory.is_cuda else "DRAM"
            return self.agent.prep_xfer_dlist(agent, self.agent.get_xfer_descs(table, kind))

        self.ours = every_slot("NIXL_INIT_AGENT", self.memory.data_ptr())
        self.theirs = every_slot(self.peer, self.peer_base)

    def move(self, op: Op, size: int, local: Ids, remote: Ids) -> None:
        ours, theirs = local.astype(np.int32), remote.astype(np.int32)
        request = self.agent.make_prepped_xfer(op.upper(), self.ours, ours, self.theirs, theirs)
        self._run(request)
        self.agent.release_xfer_handle(request)

    def _run(self, request: Any, notification: bytes = b"") -> None:
        agent = self.agent
        state = agent.transfer(request, notification)
        while state == "PROC":
            state = agent.check_xfer_state(request)
        if state != "DONE":
            raise RuntimeError(f"NIXL's transfer ended as {state}")


class PackedNixl(Nixl):
    """NIXL at its best for scattered blocks: torch gathers them, one piece crosses, and torch scatters them.

    The owner has to take part, so a thread serves it. It would know its own blocks, so each list of them is
    sent only once. NIXL's requests are made once too, and posted again.
    """

    def __init__(self, name: str, device: str) -> None:
        super().__init__(name, device)
        self.packed = torch.empty(POOL_BYTES // 2, dtype=torch.uint8, device=device)
        self.agent.register_memory(self.packed)
        self.requests: dict[int, Any] = {}
        self.known_ids: dict[int, Ids] = {}

    def metadata(self) -> Any:
        threading.Thread(target=self._serve, daemon=True).start()
        return self._introduction()

    def _introduction(self) -> tuple[bytes, int]:
        return self.agent.get_agent_metadata(), self.packed.data_ptr()

    def connect(self, metadata: Any) -> None:
        super().connect(metadata)
        self.agent.send_notif(self.peer, pickle.dumps(self._introduction()))
        self._receive()

    def prepare(self, case: Case) -> None:
        pass

    def _receive(self) -> bytes:
        while not (notifications := self.agent.get_new_notifs()):
            pass
        # Each side sends one at a time, and waits for its answer.
        ((payload,),) = notifications.values()
        return bytes(payload)

    def _copy(self, gathers: bool, size: int, ids: Ids) -> None:
        # torch's indexing is fastest with its widest numbers.
        slots = self.memory.view(torch.complex128).view(-1, size // 16)
        packed = self.packed[: size * len(ids)].view(torch.complex128).view(len(ids), -1)
        index = torch.from_numpy(ids).to(slots.device)
        torch.index_select(slots, 0, index, out=packed) if gathers else slots.index_copy_(0, index, packed)
        if slots.is_cuda:
            torch.cuda.synchronize()

    def _write_packed(self, nbytes: int, notification: bytes) -> None:
        if nbytes not in self.requests:
            kind = "VRAM" if self.memory.is_cuda else "DRAM"
            bases = self.packed.data_ptr(), self.peer_base
            sides = [self.agent.get_xfer_descs([(base, nbytes, 0)], kind) for base in bases]
            self.requests[nbytes] = self.agent.initialize_xfer("WRITE", *sides, self.peer)
        self._run(self.requests[nbytes], notification)

    def _serve(self) -> None:
        super().connect(pickle.loads(self._receive()))
        self.agent.send_notif(self.peer, b"ready")
        while True:
            op, size, key, new_ids = pickle.loads(self._receive())
            ids = self.known_ids.setdefault(key, new_ids)
            self._copy(op == "read", size, ids)
            if op == "read":
                self._write_packed(size * len(ids), b"done")
            else:
                self.agent.send_notif(self.peer, b"done")

    def move(self, op: Op, size: int, local: Ids, remote: Ids) -> None:
        request = pickle.dumps((op, size, id(remote), None if id(remote) in self.known_ids else remote))
        self.known_ids[id(remote)] = remote
        if op == "write":
            self._copy(True, size, local)
            self._write_packed(size * len(local), request)
            self._receive()
        else:
            self.agent.send_notif(self.peer, request)
            self._receive()
            self._copy(False, size, local)


class Mooncake:
    BATCH = 1024  # Mooncake refuses a batch of 16,384 blocks.

    def __init__(self, name: str, device: str) -> None:
        os.environ.update(MC_FORCE_TCP="1", GLOG_minloglevel="3")
        from mooncake.engine import TransferEngine

        self.engine = TransferEngine()
        self.memory = make_pool(device)
        self._check(self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", ""))
        self._check(self.engine.register_memory(self.memory.data_ptr(), POOL_BYTES))

    @staticmethod
    def _check(status: int) -> None:
        if status != 0:
            raise RuntimeError(f"Mooncake returned {status}")

    def metadata(self) -> Any:
        return f"127.0.0.1:{self.engine.get_rpc_port()}", self.memory.data_ptr()

    def connect(self, metadata: Any) -> None:
        self.peer, self.peer_base = metadata

    def prepare(self, case: Case) -> None:
        pass

    def move(self, op: Op, size: int, local: Ids, remote: Ids) -> None:
        call = (
            self.engine.batch_transfer_sync_write if op == "write" else self.engine.batch_transfer_sync_read
        )
        here, there = (
            (self.memory.data_ptr() + size * local).tolist(),
            (self.peer_base + size * remote).tolist(),
        )
        for first in range(0, len(here), self.BATCH):
            batch = slice(first, first + self.BATCH)
            self._check(call(self.peer, here[batch], there[batch], [size] * len(here[batch])))


class Ucxx:
    """UCXX is two-sided and has no scatter lists, so a thread serves requests and numpy packs blocks."""

    def __init__(self, name: str, device: str) -> None:
        os.environ.update(UCX_NET_DEVICES="lo", UCX_WARN_UNUSED_ENV_VARS="n")
        import ucxx

        self.ucxx, self.loop = ucxx, asyncio.new_event_loop()
        self.memory = make_pool(device)
        self.packed = np.ones(POOL_BYTES // 2, np.uint8)

    def metadata(self) -> Any:
        async def listen() -> Any:
            return self.ucxx.create_listener(self._serve)

        self.listener = self.loop.run_until_complete(listen())
        threading.Thread(target=self.loop.run_forever, daemon=True).start()
        return self.listener.port

    def connect(self, metadata: Any) -> None:
        self.peer = self.loop.run_until_complete(self.ucxx.create_endpoint("127.0.0.1", metadata))

    def prepare(self, case: Case) -> None:
        pass

    async def _send_or_receive(self, peer: Any, sending: bool, size: int, ids: Ids) -> None:
        slots = self.memory.numpy().reshape(-1, size)
        if len(ids) == 1:
            await (peer.send if sending else peer.recv)(slots[ids[0]])
            return
        packed = self.packed[: size * len(ids)].reshape(-1, size)
        if sending:
            await peer.send(slots.take(ids, 0, packed, "clip"))
        else:
            await peer.recv(packed)
            slots[ids] = packed

    async def _serve(self, peer: Any) -> None:
        while True:
            header = np.empty(4, np.int64)
            await peer.recv(header)
            reads, size, count, _ = header.tolist()
            ids = header[3:] if count == 1 else np.empty(count, np.int64)
            if count > 1:
                await peer.recv(ids)
            await self._send_or_receive(peer, bool(reads), size, ids)
            if not reads:
                await peer.send(header)

    def move(self, op: Op, size: int, local: Ids, remote: Ids) -> None:
        async def request() -> None:
            header = np.array([op == "read", size, len(remote), remote[0]])
            await self.peer.send(header)
            if len(remote) > 1:
                await self.peer.send(remote)
            await self._send_or_receive(self.peer, op == "write", size, local)
            if op == "write":
                await self.peer.recv(header)

        self.loop.run_until_complete(request())
