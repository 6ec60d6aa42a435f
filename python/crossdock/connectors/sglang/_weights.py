"""Loads a version of `crossdock.weights` into one rank of SGLang, through the model's own loaders."""

import contextlib
import logging
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from sglang.srt.runtime_context import get_parallel

from crossdock.connectors._reads import Box, Catalog, Reads
from crossdock.connectors._slices import Slices, require_loaded

log = logging.getLogger(__package__)

# torch says this when code needs the values of a meta tensor, or assigns one to a real tensor's `data`.
_NEEDS_VALUES = re.compile(r"\bmeta\b|incompatible tensor type", re.IGNORECASE)


def update_weights(context: Any, payload: dict[str, Any]) -> list[Any]:
    """Returns no tensors, which tells SGLang that they are loaded. It would want all of them at once."""
    runners = [runner for _, runner in context.runners]
    slices = context.state.setdefault("crossdock", Slices())
    models = [runner.model for runner in runners]
    # Pipeline stages take the request one after another, so only one stage's ranks can agree.
    groups = [get_parallel().tp_group]
    update = slices.fetch(payload.get("offers"), models, partial(_dry_run, runners), groups)
    reads = Reads(slices.catalog, dry_run=False)
    addresses = {name: parameter.data_ptr() for name, parameter in models[0].named_parameters()}
    for runner in runners:
        tensors = slices.tensors(reads, runner.device)
        with reads:
            loaded, message = runner.weight_updater.load_weights_from_distributed(tensors)
        if not loaded:
            raise RuntimeError(message)
    # A loader may also replace a parameter's data.
    slices.check_load(
        reads, models[0], lambda name, its: reads.writes(its) or its.data_ptr() != addresses.get(name)
    )
    log.info("Loaded version %d, for which %d bytes were moved", update.version, update.nbytes)
    return []


def _dry_run(runners: list[Any], catalog: Catalog) -> dict[str, Box] | None:
    reads = Reads(catalog, dry_run=True)
    for runner in runners:
        try:
            with runner.weight_updater.weight_scope(), _restored(runner.model), reads:
                runner.model.load_weights(reads.meta_tensors())
        except RuntimeError as error:
            if not isinstance(error, NotImplementedError) and not _NEEDS_VALUES.search(str(error)):
                raise
            log.warning("This rank fetches whole tensors, because a dry run of its loaders failed: %s", error)
            return None
        if runner is runners[0]:  # A draft model that follows it may have weights of its own.
            require_loaded(runner.model, lambda _, parameter: reads.writes(parameter))
    return reads.boxes


@contextlib.contextmanager
def _restored(model: torch.nn.Module) -> Iterator[None]:
    """Undoes what a dry run assigns to the model's modules, since a loader may keep a meta tensor there."""
    modules = list(model.modules())
    tables: list[dict[str, Any]] = [
        table for module in modules for table in (vars(module), module._parameters, module._buffers)
    ]
    copies = [dict(table) for table in tables]
    parameters = [(parameter, parameter.data) for parameter in model.parameters()]
    try:
        yield
    finally:
        for module in modules:
            # Such a loader holds one tensor of a fused pair until the other comes.
            if hasattr(module, "discard_pending_weight_halves"):
                module.discard_pending_weight_halves()  # type: ignore[operator]
        for table, copy in zip(tables, copies, strict=True):
            table.clear()
            table.update(copy)
        for parameter, data in parameters:
            parameter.data = data
