import crossdock


class GroupError(crossdock.Error, RuntimeError):
    """An operation failed, and the group with it. Programs written for torch expect a `RuntimeError`."""


class Mismatch(GroupError):
    """Two ranks made different calls, or disagree on a size or dtype."""


class RankLost(GroupError, crossdock.PeerLost):
    """A rank that the operation needs has died, or has left the group."""


class RankTimeout(GroupError, crossdock.Timeout):
    """A rank did not take part in time."""


KINDS = (GroupError, Mismatch, RankLost, RankTimeout)
