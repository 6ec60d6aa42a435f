"""Temporary: an extension built before the move to _runtime/ imports this name. Import nothing from here."""

from crossdock._runtime.aio import result_of, send, throw  # noqa: F401
