"""KV hand-offs."""
