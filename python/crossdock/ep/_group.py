"""The public classes of `crossdock.ep`, and the checks on their arguments."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Generic, Literal, TypeVar, overload

import torch
import torch.distributed as dist

from crossdock import _native
from crossdock._native import Fp8Mode
from crossdock._runtime.tensors import check_tensor, dtype_name, require_tensor
from crossdock.ep._autograd import Combined, Dispatched, VersionCheck, edge_to, values_of
from crossdock.ep._calls import Dispatch, Received, combine
from crossdock.ep._communicator import Communicator
from crossdock.ep._devices import device_of
from crossdock.ep._handle import Routing
from crossdock.ep._process_group import AllGather, all_gather_of, is_timeout_set, timeout_of
from crossdock.ep._quantized import Tokens, split_quantized
from crossdock.ep._torch_modes import active_modes, shown_to_modes

Result = TypeVar("Result")

_ID_DTYPES = torch.int64, torch.int32
_FLOAT_DTYPES = torch.float32, torch.bfloat16, torch.float16
_STATS = (
    "nodes",
    "sms",
    "buffer_bytes",
    "proxy_commands",
    "proxy_bytes",
    "nic_targets",
    "failovers",
    "heartbeats",
    "endpoint",
)


class Pending(Generic[Result]):
    """A call that has sent, and has yet to receive. Dropping one without `wait` fails the group."""

    def __init__(self, receive: Callable[[], Result]) -> None:
        self._receive: Callable[[], Result] | None = receive

    def wait(self) -> Result:
        """Receives, and returns the call's result. On a GPU, only an exact dispatch waits for the device."""
        if self._receive is not None:
            self._result = self._receive()
            self._receive = None
        return self._result


class Routed:
    """The tokens that have come to this rank's experts. docs/experts.md describes the fields."""

    def __init__(
        self,
        communicator: Communicator,
        received: Received,
        weights: torch.Tensor,
        weights_version: VersionCheck,
        dtype: torch.dtype,
        width: int,
    ) -> None:
        self.tokens = received.tokens
        self.scales = received.scales
        self.counts = received.counts
        self.offsets = received.offsets
        self.topk_idx = received.topk_idx
        self.topk_weights = received.topk_weights
        self._communicator, self._record = communicator, received.record
        self._dtype, self._width = dtype, width
        # With `expand`, combine applies the weights, so their gradient comes from there.
        self._weights = weights if received.record.routing.expand else None
        self._weights_version = weights_version
        self._autograd_outputs: tuple[torch.Tensor | None, ...] = ()

    @cached_property
    def output(self) -> torch.Tensor:
        """An empty tensor for the experts' results. With `expand=False`, using it saves `combine` a copy."""
        if active_modes():  # A mode may keep the results, so it must see their allocation.
            return self._communicator.empty(self._dtype, self._record.rows, self._width)
        return self._communicator.empty_results(self._record, self._width, self._dtype)


