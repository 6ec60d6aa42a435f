"""A tensor whose values are not in its own memory is refused before it reaches native code."""

import crossdock
import pytest
import torch
from crossdock import kv
from crossdock._runtime.tensors import check_tensor, describe
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def shrunk(nbytes, view=lambda tensor: tensor):
    tensor = view(torch.ones(4, 4))
    tensor.untyped_storage().resize_(nbytes)
    return tensor


REFUSED = {
    "wrapper": (lambda: TwoTensor(torch.ones(4, 4), torch.ones(4, 4))[1], TypeError, "TwoTensor.*wraps"),
    "fake": (lambda: FakeTensorMode().from_tensor(torch.ones(4)), TypeError, "fake tensor mode"),
    "meta": (lambda: torch.ones(4, device="meta"), ValueError, "not on meta"),
    "functional": (lambda: torch._to_functional_tensor(torch.ones(4, 4))[1], ValueError, "no memory"),
    "zero": (lambda: torch._efficientzerotensor(4), ValueError, "no memory"),
    "sparse": (lambda: torch.eye(4).to_sparse(), ValueError, "to_dense"),
    "mkldnn": (lambda: torch.eye(4).to_mkldnn(), ValueError, "to_dense"),
    "nested": (lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]), ValueError, "unbind"),
    "quantized": (
        lambda: torch.quantize_per_tensor(torch.ones(4), 1, 0, torch.qint8),
        ValueError,
        "int_repr",
    ),
    "conjugate": (lambda: torch.ones(4, dtype=torch.complex64).conj(), ValueError, "resolve_conj"),
    "negative": (lambda: torch.ones(4, dtype=torch.complex64).conj().imag, ValueError, "resolve_neg"),
    "lazy": (torch.nn.UninitializedParameter, ValueError, "not initialized"),
    "freed": (lambda: shrunk(0), ValueError, "freed or resized"),
    "shrunk": (lambda: shrunk(60, lambda tensor: tensor[1:]), ValueError, "freed or resized"),
    "shrunk with gaps": (lambda: shrunk(60, lambda tensor: tensor[:, 3]), ValueError, "freed or resized"),
}


@pytest.fixture(scope="module")
def entry_points():
    with crossdock.Endpoint() as endpoint:
        yield [
            lambda tensor: check_tensor(tensor, "the tensor"),
            lambda tensor: describe(tensor, "the tensor"),
            endpoint.register,
            endpoint.export,
        ]


@pytest.mark.parametrize("name", REFUSED)
def test_a_tensor_without_plain_memory_is_refused_with_the_remedy(entry_points, name):
    make, error, remedy = REFUSED[name]
    for entry_point in entry_points:
        with pytest.raises(error, match=f"the tensor .*{remedy}"):
            entry_point(make())


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.grad, torch.func.functionalize])
def test_a_tensor_inside_a_transform_is_refused(entry_points, transform):
    for entry_point in entry_points:
        with pytest.raises(ValueError, match="no memory of its own"):
            transform(entry_point)(torch.ones(4, 4))


def test_parameters_and_plain_subclasses_are_accepted(entry_points):
    class Tagged(torch.Tensor):
        pass

    with torch.inference_mode():
        inferred = torch.ones(4)
    for tensor in (torch.nn.Parameter(torch.ones(4)), torch.ones(4).as_subclass(Tagged), inferred):
        assert entry_points[2](tensor).nbytes == describe(tensor, "it").extent == 16
        assert kv.Cache([tensor], "block", model="m")._planes[0][0][0].bytes.numel() == 16
