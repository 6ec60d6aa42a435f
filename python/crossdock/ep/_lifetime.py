"""For torch's objects whose destructors must never run."""

import ctypes


def keep_past_exit(value: object) -> None:
    """A global would not do: the interpreter drops those as it exits."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
