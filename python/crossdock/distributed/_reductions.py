"""The reduce ops. A term is one rank's contribution, and terms are always combined in rank order.

Each step rounds to the terms' own dtype. If a partial result leaves that dtype's range, a final result that
fits is still right.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from crossdock._native import ReductionKernel
from crossdock._runtime.tensors import dtype_name
from crossdock.distributed._streams import current_handle

_INTEGERS = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_REAL = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_COMPLEX = {torch.complex64, torch.complex128}

_OPS: dict[str, tuple[Callable[..., torch.Tensor], set[torch.dtype]]] = {
    "SUM": (torch.add, _INTEGERS | _REAL | _COMPLEX),
    "AVG": (torch.add, _REAL | _COMPLEX),
    "PRODUCT": (torch.mul, _INTEGERS | _REAL),
    "MIN": (torch.minimum, _INTEGERS | _REAL),
    "MAX": (torch.maximum, _INTEGERS | _REAL),
    "BAND": (torch.bitwise_and, _INTEGERS),
    "BOR": (torch.bitwise_or, _INTEGERS),
    "BXOR": (torch.bitwise_xor, _INTEGERS),
}

# A kernel takes a bool for a byte of 0 or 1.
_BOOL_OPS = {"SUM": "BOR", "MAX": "BOR", "PRODUCT": "BAND", "MIN": "BAND"}

# Arithmetic in float64 works on chunks of this length, to bound its temporary memory.
_CHUNK_ELEMENTS = 1 << 20


class Reduction:
    """One reduce op on one dtype."""

    def __init__(self, name: str, dtype: torch.dtype) -> None:
        self.name = name
        self._combine = _OPS[name][0]
        # Integers wrap around, so a final result that fits is right whatever the partial results are.
        self._is_integer = dtype in _INTEGERS
        self._is_complex = dtype in _COMPLEX
        self._most_safe_terms = math.inf if self._is_integer else {"SUM": 2, "AVG": 1}.get(name, math.inf)
        self._kernel = (
            ReductionKernel("uint8", _BOOL_OPS.get(name, name))
            if dtype == torch.bool
            else ReductionKernel(dtype_name(dtype.to_real()), name)
        )
        self._most_kernel_terms = 2 if name == "PRODUCT" and dtype in _REAL else ReductionKernel.MAX_TERMS

    def kernel_for(self, count: int, term: torch.Tensor) -> ReductionKernel | None:
        """Returns the kernel that reduces `count` terms like this one, or None if torch's ops must."""
        return self._kernel if term.is_cuda and 2 <= count <= self._most_kernel_terms else None

    def needs_spare(self, count: int, term: torch.Tensor) -> bool:
        """Whether `reduce` needs a spare tensor, because a partial sum of `count` terms may overflow."""
        return count > self._most_safe_terms and not self.kernel_for(count, term)

    def reduce(
        self, terms: Sequence[torch.Tensor], own: int, result: torch.Tensor, spare: torch.Tensor | None
    ) -> None:
        """Combines the terms into `result`. All the tensors are contiguous, and have one shape.

        Any term except `terms[own]` may be overwritten. Only `terms[own]` may share memory with `result`.
        """
        if len(terms) == 1 or not result.numel():
            result.copy_(terms[0])
        elif kernel := self.kernel_for(len(terms), result):
            addresses, device = [term.data_ptr() for term in terms], result.get_device()
            kernel.launch(addresses, result.data_ptr(), result.nbytes, device, current_handle(device))
        elif spare is not None:
            _add([_real(term) for term in terms], _real(result), _real(spare), self.name == "AVG")
        elif self.name == "PRODUCT" and len(terms) > 2 and not self._is_integer:
            for part, *factors in _chunks(result, *terms):
                part.copy_(_product(factors))
        else:
            if self._is_complex:
                terms, result = [_real(term) for term in terms], _real(result)
            total, accumulator = terms[0], terms[1 if own == 0 else 0]
            for term in terms[1:-1]:
                total = self._combine(total, term, out=accumulator)
            self._combine(total, terms[-1], out=result)


_NAMES = {kind.value: name for name, kind in torch.distributed.ReduceOp.RedOpType.__members__.items()}
_SUM: int = torch.distributed.ReduceOp.SUM.value
_REDUCTIONS = {
    (name, dtype): Reduction(name, dtype) for name, (_, dtypes) in _OPS.items() for dtype in dtypes
}