class ExpertGroup:
    """Moves tokens to their experts' ranks, and the experts' results back. docs/experts.md is its manual.

    Expert `e` lives on rank `e // num_local_experts`. Every rank of the process group makes the same calls in
    the same order. Only the set-up uses the process group, which may be destroyed afterwards.
    """

    def __init__(
        self,
        process_group: dist.ProcessGroup | None,
        num_experts: int,
        hidden: int,
        top_k: int,
        max_tokens: int,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str | None = None,
        *,
        align: int = 1,
        fp8: bool = False,
        expand: bool = True,
        max_sms: int | None = None,
        pool_bytes: int | None = None,
        mask_failures: bool = False,
        node: str | int | None = None,
        transports: str | Sequence[str] | None = None,
        listen: str | None = None,
        timeout: float | None = None,
    ) -> None:
        group = self._resolve(process_group)
        options, self.device = _native.ExpertOptions(), torch.device("cpu")
        options.rank, options.dtype = group.rank(), dtype_name(dtype)
        options.node = "" if node is None else str(node)
        numbers = {
            "num_experts": num_experts,
            "hidden": hidden,
            "top_k": top_k,
            "max_tokens": max_tokens,
            "align": align,
            "max_sms": max_sms,
            "pool_bytes": pool_bytes,
        }
        options.fp8, options.expand, options.mask_failures = bool(fp8), bool(expand), bool(mask_failures)
        # Raising here would leave the other ranks waiting, so the set-up raises any error on every rank.
        for name, number in numbers.items():
            try:
                setattr(options, name, number)
            except TypeError:
                options.argument_error = f"{name} must be a whole number of at most 63 bits, not {number!r}"
        try:
            self.device = device_of(device)
            options.set_endpoint(self.device, listen, transports, timeout)
        except (TypeError, ValueError, RuntimeError) as error:
            options.argument_error = f"device, transports, listen or timeout is wrong: {error}"

        self._options, self._waits_for_late_ranks = options, not is_timeout_set(timeout)
        self._communicator = Communicator(self._bootstrap_with(group), options, self.device)
        self.rank, self.num_ranks = self._communicator.rank, self._communicator.num_ranks
        local = self.num_local_experts = -(-options.num_experts // self.num_ranks)
        self.local_experts = range(options.num_experts)[self.rank * local : (self.rank + 1) * local]
        # The engine needs equally many experts on each rank, so the last ranks may have unused ones.
        self._routing = Routing(
            local * self.num_ranks, options.top_k, options.max_tokens, options.expand, options.align
        )
        self._is_padded = self._routing.num_experts > options.num_experts
        self.num_experts, self.hidden, self.top_k, self.max_tokens = num_experts, hidden, top_k, max_tokens
        self.dtype, self.fp8 = dtype, bool(fp8)

    def _bootstrap_with(self, group: Any) -> AllGather:
        """Returns the group's all-gather. Unless the user has set a timeout, this adopts the group's too."""
        if self._waits_for_late_ranks:
            self._options.set_late_timeout(timeout_of(group, self.device))
        return all_gather_of(group, self.device)

    @staticmethod
    def _resolve(process_group: dist.ProcessGroup | None) -> Any:
        group = dist.group.WORLD if process_group is None else process_group
        if not hasattr(group, "allgather"):
            raise ValueError(
                "this process is in no process group: call torch.distributed.init_process_group first"
            )
        return group

    @overload
    def dispatch(
        self,
        x: Tokens,
        topk_idx: torch.Tensor,
        topk_weights: torch.Tensor,
        *,
        exact: bool = True,
        wait: Literal[True] = True,
    ) -> Routed: ...
    @overload
    def dispatch(
        self,
        x: Tokens,
        topk_idx: torch.Tensor,
        topk_weights: torch.Tensor,
        *,
        exact: bool = True,
        wait: Literal[False],
    ) -> Pending[Routed]: ...
    def dispatch(
        self,
        x: Tokens,
        topk_idx: torch.Tensor,
        topk_weights: torch.Tensor,
        *,
        exact: bool = True,
        wait: bool = True,
    ) -> Routed | Pending[Routed]:
        """Sends each token to the ranks of its experts. An id of -1 is no expert.

        With `exact=False`, the outputs are sized for the worst case, and nothing waits for the device.
        With `wait=False`, the call only sends, and the `wait` of its result receives.
        """
        scales = None
        if isinstance(x, tuple):
            x, scales = split_quantized(x, self.device)
        else:
            if getattr(x, "dtype", None) is not self.dtype:
                x = self._autocast("x", x)
            require_tensor("x", x, (None, self.hidden), (self.dtype,), self.device)
        topk_shape = x.shape[0], self.top_k
        require_tensor("topk_idx", topk_idx, topk_shape, _ID_DTYPES, self.device)
        require_tensor("topk_weights", topk_weights, topk_shape, _FLOAT_DTYPES, self.device)
        if self._is_padded:
            topk_idx = self._without_padding_ids(topk_idx)
        communicator, needs_grad = self._communicator, torch.is_grad_enabled()
        if needs_grad and scales is not None and (x.requires_grad or scales.requires_grad):
            raise ValueError("no gradient flows through quantized rows: detach them and their scales")
        if needs_grad and x.requires_grad and self.fp8:
            raise ValueError("no gradient flows through FP8: detach x, or make the group with fp8=False")
        needs_grad &= x.requires_grad or (topk_weights.requires_grad and not self._routing.expand)
        fp8 = Fp8Mode.FLOAT_SCALES if self.fp8 and scales is None else Fp8Mode.NONE
        sent = Dispatch(
            communicator,
            self._routing,
            x,
            topk_idx,
            topk_weights,
            exact=bool(exact),
            single_phase=bool(wait),
            fp8=fp8,
            input_scales=scales,
        )

        # The caller may edit its tensors before autograd takes them up, so placeholders stand for them.
        if needs_grad and not wait:
            x = edge_to(x)
        if torch.is_grad_enabled() and topk_weights.requires_grad:
            topk_weights = edge_to(topk_weights)
        version = VersionCheck("topk_weights", topk_weights)

        def finish() -> Routed:
            received = sent.receive()
            routed = Routed(communicator, received, topk_weights, version, self.dtype, self.hidden)
            if needs_grad:
                if topk_weights.requires_grad:
                    version.check()
                routed.tokens, routed.topk_weights = routed._autograd_outputs = Dispatched.apply(
                    x, topk_weights, communicator, received, not wait
                )  # type: ignore[no-untyped-call]
            if active_modes():
                routed.tokens = shown_to_modes(routed.tokens)
                if routed.topk_weights is not None:
                    routed.topk_weights = shown_to_modes(routed.topk_weights)
            return routed

        return finish() if wait else Pending(finish)

    @overload
    def combine(
        self, expert_output: torch.Tensor, routed: Routed, *, wait: Literal[True] = True
    ) -> torch.Tensor: ...
    @overload
    def combine(
        self, expert_output: torch.Tensor, routed: Routed, *, wait: Literal[False]
    ) -> Pending[torch.Tensor]: ...
    def combine(
        self, expert_output: torch.Tensor, routed: Routed, *, wait: bool = True
    ) -> torch.Tensor | Pending[torch.Tensor]:
        """Returns the weighted sum of the experts' results for each token that this rank dispatched."""
        if not isinstance(routed, Routed):
            raise TypeError(
                f"routed must be what dispatch() or its wait() returned, not {type(routed).__name__}"
            )
        communicator, record, weights = self._communicator, routed._record, routed._weights
        if getattr(expert_output, "dtype", None) is not self.dtype:
            expert_output = self._autocast("expert_output", expert_output)
        require_tensor("expert_output", expert_output, (record.rows, self.hidden), (self.dtype,), self.device)
        inputs = expert_output, weights, *routed._autograd_outputs
        needs_grad = torch.is_grad_enabled() and any(
            tensor is not None and tensor.requires_grad for tensor in inputs
        )
        trains_weights = needs_grad and weights is not None and weights.requires_grad
        if trains_weights:
            routed._weights_version.check()
        receive = combine(communicator, expert_output, record, weighted=True, single_phase=bool(wait))
        if not needs_grad:
            return shown_to_modes(receive()) if wait else Pending(lambda: shown_to_modes(receive()))
        values = None
        if trains_weights:
            values = expert_output.detach() if wait else values_of(expert_output)
        version = VersionCheck("expert_output", values)
        edges = [tensor if wait or tensor is None else edge_to(tensor) for tensor in inputs[:2]]

        def finish() -> torch.Tensor:
            output: torch.Tensor = Combined.apply(
                *edges, values, communicator, record, receive, not wait, *inputs[2:]
            )  # type: ignore[no-untyped-call]
            version.check()
            return shown_to_modes(output)

        return finish() if wait else Pending(finish)

    def _autocast(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Under autocast, which chooses the dtypes of a model's tensors, this converts to the group's."""
        check_tensor(tensor, name)
        converts = tensor.dtype in _FLOAT_DTYPES and torch.is_autocast_enabled(self.device.type)
        return tensor.to(self.dtype) if converts else tensor

    def _without_padding_ids(self, ids: torch.Tensor) -> torch.Tensor:
        """Refuses the ids that only the padding has. On a GPU, they become one that the kernel refuses."""
        if ids.is_cuda:
            return ids.where(ids < self.num_experts, self._routing.num_experts)
        for token, k in ((ids < -1) | (ids >= self.num_experts)).nonzero()[:1].tolist():
            raise ValueError(
                f"token {token} has the expert id {int(ids[token, k])}, outside -1 to {self.num_experts - 1}"
            )
        return ids

    def check(self) -> None:
        """Raises if a call has failed, naming the rank. It doesn't wait for the device."""
        self._communicator.check()

    @property
    def masked(self) -> list[int]:
        """The ranks that this rank has masked, and goes on without."""
        return list(self._communicator.info()["masked"])

    def stats(self) -> dict[str, Any]:
        """Returns every rank's node, and this rank's SMs, buffer size and traffic."""
        info = self._communicator.info()
        return {name: info[name] for name in _STATS}

    def rejoin(self, process_group: dist.ProcessGroup | None = None) -> None:
        """Starts afresh, with no rank masked. Every other rank calls this too, or makes a new group."""
        group = self._resolve(process_group)
        if (group.rank(), group.size()) != (self.rank, self.num_ranks):
            raise ValueError(
                f"in the new process group this must be rank {self.rank} of {self.num_ranks}, as before"
            )
        self._communicator.rejoin(self._bootstrap_with(group), self._options)

    def regroup(self) -> None:
        """With `mask_failures`: starts afresh with the ranks that are left, without a process group."""
        self._communicator.regroup()

    def close(self) -> None:
        """Waits up to the timeout for queued calls, and for the ranks that map this one's memory to close."""
        self._communicator.close()

    def __deepcopy__(self, memo: dict[int, Any]) -> "ExpertGroup":
        """A copy of a module shares the group, as it would a connection. Making a new one is collective."""
        return self

    def __enter__(self) -> "ExpertGroup":
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is KeyboardInterrupt:
            self._communicator.native.interrupt()
        self.close()
