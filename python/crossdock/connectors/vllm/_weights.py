"""vLLM's weight-transfer engine "crossdock". docs/weights.md is the user's guide."""

from dataclasses import dataclass
from typing import Any

from vllm.distributed import parallel_state
from vllm.distributed.weight_transfer import base
from vllm.logger import init_logger
from vllm.model_executor.model_loader.reload import layerwise, utils

from crossdock.connectors._reads import Box, Catalog, Reads
from crossdock.connectors._slices import Slices, require_loaded

# vLLM shows only the loggers under its own name.
log = init_logger("vllm.crossdock.weights")


@dataclass
class InitInfo(base.WeightTransferInitInfo):
    pass


@dataclass
class UpdateInfo(base.WeightTransferUpdateInfo):
    offers: list[str]  # In base64.


class CrossdockWeightTransferEngine(base.WeightTransferEngine):
    init_info_cls, update_info_cls = InitInfo, UpdateInfo

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._slices = Slices()

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        """An offer says where its source is, so there is no group to set up."""

    def start_weight_update(self) -> None:
        """The reload starts only once the values are here."""

    def finish_weight_update(self) -> None:
        """`receive_weights` has finished the reload."""

    def receive_weights(self, update_info: UpdateInfo) -> None:
        groups = parallel_state.get_tp_group(), parallel_state.get_pp_group()
        update = self._slices.fetch(update_info.offers, [self.model], self._find_boxes, groups)
        reads = Reads(self._slices.catalog, dry_run=False)
        tensors = self._slices.tensors(reads, self.device)
        layerwise.initialize_layerwise_reload(self.model)
        try:
            with reads:
                loaded = self.model.load_weights(tensors)
        finally:
            with reads:
                layerwise.finalize_layerwise_reload(self.model, self.model_config)
        self._slices.check_load(reads, self.model, lambda name, _: loaded is None or name in loaded)
        log.info("Loaded version %d, for which %d bytes were moved", update.version, update.nbytes)

    def shutdown(self) -> None:
        self._slices.close()

    def _find_boxes(self, catalog: Catalog) -> dict[str, Box] | None:
        reads = Reads(catalog, dry_run=True)
        try:
            loaded = _dry_run(self.model, reads)
        except NotImplementedError as error:  # A loader needs the values of a meta tensor.
            log.warning("This rank fetches whole tensors, because a dry run of its loaders failed: %s", error)
            return None
        if loaded is not None:
            require_loaded(self.model, lambda name, _: name in loaded)
        return reads.boxes


def _dry_run(model: Any, reads: Reads) -> Any:
    """Runs the model's loaders on meta tensors, and puts its own tensors back. Returns the loaded names."""
    layerwise.initialize_layerwise_reload(model)
    try:
        for layer in model.modules():
            # The wrapped loaders would process a layer as soon as it is full.
            for tensor in utils.get_layer_tensors(layer).values():
                if hasattr(tensor, "weight_loader"):
                    tensor.weight_loader = layerwise._get_original_loader(tensor)
        with reads:
            return model.load_weights(reads.meta_tensors())
    finally:
        for layer in model.modules():
            if (info := layerwise.get_layerwise_info(layer)).kernel_tensors is not None:
                layerwise._place_kernel_tensors(layer, info)
            info.reset()
        model._do_torchao_reload = model._original_do_torchao_reload
