"""Routes whose Soft-RoCE devices impose one vendor's rules, through tests/shims/verbs.cc."""

import ctypes
from dataclasses import replace
from pathlib import Path

import pytest

from harness.routes import RDMA

BUILD = Path(__file__).parents[2] / "build/dev"
PROFILES = "connectx-infiniband", "connectx-roce", "broadcom", "intel"
# Helpers are reused, so each route also clears the site's variables that a test may have set.
ROUTES = INFINIBAND, ROCE, BROADCOM, INTEL = [
    replace(
        RDMA,
        name=f"rdma-as-{profile}",
        environment={"VERBS_SHIM": profile, "NCCL_IB_TC": "", "UCX_IB_SL": ""},
        launcher=("env", f"LD_PRELOAD={BUILD / 'verbs_shim.so'}"),
    )
    for profile in PROFILES
]


def under(*routes):
    """Returns a decorator that runs a test once for each of the routes."""
    return pytest.mark.parametrize(
        "route", [pytest.param(one, id=one.name, marks=one.marks) for one in routes]
    )


def shim_value(name):
    """Runs in a helper. Returns how often a call was made, or what it was last given."""
    return ctypes.CDLL(None).verbs_shim_value(name.encode())
