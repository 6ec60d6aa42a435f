"""One rank's layers as the parts of a `crossdock.kv` worker: a part for each of vLLM's cache groups."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from crossdock import kv
from crossdock._native import GpuMark
from crossdock.connectors.vllm._groups import Group, Kind
from crossdock.connectors.vllm._messages import Place, Places

_MAX_MODEL_BYTES = 255  # The limit of `kv.Cache`.


@dataclass(frozen=True)
class Layer:
    """One layer's cache on this rank."""

    name: str
    # Attention has one tensor with the axes block, head, token and dim. A recurrent layer has its states.
    tensors: tuple[Any, ...]
    # How the layer's kernels pack its values. Both sides must agree. It is empty if the tensor's axes tell
    # where each token lies, and otherwise attention's cache moves in whole blocks.
    packing: str = ""
    kv_heads: int = 1  # Of the whole model.
    splits: tuple[kv.Split | None, ...] | None = None  # With None, a state needs equal tensor parallelism.
    streams: bool = False  # Whether the step's values are all in the cache when vLLM says that it has saved.


# For each cache group, the name and packing of each layer of one pipeline stage.
Outline = dict[int, list[tuple[str, str]]]


def outline(layers: Mapping[int, Sequence[Layer]]) -> Outline:
    return {group: [(layer.name, layer.packing) for layer in listed] for group, listed in layers.items()}


class Ranks(NamedTuple):
    """Where a rank stands in its engine."""

    tp_rank: int
    tp_size: int
    stage: int
    stages: Sequence[Outline]


@dataclass(frozen=True)
class _Part:
    name: str
    cache: kv.Cache
    group: Group
    kernel_block_tokens: int
    whole_blocks: bool

    def blocks(self, place: Place) -> kv.Blocks:
        if self.group.kind is Kind.STATE:
            return kv.Blocks(place.table)
        size = self.kernel_block_tokens
        # A kernel may see each of the scheduler's blocks as several smaller ones.
        ratio = self.group.block_tokens // size
        ids = (np.array(place.table, np.int64)[:, None] * ratio + np.arange(ratio)).ravel()
        if self.whole_blocks and place.start < place.stop:
            return kv.Blocks(ids, -(-place.stop // size) * size, place.start)
        return kv.Blocks(ids, place.stop, place.start)


class Parts:
    def __init__(
        self, model: str, groups: Mapping[int, Group], layers: Mapping[int, Sequence[Layer]], ranks: Ranks
    ) -> None:
        own = {index: listed for index, listed in layers.items() if listed}
        self._parts = {
            index: _make_part(model, index, groups[index], listed, ranks) for index, listed in own.items()
        }
        self.caches = {part.name: part.cache for part in self._parts.values()}
        # For each layer that can be sent as soon as it is computed, its part and its number there.
        self.streamed = {
            layer.name: (part.name, number)
            for index, part in self._parts.items()
            for layer, number in zip(own[index], part.cache.layers, strict=True)
            if layer.streams
        }
        tensors = [layer.tensors[0] for listed in own.values() for layer in listed]
        self.all_streamed = len(self.streamed) == len(tensors)
        self._gpu = next((str(each.device) for each in tensors if getattr(each, "is_cuda", False)), None)

    def blocks(self, places: Places) -> dict[str, kv.Blocks]:
        """Leaves out the groups of which this rank has no layer."""
        parts = self._parts
        return {
            parts[index].name: parts[index].blocks(each) for index, each in places.items() if index in parts
        }

    def no_blocks(self) -> dict[str, kv.Blocks]:
        return {name: kv.Blocks(np.empty(0, np.int64)) for name in self.caches}

    def queued_work(self) -> Any:
        """The GPU work that the calling thread has queued so far, as `after` takes it on any thread."""
        return False if self._gpu is None else GpuMark(None, self._gpu)


def _make_part(model: str, index: int, group: Group, layers: Sequence[Layer], ranks: Ranks) -> _Part:
    everywhere = [layer for stage in ranks.stages for layer in stage.get(index, [])]
    packings = sorted({packing for _, packing in everywhere if packing})
    # Blocks of another size could hold tokens that one side's window has dropped and the other's has not.
    same_size = group.kind is Kind.WINDOW
    notes = [f"blocks of {group.block_tokens}"] if same_size else []
    common: dict[str, Any] = {
        "model": _describe([model, *notes, *packings], everywhere),
        "tp_rank": ranks.tp_rank,
        "tp_size": ranks.tp_size,
        "first_layer": sum(len(stage.get(index, [])) for stage in ranks.stages[: ranks.stage]),
        "total_layers": len(everywhere),
    }
    name = f"group {index}"
    if group.kind is Kind.STATE:
        splits = layers[0].splits
        if any(layer.splits != splits for layer in layers):
            raise ValueError(f"the recurrent layers of {name} are divided among ranks in different ways")
        state = kv.State([layer.tensors for layer in layers], split=splits, **common)
        return _Part(name, state, group, 1, whole_blocks=True)
    tensors = [layer.tensors[0] for layer in layers]
    cache = kv.Cache(tensors, "block head token dim", kv_heads=[layer.kv_heads for layer in layers], **common)
    size = tensors[0].shape[2]
    if group.block_tokens % size:
        raise ValueError(f"{name} has blocks of {group.block_tokens} tokens, and tensors with {size}")
    return _Part(name, cache, group, size, whole_blocks=bool(packings))


def _describe(facts: list[str], layers: list[tuple[str, str]]) -> str:
    """Text that is equal on two servers only if their caches mean the same. A mismatch's error shows it."""
    digest = hashlib.sha256(repr((facts, layers)).encode()).hexdigest()[:12]
    ending = f"; layers {digest}"
    return "; ".join(facts).encode()[: _MAX_MODEL_BYTES - len(ending)].decode(errors="ignore") + ending
