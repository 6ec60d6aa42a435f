"""Benchmarks. `python -m benchmarks` compares crossdock with other engines and with bare copy loops.

That comparison is made of `run`, `pair`, `engines`, `workload`, `plain`, `overheads` and `targets`. Most
other modules are programs of their own, such as `python -m benchmarks.scale`.
docs/performance.md has the results.
"""
