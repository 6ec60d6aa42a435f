"""A message from another process is either what its type says, or a ValueError that is safe to log."""

import enum
import math
from typing import Annotated

import numpy as np
import pytest
from crossdock._runtime.messages import Count, Decoder, Header, Message, Name, Positive, Seconds, encode
from msgspec import Meta, msgpack


class Item(Message):
    seconds: Seconds


class Sample(Message):
    count: Count
    positive: Positive
    seconds: Seconds
    flag: bool
    name: Name
    blob: Annotated[bytes, Meta(max_length=1)]
    counts: Annotated[list[Count], Meta(max_length=2)]
    items: Annotated[list[Item], Meta(max_length=1)]


class SampleHeader(Header):
    count: Count


SAMPLE = Sample(7, 1, 0.5, True, "é", b"x", [0, 2**62], [Item(2.0)])
FIELDS = msgpack.decode(encode(SAMPLE))
decode = Decoder(Sample, "the sample", 2000).decode
decode_header = Decoder(SampleHeader, "the sample", 1 << 20).decode


def test_a_message_comes_back_as_it_was_encoded():
    assert decode(encode(SAMPLE)) == SAMPLE
    assert decode(msgpack.encode(FIELDS | {"seconds": 7})).seconds == 7.0


def test_equal_messages_give_equal_bytes():
    shuffled = decode(msgpack.encode(dict(reversed(FIELDS.items()))))
    assert encode(shuffled) == encode(SAMPLE)


def test_subclasses_of_builtin_types_are_encoded_as_their_values():
    class Loud(str):
        def __str__(self):
            return self.upper()

    class Number(int):
        pass

    named = enum.Enum("Named", {"FIRST": "é"}, type=str).FIRST
    for name in (np.str_("é"), Loud("é"), named):
        sample = Sample(Number(7), 1, np.float64(0.5), True, name, np.bytes_(b"x"), [0, 2**62], [Item(2.0)])
        assert encode(sample) == encode(SAMPLE)
    with pytest.raises(TypeError, match="class object"):
        encode(Item(object()))


def test_an_unknown_field_is_named_briefly_and_without_its_value():
    with pytest.raises(ValueError, match=r"^the sample is malformed: .*unknown field `\\x1bx{,200}$"):
        decode(msgpack.encode(FIELDS | {"\x1b" + "x" * 999: "secret"}))


def test_a_header_skips_the_other_fields():
    assert decode_header(msgpack.encode(FIELDS | {"new": [{}]})).count == 7


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"\x90",
        b"\x81\x90\x00",
        b"\x81\xa1\xff\x00",
        b"\xdd\x00\x00\x00\x40" * 20,
        b"\x81\xa6counts\xdd\xff\xff\xff\xff",
        b"\x81\xa4name\xa1\xff",
        b"\x81\xa1x" + b"\x91" * 500_000 + b"\x00",
        encode(SAMPLE)[:-1],
        encode(SAMPLE) + b"\x00",
    ],
    ids=lambda data: data[:12].hex(),
)
def test_anything_but_one_whole_map_is_refused(data):
    for decoder in (decode, decode_header):
        with pytest.raises(ValueError, match=r"^the sample is"):
            decoder(data)


def test_a_message_over_the_limit_is_refused():
    data = encode(SAMPLE)
    assert Decoder(Sample, "the sample", len(data)).decode(data) == SAMPLE
    with pytest.raises(ValueError, match=f"the sample is {len(data)} bytes long; the limit is"):
        Decoder(Sample, "the sample", len(data) - 1).decode(data)


@pytest.mark.parametrize(
    ("field", "values"),
    [
        ("count", [True, 1.0, -1, 2**62 + 1, "secret", msgpack.Ext(1, b""), msgpack.Ext(-1, bytes(4))]),
        ("positive", [0, 2**62 + 1]),
        ("seconds", [True, math.nan, math.inf, -0.5]),
        ("flag", [1, None]),
        ("name", [b"secret", "secret" * 43]),
        ("blob", ["a", b"secret"]),
        ("counts", [[True], [-1], [2**62 + 1], [0, 0, 0], b"a", [[[[[[[[0]]]]]]]]]),
        ("items", [[0], [{}], [{"seconds": 1}] * 2, {}]),
    ],
)
def test_a_wrong_or_missing_field_is_named_and_its_value_is_not(field, values):
    missing = {name: value for name, value in FIELDS.items() if name != field}
    for fields in [missing] + [FIELDS | {field: value} for value in values]:
        with pytest.raises(ValueError, match=rf"^the sample is malformed: .*[`.]{field}\b") as caught:
            decode(msgpack.encode(fields))
        assert "secret" not in str(caught.value)
