import crossdock


class Mismatch(crossdock.Error, ValueError):
    """The two sides describe different caches, parts or tokens."""


class Aborted(crossdock.Error):
    """Either side gave the hand-off up."""


class Expired(crossdock.Timeout):
    """A lease ran out."""


class Corrupted(crossdock.Error):
    """A part arrived with another checksum than it was sent with."""


class BlocksInUse(Exception):
    """A peer is frozen in the middle of a copy, so the blocks can't be reused until `done()` is true.

    It is neither a `crossdock.Error` nor a `TimeoutError`, so a handler that frees the blocks of a failed
    hand-off doesn't catch it.
    """


def copy_of(error: crossdock.Error) -> crossdock.Error:
    """Without its traceback, which would keep the frames that it passed through alive."""
    return type(error)(*error.args)
