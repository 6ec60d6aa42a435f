"""A staging buffer is as large as a model, so it is freed at once, and not by the garbage collector."""

import contextlib
import gc

import crossdock
import numpy as np
import pytest
from crossdock import weights
from harness.waiting import eventually


@pytest.fixture(autouse=True)
def no_garbage_collection():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("ending", [type(None), crossdock.AccessDenied, crossdock.Cancelled])
def test_an_update_that_is_kept_holds_none_of_a_closed_sinks_memory(ranks, before_bucket, ending, in_place):
    endpoint, values = ranks.endpoint(), np.ones((1024, 1024), np.float16)
    with weights.Source(ranks.endpoint(), {"w": values}) as source:
        offer = source.publish(1)
        with weights.Sink(endpoint, {"w": np.zeros_like(values)}) as sink:
            if ending is crossdock.AccessDenied:
                before_bucket(1, lambda: source.retire(1))
            elif ending is crossdock.Cancelled:
                before_bucket(1, lambda: eventually(lambda: sink._update._fetch.cancelled))
            update = sink.fetch([offer], in_place=in_place)
            if ending is crossdock.Cancelled:
                update.cancel()
            with contextlib.suppress(crossdock.Error):
                update.commit()
            assert type(update.error) is ending
            assert endpoint.stats()["regions"] > 0
    assert eventually(lambda: endpoint.stats()["regions"] == 0)
