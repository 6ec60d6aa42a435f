"""Temporary: an extension built before the move to _runtime/ imports this name. Import nothing from here."""

from crossdock._runtime.arguments import as_int64  # noqa: F401
from crossdock._runtime.devices import current_stream, parse_device  # noqa: F401
from crossdock._runtime.tensors import capsule_of, describe_torch  # noqa: F401
