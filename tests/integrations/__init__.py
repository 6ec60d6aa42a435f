"""crossdock under other software."""
