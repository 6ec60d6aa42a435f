"""The fixtures of tests/ep. This folder gets a pool of processes of its own."""

from ep.conftest import device, job, torch_processes  # noqa: F401
