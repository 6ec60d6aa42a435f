"""A transfer between whole tensors gives `target[i] == source[i]`, or the call is refused."""

import itertools

import crossdock
import numpy as np
import pytest
import torch
from harness.tickets import with_description

from api.test_tensors import OnlyDlpack


def laid_out(values, order):
    """Returns a tensor with those values, whose axes lie in memory in that order."""
    return values.permute(*order).contiguous().permute(*np.argsort(order)).clone()


def counting(*shape, dtype=torch.int32):
    return torch.arange(1, 1 + int(np.prod(shape))).to(dtype).view(shape)


def copy(endpoint, action, source, target):
    if action == "write":
        endpoint.write(source, endpoint.open(endpoint.export(target))).wait()
    else:
        endpoint.read(endpoint.open(endpoint.export(source)), target).wait()


both_ways = pytest.mark.parametrize("action", ["write", "read"])


@both_ways
@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_order_of_axes_arrives_by_index(action, transport, device):
    transports = ["cuda_ipc" if (transport, device) == ("shm", "cuda") else transport]
    small, deep = counting(2, 3, 1, 5, dtype=torch.int16), counting(2, 3, 2, 3, 2, 3, 2)
    cases = [(small, (3, 0, 2, 1), order) for order in itertools.permutations(range(4))]
    cases += [(deep, range(7), range(6, -1, -1)), (deep, (5, 3, 1, 0, 2, 4, 6), range(7))]
    cases += [(counting(700, 500), (1, 0), (0, 1)), (counting(70, 51, dtype=torch.int8), (0, 1), (1, 0))]
    with crossdock.Endpoint(listen="127.0.0.1", transports=transports) as endpoint:
        for values, ours, theirs in cases:
            source, target = laid_out(values.to(device), ours), laid_out(0 * values.to(device), theirs)
            copy(endpoint, action, source, target)
            assert torch.equal(target.cpu(), values), (ours, theirs)


FORMS = {
    "torch": lambda endpoint, tensor: tensor,
    "numpy": lambda endpoint, tensor: tensor.numpy(),
    "memoryview": lambda endpoint, tensor: memoryview(tensor.numpy()),
    "dlpack": lambda endpoint, tensor: OnlyDlpack(tensor),
    "region": lambda endpoint, tensor: endpoint.register(tensor),
    "region of a region": lambda endpoint, tensor: endpoint.register(endpoint.register(tensor)),
}


@both_ways
@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.int64, torch.uint8, torch.bool, torch.complex64], ids=str
)
def test_tensors_of_any_two_libraries_are_matched_by_index(endpoint, action, dtype):
    values = (counting(4, 8) % 7).to(dtype)
    for (first, ours), (second, theirs) in itertools.product(FORMS.items(), repeat=2):
        target = torch.zeros_like(values)
        copy(endpoint, action, ours(endpoint, laid_out(values, (1, 0))), theirs(endpoint, target))
        assert torch.equal(target, values), (first, second)


@both_ways
@pytest.mark.parametrize(
    "form", ["list", "dict", "dict of lists", "list to names", "remote list", "remote dict"]
)
def test_tensors_are_matched_in_lists_and_by_name(endpoint, action, form):
    values = [
        counting(4, 8),
        counting(0, 2),
        counting(5, dtype=torch.uint8),
        counting(3, 2, 4, dtype=torch.int16),
    ]
    permuted = [laid_out(tensor, range(tensor.ndim - 1, -1, -1)) for tensor in values]
    zeroed = [torch.zeros_like(tensor) for tensor in values]
    ours, theirs = (permuted, zeroed) if action == "write" else (zeroed, permuted)

    def named(items):
        return dict(zip("abcd", items, strict=True))

    def opened(span):
        return endpoint.open(endpoint.export(span))

    local, remote = {
        "list": lambda: (ours, opened(theirs)),
        "dict": lambda: (named(ours), opened(named(theirs))),
        "dict of lists": lambda: ({"all": ours}, opened({"all": theirs})),
        "list to names": lambda: (ours, opened(named(theirs))),
        "remote list": lambda: (ours, [opened(named(theirs))[name] for name in "abcd"]),
        "remote dict": lambda: (named(ours), named(map(opened, theirs))),
    }[form]()
    (endpoint.write(local, remote) if action == "write" else endpoint.read(remote, local)).wait()
    assert all(map(torch.equal, zeroed, values))