def code_of(op: Any) -> int:
    """`op` is a `ReduceOp`, one of its constants or their codes, or None for a sum."""
    return _SUM if op is None else int(getattr(op, "op", op))


def reduction_for(call: str, op: Any, dtype: torch.dtype) -> Reduction:
    name = _NAMES[code_of(op)]
    if (reduction := _REDUCTIONS.get((name, dtype))) is None:
        raise NotImplementedError(f"crossdock has no {call} with {name} of {dtype_name(dtype)}")
    return reduction


def add_rows(terms: Sequence[torch.Tensor], places: Sequence[torch.Tensor], count: int) -> torch.Tensor:
    """Sums terms that each have only some of `count` rows. `places` says which, and names none twice."""
    result = terms[0].new_zeros(count, *terms[0].shape[1:])
    total, terms = _real(result), [_real(term) for term in terms]
    for term, rows in zip(terms, places, strict=True):
        total[rows] += term
    if total.is_floating_point() and not (finite := total.isfinite()).all():
        wide, scale = torch.zeros_like(total, dtype=torch.float64), _safe_scale(len(terms))
        for term, rows in zip(terms, places, strict=True):
            wide[rows] += term.double() / scale
        torch.where(finite, total, wide.mul_(scale).to(total.dtype), out=total)
    return result


def _safe_scale(count: int) -> float:
    """A power of two by which to divide `count` terms, so that even float64 terms can't overflow."""
    return 2.0 ** count.bit_length()


def _real(tensor: torch.Tensor) -> torch.Tensor:
    """Views a complex tensor as real. torch's complex sum multiplies by one, which makes infinities NaN."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _chunks(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    return zip(*(torch.split(tensor.view(-1), _CHUNK_ELEMENTS) for tensor in tensors), strict=True)


def _divide(total: torch.Tensor, count: int, out: torch.Tensor) -> None:
    # Given a Python number, a GPU multiplies by the reciprocal, which rounds differently from a CPU.
    torch.div(total, total.new_full((), count) if total.is_cuda else count, out=out)


def _add(terms: Sequence[torch.Tensor], result: torch.Tensor, partial: torch.Tensor, averages: bool) -> None:
    """Sums or averages the terms.

    Every step but the last writes to `partial`, so the terms are intact if a partial sum overflows.
    """
    torch.add(terms[0], terms[1], out=partial)
    for term in terms[2 : None if averages else -1]:
        partial.add_(term)

    def finish(total: torch.Tensor, last: torch.Tensor, out: torch.Tensor) -> None:
        if averages:
            _divide(total, len(terms), out)
        else:
            torch.add(total, last, out=out)

    if all(math.isfinite(bound) for bound in torch.aminmax(partial)):
        finish(partial, terms[-1], result)
        return
    for part, total, *addends in _chunks(result, partial, *terms):
        finite, wide = total.isfinite(), _wide_sum(addends, averages)
        finish(total, addends[-1], total)
        torch.where(finite, total, wide.to(part.dtype), out=part)


def _wide_sum(terms: Sequence[torch.Tensor], averages: bool) -> torch.Tensor:
    """Sums or averages in float64."""
    scale = _safe_scale(len(terms))
    total = terms[0].double() / scale
    for term in terms[1:]:
        total += term.double() / scale
    if averages:
        _divide(total, len(terms), total)
    return total.mul_(scale)


def _product(factors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Multiplies in float64. Mantissas are rounded to the factors' dtype, and exponents are added apart."""
    mantissa, exponent = torch.frexp(factors[0].double())
    for factor in factors[1:]:
        other, shift = torch.frexp(factor.double())
        mantissa, carry = torch.frexp((mantissa * other).to(factor.dtype).double())
        exponent += shift + carry
    # Scale in two steps, because the whole power of two may itself be out of range.
    whole = exponent.long().clamp_(-2000, 2000)
    half = whole // 2
    return mantissa * _power_of_two(half) * _power_of_two(whole - half)


def _power_of_two(exponent: torch.Tensor) -> torch.Tensor:
    """Builds 2 ** exponent from its bits, because `pow` need not be exact."""
    return ((exponent + 1023) << 52).view(torch.float64)
