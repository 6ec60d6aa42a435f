import math

import msgpack
import pytest
from crossdock._messages import pack, unpack


def test_fields_come_back_as_they_were_packed():
    values = {"i": 7, "f": True, "t": "é", "b": b"x", "l": [0, 2**62], "r": [{"n": 0.5}]}
    fields = unpack(pack(values), "the note", 100)
    assert (fields.integer("i"), fields.number("i"), fields.flag("f")) == (7, 7.0, True)
    assert (fields.text("t"), fields.binary("b", 1), fields.integers("l", 2)) == ("é", b"x", [0, 2**62])
    assert [record.number("n") for record in fields.records("r", 1)] == [0.5]


def test_an_unknown_field_is_named_briefly():
    fields = unpack(pack({"a": 1, "\x1b" * 999: "secret"}), "the note", 2000)
    with pytest.raises(ValueError, match=r"^the note has the unknown field '\\x1b.{,64}$"):
        fields.only("a", "b")


def test_only_a_plain_map_within_the_limit_is_accepted():
    wrong = [b"", b"\x90", b"\x80\x00", b"\x81\x90\x00", b"\x81\xa1\xff\x00", b"\xdd\x00\x00\x00\x40" * 20]
    values = (bytes(100), msgpack.Timestamp(0), msgpack.ExtType(1, b""), [[[[[[[[0]]]]]]]])
    for data in wrong + [pack({"a": value}) for value in values]:
        with pytest.raises(ValueError, match="the note"):
            unpack(data, "the note", 100)


@pytest.mark.parametrize(
    ("getter", "arguments", "values"),
    [
        ("integer", (), [True, 1.0, -1, 2**62 + 1]),
        ("number", (), [True, math.nan, math.inf, -0.5]),
        ("flag", (), [1, None]),
        ("text", (1,), [b"a", "é"]),
        ("binary", (1,), ["a", b"ab"]),
        ("integers", (1,), [[True], [-1], [2**62 + 1], [0, 0], b"a"]),
        ("records", (1,), [[0], [{}, {}], {}]),
    ],
)
def test_a_wrong_or_missing_field_is_named(getter, arguments, values):
    for message in [{}] + [{"a": value} for value in values]:
        with pytest.raises(ValueError, match=r"'a' of the note|the note has no field 'a'"):
            getattr(unpack(pack(message), "the note", 100), getter)("a", *arguments)