def zeros(*shape, dtype=torch.float16):
    return torch.zeros(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("ours", "theirs", "words"),
    [
        (
            zeros(4, 8, dtype=torch.bfloat16),
            zeros(4, 8),
            r"bfloat16 \[4, 8\] here and float16 \[4, 8\] at here",
        ),
        (zeros(32, dtype=torch.int16), zeros(4, 8), "int16 .* float16 .*dtypes must be equal"),
        (np.zeros(4, ">f2"), zeros(4), ">f2"),
        (np.zeros(4, "M8[s]"), np.zeros(4, "M8[ms]"), r"datetime64\[s\]"),
        (zeros(4, 8), zeros(8, 4), r"\[4, 8\] here and float16 \[8, 4\] .*shapes must be equal"),
        (zeros(4, 8).T, zeros(4, 8), r"\[8, 4\] \(permuted\)"),
        (zeros(4, 8, dtype=torch.uint8), zeros(8, 4, dtype=torch.uint8), "shapes"),
        (zeros(4, 8).T, zeros(2, 32, dtype=torch.uint8), "shapes"),
        ([zeros(2, 2), zeros(4, 8)], [zeros(2, 2), zeros(8, 4)], "from byte 8, .*shapes"),
        ([zeros(4, 8), zeros(2, 8)], [zeros(2, 8), zeros(4, 8)], "line up"),
        ([zeros(8, 4).T, zeros(8, 4).T], zeros(2, 4, 8), "contiguous"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mismatch_is_refused_with_both_descriptions(endpoint, ours, theirs, words):
    named, unnamed = (endpoint.open(endpoint.export(span)) for span in ({"w": theirs}, theirs))
    for local, remote, name in (({"w": ours}, named, "'w'"), (ours, named["w"], ""), (ours, unnamed, "")):
        with pytest.raises(ValueError, match=f"{name}.*{words}"):
            endpoint.write(local, remote)
        with pytest.raises(ValueError, match=f"{name}.*{words}"):
            endpoint.read(remote, local)
    assert endpoint.stats()["transfers"]["started"] == 0
    endpoint.write(ours, unnamed[:]).wait()


def test_other_lengths_are_refused_with_both_descriptions(endpoint):
    with pytest.raises(ValueError, match=r"'w' has 16 bytes .*float16 \[2, 4\] here and float16 \[4, 4\]"):
        endpoint.write({"w": zeros(2, 4)}, endpoint.open(endpoint.export({"w": zeros(4, 4)})))


@both_ways
def test_bytes_and_flat_tensors_take_any_tensor_in_storage_order(endpoint, action):
    values = counting(4, 8)
    for target in (zeros(128, dtype=torch.uint8), zeros(32, dtype=torch.int32)):
        copy(endpoint, action, values.T, target)
        assert torch.equal(target.view(torch.int32), values.flatten())
    for source, target in [
        (values, zeros(2, 64, dtype=torch.uint8)),
        (values, zeros(1, 4, 8, dtype=torch.int32)),
        (list(values.view(2, 2, 8)), torch.zeros_like(values)),
        (endpoint.register(values.T)[:], zeros(8, 8)),
    ]:
        copy(endpoint, action, source, target)
        assert torch.equal(target.view(torch.int32).view(4, 8), values)


@both_ways
def test_a_tensor_viewed_as_bytes_arrives_by_index(endpoint, action):
    values = counting(4, 8)
    target = torch.zeros_like(values)
    copy(endpoint, action, laid_out(values, (1, 0)), target.view(torch.uint8))
    assert torch.equal(target, values)


@pytest.mark.parametrize("shapes", [[(4, 4), (4, 4)], [(4, 1)] * 8, [(4,), (3, 8), (4,)]])
def test_tensors_that_would_have_to_be_joined_across_rows_are_refused(endpoint, shapes):
    remote = endpoint.open(endpoint.export(zeros(4, 8)))
    with pytest.raises(ValueError, match="first axis"):
        endpoint.write([zeros(*shape) for shape in shapes], remote)


@pytest.mark.parametrize("shape", [(4, 4), (2, 2, 2, 2, 2, 2)])
@pytest.mark.parametrize(
    "change", [lambda data: data.transpose(0, 1), lambda data: data.view(torch.bfloat16)]
)
def test_a_region_whose_tensor_has_been_reinterpreted_is_refused(endpoint, shape, change):
    tensor = torch.ones(shape, dtype=torch.float16)
    region, remote = endpoint.register(tensor), endpoint.open(endpoint.export(torch.zeros_like(tensor)))
    tensor.data = tensor.data.view(shape)
    endpoint.write(region, remote).wait()
    tensor.data = change(tensor.data)
    with pytest.raises(ValueError, match="register it again"):
        endpoint.write(region, remote)


def test_each_tensor_of_a_long_list_is_compared(endpoint):
    count = 1000
    targets = [zeros(2, 3) for _ in range(count)]
    remote = endpoint.open(endpoint.export(targets))
    endpoint.write(bytes(remote.nbytes), remote).wait()
    endpoint.write([zeros(2, 3) + 1] * count, remote).wait()
    assert torch.stack(targets).all()
    with pytest.raises(ValueError, match="shapes"):
        endpoint.write([zeros(2, 3)] * (count - 1) + [zeros(3, 2)], remote)


@pytest.mark.parametrize(
    "description",
    [
        b"\xff\x00 anything",
        b"float16|2|4,8|2,1000000\n",
        b"float16|2|4,8|0,0\n",
        b"float16|2|4,8|2\n",
        b"float16|2|4,8|2,8,2\n",
        b"float16|2|4,16|\n",
        b"float16|2|4,4|\n",
        b"float16|0|4,8|\n",
        b"uint8|2|4,8|\n",
        b"float16|2|4,9223372036854775816|\n",
        b"float16|2|-4,-8|\n",
    ],
)
def test_a_damaged_description_is_refused(endpoint, description):
    remote = endpoint.open(with_description(endpoint.export(bytearray(64)), description))
    with pytest.raises(ValueError, match="not a tensor's"):
        endpoint.write(zeros(4, 8), remote)
