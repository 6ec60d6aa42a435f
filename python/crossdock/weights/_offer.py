"""An offer as bytes. docs/internals/weights.md describes the format.

Decoding checks types and lengths. `_matching.py` checks each box against the sink's own shapes.
"""

import itertools
import zlib
from collections.abc import Iterable
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from crossdock._native import WIRE_VERSION
from crossdock._runtime.messages import Count, Decoder, Header, Message, Name, Positive, encode
from crossdock.weights._arrays import Integers

FORMAT = "crossdock.weights"
MAX_AXES = 8
MAX_BOXES = 1 << 18
MAX_OFFER_BYTES = 1 << 24
# A relay counts its buckets in one byte, because a read of one byte can't be torn.
MAX_BUCKETS = 254
FAILED = 255
_MAX_CATALOG_BYTES = 1 << 26

# The rows of a table of boxes. After these come a row for each axis's offset, and then for each axis's size.
TENSOR, START, FIRST_TILE, OFFSETS = range(4)

# The values of `Offer.started` that are not times.
SOURCE, FINISHED_RELAY = 0, 1

_Ticket = Annotated[bytes, Meta(max_length=1 << 16)]


class Tensor(Message, array_like=True, gc=False):
    name: Name
    dtype: Name
    shape: Annotated[tuple[Count, ...], Meta(min_length=1, max_length=MAX_AXES)]


class _Catalog(Message):
    tensors: Annotated[list[Tensor], Meta(max_length=MAX_BOXES)]


class Contents(Struct, frozen=True, forbid_unknown_fields=True):
    """Which boxes a rank holds, and where. The contents are the same in every version."""

    nbytes: Count
    axes: Annotated[int, Meta(ge=1, le=MAX_AXES)]
    catalog: bytes
    boxes: bytes

    @staticmethod
    def of(nbytes: int, tensors: list[Tensor], table: Integers) -> "Contents":
        catalog, boxes = encode(_Catalog(tensors)), table.astype("<i8").tobytes()
        return Contents(nbytes, (len(table) - OFFSETS) // 2, zlib.compress(catalog), zlib.compress(boxes))

    def tensors(self) -> list[Tensor]:
        return _decode_catalog(_inflate(self.catalog, _MAX_CATALOG_BYTES)).tensors

    def table(self) -> Integers:
        """A column for each box. Shapes with fewer than `axes` axes have leading axes of length 1."""
        rows = OFFSETS + 2 * self.axes
        data = _inflate(self.boxes, 8 * rows * MAX_BOXES)
        if len(data) % (8 * rows):
            raise ValueError("the offer is malformed: its last box is incomplete")
        return np.frombuffer(data, "<i8").reshape(rows, -1)


class Delta(Message):
    base: Count
    ticket: _Ticket


class Progress(Message):
    """Of a relay that is still fetching. The ticket's two bytes count its buckets, and its signs of life."""

    ticket: _Ticket
    bucket_ends: Annotated[list[Positive], Meta(max_length=MAX_BUCKETS)]

    def __post_init__(self) -> None:
        if any(first >= second for first, second in itertools.pairwise(self.bucket_ends)):
            raise ValueError("the buckets are out of order")


class _OfferHeader(Header):
    """Read by itself if the whole fails, so that an offer of another release is refused for its version."""

    format: Name
    wire_version: Count


class Offer(_OfferHeader, forbid_unknown_fields=True):
    version: Count
    # SOURCE, FINISHED_RELAY, or the time in nanoseconds at which a relay began the fetch that it is still in.
    started: Count
    ticket: _Ticket
    contents: Contents
    delta: Delta | None = None
    progress: Progress | None = None

    def __post_init__(self) -> None:
        if (self.progress is None) != (self.started in (SOURCE, FINISHED_RELAY)):
            raise ValueError("an offer has a time if and only if it has progress")


def encode_offer(
    version: int,
    started: int,
    ticket: bytes,
    contents: Contents,
    delta: Delta | None = None,
    progress: Progress | None = None,
) -> bytes:
    return encode(Offer(FORMAT, WIRE_VERSION, version, started, ticket, contents, delta, progress))


def decode_offer(data: bytes | bytearray | memoryview) -> Offer:
    if not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(f"an offer must be bytes, not {type(data).__name__}")
    data = bytes(data)
    try:
        offer = _decode_offer(data)
    except ValueError:
        if data and data.isascii():  # A msgpack map starts with a byte above 127.
            raise ValueError("the offer is malformed: it is text; decode it first, if it is base64") from None
        _require_this_release(_decode_header(data))
        raise
    _require_this_release(offer)
    return offer


def _require_this_release(header: _OfferHeader) -> None:
    if (header.format, header.wire_version) != (FORMAT, WIRE_VERSION):
        raise ValueError(
            f"these bytes are not an offer of wire version {WIRE_VERSION}, but a {header.format!r} of "
            f"version {header.wire_version}; install the same release on both sides"
        ) from None


def tensors_in(offers: Iterable[bytes]) -> dict[str, tuple[str, tuple[int, ...]]]:
    """The dtype and the whole shape of each tensor that the offers name, for a sink that must learn them."""
    catalogs = {contents.catalog: contents for contents in (decode_offer(each).contents for each in offers)}
    found: dict[str, tuple[str, tuple[int, ...]]] = {}
    for tensor in itertools.chain.from_iterable(contents.tensors() for contents in catalogs.values()):
        if found.setdefault(tensor.name, described := (tensor.dtype, tensor.shape)) != described:
            raise ValueError(f"the offers differ in the dtype or the shape of {tensor.name!r}")
    return found


def _inflate(data: bytes, limit: int) -> bytes:
    stream = zlib.decompressobj()
    try:
        result = stream.decompress(data, limit + 1)
    except zlib.error as error:
        raise ValueError(f"the offer is malformed: {error}") from None
    if len(result) > limit or not stream.eof or stream.unused_data:
        raise ValueError("the offer is malformed: its contents are too long, or are cut short")
    return result


_decode_header = Decoder(_OfferHeader, "the offer", MAX_OFFER_BYTES).decode
_decode_offer = Decoder(Offer, "the offer", MAX_OFFER_BYTES).decode
_decode_catalog = Decoder(_Catalog, "the offer", _MAX_CATALOG_BYTES).decode
