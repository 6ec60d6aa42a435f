"""The tensor transport that Ray calls. Ray makes one in each process, and calls it from several threads."""

import logging
import uuid
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import torch
from ray.experimental import CommunicatorMetadata, TensorTransportManager, TensorTransportMetadata
from ray.experimental.rdt.tensor_transport_manager import FetchRequest

import crossdock
from crossdock._runtime.copies import outside_dispatch_modes
from crossdock.ray._process import endpoint
from crossdock.ray._snapshot import HostBuffer, recycle
from crossdock.ray._tensors import Read, TensorMetadata, allocate_targets, export_snapshot

NAME = "crossdock"

_log = logging.getLogger("crossdock")


@dataclass
class ReadId(CommunicatorMetadata):
    """Identifies one read, so that aborting it does not abort other reads of the same object."""

    key: uuid.UUID = field(default_factory=uuid.uuid4)


@dataclass
class _Fetch(FetchRequest):
    """A read for `ray.get`. If Ray drops the request without waiting, the read is cancelled."""

    metadata: TensorMetadata
    read: Read | None

    def __del__(self) -> None:
        if self.read is not None:
            self.read.cancel()


class _ExportedObject(NamedTuple):
    metadata: TensorMetadata
    originals: list[torch.Tensor]  # The tensors that Ray gave.
    host_buffers: list[HostBuffer]


class Transport(TensorTransportManager):
    def __init__(self) -> None:
        self._objects: dict[str, _ExportedObject] = {}
        self._reads: dict[uuid.UUID, Read] = {}

    def tensor_transport_backend(self) -> str:
        return NAME.upper()

    @staticmethod
    def is_one_sided() -> bool:
        return True

    @staticmethod
    def can_abort_transport() -> bool:
        return True

    def actor_has_tensor_transport(self, actor: Any) -> bool:
        return True

    def get_communicator_metadata(self, src_actor: Any, dst_actor: Any, backend: str | None = None) -> ReadId:
        return ReadId()

    def extract_tensor_transport_metadata(
        self, obj_id: str, rdt_object: list[torch.Tensor]
    ) -> TensorMetadata:
        # A retried task asks for its object's metadata again, but Ray collects the object only once.
        if obj_id not in self._objects:
            with outside_dispatch_modes():
                metadata, local, host_buffers = export_snapshot(rdt_object)
            self._objects[obj_id] = _ExportedObject(metadata, list(rdt_object), host_buffers)
            # Ray gives this very list to a reader in this process, without calling the transport.
            rdt_object[:] = local
        return self._objects[obj_id].metadata

    def garbage_collect(
        self, obj_id: str, tensor_transport_meta: TensorTransportMetadata, tensors: list[torch.Tensor]
    ) -> None:
        if obj_id not in self._objects:
            return
        # Put back the tensors that Ray gave. Ray looks them up next, to end `wait_tensor_freed`.
        metadata, tensors[:], host_buffers = self._objects.pop(obj_id)
        if metadata.ticket is None:
            return
        try:
            endpoint().revoke(metadata.ticket)
        except crossdock.Timeout as error:
            _log.warning("the memory of Ray object %s is kept for a frozen reader: %s", obj_id, error)
        else:
            recycle(host_buffers)

    def send_multiple_tensors(
        self,
        tensors: list[torch.Tensor],
        tensor_transport_metadata: TensorTransportMetadata,
        communicator_metadata: CommunicatorMetadata,
    ) -> None:
        raise NotImplementedError("crossdock is one-sided: the receiver reads")

    def recv_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: TensorTransportMetadata,
        communicator_metadata: CommunicatorMetadata,
        target_buffers: list[torch.Tensor] | None = None,
    ) -> list[torch.Tensor]:
        metadata, key = (
            cast(TensorMetadata, tensor_transport_metadata),
            cast(ReadId, communicator_metadata).key,
        )
        tensors = allocate_targets(metadata) if target_buffers is None else target_buffers
        read = self._reads[key] = Read(metadata, tensors)
        try:
            read.wait(None)
        finally:
            del self._reads[key]
        return tensors

    def abort_transport(self, obj_id: str, communicator_metadata: CommunicatorMetadata) -> None:
        if read := self._reads.get(cast(ReadId, communicator_metadata).key):
            read.cancel()

    def fetch_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: TensorTransportMetadata,
        communicator_metadata: CommunicatorMetadata,
        target_buffers: list[torch.Tensor] | None = None,
    ) -> FetchRequest:
        metadata = cast(TensorMetadata, tensor_transport_metadata)
        if target_buffers is not None:
            # Start the read only in `wait_fetch_complete`. `ray.get` may raise without waiting, and must not
            # leave a read running into the caller's memory.
            return _Fetch(obj_id, target_buffers, metadata, None)
        tensors = allocate_targets(metadata)
        return _Fetch(obj_id, tensors, metadata, Read(metadata, tensors))

    def wait_fetch_complete(self, fetch_request: FetchRequest, timeout: float = -1) -> list[torch.Tensor]:
        fetch = cast(_Fetch, fetch_request)
        read = fetch.read or Read(fetch.metadata, fetch.tensors)
        read.wait(None if timeout < 0 else timeout)
        return fetch.tensors
