"""The `crossdock` command. `directory` and `nixl` are tested with their packages."""
