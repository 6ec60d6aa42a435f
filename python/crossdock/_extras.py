"""What to say when an optional dependency is missing."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(user: str, extra: str) -> Iterator[None]:
    """Goes around `user`'s imports. The advice gives a path, since crossdock is on no index."""
    try:
        yield
    except ModuleNotFoundError as error:
        module = str(error.name).partition(".")[0]
        raise ModuleNotFoundError(
            f"{user} needs the module {module}: run `pip install '.[{extra}]'` in a clone of crossdock",
            name=error.name,
        ) from error
