"""Says why an operation can't go on: the ranks' calls differ, or its time has run out."""

from crossdock.distributed._call_stack import matches
from crossdock.distributed._errors import Mismatch, RankTimeout
from crossdock.distributed._membership import Membership
from crossdock.distributed._messages import DataMessage, ReadyToSend
from crossdock.distributed._operation import ANY_RANK, Operation
from crossdock.distributed._ordering import ADVICE


def require_match(membership: Membership, operation: Operation, message: DataMessage, nbytes: int) -> None:
    """Raises Mismatch unless a message comes from the same call, and has the bytes that are expected."""
    fingerprint = message.fingerprint if isinstance(message, ReadyToSend) else b""
    has_same_caller = not fingerprint or matches(fingerprint, operation.call_stack)
    if has_same_caller and message.call == operation.text and message.nbytes == nbytes:
        return
    theirs, ours = membership.describe([message.sender]), membership.describe([membership.rank])
    if not has_same_caller:
        raise Mismatch(
            f"{theirs} called {message.call} from a future's callback, and {ours} called {operation.text} "
            f"from elsewhere, so the ranks may disagree on their order. {ADVICE}"
        )
    if message.call != operation.text:
        raise Mismatch(f"the calls differ: {theirs} is in {message.call}, and {ours} in {operation.text}")
    raise Mismatch(
        f"in {operation.text}, {theirs} sends {message.nbytes:,} bytes where {ours} expects {nbytes:,}"
    )


def timeout_error(
    membership: Membership, operation: Operation, running: Operation, is_blocked: bool
) -> RankTimeout:
    """`running` is the operation itself, or the collective that it is queued behind. That may be blocked."""
    # Prefer to name the ranks that sent nothing, since the others may be waiting for them too.
    ranks = running.pending_senders or running.awaited_ranks()
    if ANY_RANK in ranks:
        ranks = membership.possible_senders()
    awaited = membership.describe(ranks) if ranks else "this rank's own work"
    if ANY_RANK in running.pending_senders and membership.size > 2:
        awaited = "any rank"
    if is_blocked:
        awaited = "the callback of an earlier future"
    elif ranks and running is operation and operation.text == "monitored_barrier":
        # These are Gloo's words, which tools look for in logs.
        own = membership.describe([membership.rank]).capitalize()
        return RankTimeout(
            f"{own} timed out in monitoredBarrier after {operation.timeout:g} s. "
            f"{awaited.capitalize()} failed to pass monitoredBarrier"
        )
    return RankTimeout(
        f"{operation.text} reached its timeout after {operation.timeout:g} s, waiting for {awaited}"
    )
