"""The connector's side in vLLM's scheduler. It takes vLLM's requests and blocks, but imports no vLLM."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

from crossdock._runtime.arguments import as_seconds
from crossdock.connectors.vllm import _prompts
from crossdock.connectors.vllm._discovery import Publisher, fetch_manifests, load_key
from crossdock.connectors.vllm._groups import NULL_BLOCK, Group, Kind, Tables
from crossdock.connectors.vllm._loads import Loads
from crossdock.connectors.vllm._messages import Places, Report, Step
from crossdock.connectors.vllm._params import Signer
from crossdock.connectors.vllm._prefills import Prefills

log = logging.getLogger(__package__)

FETCH_SECONDS = 10.0


@dataclass(frozen=True)
class Settings:
    """vLLM's `kv_connector_extra_config`."""

    key_file: str | None = None
    lease: float = 30.0

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Settings":
        known = [field.name for field in fields(cls)]
        if unknown := given.keys() - set(known):
            raise ValueError(f"CrossdockConnector has the settings {known}, and not {min(unknown)!r}")
        settings = cls(**given)
        if not 1 <= as_seconds(settings.lease, "the lease") <= 86400:
            raise ValueError(f"the lease must be from 1 to 86,400 seconds, not {settings.lease}")
        return settings


class _Pool:
    """A pin is one more reference to a block, such as a second request with the same prefix would hold."""

    def __init__(self, manager: Any) -> None:
        self._manager = manager
        self._groups = manager.coordinator.single_type_managers

    def tables(self, request: str) -> Tables:
        return tuple(self._manager.get_block_ids(request))

    def dropped_tokens(self, group: int, tokens: int) -> int:
        return int(self._groups[group].get_num_skipped_tokens(tokens))

    def pin(self, places: Places) -> None:
        for group, place in places.items():
            pool = self._groups[group].block_pool
            pool.touch([pool.blocks[id] for id in place.table if id != NULL_BLOCK])

    def unpin(self, places: Places) -> None:
        """The end of a prompt is freed first, so that the prefix cache evicts it first."""
        for group, place in places.items():
            pool = self._groups[group].block_pool
            pool.free_blocks([pool.blocks[id] for id in reversed(place.table) if id != NULL_BLOCK])


class Scheduler:
    """Only the engine's loop may call these methods. None of them waits for a peer."""

    def __init__(
        self,
        settings: Settings,
        groups: Mapping[int, Group],
        *,
        ranks: int,
        prefills: bool,
        decodes: bool,
        lookahead: int = 0,
    ) -> None:
        """`lookahead` is the number of tokens at a prompt's end whose cache a draft model rewrites."""
        self._key = load_key(settings.key_file)
        self._signer = Signer(self._key)
        self._groups = groups
        self._is_prefiller = prefills
        # A state can't be wound back, so the prefiller must stop where the decoder goes on.
        self._left_out = max(lookahead, any(group.kind is Kind.STATE for group in groups.values()))
        fetch = partial(fetch_manifests, key=self._key, timeout=FETCH_SECONDS)
        self._loads = Loads(self._signer, fetch, groups, ranks, can_load=decodes)
        self._publisher: Publisher | None = None
        self._prefills: Prefills | None = None
        self._prefilling: dict[str, Any] = {}  # vLLM's requests.

    @property
    def busy(self) -> bool:
        return self._loads.busy or (self._prefills is not None and self._prefills.busy)

    def start(self, manifests: Sequence[bytes], manager: Any) -> None:
        """vLLM calls this again after sleep, which changes no manifest."""
        if self._is_prefiller and self._publisher is None:
            self._publisher = Publisher(self._key, manifests)
            self._prefills = Prefills(self._signer, self._publisher.prefiller, self._groups, _Pool(manager))

    def close(self) -> None:
        if self._publisher is not None:
            self._publisher.close()

    def add(self, request: Any) -> None:
        if not isinstance(request.kv_transfer_params, dict):
            request.kv_transfer_params = None  # vLLM's scheduler would fail on anything else.
            return
        # The samples of one prompt may share one dict.
        params = request.kv_transfer_params = dict(request.kv_transfer_params)
        if params.get("do_remote_prefill"):
            tokens = _prompts.tokens_to_hand_off(request, self._left_out)
            params["do_remote_prefill"] = tokens > 0 and self._loads.add(
                request.request_id, params, _prompts.digest(request, tokens), tokens
            )
        elif params.get("do_remote_decode"):
            self._add_prefill(request, params)

    def tokens_to_load(self, request: Any, cached: int) -> int | None:
        return self._loads.tokens_to_load(request.request_id, cached)

    def on_allocated(self, request: Any, blocks: Any, count: int) -> None:
        if request.kv_transfer_params and request.kv_transfer_params.get("do_remote_prefill"):
            request.kv_transfer_params["do_remote_prefill"] = False  # vLLM reads this to foresee loads.
            self._loads.on_allocated(request.request_id, blocks.get_block_ids(), count)

    def build_step(self, output: Any) -> Step:
        step = Step()
        self._loads.fill(step)
        step.awaits_push = not output.num_scheduled_tokens and self._loads.awaits_only_pushes
        if self._prefills is not None:
            self._prefills.preempt(output.preempted_req_ids or ())
            self._prefills.fill(step, output.num_scheduled_tokens, self._computed_tokens)
        return step

    def on_results(self, loaded: set[str] | None, report: Report | None) -> None:
        self._loads.on_loaded(loaded or ())
        if report is not None:
            self._loads.on_started(report.started_prefills)
            if self._prefills is not None:
                self._prefills.on_ended(report.ended_offers)

    def finish(self, request: Any, succeeded: bool) -> dict[str, Any] | None:
        self._loads.finish(request.request_id)
        self._prefilling.pop(request.request_id, None)
        return self._prefills.finish(request.request_id, succeeded) if self._prefills else None

    def _add_prefill(self, request: Any, params: dict[str, Any]) -> None:
        if self._prefills is None:
            log.warning("request %s is not handed off: the kv_role is kv_consumer", request.request_id)
        elif request.max_tokens != 1:  # Later steps would change the states that are on offer.
            log.warning("request %s is not handed off: a prefill needs max_tokens=1", request.request_id)
        elif tokens := _prompts.tokens_to_hand_off(request, self._left_out):
            self._prefills.add(request.request_id, params, _prompts.digest(request, tokens), tokens)
            self._prefilling[request.request_id] = request
            if self._left_out:
                _prompts.shorten(request, tokens)

    def _computed_tokens(self, request: str) -> int:
        return int(self._prefilling[request].num_computed_tokens)
