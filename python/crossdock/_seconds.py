"""Durations that callers give."""

from typing import Any

import numpy as np

FOREVER = 1e9  # about 30 years, which every wait can still take


def seconds_of(value: Any, name: str) -> float:
    """Takes any number that the endpoint's timeouts take, such as numpy's or torch's, but no bool."""
    if isinstance(value, bool | np.bool_ | str | bytes) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number of seconds, not {type(value).__name__}")
    if not (seconds := float(value)) >= 0:
        raise ValueError(f"{name} must be 0 or more seconds, not {seconds}")
    return min(seconds, FOREVER)
