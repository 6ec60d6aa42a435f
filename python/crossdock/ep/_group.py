"""`ExpertGroup`: its set-up, the checks on its calls, and its life."""

from collections.abc import Sequence
from functools import partial
from numbers import Integral
from typing import Any, Literal, overload

import torch
import torch.distributed as dist

from crossdock import _native
from crossdock._runtime.tensors import check_tensor, dtype_name
from crossdock.ep._communicator import Communicator
from crossdock.ep._devices import device_of
from crossdock.ep._exchange import FLOAT_DTYPES, Exchange, Model
from crossdock.ep._handle import Routing
from crossdock.ep._open_groups import open_groups
from crossdock.ep._operators import Options, Sizes
from crossdock.ep._placement import Placement
from crossdock.ep._process_group import AllGather, all_gather_of, is_timeout_set, timeout_of
from crossdock.ep._quantized import Tokens, split_quantized
from crossdock.ep._routed import Pending, Routed, combine_by_operator, dispatch_by_operator, receive_directly
from crossdock.ep._torch_modes import active_modes, is_tracing

_STATS = (
    "nodes",
    "sms",
    "buffer_bytes",
    "in_place_combines",
    "relay",
    "proxy_commands",
    "proxy_bytes",
    "nic_targets",
    "failovers",
    "heartbeats",
    "endpoint",
)


