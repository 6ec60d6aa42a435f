"""A seeded soak test: eight workers check every byte while they are killed, frozen and disconnected.

driver    Starts the workers, injects the faults, and checks for recovery and leaks.
worker    One process, with an endpoint and two threads for each peer.
rounds    What those threads do: the holder's and the owner's side of one round.
checks    Buffers whose contents are always known, and random spans.
kv_cache  The same for the KV cache that the hand-offs move.
"""
