"""How long tests wait."""

import time

# Seconds that anything expected may take on a busy machine. Only a failing test waits this long.
MAX_WAIT = 20.0


def eventually(condition):
    """Polls for a state that raises no event. Returns whether it came."""
    deadline = time.monotonic() + MAX_WAIT
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True


def pause_briefly():
    """Gives something that must not happen the time to happen: there is no event to wait for."""
    time.sleep(0.1)
