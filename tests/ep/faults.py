"""What the tests of failures and of late ranks share."""

import torch

# Timeouts, in seconds, that a test can afford to wait out.
SHORT_TIMEOUT = {"cpu": 1.5, "cuda": 3.0}


def failing_round(member, bad_expert=None, exact=False, combines=True):
    """Runs a round that should fail, and raises its error. The device must stay usable, and give NaN."""
    x, experts, weights = member.batches(1, [5] * member.spec.ranks)[member.rank].to(member.spec.device)
    if bad_expert is not None:
        experts[3, 1] = bad_expert
    routed = member.group.dispatch(x, experts, weights, exact=exact)
    output = member.group.combine(routed.tokens, routed) if combines else routed.tokens
    assert not combines or output.isnan().all()
    if member.spec.device == "cuda":
        torch.cuda.synchronize()
    member.group.check()


def assert_all_raise(errors, kind, words):
    for error in errors:
        assert isinstance(error, kind), repr(error)
        assert str(error).startswith(words), error


def only_dispatch(member):
    member.kept = member.dispatch(member.batches(1, [5] * member.spec.ranks))
