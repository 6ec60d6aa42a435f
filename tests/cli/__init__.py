"""The `crossdock` command. `directory`, `nccl` and `nixl` are tested with their packages."""
