"""The errors of hand-offs."""

import crossdock


class Mismatch(crossdock.Error, ValueError):
    """The two sides describe different caches, parts or tokens."""


class Aborted(crossdock.Error):
    """One of the two sides aborted or declined the hand-off."""


class Gone(Aborted):
    """The sender no longer has the request that was claimed, or has not offered it in time."""


class Expired(crossdock.Timeout):
    """The lease ran out, on one side or the other, before the hand-off had ended."""


class Corrupted(crossdock.Error):
    """The checksum of a part at the receiver differs from the sender's."""


class BlocksInUse(Exception):
    """A peer is frozen in the middle of a copy, so the blocks can't be reused until `done()` is true.

    It is neither a `crossdock.Error` nor a `TimeoutError`, so a handler that frees the blocks of a failed
    hand-off doesn't catch it.
    """


def copy_of(error: crossdock.Error) -> crossdock.Error:
    """Copies an error without its traceback, which would keep the callers' local variables alive."""
    return type(error)(*error.args)
