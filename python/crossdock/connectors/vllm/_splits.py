"""How vLLM divides each kind of recurrent state among tensor-parallel ranks."""

from collections.abc import Sequence

from crossdock import kv


def state_splits(
    kind: str, shapes: Sequence[Sequence[int]], tp_size: int, dim_first: bool, groups: int | None
) -> tuple[kv.Split | None, ...] | None:
    """Returns None for a state that isn't known here, which then moves only between ranks of equal number.

    `kind` is vLLM's name for the layer, and `shapes` are those of one slot on one rank. The convolution's
    state has its channels first if `dim_first`. `groups` is a Mamba2 model's number of B and C matrices.
    """
    if kind == "REPLICATED":
        return len(shapes) * (None,)
    axes = [len(shape) for shape in shapes]
    by_first_axis = kv.Split(1, [(shapes[-1][0] * tp_size, 1)])
    if kind == "LINEAR" and axes == [3]:
        return (by_first_axis,)
    if axes[0] != 2:
        return None
    axis = 1 if dim_first else 2
    channels = shapes[0][axis - 1]
    by_channel = kv.Split(axis, [(channels * tp_size, 1)])
    if kind == "SHORT_CONV" and axes == [2]:
        return (by_channel,)
    if kind == "MAMBA1" and axes == [2, 2]:
        return by_channel, by_first_axis
    if axes != [2, 3]:
        return None
    heads, head_size, state_size = shapes[1]
    values, rest = (heads * tp_size, head_size), channels - heads * head_size
    if kind == "MAMBA2" and groups and rest == 2 * max(1, groups // tp_size) * state_size:
        return kv.Split(axis, [values, (groups, state_size), (groups, state_size)]), by_first_axis
    if kind == "GDN_ATTN" and rest > 0 and rest % 2 == 0:
        keys = (rest // 2 * tp_size, 1)
        return kv.Split(axis, [keys, keys, values]), by_first_axis
    return None
