"""A seeded soak: eight processes check every byte while they are killed, frozen and cut off."""
