"""The public classes, and the checks on what users give them."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Generic, Literal, TypeVar, overload

import torch
import torch.distributed as dist

from crossdock import _native
from crossdock._runtime.tensors import dtype_name
from crossdock.ep._autograd import Combined, Dispatched, Unchanged, edge_to, values_of
from crossdock.ep._calls import Arrival, Dispatch, Quantize, combine
from crossdock.ep._checks import require
from crossdock.ep._modes import active_modes, shown_to_modes
from crossdock.ep._process_group import AllGather, all_gather_of, is_timeout_set, timeout_of
from crossdock.ep._rank import Rank, Routing, device_of

Result = TypeVar("Result")

_IDS = torch.int64, torch.int32
_WEIGHTS = torch.float32, torch.bfloat16, torch.float16


class Pending(Generic[Result]):
    """A call that has sent, and has yet to receive. Every one must be waited for."""

    def __init__(self, receive: Callable[[], Result]) -> None:
        self._receive: Callable[[], Result] | None = receive

    def wait(self) -> Result:
        """On a GPU it queues the second half, and blocks only for exact sizes."""
        if self._receive is not None:
            self._result = self._receive()
            self._receive = None
        return self._result


class Routed:
    """The tokens that have come to this rank's experts. docs/experts.md describes the fields."""

    def __init__(
        self,
        rank: Rank,
        arrival: Arrival,
        weights: torch.Tensor,
        weights_as_sent: Unchanged,
        dtype: torch.dtype,
    ) -> None:
        self.tokens = arrival.tokens
        self.scales = arrival.scales
        self.counts = arrival.counts
        self.offsets = arrival.offsets
        self.topk_idx = arrival.topk_idx
        self.topk_weights = arrival.topk_weights
        self._rank, self._route, self._dtype, self._width = (
            rank,
            arrival.route,
            dtype,
            arrival.tokens.shape[1],
        )
        self._weights = weights if arrival.route.routing.expand else None
        self._weights_as_sent = weights_as_sent
        self._tracked: tuple[torch.Tensor | None, ...] = ()

    @cached_property
    def output(self) -> torch.Tensor:
        """Room for the experts' results. With `expand=False`, peers read them there, which saves a copy."""
        if active_modes():  # which must see where the results that they may keep are put
            return self._rank.empty(self._dtype, self._route.rows, self._width)
        return self._rank.mapped_rows(self._route, self._width, self._dtype)


