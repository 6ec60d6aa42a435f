"""Leaks those of torch's objects whose destructors must never run."""

import ctypes


def keep_past_exit(value: object) -> None:
    """Adds a reference that is never released. A global would not do, as Python clears those at exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
