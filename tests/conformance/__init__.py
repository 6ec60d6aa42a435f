"""The promises of docs/api.md, checked between separate processes on every route of `harness/routes.py`."""
