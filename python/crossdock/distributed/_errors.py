"""The errors that fail a process group."""

import crossdock


class GroupError(crossdock.Error, RuntimeError):
    """An operation failed, and so did its group.

    The class is a `RuntimeError`, because programs written for torch catch that.
    """


class Mismatch(GroupError):
    """Two ranks made different calls, or disagree on a size or dtype."""


class RankLost(GroupError, crossdock.PeerLost):
    """A rank that the operation needs has died, or has left the group."""


class RankTimeout(GroupError, crossdock.Timeout):
    """A rank did not take part in time."""


# A rank that fails sends the other ranks its error's index in this tuple.
ERROR_TYPES = (GroupError, Mismatch, RankLost, RankTimeout)
