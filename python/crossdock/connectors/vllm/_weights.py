"""vLLM's weight-transfer engine "crossdock". docs/weights.md is the user's guide.

A rank fetches its slices into host memory, and only then gives them to vLLM's own loaders. So a failed fetch
leaves the model as it was, and vLLM fuses, repacks and quantizes the values as it would a checkpoint's.
"""

import base64
import re
from dataclasses import dataclass
from typing import Any

import torch
from vllm.distributed import parallel_state
from vllm.distributed.weight_transfer import base
from vllm.logger import init_logger
from vllm.model_executor.model_loader.reload import layerwise, utils

import crossdock
from crossdock import weights
from crossdock.connectors.vllm._slices import Box, Catalog, Reads, union, whole_box

# vLLM shows only the loggers under its own name.
log = init_logger("vllm.crossdock.weights")


@dataclass
class InitInfo(base.WeightTransferInitInfo):
    pass


@dataclass
class UpdateInfo(base.WeightTransferUpdateInfo):
    offers: list[str]  # In base64.


class _Slices:
    """One model's part of the tensors of one catalog, and the sink that fills them."""

    def __init__(
        self, endpoint: crossdock.Endpoint, model: torch.nn.Module, catalog: Catalog, boxes: dict[str, Box]
    ) -> None:
        self.model, self.catalog, self.boxes = model, catalog, boxes
        self.shards = {}
        for name, box in boxes.items():
            dtype, shape = catalog[name]
            tensor = torch.empty([part.stop - part.start for part in box], dtype=dtype, device="cpu")
            self.shards[name] = weights.Shard(tensor, shape, [part.start for part in box])
        self.sink = weights.Sink(endpoint, self.shards)

    def whole(self, name: str, device: torch.device) -> torch.Tensor:
        """A tensor of the whole shape, of which only this rank's part is filled."""
        dtype, shape = self.catalog[name]
        tensor = torch.empty(shape, dtype=dtype, device=device)
        tensor[self.boxes[name]] = self.shards[name].tensor
        return tensor


class CrossdockWeightTransferEngine(base.WeightTransferEngine):
    init_info_cls, update_info_cls = InitInfo, UpdateInfo

    _endpoint: crossdock.Endpoint | None = None
    _slices: _Slices | None = None
    # Whether a dry run tells what the loaders read. If not, the rank fetches whole tensors.
    _trusts_dry_runs = True

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        """An offer says where its source is, so there is no group to set up."""

    def start_weight_update(self) -> None:
        """The reload starts only once the values are here."""

    def finish_weight_update(self) -> None:
        """`receive_weights` has finished the reload."""

    def receive_weights(self, update_info: UpdateInfo) -> None:
        try:
            offers = [base64.b64decode(offer, validate=True) for offer in update_info.offers]
            slices = self._slices_for(_catalog_of(offers))
            update = slices.sink.fetch(offers, in_place=True).wait()
        except Exception:
            _on_every_rank(False)
            raise
        if not _on_every_rank(True):
            raise crossdock.Error(f"another rank has failed to fetch version {update.version}; see the log")
        reads = Reads(slices.catalog, dry_run=False)
        tensors = reads.tensors(list(slices.boxes), lambda name: slices.whole(name, self.device))
        layerwise.initialize_layerwise_reload(self.model)
        try:
            with reads:
                self.model.load_weights(tensors)
        finally:
            with reads:
                layerwise.finalize_layerwise_reload(self.model, self.model_config)
        for name, box in reads.boxes.items():
            if union(box, slices.boxes[name]) != slices.boxes[name]:
                self._trusts_dry_runs = False
                self._drop_slices()
                raise RuntimeError(
                    f"vLLM has loaded more of {name!r} than in its dry run, so the model's weights are now "
                    "wrong; repeat the update, which will fetch whole tensors"
                )
        log.info("Loaded version %d, for which %d bytes were moved", update.version, update.nbytes)

    def shutdown(self) -> None:
        self._drop_slices()
        if self._endpoint is not None:
            self._endpoint.close()
            self._endpoint = None

    def _drop_slices(self) -> None:
        if self._slices is not None:
            self._slices.sink.close()
            self._slices = None

    def _slices_for(self, catalog: Catalog) -> _Slices:
        if self._slices is None or self._slices.model is not self.model or self._slices.catalog != catalog:
            boxes = self._find_boxes(catalog)
            self._drop_slices()
            self._endpoint = self._endpoint or crossdock.Endpoint()
            self._slices = _Slices(self._endpoint, self.model, catalog, boxes)
        return self._slices

    def _find_boxes(self, catalog: Catalog) -> dict[str, Box]:
        """Raises ValueError if the catalog lacks a parameter, which would keep an older version's values."""
        reads, parameters = Reads(catalog, dry_run=True), [name for name, _ in self.model.named_parameters()]
        try:
            loaded = _dry_run(self.model, reads, catalog)
        except NotImplementedError as error:  # A loader needs the values of a meta tensor.
            log.warning("This rank fetches whole tensors, because a dry run of its loaders failed: %s", error)
            loaded, self._trusts_dry_runs = None, False
        for name in parameters if loaded is not None else ():
            # vLLM makes some parameters itself, such as the scales of its cache.
            if name not in loaded and name.endswith(("weight", "bias")):
                raise ValueError(f"no offer has a tensor for the parameter {name!r}")
        if self._trusts_dry_runs:
            return {name: reads.boxes[name] for name in catalog if name in reads.boxes}
        return {name: whole_box(shape) for name, (_, shape) in catalog.items()}


def _on_every_rank(fetched: bool) -> bool:
    """The ranks of a model load a version only if all have it, or they would serve a mix of versions."""
    flag = torch.tensor([int(fetched)], device="cpu")
    for group in (parallel_state.get_tp_group(), parallel_state.get_pp_group()):
        if group.world_size > 1:
            torch.distributed.all_reduce(flag, torch.distributed.ReduceOp.MIN, group.cpu_group)
    return bool(flag)


def _catalog_of(offers: list[bytes]) -> Catalog:
    """The names are in the order of their layers, so that vLLM finishes each layer before the next."""
    found, catalog = weights.tensors_in(offers), {}
    for name in sorted(found, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(9), name)):
        dtype, shape = found[name]
        if not isinstance(known := vars(torch).get(dtype), torch.dtype):
            raise ValueError(f"{name!r} is offered as {dtype!r}, which torch lacks")
        catalog[name] = known, shape
    return catalog


def _dry_run(model: Any, reads: Reads, catalog: Catalog) -> Any:
    """Runs the model's loaders on meta tensors, and puts its own tensors back. Returns the loaded names."""
    layerwise.initialize_layerwise_reload(model)
    try:
        for layer in model.modules():
            # The wrapped loaders would process a layer as soon as it is full.
            for tensor in utils.get_layer_tensors(layer).values():
                if hasattr(tensor, "weight_loader"):
                    tensor.weight_loader = layerwise._get_original_loader(tensor)

        def make(name: str) -> torch.Tensor:
            return torch.empty(catalog[name][1], dtype=catalog[name][0], device="meta")

        with reads:
            return model.load_weights(reads.tensors(list(catalog), make))
    finally:
        for layer in model.modules():
            if (info := layerwise.get_layerwise_info(layer)).kernel_tensors is not None:
                layerwise._place_kernel_tensors(layer, info)
            info.reset()
        model._do_torchao_reload = model._original_do_torchao_reload
