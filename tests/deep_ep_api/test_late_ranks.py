"""A buffer waits for a rank that is late but alive."""

import time
from dataclasses import replace
from unittest import mock

from ep.faults import SHORT_TIMEOUT

from deep_ep_api.member import SPEC, check, rank_program, run_slabs


@rank_program
def come_late_to_a_call_and_to_a_growth(member):
    # The buffer then uses its default timeout, which is made short.
    with (
        mock.patch("crossdock.deep_ep._resizable.is_timeout_set", return_value=False),
        mock.patch("crossdock.deep_ep._resizable.DEFAULT_TIMEOUT", SHORT_TIMEOUT["cpu"]),
    ):
        buffer = member.buffer()
    x, ids, weights = member.make_batches(0)
    for most, delay in ((20, 0), (20, 1.3), (40, 1.3)):
        time.sleep(delay * SHORT_TIMEOUT["cpu"] * member.rank)
        rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, most, 12, use_fp8=False)
        output = buffer.low_latency_combine(run_slabs(member, rows), ids, weights, handle)[0]
        check(output, member.weighted_sum(x))


def test_a_late_rank_is_waited_for_in_a_call_and_in_a_growth(job):
    job.run_program(replace(SPEC, ranks=2), come_late_to_a_call_and_to_a_growth)
