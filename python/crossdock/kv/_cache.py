"""How users describe their caches, and a request's blocks in them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import ArrayLike

from crossdock._runtime.arguments import as_index, check_name
from crossdock._runtime.tensors import TensorInfo, check_strides, describe
from crossdock.kv._layout import LayerShape, Layout, TokenShare, heads_of
from crossdock.kv._planes import Planes, read_paged, read_slots, read_split
from crossdock.kv._registrations import Tensor


@dataclass(frozen=True)
class Blocks:
    """A request's blocks in one part.

    `ids` is the request's block table, from its first token on. The tokens from `start` up to `tokens` are
    handed over, and by default those are all that the blocks hold. The ids of other blocks are ignored.
    """

    ids: ArrayLike
    tokens: int | None = None
    start: int = 0


@dataclass(frozen=True)
class Split:
    """How tensor parallelism divides one tensor of a `State`.

    The pieces lie end to end along `axis`. Each is a pair: its heads in the whole model, and the entries
    that one head has along the axis. A rank holds the heads of each piece that `heads_of` gives it.
    """

    axis: int
    pieces: Sequence[tuple[int, int]]


class Cache:
    """One rank's paged cache: a tensor for each layer, or a tuple of tensors such as keys and values.

    `axes` names the axes of each tensor in order: `block`, and any of `kv`, `token`, `head` and `dim`.
    Where layers or tensors differ, `axes` and `kv_heads` may be lists that are nested as `layers` is.
    """

    def __init__(
        self,
        layers: Sequence[Any],
        axes: str | Sequence[Any],
        *,
        model: str,
        kv_heads: int | Sequence[Any] | None = None,
        tp_rank: int = 0,
        tp_size: int = 1,
        cp_rank: int = 0,
        cp_size: int = 1,
        cp_interleave: int = 1,
        first_layer: int = 0,
        total_layers: int | None = None,
    ) -> None:
        tensors, ranks = _tensors_of(layers), _tp_ranks(tp_rank, tp_size)
        all_axes, all_heads = _for_each(axes, tensors, "axes"), _for_each(kv_heads, tensors, "kv_heads")

        def read(info: TensorInfo, layer: int, index: int) -> Planes:
            return read_paged(info, all_axes[layer][index], all_heads[layer][index], *ranks)

        cp_size, cp_interleave = as_index(cp_size, "cp_size"), as_index(cp_interleave, "cp_interleave")
        share = TokenShare(as_index(cp_rank, "cp_rank"), cp_size, cp_interleave if cp_size > 1 else 1)
        self._describe(tensors, read, model, ranks, share, first_layer, total_layers)

    @property
    def heads(self) -> range:
        """The model's KV heads that this rank holds of its first tensor, as `heads_of` gives them."""
        return self._layout.heads(next(plane for shape in self._layout.shapes for plane in shape.planes))

    @property
    def layers(self) -> range:
        """The model's layers that this rank holds."""
        return self._layout.layers

    def _describe(
        self,
        layers: list[Sequence[Any]],
        read: Callable[[TensorInfo, int, int], Planes],
        model: str,
        ranks: tuple[int, int],
        tokens: TokenShare,
        first_layer: int,
        total_layers: int | None,
    ) -> None:
        """`read` finds the planes in a tensor, given the tensor's layer and its index in that layer."""
        check_name("model", model)
        # For each plane of each layer: its tensor, and the byte of that tensor at which it starts.
        self._planes: list[list[tuple[Tensor, int]]] = []
        shapes: dict[LayerShape, int] = {}
        indices, found = [], []
        for layer, tensors in enumerate(layers):
            kept = []
            for index, tensor in enumerate(tensors):
                info = describe(tensor, f"layer {layer}")
                # A tensor may have no values for each token, as the values of MLA have none in some servers.
                if (planes := read(info, layer, index)).planes:
                    check_strides(info, f"layer {layer}")
                    kept.append((Tensor(tensor, info), planes))
            found += kept
            _require_alike(layer, [found[0], *kept] if kept else [])
            self._planes.append([(tensor, offset) for tensor, each in kept for offset in each.offsets])
            stride = kept[0][1].plane_stride if len(kept) == 1 else 0
            shape = LayerShape(tuple(plane for _, each in kept for plane in each.planes), stride)
            indices.append(shapes.setdefault(shape, len(shapes)))
        if not found:
            raise ValueError("a cache needs at least one layer, with at least one tensor that has values")
        self._num_blocks = min(planes.blocks for _, planes in found)
        self._device = found[0][0].info.device
        first_layer = as_index(first_layer, "first_layer")
        stop = first_layer + len(layers)
        self._layout = Layout(
            model=model,
            opaque=isinstance(self, State),
            total_layers=stop if total_layers is None else as_index(total_layers, "total_layers"),
            first_layer=first_layer,
            tp_rank=ranks[0],
            tp_size=ranks[1],
            tokens=tokens,
            block_tokens=found[0][1].block_tokens,
            shapes=tuple(shapes),
            shape_indices=tuple(indices),
        )


