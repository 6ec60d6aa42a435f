"""The NIXL plugin, tested through the Python API of NIXL's own wheel."""
