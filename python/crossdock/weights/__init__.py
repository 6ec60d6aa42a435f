"""Moves a trainer's weights to its inference ranks, version by version, whatever their shardings.

docs/weights.md is the manual, and docs/internals/weights.md explains the modules.
"""

from crossdock.weights._offer import tensors_in
from crossdock.weights._registry import Registry
from crossdock.weights._shards import Fp8Shard, Shard
from crossdock.weights._sink import Sink
from crossdock.weights._source import Source
from crossdock.weights._update import Update

__all__ = ["Fp8Shard", "Registry", "Shard", "Sink", "Source", "Update", "tensors_in"]
