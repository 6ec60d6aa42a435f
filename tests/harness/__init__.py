"""Real processes, memory and networks for the tests. `routes.py` is the table that drives the suite."""
