"""The reduce ops. Terms are always combined in the order of their ranks.

They are rounded in their own dtype, but a partial result that leaves its range spoils no result that fits.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from crossdock._runtime.tensors import dtype_name

_WHOLE = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_REAL = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_COMPLEX = {torch.complex64, torch.complex128}

_OPS: dict[str, tuple[Callable[..., torch.Tensor], set[torch.dtype]]] = {
    "SUM": (torch.add, _WHOLE | _REAL | _COMPLEX),
    "AVG": (torch.add, _REAL | _COMPLEX),
    "PRODUCT": (torch.mul, _WHOLE | _REAL),
    "MIN": (torch.minimum, _WHOLE | _REAL),
    "MAX": (torch.maximum, _WHOLE | _REAL),
    "BAND": (torch.bitwise_and, _WHOLE),
    "BOR": (torch.bitwise_or, _WHOLE),
    "BXOR": (torch.bitwise_xor, _WHOLE),
}

# Bounds the memory that arithmetic in float64 takes.
_CHUNK_ELEMENTS = 1 << 20


class Reduction:
    def __init__(self, call: str, op: Any, dtype: torch.dtype) -> None:
        """`op` is a `ReduceOp`, or one of its constants."""
        self.name: str = "SUM" if op is None else getattr(op, "op", op).name
        if self.name not in _OPS or dtype not in _OPS[self.name][1]:
            raise NotImplementedError(f"crossdock has no {call} with {self.name} of {dtype_name(dtype)}")
        self._combine = _OPS[self.name][0]
        self._is_whole = dtype in _WHOLE  # integers wrap, so a result that fits is right

    def needs_spare(self, count: int) -> bool:
        """Whether so many terms have a partial sum that may overflow."""
        return not self._is_whole and count > {"SUM": 2, "AVG": 1}.get(self.name, count)

    def fold(
        self, terms: Sequence[torch.Tensor], own: int, result: torch.Tensor, spare: torch.Tensor | None
    ) -> None:
        """All have one shape. It may overwrite any term but `own`, which alone may be the result too."""
        if len(terms) == 1 or not result.numel():
            result.copy_(terms[0])
        elif spare is not None:
            _add([_real(term) for term in terms], _real(result), _real(spare), self.name == "AVG")
        elif self.name == "PRODUCT" and len(terms) > 2 and not self._is_whole:
            for part, *factors in _chunks(result, *terms):
                part.copy_(_product(factors))
        else:
            terms = [_real(term) for term in terms]
            total, room = terms[0], terms[1 if own == 0 else 0]
            for term in terms[1:-1]:
                total = self._combine(total, term, out=room)
            self._combine(total, terms[-1], out=_real(result))


def _real(tensor: torch.Tensor) -> torch.Tensor:
    """torch's complex sum multiplies by one, which turns infinities to NaN."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _chunks(*tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    return zip(*(torch.split(tensor.view(-1), _CHUNK_ELEMENTS) for tensor in tensors), strict=True)


def _divide(total: torch.Tensor, count: int, out: torch.Tensor) -> None:
    # Given a plain number, a GPU would multiply by its reciprocal, and round otherwise than a CPU.
    torch.div(total, total.new_full((), count) if total.is_cuda else count, out=out)


def _add(terms: Sequence[torch.Tensor], result: torch.Tensor, partial: torch.Tensor, averages: bool) -> None:
    """`partial` takes all but the last step, so the terms are still there if it overflows."""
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
    """In float64, scaled by a power of two so that not even terms of float64 overflow."""
    scale = 2.0 ** len(terms).bit_length()
    total = terms[0].double() / scale
    for term in terms[1:]:
        total += term.double() / scale
    if averages:
        _divide(total, len(terms), total)
    return total.mul_(scale)


def _product(factors: Sequence[torch.Tensor]) -> torch.Tensor:
    """In float64. Mantissas are rounded as the factors' dtype would, and exponents are added apart."""
    mantissa, exponent = torch.frexp(factors[0].double())
    for factor in factors[1:]:
        other, shift = torch.frexp(factor.double())
        mantissa, carry = torch.frexp((mantissa * other).to(factor.dtype).double())
        exponent += shift + carry
    # In two steps, since the whole power may itself be out of range.
    whole = exponent.long().clamp_(-2000, 2000)
    half = whole // 2
    return mantissa * _power_of_two(half) * _power_of_two(whole - half)


def _power_of_two(exponent: torch.Tensor) -> torch.Tensor:
    """From its bits, since `pow` need not be exact."""
    return ((exponent + 1023) << 52).view(torch.float64)
