"""Fetching the slices of a version of weights that one rank of a server loads. vLLM and SGLang share this.

A rank fetches its slices into host memory, and only then gives them to the server's own loaders. So a failed
fetch leaves the model as it was, and the server fuses, repacks and quantizes the values as a checkpoint's.
"""

import base64
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

import crossdock
from crossdock import weights
from crossdock.connectors._reads import Box, Catalog, Reads, union, whole_box

# Runs the loaders on meta tensors. Returns what they read, or None if they can't run that way.
DryRun = Callable[[Catalog], dict[str, Box] | None]
# Whether the loaders have given values to the parameter of this name.
IsLoaded = Callable[[str, torch.Tensor], bool]


class Slices:
    """One rank's part of each tensor. They are kept between versions, so that a sink can take deltas."""

    def __init__(self) -> None:
        self.catalog: Catalog = {}
        self._models: Sequence[torch.nn.Module] = ()
        self._boxes: dict[str, Box] = {}
        self._shards: dict[str, weights.Shard] = {}
        self._endpoint: crossdock.Endpoint | None = None
        self._sink: weights.Sink | None = None
        self._had_dry_run = False  # If not, nothing has yet checked that the offers hold every parameter.
        self._trusts_dry_runs = True  # If not, the rank fetches whole tensors.

    def fetch(
        self, offers: Any, models: Sequence[torch.nn.Module], dry_run: DryRun, groups: Sequence[Any]
    ) -> weights.Update:
        """Takes offers in base64. It raises on every rank of the server's `groups` if it fails on one."""
        try:
            if not isinstance(offers, list) or not all(isinstance(offer, str) for offer in offers):
                raise TypeError("offers must be a list of texts in base64")
            decoded = [base64.b64decode(offer, validate=True) for offer in offers]
            sink = self._sink_for(_catalog_of(decoded), models, dry_run)
            update = sink.fetch(decoded, in_place=True).wait()
        except Exception:
            _on_every_rank(False, groups)
            raise
        if not _on_every_rank(True, groups):
            raise crossdock.Error(f"another rank has failed to fetch version {update.version}; see the log")
        return update

    def tensors(self, reads: Reads, device: Any) -> Iterator[tuple[str, torch.Tensor]]:
        """Makes tensors of the whole shapes, one at a time. Only this rank's part of each is filled."""

        def make(name: str) -> torch.Tensor:
            dtype, shape = self.catalog[name]
            tensor = torch.empty(shape, dtype=dtype, device=device)
            tensor[self._boxes[name]] = self._shards[name].tensor
            return tensor

        return reads.tensors(list(self._boxes), make)

    def check_load(self, reads: Reads, model: torch.nn.Module, is_loaded: IsLoaded) -> None:
        """Raises if a real load has read values that were not fetched, or has left a parameter as it was."""
        for name, box in reads.boxes.items():
            if union(box, self._boxes[name]) != self._boxes[name]:
                self._trusts_dry_runs = False
                self._drop_sink()
                raise RuntimeError(
                    f"the server has loaded more of {name!r} than in its dry run, so the model's weights are "
                    "now wrong; repeat the update, which will fetch whole tensors"
                )
        if not self._had_dry_run:
            require_loaded(model, is_loaded)

    def close(self) -> None:
        self._drop_sink()
        if self._endpoint is not None:
            self._endpoint.close()
            self._endpoint = None

    def _sink_for(self, catalog: Catalog, models: Sequence[torch.nn.Module], dry_run: DryRun) -> weights.Sink:
        if self._sink is not None and (self._models, self.catalog) == (models, catalog):
            return self._sink
        read = dry_run(catalog)
        self._drop_sink()
        self._had_dry_run = read is not None
        if read is not None and self._trusts_dry_runs:
            self._boxes = {name: read[name] for name in catalog if name in read}
        else:
            self._boxes = {name: whole_box(shape) for name, (_, shape) in catalog.items()}
        for name, box in self._boxes.items():
            dtype, shape = catalog[name]
            tensor = torch.empty([part.stop - part.start for part in box], dtype=dtype, device="cpu")
            self._shards[name] = weights.Shard(tensor, shape, [part.start for part in box])
        self._models, self.catalog = models, catalog
        self._endpoint = self._endpoint or crossdock.Endpoint()
        self._sink = weights.Sink(self._endpoint, self._shards)
        return self._sink

    def _drop_sink(self) -> None:
        if self._sink is not None:
            self._sink.close()
        self._sink, self._shards = None, {}


def require_loaded(model: torch.nn.Module, is_loaded: IsLoaded) -> None:
    """Raises ValueError if the offers lack a parameter, which would keep an older version's values."""
    for name, parameter in model.named_parameters():
        # A server makes some parameters itself, such as the scales of its cache.
        if name.endswith(("weight", "bias")) and not is_loaded(name, parameter):
            raise ValueError(f"no offer has a tensor for the parameter {name!r}")


def _on_every_rank(fetched: bool, groups: Sequence[Any]) -> bool:
    """The ranks of a model load a version only if all have it, or they would serve a mix of versions."""
    flag = torch.tensor([int(fetched)], device="cpu")
    for group in groups:
        if group.world_size > 1:
            torch.distributed.all_reduce(flag, torch.distributed.ReduceOp.MIN, group.cpu_group)
    return bool(flag)


def _catalog_of(offers: list[bytes]) -> Catalog:
    """The names are in the order of their layers, so that a server finishes each layer before the next."""
    found, catalog = weights.tensors_in(offers), {}
    for name in sorted(found, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(9), name)):
        dtype, shape = found[name]
        if not isinstance(known := vars(torch).get(dtype), torch.dtype):
            raise ValueError(f"{name!r} is offered as {dtype!r}, which torch lacks")
        catalog[name] = known, shape
    return catalog
