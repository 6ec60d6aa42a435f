"""How users describe their caches, and a request's blocks in them."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from crossdock._runtime.arguments import as_index, check_name
from crossdock._runtime.storages import set_source
from crossdock._runtime.tensors import TensorInfo, check_strides, describe
from crossdock.kv._layout import Layout, Plane

_AXES = "kv", "block", "token", "head", "dim"


@dataclass(frozen=True)
class Blocks:
    """A request's blocks in one part.

    `ids` is the request's block table, from its first token on. The tokens from `start` up to `tokens` are
    handed over, and by default those are all that the blocks hold. The ids of other blocks are ignored.
    """

    ids: ArrayLike
    tokens: int | None = None
    start: int = 0


class Cache:
    """One rank's paged cache: a tensor for each layer, or a tuple of tensors such as keys and values.

    `axes` names the axes of each tensor in order: `block`, and any of `kv`, `token`, `head` and `dim`.
    """

    _opaque = False

    def __init__(
        self,
        layers: Sequence[Any],
        axes: str,
        *,
        model: str,
        kv_heads: int | None = None,
        tp_rank: int = 0,
        tp_size: int = 1,
        first_layer: int = 0,
        total_layers: int | None = None,
    ) -> None:
        check_name("model", model)
        tensors: list[Sequence[Any]] = [each if isinstance(each, list | tuple) else [each] for each in layers]
        infos = _describe_layers(tensors)
        sizes, planes, plane_stride = _read_axes(infos[0], axes, self._opaque)
        tp_rank, tp_size = as_index(tp_rank, "tp_rank"), as_index(tp_size, "tp_size")
        first_layer = as_index(first_layer, "first_layer")
        if kv_heads is None and tp_size > 1 and "head" in axes.split():
            raise ValueError("with tp_size above 1, give kv_heads: how many KV heads the whole model has")
        stop = first_layer + len(tensors)
        self._num_blocks = sizes["block"]
        self._device = infos[0][0].device
        self._byte_views = [list(map(_byte_view, *layer)) for layer in zip(tensors, infos, strict=True)]
        self._layout = Layout(
            model=model,
            opaque=self._opaque,
            total_layers=stop if total_layers is None else as_index(total_layers, "total_layers"),
            layers=range(first_layer, stop),
            kv_heads=sizes["head"] if kv_heads is None else as_index(kv_heads, "kv_heads"),
            tp_rank=tp_rank,
            tp_size=tp_size,
            block_tokens=sizes["token"],
            planes=planes,
            plane_stride=plane_stride,
        )
        if len(self.heads) != sizes["head"]:
            raise ValueError(
                f"rank {tp_rank} of {tp_size} holds {len(self.heads)} of {self._layout.kv_heads} kv_heads, "
                f"but its tensors have {sizes['head']}"
            )

    @property
    def heads(self) -> range:
        """The model's KV heads that this rank holds, as `heads_of` gives them."""
        return self._layout.heads

    @property
    def layers(self) -> range:
        """The model's layers that this rank holds."""
        return self._layout.layers


class State(Cache):
    """State that is not paged by token: tensors whose first axis is the slot. A slot moves whole.

    Each rank's state goes to the same rank of the other side. Set `replicated` if all ranks hold the same
    state. The two sides may then differ in `tp_size`.
    """

    _opaque = True

    def __init__(
        self,
        layers: Sequence[Any],
        *,
        model: str,
        replicated: bool = False,
        tp_rank: int = 0,
        tp_size: int = 1,
        first_layer: int = 0,
        total_layers: int | None = None,
    ) -> None:
        super().__init__(
            layers,
            "block dim",
            model=model,
            kv_heads=1 if replicated else tp_size,
            tp_rank=tp_rank,
            tp_size=tp_size,
            first_layer=first_layer,
            total_layers=total_layers,
        )


