"""Looks up the docs' dotted names. Some imports register with torch or Ray, so this runs in a helper."""

import inspect
import pkgutil
import re

# What the docs mean by the first part of a name. Names that start otherwise are not the package's.
OWNERS = {
    "counterpart": "crossdock.kv.Counterpart",
    "crossdock": "crossdock",
    "deep_ep": "crossdock.deep_ep",
    "Endpoint": "crossdock.Endpoint",
    "endpoint": "crossdock.Endpoint",
    "group": "crossdock.ep.ExpertGroup",
    "kv": "crossdock.kv",
    "outgoing": "crossdock.kv.Outgoing",
    "region": "crossdock.Region",
    "registry": "crossdock.weights.Registry",
    "remote": "crossdock.Remote",
    "routed": "crossdock.ep.Routed",
    "sink": "crossdock.weights.Sink",
    "source": "crossdock.weights.Source",
    "span": "crossdock.Span",
    "transfer": "crossdock.Transfer",
    "update": "crossdock.weights.Update",
    "watch": "crossdock.directory.Watch",
    "weights": "crossdock.weights",
    "worker": "crossdock.kv.Worker",
}


def has_member(kind, name):
    """Attributes that only an instance has are found in the source."""
    if hasattr(kind, name):
        return True
    written_in_python = (each for each in kind.__mro__ if re.match(r"crossdock\..*\._", each.__module__))
    return any(
        re.search(rf"self\.{name}\b|^    {name}:", inspect.getsource(each), re.M)
        for each in written_in_python
    )


def exists(path):
    """Follows the path as far as a member of a class."""
    parts = path.split(".")
    for count in range(1, len(parts) + 1):
        try:
            found = pkgutil.resolve_name(".".join(parts[:count]))
        except AttributeError:
            return False
        if inspect.isclass(found) and count < len(parts):
            return has_member(found, parts[count])
    return True


def missing(paths):
    split = (path.split(".", 1) for path in paths)
    return [
        f"{first}.{rest}"
        for first, rest in split
        if first in OWNERS and not exists(f"{OWNERS[first]}.{rest}")
    ]
