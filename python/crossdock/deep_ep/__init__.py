"""DeepEP's API, on the kernels of `crossdock.ep`. docs/deep-ep.md says what differs."""

from crossdock._runtime.extras import needs_extra

with needs_extra(__name__, "torch"):
    import torch

from crossdock.deep_ep import utils
from crossdock.deep_ep._buffer import Buffer
from crossdock.deep_ep._config import Config
from crossdock.deep_ep._elastic import ElasticBuffer, get_logical_domain_size, get_physical_domain_size
from crossdock.deep_ep._handle import EPHandle
from crossdock.deep_ep.utils import EventHandle, EventOverlap

# This is the version of DeepEP whose API the package follows, since programs choose their calls by it.
__version__ = "2.1.0"

topk_idx_t = torch.int64

__all__ = [
    "Buffer",
    "Config",
    "EPHandle",
    "ElasticBuffer",
    "EventHandle",
    "EventOverlap",
    "get_logical_domain_size",
    "get_physical_domain_size",
    "topk_idx_t",
    "utils",
]
