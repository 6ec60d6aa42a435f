"""Temporary: an extension built before the move to _runtime/ imports this name. Import nothing from here."""

from crossdock._runtime.storages import GUARDS, find_fields, source_of, undo_refused_resize  # noqa: F401
