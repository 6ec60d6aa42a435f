"""Connectors through which inference servers use `crossdock.kv`."""
