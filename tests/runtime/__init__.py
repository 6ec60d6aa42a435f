"""The modules of `crossdock._runtime`, which the Python layers share."""
