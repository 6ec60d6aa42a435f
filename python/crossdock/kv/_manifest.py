"""What a worker tells others of itself. docs/protocol.md has the format."""

from dataclasses import dataclass

from crossdock._messages import Fields, pack, unpack
from crossdock._native import WIRE_VERSION
from crossdock.kv._layout import MAX_PLANES, MAX_SLOT_AXES, Layout, Plane

FORMAT = "crossdock.kv"
ID_BYTES = 16
MAX_PARTS = 64
MAX_TICKET_BYTES = 2048
MAX_BYTES = 1 << 18

_NUMBERS = "total_layers", "kv_heads", "tp_rank", "tp_size", "block_tokens", "plane_stride"


@dataclass(frozen=True)
class Manifest:
    worker: bytes  # random, so it names one life of one worker
    ticket: bytes  # of one word, which shows that the worker is open
    layouts: dict[str, Layout]

    def encode(self) -> bytes:
        parts = [
            {
                "name": name,
                "model": layout.model,
                "opaque": layout.opaque,
                "first_layer": layout.layers.start,
                "layers": len(layout.layers),
                "planes": [plane._asdict() for plane in layout.planes],
            }
            | {field: getattr(layout, field) for field in _NUMBERS}
            for name, layout in self.layouts.items()
        ]
        return pack(
            {
                "format": FORMAT,
                "version": WIRE_VERSION,
                "worker": self.worker,
                "ticket": self.ticket,
                "parts": parts,
            }
        )

    @staticmethod
    def decode(data: bytes | bytearray | memoryview) -> "Manifest":
        if not isinstance(data, bytes | bytearray | memoryview):
            raise TypeError(f"a manifest must be bytes, not {type(data).__name__}")
        fields = unpack(bytes(data), "the manifest", MAX_BYTES)
        if fields.text("format") != FORMAT:
            raise ValueError("these bytes are not the manifest of a crossdock.kv.Worker")
        if (version := fields.integer("version")) != WIRE_VERSION:
            raise ValueError(
                f"the manifest is of wire version {version}, and this crossdock of version {WIRE_VERSION}; "
                "install the same release on both sides"
            )
        fields.only("format", "version", "worker", "ticket", "parts")
        worker, parts = fields.binary("worker", ID_BYTES), fields.records("parts", MAX_PARTS)
        layouts = {part.text("name"): _read_layout(part) for part in parts}
        if len(worker) < ID_BYTES or len(layouts) < len(parts):
            raise ValueError("the manifest is damaged: its id is short, or it names a part twice")
        return Manifest(worker, fields.binary("ticket", MAX_TICKET_BYTES), layouts)


def _read_plane(plane: Fields) -> Plane:
    plane.only(*Plane._fields)
    return Plane(
        dtype=plane.text("dtype"),
        slot_shape=tuple(plane.integers("slot_shape", MAX_SLOT_AXES)),
        **{field: plane.integer(field) for field in Plane._fields if field not in ("dtype", "slot_shape")},
    )


def _read_layout(part: Fields) -> Layout:
    part.only("name", "model", "opaque", "first_layer", "layers", "planes", *_NUMBERS)
    first = part.integer("first_layer")
    planes = tuple(map(_read_plane, part.records("planes", MAX_PLANES)))
    return Layout(
        model=part.text("model"),
        opaque=part.flag("opaque"),
        layers=range(first, first + part.integer("layers")),
        planes=planes,
        **{field: part.integer(field, low=int(field == "block_tokens")) for field in _NUMBERS},
    )