class State(Cache):
    """State that is not paged by token: tensors whose first axis is the slot.

    By default each rank's slot goes whole to the same rank of the other side. The two sides may differ in
    `tp_size` if all ranks hold the same state, which `replicated` says, or if `split` says how ranks divide
    it. `split` has an entry for each tensor of a layer: a `Split`, or None for a replicated tensor.
    """

    def __init__(
        self,
        layers: Sequence[Any],
        *,
        model: str,
        replicated: bool = False,
        split: Split | Sequence[Split | None] | None = None,
        tp_rank: int = 0,
        tp_size: int = 1,
        first_layer: int = 0,
        total_layers: int | None = None,
    ) -> None:
        tensors, ranks = _tensors_of(layers), _tp_ranks(tp_rank, tp_size)
        if replicated and split is not None:
            raise ValueError("a state is either replicated or split, not both")
        splits = _for_each([split if layer else None for layer in tensors], tensors, "split")

        def read(info: TensorInfo, layer: int, index: int) -> Planes:
            if (one := splits[layer][index]) is None:
                return read_slots(info, ranks[1] if split is None and not replicated else 1)
            if not isinstance(one, Split):
                raise TypeError(f"an entry of split must be a kv.Split or None, not {type(one).__name__}")
            return read_split(info, one.axis, one.pieces, *ranks)

        self._describe(tensors, read, model, ranks, TokenShare(), first_layer, total_layers)


def _tensors_of(layers: Sequence[Any]) -> list[Sequence[Any]]:
    return [each if isinstance(each, list | tuple) else [each] for each in layers]


def _tp_ranks(tp_rank: int, tp_size: int) -> tuple[int, int]:
    ranks = as_index(tp_rank, "tp_rank"), as_index(tp_size, "tp_size")
    heads_of(1, *ranks)
    return ranks


def _for_each(value: Any, layers: list[Sequence[Any]], what: str) -> list[list[Any]]:
    """Gives each tensor its value of an argument that is one for all, for each layer, or for each tensor."""

    def spread(given: Any, count: int, of: str) -> list[Any]:
        if not isinstance(given, list | tuple):
            return [given] * count
        if len(given) != count:
            raise ValueError(
                f"{what} has {len(given)} entries for the {count} {of}; give one for each, or no list"
            )
        return list(given)

    return [
        spread(given, len(layers[index]), f"tensors of layer {index}")
        for index, given in enumerate(spread(value, len(layers), "layers"))
    ]


def _require_alike(layer: int, tensors: list[tuple[Tensor, Planes]]) -> None:
    """One block table and one stream of GPU work serve the whole cache. The first tensor is the cache's."""
    found = [(tensor.info.device, planes.block_tokens) for tensor, planes in tensors]
    for device, tokens in found:
        if (device, tokens) != found[0]:
            raise ValueError(
                f"layer {layer} has blocks of {tokens} tokens on {device}, and the first tensor has blocks "
                f"of {found[0][1]} on {found[0][0]}; such tensors belong in parts of their own"
            )