def _describe_layers(layers: list[Sequence[Any]]) -> list[list[TensorInfo]]:
    """Describes each layer's tensors, and checks that all layers are alike."""
    described = [
        [_describe(tensor, f"layer {index}") for tensor in layer] for index, layer in enumerate(layers)
    ]
    if not described or not described[0]:
        raise ValueError("a cache needs at least one layer, with at least one tensor")
    for index, layer in enumerate(described):
        for field in ("dtype", "shape", "strides", "device"):
            found, wanted = ([getattr(info, field) for info in infos] for infos in (layer, described[0]))
            if found != wanted or (field == "device" and len(set(found)) > 1):
                raise ValueError(
                    f"layer {index} has the {field} {found}, and layer 0 has {wanted}; "
                    "tensors that differ belong in parts of their own"
                )
    return described


def _describe(tensor: Any, what: str) -> TensorInfo:
    info = describe(tensor, what)
    check_strides(info, what)
    return info


def _byte_view(tensor: Any, info: TensorInfo) -> Any:
    """A flat view of a tensor's bytes from its first to its last, gaps included, in the tensor's library."""
    count = info.extent // info.itemsize
    if isinstance(tensor, np.ndarray):
        return np.lib.stride_tricks.as_strided(tensor, (count,), (info.itemsize,)).view(np.uint8)
    view = tensor.detach().as_strided((count,), (1,)).view(sys.modules["torch"].uint8)
    set_source(view, tensor)
    return view


def _read_axes(
    layer: list[TensorInfo], axes: str, opaque: bool
) -> tuple[dict[str, int], tuple[Plane, ...], int]:
    """Returns the block, token and head counts of a layer, its planes, and the stride between the planes."""
    if not isinstance(axes, str):
        raise TypeError(f"axes must be text, such as {' '.join(_AXES)!r}, not {type(axes).__name__}")
    names = axes.split()
    if "block" not in names or not set(names) <= set(_AXES) or len(set(names)) < len(names):
        raise ValueError(f"axes must name 'block' and any of {', '.join(_AXES)}, each once, not {axes!r}")
    if "kv" in names and len(layer) > 1:
        raise ValueError("a layer has either a 'kv' axis or several tensors, not both")
    shared: list[dict[str, int]] = []
    planes: list[Plane] = []
    for info in layer:
        shape, steps = _flatten_slot(info) if opaque else (info.shape, info.strides)
        if len(shape) != len(names):
            raise ValueError(
                f"axes names {len(names)} axes, {axes!r}, but a tensor has the shape {list(shape)}"
            )
        size = dict.fromkeys(_AXES, 1) | dict(zip(names, shape, strict=True))
        # The stride of an axis with one entry means nothing, and may be anything.
        stride = {name: steps[names.index(name)] if size[name] > 1 else 0 for name in _AXES}
        if size["kv"] > 2:
            raise ValueError(
                f"the 'kv' axis has {size['kv']} entries, not 2: do the axes {axes!r} fit {list(shape)}?"
            )
        plane = Plane(
            info.dtype,
            info.itemsize,
            head_size=size["dim"],
            block_stride=stride["block"],
            token_stride=stride["token"],
            head_stride=stride["head"],
            dim_stride=stride["dim"],
            slot_shape=tuple(count for count in info.shape[1:] if count > 1) if opaque else (),
        )
        planes += size["kv"] * [plane]
        shared.append({name: size[name] for name in ("block", "token", "head")})
    if any(sizes != shared[0] for sizes in shared):
        raise ValueError(f"the tensors of a layer may differ only in 'dim', but they have {shared}")
    return shared[0], tuple(planes), stride["kv"]


def _flatten_slot(info: TensorInfo) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape and strides of a State's tensor, with all axes of a slot merged into one."""
    inner = info.shape[1:]
    dense = all(
        count == 1 or stride == math.prod(inner[axis + 1 :]) * info.itemsize
        for axis, (count, stride) in enumerate(zip(inner, info.strides[1:], strict=True))
    )
    if not info.shape or not dense:
        raise ValueError("a state's first axis must be its slots, and each slot contiguous")
    return (info.shape[0], math.prod(inner)), (info.strides[0], info.itemsize)
