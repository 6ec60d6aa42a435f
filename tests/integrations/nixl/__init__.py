"""The NIXL plugin, through the API of the real wheel."""
