"""SGLang's `overlap=True`: a combine waits for the signals of the GEMM that makes its results."""

from typing import Any, NamedTuple

import torch

import crossdock
from crossdock._runtime.tensors import require_tensor
from crossdock.ep._lowlevel import Communicator, await_results, keep_past_exit

_SIGNAL_DTYPES = torch.int32, torch.uint32


class Signals(NamedTuple):
    """One of the two forms that DeepEP's forks have. `block_rows` is None for one signal to an expert."""

    name: str
    tensor: Any
    threshold: int
    block_rows: int | None

    @staticmethod
    def given(
        src_signals: Any, src_signal_expect_value: int, comp_signal: Any, block_m: int, threshold: int
    ) -> "Signals":
        if (src_signals is None) == (comp_signal is None):
            raise ValueError("overlap needs either src_signals or comp_signal")
        if src_signals is None:
            if block_m < 1:
                raise ValueError(f"block_m must be positive, not {block_m}")
            signals = Signals("comp_signal", comp_signal, threshold, block_m)
        else:
            signals = Signals("src_signals", src_signals, src_signal_expect_value, None)
        if not 0 <= signals.threshold < 2**32:
            raise ValueError(f"the value that {signals.name} must reach can't be {signals.threshold}")
        return signals


class ResultWaiter:
    """Holds the word in which a wait reports that its time ran out."""

    def __init__(self, device: torch.device) -> None:
        on_gpu = device.type == "cuda"
        if on_gpu and torch.cuda.is_current_stream_capturing():
            raise ValueError("make a combine with overlap once before capturing one")
        self._timed_out = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=on_gpu)
        self._word = self._timed_out.numpy()
        if on_gpu:
            keep_past_exit(self._timed_out)  # A CUDA graph may outlive the buffer.

    def wait(
        self, communicator: Communicator, results: torch.Tensor, counts: torch.Tensor, signals: Signals
    ) -> None:
        """On a GPU, only the current stream waits."""
        experts, slab, _ = results.shape
        block_rows = min(signals.block_rows or slab, slab)
        needed = experts * -(-slab // block_rows)
        words = require_tensor(signals.name, signals.tensor, (None,), _SIGNAL_DTYPES, results.device, True)
        if len(words) < needed:
            raise ValueError(f"{signals.name} must have at least {needed} values, not {len(words)}")
        if results.stride(2) != 1:
            raise ValueError("with overlap, each row of x must be contiguous")
        communicator.use_current_stream()  # The dispatch that gives the counts may be on another stream.
        timeout = communicator.native.timeout()
        await_results(results, counts, words, signals.threshold, block_rows, timeout, self._timed_out)
        if not results.is_cuda:
            self.check()

    def check(self) -> None:
        """Raises once for each wait that has run out of time. It doesn't wait for the device."""
        if self._word[0]:
            self._word[0] = 0
            raise crossdock.Timeout(
                "a combine with overlap waited in vain for its signals; on a GPU, it has sent NaN in place "
                "of the results that were late"
            )