class ExpertGroup:
    """Moves tokens to their experts' ranks, and their results back.

    Expert `e` lives on rank `e // (num_experts / ranks)`. Every rank of the process group makes the same
    calls in the same order. The process group only carries tickets, and may be destroyed afterwards.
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
        members = self._members(process_group)
        options, self.device = _native.ExpertOptions(), torch.device("cpu")
        options.rank, options.dtype, options.node = (
            members.rank(),
            dtype_name(dtype),
            "" if node is None else str(node),
        )
        numbers = {
            "num_experts": num_experts,
            "hidden": hidden,
            "top_k": top_k,
            "max_tokens": max_tokens,
            "align": align,
        }
        numbers_or_none = {"max_sms": max_sms, "pool_bytes": pool_bytes}
        options.fp8, options.expand, options.mask_failures = bool(fp8), bool(expand), bool(mask_failures)
        # An objection is raised by every rank, where an exception here would leave the others waiting.
        for name, number in (numbers | numbers_or_none).items():
            try:
                setattr(options, name, number)
            except TypeError:
                options.objection = f"{name} must be a whole number of at most 63 bits, not {number!r}"
        try:
            self.device = device_of(device)
            options.set_endpoint(self.device, listen, transports, timeout)
        except (TypeError, ValueError, RuntimeError) as error:
            options.objection = f"device, transports, listen or timeout is wrong: {error}"

        self._options, self._waits_for_late_ranks = options, not is_timeout_set(timeout)
        self._rank = Rank(self._exchange_through(members), options, self.device)
        self._routing = Routing(
            options.num_experts, options.top_k, options.max_tokens, options.expand, options.align
        )
        self.rank, self.num_ranks = self._rank.index, self._rank.ranks
        self.num_local_experts = options.num_experts // self.num_ranks
        self.num_experts, self.hidden, self.top_k, self.max_tokens = num_experts, hidden, top_k, max_tokens
        self.dtype, self.fp8 = dtype, bool(fp8)

    def _exchange_through(self, members: Any) -> AllGather:
        """Takes the process group's timeout, too."""
        if self._waits_for_late_ranks:
            self._options.set_late_timeout(timeout_of(members, self.device))
        return all_gather_of(members, self.device)

    @staticmethod
    def _members(process_group: dist.ProcessGroup | None) -> Any:
        members = dist.group.WORLD if process_group is None else process_group
        if not hasattr(members, "allgather"):
            raise ValueError(
                "this process is in no process group: call torch.distributed.init_process_group first"
            )
        return members

    @overload
    def dispatch(
        self,
        x: torch.Tensor,
        topk_idx: torch.Tensor,
        topk_weights: torch.Tensor,
        *,
        exact: bool = True,
        wait: Literal[True] = True,
    ) -> Routed: ...
    @overload
    def dispatch(
        self,
        x: torch.Tensor,
        topk_idx: torch.Tensor,
        topk_weights: torch.Tensor,
        *,
        exact: bool = True,
        wait: Literal[False],
    ) -> Pending[Routed]: ...
    def dispatch(
        self,
        x: torch.Tensor,
        topk_idx: torch.Tensor,
        topk_weights: torch.Tensor,
        *,
        exact: bool = True,
        wait: bool = True,
    ) -> Routed | Pending[Routed]:
        """Sends each token to its experts; -1 is none.

        With `exact=False` the rows are the worst case, and nothing waits for the device.
        With `wait=False` it only sends.
        """
        require("x", x, (None, self.hidden), (self.dtype,), self.device)
        choices = x.shape[0], self.top_k
        require("topk_idx", topk_idx, choices, _IDS, self.device)
        require("topk_weights", topk_weights, choices, _WEIGHTS, self.device)
        rank, tracks = self._rank, torch.is_grad_enabled()
        if tracks and x.requires_grad and self.fp8:
            raise ValueError("no gradient flows through FP8: detach x, or make the group with fp8=False")
        tracks &= x.requires_grad or (topk_weights.requires_grad and not self._routing.expand)
        quantize = Quantize.PLAIN if self.fp8 else Quantize.NO
        sent = Dispatch(
            rank,
            self._routing,
            x,
            topk_idx,
            topk_weights,
            exact=bool(exact),
            fused=bool(wait),
            quantize=quantize,
        )

        if tracks and not wait:
            x = edge_to(x)
        if torch.is_grad_enabled() and topk_weights.requires_grad:
            topk_weights = edge_to(topk_weights)
        as_sent = Unchanged(topk_weights=topk_weights)

        def finish() -> Routed:
            arrival = sent.receive()
            routed = Routed(rank, arrival, topk_weights, as_sent, self.dtype)
            if tracks:
                if topk_weights.requires_grad:
                    as_sent.check()
                routed.tokens, routed.topk_weights = routed._tracked = Dispatched.apply(
                    x, topk_weights, rank, arrival, not wait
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
        """Each of this rank's tokens: its experts' results, summed by their weights."""
        if not isinstance(routed, Routed):
            raise TypeError(
                f"routed must be what dispatch() or its wait() returned, not {type(routed).__name__}"
            )
        rank, route, weights = self._rank, routed._route, routed._weights
        require("expert_output", expert_output, (route.rows, self.hidden), (self.dtype,), self.device)
        inputs = expert_output, weights, *routed._tracked
        tracks = torch.is_grad_enabled() and any(
            tensor is not None and tensor.requires_grad for tensor in inputs
        )
        trains_weights = tracks and weights is not None and weights.requires_grad
        if trains_weights:
            routed._weights_as_sent.check()
        receive = combine(rank, expert_output, route, weighted=True, fused=bool(wait))
        if not tracks:
            return shown_to_modes(receive()) if wait else Pending(lambda: shown_to_modes(receive()))
        values = None
        if trains_weights:
            values = expert_output.detach() if wait else values_of(expert_output)
        as_sent = Unchanged(expert_output=values)
        edges = [tensor if wait or tensor is None else edge_to(tensor) for tensor in inputs[:2]]

        def finish() -> torch.Tensor:
            output: torch.Tensor = Combined.apply(*edges, values, rank, route, receive, not wait, *inputs[2:])  # type: ignore[no-untyped-call]
            as_sent.check()
            return shown_to_modes(output)

        return finish() if wait else Pending(finish)

    def check(self) -> None:
        """Raises if a round has failed, naming the rank. It doesn't wait for the device."""
        self._rank.native.check()

    @property
    def masked(self) -> list[int]:
        """The ranks that this one goes on without."""
        return list(self._rank.native.facts()["masked"])

    def stats(self) -> dict[str, Any]:
        """Every rank's node, and this rank's SMs, buffers and traffic."""
        facts = self._rank.native.facts()
        return {name: facts[name] for name in ("nodes", "sms", "buffer_bytes", "proxy_commands", "endpoint")}

    def rejoin(self, process_group: dist.ProcessGroup | None = None) -> None:
        """Starts afresh, with no rank masked. Every other rank calls this too, or makes a new group."""
        members = self._members(process_group)
        if (members.rank(), members.size()) != (self.rank, self.num_ranks):
            raise ValueError(
                f"in the new process group this must be rank {self.rank} of {self.num_ranks}, as before"
            )
        self._rank.rejoin(self._exchange_through(members), self._options)

    def close(self) -> None:
        """Waits up to the timeout for queued calls, and for the ranks that map this one's memory to close."""
        self._rank.close()

    def __enter__(self) -> "ExpertGroup":
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is KeyboardInterrupt:
            self._rank.native.interrupt()
        self.close()
