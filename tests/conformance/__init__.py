"""The endpoint's promises, checked on the routes of `harness/routes.py` between separate processes."""
