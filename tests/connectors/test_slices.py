"""What the weight handlers of vLLM and SGLang share, with a small model in place of a server."""

import base64
import contextlib

import pytest
import torch
from crossdock import weights
from crossdock.connectors._reads import Reads
from crossdock.connectors._slices import Slices, require_loaded

VALUES = {"weight": torch.arange(32.0).view(8, 4), "bias": torch.arange(8.0)}


class Rank:
    """The second of two tensor-parallel ranks. It makes the calls that the handlers make."""

    def __init__(self, slices, has_dry_run):
        self.model, self._slices, self._has_dry_run = torch.nn.Linear(4, 4), slices, has_dry_run
        self.first_row = 4

    def update(self, offer):
        self._slices.fetch([base64.b64encode(offer).decode()], [self.model], self._dry_run, [])
        reads = Reads(self._slices.catalog, dry_run=False)
        self._load(reads, self._slices.tensors(reads, "cpu"), self.first_row)
        self._slices.check_load(reads, self.model, lambda _, parameter: reads.writes(parameter))

    def _dry_run(self, catalog):
        if not self._has_dry_run:
            return None
        reads = Reads(catalog, dry_run=True)
        self._load(reads, reads.meta_tensors(), 4)
        require_loaded(self.model, lambda _, parameter: reads.writes(parameter))
        return reads.boxes

    def _load(self, reads, tensors, first_row):
        for name, tensor in tensors:
            with reads:
                getattr(self.model, name).data.copy_(tensor[first_row : first_row + 4])

    def has_its_values(self):
        rows = slice(self.first_row, self.first_row + 4)
        return all(torch.equal(getattr(self.model, name), whole[rows]) for name, whole in VALUES.items())


@pytest.fixture
def slices(monkeypatch):
    monkeypatch.setenv("CROSSDOCK_LISTEN", "127.0.0.1")
    with contextlib.closing(Slices()) as made:
        yield made


@pytest.mark.parametrize("has_dry_run", [True, False])
def test_offers_that_lack_a_parameter_are_refused_even_if_the_dry_run_fails(endpoint, slices, has_dry_run):
    rank = Rank(slices, has_dry_run)
    with weights.Source(endpoint, {"weight": VALUES["weight"]}) as part:
        for version in (1, 2):  # The second update finds the first one's sink.
            with pytest.raises(ValueError, match="no offer has a tensor for the parameter 'bias'"):
                rank.update(part.publish(version))
    with weights.Source(endpoint, VALUES) as whole:
        rank.update(whole.publish(3))
    assert rank.has_its_values()


def test_a_load_that_reads_more_than_its_dry_run_fails_and_the_next_fetches_whole_tensors(endpoint, slices):
    rank = Rank(slices, has_dry_run=True)
    rank.first_row = 2
    with weights.Source(endpoint, VALUES) as source:
        offer = source.publish(1)
        with pytest.raises(RuntimeError, match="than in its dry run"):
            rank.update(offer)
        rank.update(offer)
    assert rank.has_its_values()
