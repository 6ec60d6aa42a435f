"""crossdock beside its peers and beside bare loops, in one run. `python -m benchmarks --help` says how."""
