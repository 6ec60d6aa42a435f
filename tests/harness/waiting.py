"""How long tests wait, and how they wait where there is no event."""

import time

# The most seconds that an expected event may take on a busy machine. Only a failing test waits this long.
MAX_WAIT = 20.0


def eventually(condition):
    """Polls `condition` for up to MAX_WAIT seconds. Returns whether the condition came true."""
    deadline = time.monotonic() + MAX_WAIT
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True


def pause_briefly():
    """Leaves time for a wrong event, such as a late write, before the test asserts that none happened."""
    time.sleep(0.1)
