"""Tensors whose values are not their own memory, and a check that a call refuses them."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode


class Wrapper(torch.Tensor):
    """Like a DTensor, this has a shape and a device, but no memory."""

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise AssertionError(f"{function} was called on a tensor that should have been refused")


def invalid_forms(tensor):
    freed = tensor.clone()
    freed.untyped_storage().resize_(0)
    yield freed
    yield torch.Tensor._make_wrapper_subclass(Wrapper, tensor.shape, dtype=tensor.dtype, device=tensor.device)
    yield FakeTensorMode().from_tensor(tensor)
    yield tensor.to("meta")
    yield tensor._neg_view()


def refuses_each(function, **arguments):
    """Tries each invalid form of each tensor. The valid call that follows shows that none sent anything."""
    for name, value in arguments.items():
        for invalid in invalid_forms(value) if isinstance(value, torch.Tensor) else ():
            with pytest.raises((TypeError, ValueError), match=name):
                function(**arguments | {name: invalid})
    return function(**arguments)
