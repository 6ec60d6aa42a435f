"""Typed messages between processes: msgspec structs, encoded as msgpack maps.

    class Renew(Message, tag_field="kind", tag="renew"):
        request: Name
        seconds: Seconds

    _DECODER = Decoder(Renew, "the renewal", max_bytes=1024)
    _DECODER.decode(encode(Renew("request-7", 5.0)))

Decoding checks each field against its annotation, so give every integer, text and list a limit there. Put any
other check in `__post_init__`, and raise ValueError from it. Making or encoding a message checks no field.
"""

import sys
from typing import Annotated, Any, Generic, TypeVar, overload

import msgspec

from crossdock._runtime.arguments import MAX_NAME_BYTES
from crossdock._runtime.text import escaped

# The sum of two such integers, less one, still fits in the engine's signed 64 bits.
MAX_INTEGER = 2**62

Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_INTEGER)]
Positive = Annotated[int, msgspec.Meta(ge=1, le=MAX_INTEGER)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=sys.float_info.max)]
# msgspec counts characters. Where the limit in bytes matters, call `check_name` too.
Name = Annotated[str, msgspec.Meta(max_length=MAX_NAME_BYTES)]

_MAX_QUOTED_CHARACTERS = 200

_T = TypeVar("_T")


class Message(msgspec.Struct, forbid_unknown_fields=True):
    """The base of messages and of the records inside them.

    Both sides have one wire version, so an unknown field can only be a mistake, and is refused.
    """


class Header(msgspec.Struct):
    """The base of a few fields to be read from a message before the rest, such as its version or its id.

    Decoding a header skips all other fields. The whole message may subclass its header, with
    `forbid_unknown_fields=True`.
    """


def _as_builtin(value: object) -> object:
    """msgspec encodes no subclass of these types, but callers pass them: numpy's str_ and float64 are two."""
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, bytes):
        return bytes(value)
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    raise TypeError(f"a message can't hold a value of the class {type(value).__name__}")


_encoder = msgspec.msgpack.Encoder(enc_hook=_as_builtin)
_skipper = msgspec.msgpack.Decoder(msgspec.Raw)


def encode(message: Message | Header) -> bytes:
    """Fields are written in the order of their declaration, so equal messages give equal bytes.

    That holds only while no field is a set or a dict. Use lists and tuples.
    """
    return _encoder.encode(message)


class Decoder(Generic[_T]):
    """Decodes one type of message, or a union of tagged types. Make it once; any thread may use it.

    `what` names the message in errors, as in "the manifest".
    """

    @overload
    def __init__(self, kind: type[_T], what: str, max_bytes: int) -> None: ...

    @overload
    def __init__(self, kind: Any, what: str, max_bytes: int) -> None: ...

    def __init__(self, kind: Any, what: str, max_bytes: int) -> None:
        self._decoder: msgspec.msgpack.Decoder[_T] = msgspec.msgpack.Decoder(kind)
        self._what = what
        self._max_bytes = max_bytes

    def decode(self, data: bytes | memoryview) -> _T:
        """Raises ValueError, and nothing else, unless `data` is such a message.

        The error names the field. It quotes no value but an unknown tag, because a value may be a secret.
        """
        if len(data) > self._max_bytes:
            raise ValueError(f"{self._what} is {len(data):,} bytes long; the limit is {self._max_bytes:,}")
        try:
            # Skipping allocates nothing, so a list that claims more items than follow is never allocated.
            _skipper.decode(data)
            return self._decoder.decode(data)
        except msgspec.ValidationError as error:
            reason = escaped(str(error)[:_MAX_QUOTED_CHARACTERS])
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            reason = "it is not plain msgpack"
        raise ValueError(f"{self._what} is malformed: {reason}")
