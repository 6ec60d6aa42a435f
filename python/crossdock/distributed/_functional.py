"""Leads the functional collective that bypasses a Python process group to this backend.

torch's C++ code reaches only some methods of a Python group, and `all_gather_into_tensor_out` calls another.
Inductor makes that call when it buckets all-gathers.
"""

import functools
from typing import Any

import torch
from torch._C._distributed_c10d import _register_work, _resolve_process_group


@functools.cache
def register_kernel(group_class: type) -> torch.library.Library:
    """Registers a kernel that leaves other backends' calls to torch's own. The cache keeps it registered."""
    operator = torch.ops._c10d_functional.all_gather_into_tensor_out.default

    def kernel(tensor: torch.Tensor, group_size: int, group_or_name: Any, *, out: torch.Tensor) -> Any:
        group: Any = group_or_name
        if isinstance(group, str):
            group = _resolve_process_group(group_or_name)
        if not isinstance(group, group_class):
            key = torch._C.DispatchKey.CompositeExplicitAutograd
            return operator._op_dk(key, tensor, group_size, group_or_name, out=out)
        _register_work(out, group.all_gather_single(out, tensor))  # type: ignore[attr-defined]
        return out

    library = torch.library.Library("_c10d_functional", "IMPL")  # type: ignore[no-untyped-call]
    for device in ("CPU", "CUDA"):
        library.impl(operator, kernel, device)  # type: ignore[no-untyped-call]
    return library
