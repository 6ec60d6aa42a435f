import pytest

from connectors.toy_engine import ToyEngine


@pytest.fixture
def engine_class():
    return ToyEngine
