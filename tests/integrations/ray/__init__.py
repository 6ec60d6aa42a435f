"""The Ray transport, on a real local cluster."""
