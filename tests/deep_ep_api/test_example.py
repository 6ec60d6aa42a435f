"""The example that uses DeepEP's calls."""

import pytest
from ep.programs import torchrun


@pytest.mark.slow
def test_the_example_gets_its_sums():
    assert torchrun("deep_ep_layer.py").count("sums are right") == 2