class ExpertGroup:
    """Moves tokens to their experts' ranks, and the experts' results back. docs/experts.md is its manual.

    Without a placement, expert `e` lives on rank `e // num_local_experts`. Every rank of the process group
    makes the same calls in the same order. Only the set-up uses the process group, which may be destroyed
    afterwards.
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
        output_hidden: int | None = None,
        num_local_experts: int | None = None,
        max_sms: int | None = None,
        pool_bytes: int | None = None,
        buffer_bytes: int | None = None,
        mask_failures: bool = False,
        node: str | int | None = None,
        relay: str | None = None,
        transports: str | Sequence[str] | None = None,
        listen: str | None = None,
        timeout: float | None = None,
    ) -> None:
        group = self._resolve(process_group)
        options, self.device = _native.ExpertOptions(), torch.device("cpu")
        options.dtype, options.node = dtype_name(dtype), "" if node is None else str(node)
        options.fp8, options.expand, options.mask_failures = bool(fp8), bool(expand), bool(mask_failures)
        options.relay = None if relay is None else str(relay)
        numbers = {
            "num_experts": num_experts,
            "hidden": hidden,
            "top_k": top_k,
            "max_tokens": max_tokens,
            "align": align,
            "max_sms": max_sms,
            "pool_bytes": pool_bytes,
            "buffer_bytes": buffer_bytes,
        }
        # Raising here would leave the other ranks waiting, so the set-up raises any error on every rank.
        for name, number in numbers.items():
            try:
                setattr(options, name, number)
            except TypeError:
                options.argument_error = f"{name} must be a whole number of at most 63 bits, not {number!r}"
        if output_hidden is not None and not _is_count(output_hidden, 1):
            options.argument_error = f"output_hidden must be a positive whole number, not {output_hidden!r}"
        width = options.hidden if output_hidden is None or options.argument_error else int(output_hidden)
        self._model = Model(options.num_experts, options.hidden, width, dtype, bool(fp8))
        if options.hidden > 0:  # The buffers must hold the wider rows.
            options.hidden = max(options.hidden, width)
        try:
            self.device = device_of(device)
            options.set_endpoint(self.device, listen, transports, timeout)
        except (TypeError, ValueError, RuntimeError) as error:
            options.argument_error = f"device, transports, listen or timeout is wrong: {error}"

        self._options, self._waits_for_late_ranks = options, not is_timeout_set(timeout)
        self.num_experts, self.hidden, self.top_k, self.max_tokens = num_experts, hidden, top_k, max_tokens
        self.output_hidden, self.dtype, self.fp8 = width, dtype, bool(fp8)
        self._results = width, dtype
        self._join(group, num_local_experts)

    def _join(self, group: Any, slots: int | None) -> None:
        """Makes a communicator with that many slots on each rank. An error leaves the group as it was."""
        options, experts, ranks = self._options, self._model.num_experts, group.size()
        before = options.rank, options.num_experts, options.argument_error
        least = -(-experts // ranks)
        options.rank, options.num_experts = group.rank(), experts
        if slots is not None and _is_count(slots, least):
            options.num_experts = slots * ranks
        elif slots is not None:
            options.argument_error = (
                f"num_local_experts must be a whole number of at least {least}, "
                f"for {experts} experts on {ranks} ranks, not {slots!r}"
            )
        try:
            self._communicator = Communicator(self._bootstrap_with(group), options, self.device)
        except BaseException:
            options.rank, options.num_experts, options.argument_error = before
            raise
        self.rank, self.num_ranks, self._given_slots = options.rank, ranks, slots
        local = self.num_local_experts = least if slots is None else int(slots)
        self.local_experts = range(experts)[self.rank * local : (self.rank + 1) * local]
        # The engine needs equally many slots on each rank, so the last ranks may have empty ones.
        self._routing = routing = Routing(
            local * ranks, options.top_k, options.max_tokens, options.expand, options.align
        )
        rows = ranks * routing.max_tokens
        if routing.expand:
            rows = rows * min(routing.top_k, local) + local * (routing.align - 1)
        self._sizes = Sizes(
            ranks,
            local,
            routing.top_k,
            self._model.hidden,
            int(routing.expand),
            int(self.fp8),
            rows + -rows % routing.align,
            self._communicator.native_routing(routing).handle_words,
        )
        self._start_exchange()

    def _start_exchange(self) -> None:
        self._exchange = Exchange(self._communicator, self._routing, self._model)
        self._key = self._exchange.new_key()

    def _follow_membership(self) -> None:
        """Makes earlier calls stale, if the communicator has started afresh."""
        if self._exchange.membership is not self._communicator.membership:
            self._exchange.retire()
            self._start_exchange()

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
        placement: Placement | None = None,
        row_weights: bool = False,
        dequantize: bool = False,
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
        placement: Placement | None = None,
        row_weights: bool = False,
        dequantize: bool = False,
        wait: Literal[False],
    ) -> Pending[Routed]: ...
    def dispatch(
        self,
        x: Tokens,
        topk_idx: torch.Tensor,
        topk_weights: torch.Tensor,
        *,
        exact: bool = True,
        placement: Placement | None = None,
        row_weights: bool = False,
        dequantize: bool = False,
        wait: bool = True,
    ) -> Routed | Pending[Routed]:
        """Sends each token to the ranks of its experts. An id of -1 is no expert.

        With `exact=False`, the outputs are sized for the worst case, and nothing waits for the device.
        With `wait=False`, the call only sends, and the `wait` of its result receives.
        With `row_weights`, each row comes with its weight, which the caller applies in place of `combine`.
        With `dequantize`, FP8 rows are converted back to the group's dtype, and gradients flow through them.
        """
        traced = torch.compiler.is_compiling() or (active_modes() and is_tracing())
        scales = table = None
        if isinstance(x, tuple):
            x, scales = x if traced else split_quantized(x, self.device)
            scales = scales[:, None] if scales.ndim == 1 else scales
        elif getattr(x, "dtype", None) is not self.dtype:
            x = self._autocast("x", x, traced)
        if not traced:  # The operator checks too, but torch would first let a subclass take the call over.
            self._exchange.check_tokens(x, scales, topk_idx, topk_weights)
        if placement is not None:
            table = self._table_of(placement)
        exact, wait, row_weights = bool(exact), bool(wait), bool(row_weights)
        weighted = bool(self._sizes.expand) and not row_weights
        routed = Routed(self._key, weighted, self._results)

        trains = torch.is_grad_enabled() and (
            x.requires_grad or topk_weights.requires_grad or (scales is not None and scales.requires_grad)
        )
        if not (traced or trains or dequantize or active_modes()):
            receive = self._exchange.send_tokens(
                x, scales, topk_idx, topk_weights, table, exact, wait, row_weights, may_hold_input=True
            )
            if wait:
                return receive_directly(routed, receive)
            return Pending(partial(receive_directly, routed, receive))

        trains_tokens = trains and x.requires_grad
        if scales is not None and (trains_tokens or (trains and scales.requires_grad)):
            raise ValueError("no gradient flows through quantized rows: detach them and their scales")
        if scales is not None and dequantize:
            raise ValueError("only rows that the group has quantized itself can be dequantized")
        if trains_tokens and self.fp8 and not dequantize:
            raise ValueError("autograd would round the gradient of FP8 rows to FP8: pass dequantize=True")
        flags = exact, row_weights, weighted, dequantize and self.fp8
        options = Options(
            *[int(bool(flag)) for flag in (*flags, trains_tokens, trains and topk_weights.requires_grad)]
        )
        return dispatch_by_operator(
            routed, x, scales, topk_idx, topk_weights, table, self._sizes, options, wait
        )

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
        traced = torch.compiler.is_compiling() or (active_modes() and is_tracing())
        if getattr(expert_output, "dtype", None) is not self.dtype:
            expert_output = self._autocast("expert_output", expert_output, traced)
        if not traced:
            if routed._key is not self._key:
                raise ValueError("`routed` is stale: it comes from another group, or from before rejoin()")
            self._exchange.check_results(expert_output, routed._rows())
        record = routed._record
        if (
            traced
            or record is None
            or (expert_output.requires_grad and torch.is_grad_enabled())
            or active_modes()
        ):
            return combine_by_operator(expert_output, routed, bool(wait))
        receive = self._exchange.send_results(
            expert_output, record, routed._weighted, bool(wait), may_hold_input=True
        )
        return receive() if wait else Pending(receive)

    def _autocast(self, name: str, tensor: torch.Tensor, traced: object) -> torch.Tensor:
        """Under autocast, which chooses the dtypes of a model's tensors, this converts to the group's."""
        if not traced:
            check_tensor(tensor, name)
        converts = tensor.dtype in FLOAT_DTYPES and torch.is_autocast_enabled(self.device.type)
        return tensor.to(self.dtype) if converts else tensor

    def _table_of(self, placement: Placement) -> torch.Tensor:
        if not isinstance(placement, Placement):
            raise TypeError(f"placement must be a Placement, not {type(placement).__name__}")
        if placement._group is not self:
            raise ValueError("the placement is another group's")
        if placement._shape != (self.num_ranks, self.num_local_experts):
            raise ValueError("the placement is from before the ranks or their slots changed: update it")
        return placement._table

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

    def rejoin(
        self, process_group: dist.ProcessGroup | None = None, *, num_local_experts: int | None = None
    ) -> None:
        """Starts afresh, with no rank masked. Every other rank calls this too, or makes a new group.

        The process group may have more or fewer ranks than before, and number them differently.
        """
        group = self._resolve(process_group)
        slots = self._given_slots if num_local_experts is None else num_local_experts
        local = -(-self._model.num_experts // group.size()) if slots is None else slots
        if (group.rank(), group.size(), local) == (self.rank, self.num_ranks, self.num_local_experts):
            self._given_slots = slots
            try:
                self._communicator.rejoin(self._bootstrap_with(group), self._options)
            finally:
                self._follow_membership()
            words = self._communicator.native_routing(self._routing).handle_words
            self._sizes = self._sizes._replace(handle_words=words)
            return
        old = self._exchange
        if open_groups.is_closed(old.communicator.native):
            raise ValueError("the group is closed")
        self._join(group, slots)
        old.retire()
        old.communicator.membership = object()
        if open_groups.is_closed(old.communicator.native):  # A signal handler has closed the group meanwhile.
            self.close()
            raise _native.Cancelled("the group was closed while this call was waiting")
        old.communicator.close()

    def regroup(self) -> None:
        """With `mask_failures`: starts afresh with the ranks that are left, without a process group."""
        try:
            self._communicator.regroup()
        finally:
            self._follow_membership()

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


def _is_count(value: object, least: int) -> bool:
    return isinstance(value, Integral) and least <= int(value) < 2**31
