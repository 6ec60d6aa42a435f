"""The manifest: what another worker needs to know to connect to this one."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from crossdock._native import WIRE_VERSION
from crossdock._runtime.messages import Count, Decoder, Header, Message, Name, Positive, encode
from crossdock.kv._layout import MAX_LAYERS, LayerShape, Layout, TokenShare

FORMAT = "crossdock.kv"
WORKER_ID_BYTES = 16
MAX_PARTS = 64
MAX_BYTES = 1 << 18

WorkerId = Annotated[bytes, Meta(min_length=WORKER_ID_BYTES, max_length=WORKER_ID_BYTES)]
Ticket = Annotated[bytes, Meta(max_length=2048)]


class _PartRecord(Message):
    """A part's name and its `Layout`, on the wire."""

    name: Name
    model: Name
    opaque: bool
    total_layers: Count
    first_layer: Count
    tp_rank: Count
    tp_size: Count
    cp_rank: Count
    cp_size: Count
    cp_interleave: Count
    block_tokens: Positive
    shapes: Annotated[tuple[LayerShape, ...], Meta(max_length=MAX_LAYERS)]
    layers: Annotated[tuple[Count, ...], Meta(max_length=MAX_LAYERS)]

    @staticmethod
    def of(name: str, layout: Layout) -> "_PartRecord":
        return _PartRecord(
            name=name,
            model=layout.model,
            opaque=layout.opaque,
            total_layers=layout.total_layers,
            first_layer=layout.first_layer,
            tp_rank=layout.tp_rank,
            tp_size=layout.tp_size,
            cp_rank=layout.tokens.rank,
            cp_size=layout.tokens.size,
            cp_interleave=layout.tokens.interleave,
            block_tokens=layout.block_tokens,
            shapes=layout.shapes,
            layers=layout.shape_indices,
        )

    def layout(self) -> Layout:
        return Layout(
            model=self.model,
            opaque=self.opaque,
            total_layers=self.total_layers,
            first_layer=self.first_layer,
            tp_rank=self.tp_rank,
            tp_size=self.tp_size,
            tokens=TokenShare(self.cp_rank, self.cp_size, self.cp_interleave),
            block_tokens=self.block_tokens,
            shapes=self.shapes,
            shape_indices=self.layers,
        )


class _ManifestHeader(Header):
    """Decoded first, so that a manifest of another release is refused for its version and not for a field."""

    format: Name
    version: Count


class _ManifestRecord(_ManifestHeader, forbid_unknown_fields=True):
    worker: WorkerId
    ticket: Ticket
    parts: Annotated[list[_PartRecord], Meta(max_length=MAX_PARTS)]


_decode_header = Decoder(_ManifestHeader, "the manifest", MAX_BYTES).decode
_decode_record = Decoder(_ManifestRecord, "the manifest", MAX_BYTES).decode


@dataclass(frozen=True)
class Manifest:
    worker_id: bytes  # The id is random, so a restarted worker has a new one.
    ticket: bytes  # The ticket of the worker's heartbeat word.
    layouts: dict[str, Layout]  # By the name of the part.

    def encode(self) -> bytes:
        parts = [_PartRecord.of(name, layout) for name, layout in self.layouts.items()]
        return encode(_ManifestRecord(FORMAT, WIRE_VERSION, self.worker_id, self.ticket, parts))

    @staticmethod
    def decode(data: bytes) -> "Manifest":
        header = _decode_header(data)
        if header.format != FORMAT:
            raise ValueError("these bytes are not the manifest of a crossdock.kv.Worker")
        if header.version != WIRE_VERSION:
            raise ValueError(
                f"the manifest is of wire version {header.version}, and this crossdock of version "
                f"{WIRE_VERSION}; install the same release on both sides"
            )
        record = _decode_record(data)
        layouts = {part.name: part.layout() for part in record.parts}
        if len(layouts) < len(record.parts):
            raise ValueError("the manifest is malformed: it names a part twice")
        return Manifest(record.worker, record.ticket, layouts)
