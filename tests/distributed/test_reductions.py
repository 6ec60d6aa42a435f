"""A reduction whose result fits its dtype is right, even if a partial result does not fit."""

import math
from fractions import Fraction

import pytest
import torch
import torch.distributed as dist
from crossdock.distributed import _reductions

from distributed.rank import SMALL, assert_same_bits, reduce_scatter_single

INF, NAN = math.inf, math.nan


def cases(dtype, size):
    """Returns the cases of each op. A case has one term for each rank."""
    info = torch.finfo(dtype)
    most, least = info.max, info.smallest_normal * info.eps
    high, low = 2.0 ** (math.frexp(most)[1] - 1), info.smallest_normal
    averages = [[most] * 3, [-most] * 3, [high, high, high], [least] * 3, [3, 6, 0], [INF, 1, 1], [NAN, 1, 1]]
    sums = [
        [most, most, -most],
        [-high, -high, high],
        [least] * 3,
        [most, most, -INF],
        [high] * 3,
        [INF, -INF, 1],
    ]
    products = [[high, 4, 0.125], [low, low, high], [3 * least, 0.5, 2], [high, high, 0], [low, low, INF]]
    products += [[high, -2, 1], [low, low, low], [2, 3, -4], [NAN, 0, 1]]
    ops = {"AVG": averages, "SUM": sums, "PRODUCT": products}
    return {name: [column[:size] for column in columns] for name, columns in ops.items()}


def exactly(name, terms):
    if not all(map(math.isfinite, terms)):
        signs = [math.copysign(1, term) if math.isfinite(term) and term else term for term in terms]
        return math.prod(signs) if name == "PRODUCT" else sum(signs)
    value = (math.prod if name == "PRODUCT" else sum)(map(Fraction, terms))
    try:
        return float(value / len(terms) if name == "AVG" else value)
    except OverflowError:
        return INF if value > 0 else -INF


def assert_equal(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def reduce_extremes(device):
    rank, size = dist.get_rank(), dist.get_world_size()
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        for name, columns in cases(dtype, size).items():
            op = getattr(dist.ReduceOp, name)
            for repeats in (1, 25_000):
                own = torch.tensor([column[rank] for column in columns], dtype=dtype).repeat(repeats)
                expected = torch.tensor([exactly(name, each) for each in columns], dtype=torch.float64)
                expected = expected.to(dtype).repeat(repeats)
                whole, part = own.to(device, copy=True), torch.empty_like(own, device=device)
                dist.all_reduce(whole, op)
                assert_equal(whole, expected)
                reduce_scatter_single(part, own.repeat(size).to(device), op)
                assert_equal(part, expected)


@pytest.mark.parametrize("size", [2, 3])
def test_values_at_both_ends_of_each_dtype_are_reduced_exactly(world, device, size):
    world.form(size, device).run(reduce_extremes, device)


def average_large_values(device):
    for value, dtype, count in (
        (40000, torch.float16, SMALL),
        (40000, torch.float16, 5 << 19),
        (3e38 - 3e38j, torch.complex64, SMALL),
    ):
        tensor = torch.full((count,), value, dtype=dtype, device=device)
        dist.all_reduce(tensor, dist.ReduceOp.AVG)
        assert_same_bits(tensor, torch.full((count,), value, dtype=dtype))


def test_an_average_of_large_values_is_finite(world, device):
    world.form(2, device).run(average_large_values, device)


def multiply_noise(device):
    for dtype in (torch.bfloat16, torch.float32, torch.float64):
        terms = torch.randn(3, 1000, generator=torch.Generator().manual_seed(0)).to(dtype)
        tensor = terms[dist.get_rank()].to(device, copy=True)
        dist.all_reduce(tensor, dist.ReduceOp.PRODUCT)
        assert_same_bits(tensor, terms[0] * terms[1] * terms[2])


def test_an_ordinary_product_has_the_bits_of_one_in_rank_order(world, device):
    world.form(3, device).run(multiply_noise, device)


def random_terms(dtype, count, length):
    """Floats come from the whole of their range, so that many partial sums overflow. None is a zero."""
    generator = torch.Generator().manual_seed(count)
    if dtype == torch.bool:
        return torch.rand(count, length, generator=generator) < 0.7
    if not (dtype.is_floating_point or dtype.is_complex):
        return torch.randint(-(2**62), 2**62, (count, length), generator=generator).to(dtype)
    real = dtype.to_real()
    shape = count, length * dtype.itemsize // real.itemsize
    values = 2 * torch.rand(shape, dtype=torch.float64, generator=generator) - 1
    values[:, ::2] *= torch.finfo(real).max
    values[0, 5], values[-1, 6], values[-1, 7] = INF, NAN, -INF
    return values.to(real).view(dtype)


def reduced(reduction, rows, own, start):
    """Reduces the rows in place, from column `start` on."""
    terms = [row.clone()[start:] for row in rows]
    spare = torch.empty_like(terms[0]) if reduction.needs_spare(len(terms), terms[0]) else None
    reduction.reduce(terms, own, terms[own], spare)
    return torch.view_as_real(terms[own]) if rows.is_complex() else terms[own]


def compare_kernels_with_the_host():
    for (_, dtype), reduction in _reductions._REDUCTIONS.items():
        for count, own, start in ((2, 0, 0), (2, 1, 1), (3, 1, 0), (7, 0, 1), (8, 7, 0)):
            rows = random_terms(dtype, count, 5003)
            assert_equal(reduced(reduction, rows.cuda(), own, start), reduced(reduction, rows, own, start))


@pytest.mark.gpu
def test_a_gpu_reduces_as_the_host_does_at_any_alignment(world):
    world.form(1, "cuda").run(compare_kernels_with_the_host)
