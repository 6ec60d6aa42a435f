"""Being replaced by crossdock._runtime.messages. Add no user."""

import math
from typing import Any, NoReturn

import msgpack

from crossdock._runtime.arguments import MAX_NAME_BYTES

MAX_DEPTH = 8
MAX_INTEGER = 2**62
_HARMLESS_BYTES = 256


class Fields:
    """A received map. Errors name the message and the field, never the value: it may be a secret."""

    def __init__(self, values: dict[Any, Any], what: str) -> None:
        self._values = values
        self._what = what

    def only(self, *names: str) -> "Fields":
        """Refuses a field of any other name. Both sides are of one version, so it can only be a mistake."""
        for name in self._values:
            if name not in names:
                raise ValueError(f"{self._what} has the unknown field {name!a:.64}")
        return self

    def integer(self, name: str, low: int = 0, high: int = MAX_INTEGER) -> int:
        value = self._values.get(name)
        if type(value) is not int or not low <= value <= high:
            self._refuse(name, f"an integer from {low:,} to {high:,}")
        return value

    def number(self, name: str) -> float:
        value: Any = self._values.get(name)
        if type(value) not in (int, float) or not 0 <= value < math.inf:
            self._refuse(name, "a finite number, not below 0")
        return float(value)

    def flag(self, name: str) -> bool:
        value = self._values.get(name)
        if type(value) is not bool:
            self._refuse(name, "true or false")
        return value

    def text(self, name: str, limit: int = MAX_NAME_BYTES) -> str:
        """The limit counts bytes of UTF-8."""
        value = self._values.get(name)
        if type(value) is not str or len(value.encode()) > limit:
            self._refuse(name, f"text of at most {limit:,} bytes")
        return value

    def binary(self, name: str, limit: int) -> bytes:
        value = self._values.get(name)
        if type(value) is not bytes or len(value) > limit:
            self._refuse(name, f"binary, of at most {limit:,} bytes")
        return value

    def integers(self, name: str, most: int) -> list[int]:
        values = self._list(name, most, int, "integers")
        if values and not 0 <= min(values) <= max(values) <= MAX_INTEGER:
            self._refuse(name, f"a list of integers from 0 to {MAX_INTEGER:,}")
        return values

    def records(self, name: str, most: int) -> list["Fields"]:
        return [
            Fields(record, f"item {index} of {name!r} in {self._what}")
            for index, record in enumerate(self._list(name, most, dict, "maps"))
        ]

    def _list(self, name: str, most: int, kind: type, plural: str) -> list[Any]:
        values = self._values.get(name)
        if type(values) is not list or len(values) > most or not set(map(type, values)) <= {kind}:
            self._refuse(name, f"a list of at most {most:,} {plural}")
        return values

    def _refuse(self, name: str, expected: str) -> NoReturn:
        if name not in self._values:
            raise ValueError(f"{self._what} has no field {name!r}")
        raise ValueError(f"field {name!r} of {self._what} must be {expected}")


def pack(value: dict[str, Any]) -> bytes:
    packed: bytes = msgpack.packb(value)
    return packed


def unpack(data: bytes, what: str, limit: int) -> Fields:
    """Raises ValueError, naming `what`, unless the data is one plain map of at most `limit` bytes."""
    if len(data) > limit:
        raise ValueError(f"{what} is {len(data):,} bytes long; the limit is {limit:,}")
    try:
        # Skipping allocates nothing, so a list that claims more items than follow is never made.
        if len(data) > _HARMLESS_BYTES:
            scout = msgpack.Unpacker(max_buffer_size=len(data))
            scout.feed(data)
            scout.skip()
        # Timestamps bypass the hook, but not the length.
        value = msgpack.unpackb(data, ext_hook=_refuse_extension, max_ext_len=0)
    except (ValueError, TypeError, msgpack.UnpackException):
        raise ValueError(f"{what} is malformed: it is not plain msgpack") from None
    if type(value) is not dict:
        raise ValueError(f"{what} is malformed: it is not a map")
    if _deeper_than(MAX_DEPTH, value):
        raise ValueError(f"{what} is nested more than {MAX_DEPTH} deep")
    return Fields(value, what)


def _refuse_extension(code: int, data: bytes) -> NoReturn:
    raise ValueError("an extension type")


def _deeper_than(depth: int, container: dict[Any, Any] | list[Any]) -> bool:
    if depth == 0:
        return True
    items = container.values() if isinstance(container, dict) else container
    if {dict, list}.isdisjoint(map(type, items)):  # spares a long list of ids the loop below
        return False
    return any(_deeper_than(depth - 1, item) for item in items if type(item) in (dict, list))
