"""The `all_reduce` of a sparse tensor: every rank gathers all entries, and sums them in rank order."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from crossdock.distributed._algorithms import Algorithms
from crossdock.distributed._errors import GroupError
from crossdock.distributed._operation import Rounds
from crossdock.distributed._reductions import add_rows


def all_reduce_sparse(
    algorithms: Algorithms, size: int, tensor: Tensor, caller_stream: torch.cuda.Stream | None
) -> Rounds:
    """Replaces the entries of a COO tensor with the sum of every rank's, coalesced."""
    own = tensor.detach().coalesce()
    extents = tensor.shape[: tensor.sparse_dim()]
    gathered = torch.empty(size, dtype=torch.int64, device="cpu")
    yield from algorithms.all_gather_single(gathered, gathered.new_tensor([own._nnz()]))
    counts = gathered.tolist()
    if not all(0 <= count <= math.prod(extents) for count in counts):
        raise GroupError(f"a rank has more entries than a sparse tensor of {list(tensor.shape)} can hold")
    indices = own._indices().new_empty(sum(counts), len(extents))
    values = own._values().new_empty(sum(counts), *tensor.shape[len(extents) :])
    for whole, part in ((indices, own._indices().t()), (values, own._values())):
        yield from algorithms.gather(whole.split_with_sizes(counts), part, None, whole)

    union, places = _union(indices, extents)
    total = add_rows(values.split_with_sizes(counts), places.split_with_sizes(counts), len(union))
    # The tensor keeps what is copied into it, which must be inference tensors only if the tensor is one.
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(
            torch.sparse_coo_tensor(
                union.t().contiguous(), total.clone(), tensor.shape, check_invariants=False, is_coalesced=True
            )
        )
    if caller_stream:
        # This memory was allocated on the group's stream, and must not be reused while the caller's reads it.
        tensor._indices().record_stream(caller_stream)
        tensor._values().record_stream(caller_stream)


def _union(indices: Tensor, extents: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Returns the distinct rows of `indices` in order, and the place of each row among those."""
    keys = indices.new_zeros(len(indices))
    for column, extent in zip(indices.unbind(1), extents, strict=True):
        if ((column < 0) | (column >= extent)).any():
            raise GroupError(f"a rank's sparse tensor has an index outside {list(extents)}")
        keys = keys * extent + column
    distinct, places = torch.unique(keys, return_inverse=True)
    union = indices.new_empty(len(distinct), len(extents))
    union[places] = indices
    return union, places
