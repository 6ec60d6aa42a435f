"""The reduce ops. Terms are always combined in the order of their ranks."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from crossdock._tensors import name_of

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


class Reduction:
    def __init__(self, call: str, op: Any, dtype: torch.dtype) -> None:
        """`op` is a `ReduceOp`, or one of its constants."""
        self.name: str = "SUM" if op is None else getattr(op, "op", op).name
        if self.name not in _OPS or dtype not in _OPS[self.name][1]:
            raise NotImplementedError(f"crossdock has no {call} with {self.name} of {name_of(dtype)}")
        self._combine = _OPS[self.name][0]

    def fold(self, terms: Sequence[torch.Tensor], own: int, result: torch.Tensor) -> None:
        """All have one shape. It may overwrite any term but `own`, which alone may be the result too."""
        if result.is_complex():  # torch's complex sum multiplies by one, which turns infinities to NaN
            terms, result = [torch.view_as_real(term) for term in terms], torch.view_as_real(result)
        if len(terms) == 1:
            result.copy_(terms[0])
            return
        total, spare = terms[0], terms[1 if own == 0 else 0]
        for term in terms[1:-1]:
            total = self._combine(total, term, out=spare)
        self._combine(total, terms[-1], out=result)
        if self.name == "AVG":
            # Given a plain number, a GPU would multiply by its reciprocal, and round otherwise than a CPU.
            result.div_(result.new_full((), len(terms)) if result.is_cuda else len(terms))
