"""The top-level package, `crossdock`. Most of these tests need only one process."""
