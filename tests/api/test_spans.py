"""A span of any shape and depth selects the same bytes as numpy's indexing."""

import crossdock
import numpy as np
import pytest
from harness.memory import RandomBytes, difference, load, store, view
from hypothesis import given, settings
from hypothesis import strategies as st

SPAN_BYTES = 3000


@st.composite
def selections(draw, nbytes):
    """Returns a function that selects part of a span, and the byte positions that the function selects."""
    kind = draw(st.sampled_from(["slice", "blocks", "grids", "segments"] if nbytes else ["slice"]))
    if kind == "slice":
        start = draw(st.integers(0, nbytes))
        stop = draw(st.integers(start, nbytes))
        return lambda span: span[start:stop], np.arange(start, stop)
    if kind == "blocks":
        size = draw(st.integers(1, min(nbytes, 200)))
        stride, offset = draw(st.integers(1, 2 * size)), draw(st.integers(0, nbytes - size))
        ids = np.array(draw(st.lists(st.integers(0, (nbytes - size - offset) // stride), max_size=14)), int)
        positions = (offset + stride * ids[:, None] + np.arange(size)).ravel()
        return lambda span: span.blocks(ids, size, stride, offset), positions
    if kind == "grids":
        size = draw(st.integers(1, min(nbytes, 20)))
        axes, block = [], np.arange(size)
        for count in draw(st.lists(st.integers(1, 3), max_size=4)):
            most = (nbytes - 1 - int(block.max())) // max(count - 1, 1)
            stride = min(draw(st.sampled_from([len(block), draw(st.integers(0, 100))])), most)
            axes, block = [(count, stride), *axes], (stride * np.arange(count)[:, None] + block).ravel()
        ids = np.array(draw(st.lists(st.integers(0, nbytes - 1 - int(block.max())), max_size=3)), int)
        return lambda span: span.blocks(ids, size, 1, axes=axes), (ids[:, None] + block).ravel()
    offsets = draw(st.lists(st.integers(0, nbytes), max_size=14))
    lengths = [draw(st.integers(0, min(200, nbytes - offset))) for offset in offsets]
    positions = [
        position
        for offset, length in zip(offsets, lengths, strict=True)
        for position in range(offset, offset + length)
    ]
    return lambda span: span.segments(offsets, lengths), np.array(positions, int)


def narrowed(data, span, positions):
    for _ in range(data.draw(st.integers(0, 2))):
        select, picked = data.draw(selections(len(positions)))
        span, positions = select(span), positions[picked]
        assert span.nbytes == len(positions)
    return span, positions


def joined(data, span, positions):
    parts = [narrowed(data, span, positions) for _ in range(data.draw(st.integers(1, 3)))]
    return [span for span, _ in parts], np.concatenate([positions for _, positions in parts])


@pytest.fixture(
    scope="module",
    params=[
        ("cpu", "shm"),
        ("cpu", "tcp"),
        pytest.param(("cuda:0", "cuda_ipc"), marks=pytest.mark.gpu),
        pytest.param(("cuda:0", "tcp"), marks=pytest.mark.gpu),
    ],
    ids="-".join,
)
def regions(request):
    """Yields an endpoint and two of its regions. The tests use the middle third, and guard the rest."""
    device, transport = request.param
    with crossdock.Endpoint(listen="127.0.0.1", transports=[transport]) as endpoint:
        yield endpoint, endpoint.allocate(3 * SPAN_BYTES, device), endpoint.allocate(3 * SPAN_BYTES, device)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(data=st.data(), writes=st.booleans())
def test_a_transfer_between_any_two_spans_equals_numpys_assignment(regions, data, writes):
    endpoint, ours, theirs = regions
    local, here = joined(data, ours[SPAN_BYTES : 2 * SPAN_BYTES], np.arange(SPAN_BYTES, 2 * SPAN_BYTES))
    exported, there = joined(data, theirs[SPAN_BYTES : 2 * SPAN_BYTES], np.arange(SPAN_BYTES, 2 * SPAN_BYTES))
    ticket = endpoint.export(exported)
    remote, there = joined(data, endpoint.open(ticket), there)
    length = min(len(here), len(there))
    local, remote, here, there = (
        truncated(local, length),
        truncated(remote, length),
        here[:length],
        there[:length],
    )

    source, target, taken, put = (ours, theirs, here, there) if writes else (theirs, ours, there, here)
    # Sources that go to one target byte are made equal. tests/conformance/test_aliasing.py checks which wins.
    contents = RandomBytes(1).take(3 * SPAN_BYTES)
    contents[taken[np.bincount(put, minlength=1)[put] > 1]] = 1
    store(view(source), contents)
    store(view(target), 0)
    (endpoint.write(local, remote) if writes else endpoint.read(remote, local)).wait()
    endpoint.revoke(ticket)

    expected = np.zeros(3 * SPAN_BYTES, np.uint8)
    expected[put] = contents[taken]
    assert not difference(load(view(target)), expected)


@pytest.mark.parametrize("size", [16, 48, 256, 512, 1024])
@pytest.mark.parametrize(("shift", "trim"), [(0, 0), (0, 1), (2, 0)])
def test_many_short_runs_are_transposed_exactly(regions, size, shift, trim):
    """There are enough runs for the code that only large transfers use, whole or trimmed, aligned or not."""
    endpoint, ours, _ = regions
    rows, columns, blocks = 6, 5, 200
    block = rows * columns * size
    source, target = (endpoint.allocate(blocks * block + shift, ours.device) for _ in range(2))
    contents, ids = RandomBytes(size).take(source.nbytes), np.random.default_rng(0).permutation(blocks)
    store(view(source), contents)
    grid = target.blocks(ids, size, block, shift, axes=[(rows, size), (columns, rows * size)])
    length = grid.nbytes - trim * (size + 16)
    endpoint.write(source[:length], endpoint.open(endpoint.export(grid))[:length]).wait()

    expected = np.zeros((blocks, columns, rows, size), np.uint8)
    contents[length:] = 0
    expected[ids] = contents[: grid.nbytes].reshape(blocks, rows, columns, size).transpose(0, 2, 1, 3)
    assert not difference(load(view(target))[shift:], expected.ravel())


def truncated(spans, length):
    starts = np.cumsum([0] + [span.nbytes for span in spans])
    return [
        span[: np.clip(length - start, 0, span.nbytes)] for span, start in zip(spans, starts, strict=False)
    ]


def test_ids_are_copied_at_the_call(endpoint):
    source, ids, target = np.arange(4, dtype=np.uint8), np.array([3, 1]), np.zeros(2, np.uint8)
    span = endpoint.register(source).blocks(ids, 1)
    ids[:] = 0
    endpoint.write(span, endpoint.open(endpoint.export(target))).wait()
    assert target.tolist() == [3, 1]


@pytest.mark.parametrize(
    "ids",
    [
        [2, 0],
        (2, 0),
        range(2, -1, -2),
        np.array([2, 0], np.uint8),
        np.array([2, 0], ">i8"),
        np.array([2, 9, 0])[::2],
        [np.int32(2), 0],
    ],
    ids=repr,
)
def test_ids_may_be_any_integers(endpoint, ids):
    target = bytearray(2)
    endpoint.read(endpoint.open(endpoint.export(b"abc", "r")).blocks(ids, 1), target).wait()
    assert target == b"ca"


def test_a_span_shows_its_own_class_and_its_size(endpoint):
    region = endpoint.allocate(1024)
    remote = endpoint.open(endpoint.export(region))
    assert [repr(span) for span in (region, region.blocks([2, 0], 8), remote, remote[:8])] == [
        "<crossdock.Region of 1,024 bytes in 1 segment>",
        "<crossdock.Span of 16 bytes in 2 segments>",
        "<crossdock.Remote of 1,024 bytes in 1 segment>",
        "<crossdock.RemoteSpan of 8 bytes in 1 segment>",
    ]
