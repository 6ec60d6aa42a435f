"""Whole tensors with known bits, random ways to shard them, and ranks that hold the shards."""

import itertools
import time

import numpy as np
from crossdock import weights
from crossdock.weights._fetch import Fetch
from msgspec import msgpack

GUARD = 0x5A
# Enough for six buckets of the default size.
SHAPES = {"embed": (768, 512), "epoch": (), "layer.norm": (512,), "layer.o": (512, 768)}


def whole_tensors(version, shapes=SHAPES, dtype=np.float16):
    """Random bits, so NaNs are among the values."""
    random, size = np.random.default_rng(version), np.dtype(dtype).itemsize
    return {
        name: np.frombuffer(random.bytes(size * int(np.prod(shape))), dtype).reshape(shape).copy()
        for name, shape in shapes.items()
    }


def step(whole, share=0.01, seed=0):
    """A copy in which that share of the values differ."""
    random, result = np.random.default_rng(seed), {name: tensor.copy() for name, tensor in whole.items()}
    for tensor in result.values():
        flat = tensor.reshape(-1).view(f"i{tensor.itemsize}")
        flat[random.random(len(flat)) < share] ^= 1
    return result


def bits(tensor):
    if not isinstance(tensor, np.ndarray | np.generic):
        import torch

        tensor = tensor.detach().view(getattr(torch, f"int{8 * tensor.itemsize}")).cpu().clone().numpy()
    return np.asarray(tensor).view(f"i{tensor.itemsize}")


def chunk(shape, axis, ranks, rank):
    """The box of one of `ranks` equal parts along an axis. A tensor with no such axis is replicated."""
    box = [slice(0, size) for size in shape]
    if axis < len(shape):
        box[axis] = slice(shape[axis] * rank // ranks, shape[axis] * (rank + 1) // ranks)
    return tuple(box)


def chunks(axis, ranks, rank, shapes=SHAPES):
    return {name: [chunk(shape, axis, ranks, rank)] for name, shape in shapes.items()}


EVERYTHING = chunks(0, 1, 0)


def random_box(random, shape):
    return tuple(slice(*sorted(random.choice(size + 1, 2, replace=False).tolist())) for size in shape)


def random_partition(random, shape):
    edges = [sorted({0, size, *random.integers(0, size, random.integers(3)).tolist()}) for size in shape]
    return list(itertools.product(*([slice(*ends) for ends in itertools.pairwise(each)] for each in edges)))


class Rank:
    """Boxes of whole tensors. With `random`, some are transposed, or are views with gaps between rows."""

    def __init__(self, endpoint, boxes, whole, random=None, device=None):
        self.endpoint, self.boxes, self.device = endpoint, boxes, device
        self.shards, self._padded = {}, []
        for name, listed in boxes.items():
            self.shards[name] = [
                weights.Shard(
                    self._empty(whole[name][box], random), whole[name].shape, [s.start for s in box]
                )
                for box in listed
            ]
        self.load(whole)

    def _convert(self, array):
        if self.device is None:
            return array
        import torch

        return torch.from_numpy(array).to(self.device, copy=True)

    def _empty(self, like, random):
        axes = like.ndim
        order = random.permutation(axes) if random and random.random() < 0.2 else np.arange(axes)
        pads = random.integers(0, 2, axes) * random.integers(2) if random else np.zeros(axes, int)
        padded = np.empty(
            [like.shape[axis] + 2 * pad for axis, pad in zip(order, pads, strict=True)], like.dtype
        )
        padded.reshape(-1).view(np.uint8)[:] = GUARD
        inside = (*(slice(pad, size - pad) for size, pad in zip(padded.shape, pads, strict=True)), ...)
        self._padded.append((padded := self._convert(padded), inside))
        back = np.argsort(order).tolist()
        return padded[inside].transpose(back) if self.device is None else padded[inside].permute(back)

    def _pairs(self, whole):
        for name, listed in self.boxes.items():
            for box, shard in zip(listed, self.shards[name], strict=True):
                yield shard.tensor, whole[name][(*box, ...)]

    def load(self, whole):
        for tensor, values in self._pairs(whole):
            if self.device is not None:
                values = self._convert(bits(values).copy())
                tensor.view(values.dtype).copy_(values)
            else:
                tensor[...] = values

    def holds(self, whole):
        """Whether each shard has the bits that plain indexing gives. The bytes around it must be intact."""
        for padded, inside in self._padded:
            outside = np.ones(padded.shape, bool)
            outside[inside] = False
            assert (bits(padded)[outside].view(np.uint8) == GUARD).all()
        return all(np.array_equal(bits(tensor), bits(values)) for tensor, values in self._pairs(whole))

    @property
    def nbytes(self):
        return sum(shard.tensor.nbytes for shards in self.shards.values() for shard in shards)


class Trainer(Rank):
    def __init__(self, endpoint, boxes=EVERYTHING, whole=None, random=None, device=None):
        super().__init__(endpoint, boxes, whole or whole_tensors(0), random, device)
        self.source = weights.Source(endpoint, self.shards)

    def publish(self, version, whole=None, **options):
        self.load(whole or whole_tensors(version))
        return self.source.publish(version, **options)


class Replica(Rank):
    def __init__(self, endpoint, boxes=EVERYTHING, whole=None, random=None, device=None):
        super().__init__(endpoint, boxes, whole or whole_tensors(0), random, device)
        self.sink = weights.Sink(endpoint, self.shards)

    def relay(self, offers, buckets=None, **options):
        """Starts a fetch that pauses after that many buckets, and returns the offer of it."""
        self.pause_after(buckets)
        self.update = self.sink.fetch(offers, **options)
        return self.sink.offer()

    def pause_after(self, buckets):
        """The sink's fetches stay alive, but read no further buckets. None lets them go on."""
        Fetch._ready = _ready_until_paused
        self.sink._planner.pause_after = buckets

    def arrived(self):
        return int(self.sink._update._fetch.status[0])

    @property
    def buckets(self):
        return len(self.sink._planner.bucket_ends)

    def is_at(self, version):
        return self.sink.version == version and self.holds(whole_tensors(version))


_ready = Fetch._ready


def _ready_until_paused(fetch, store, posted):
    limit = getattr(fetch._planner, "pause_after", None)
    if limit is None:
        return _ready(fetch, store, posted)
    time.sleep(0.001)
    return min(limit, _ready(fetch, store, posted))


def altered(offer, **fields):
    """An offer with other values in some of its fields."""
    return msgpack.encode(msgpack.decode(offer) | fields)
