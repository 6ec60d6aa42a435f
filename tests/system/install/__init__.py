"""Installs crossdock as its users do, away from the checkout."""
