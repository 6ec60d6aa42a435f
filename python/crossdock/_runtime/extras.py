"""The error for a missing optional dependency."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(user: str, extra: str) -> Iterator[None]:
    """Wrap the imports of `user`, a module or a command, in this. A missing module then names its extra.

    The advice installs from a path, because crossdock is on no package index.
    """
    try:
        yield
    except ModuleNotFoundError as error:
        module = str(error.name).partition(".")[0]
        raise ModuleNotFoundError(
            f"{user} needs the module {module}: run `pip install '.[{extra}]'` in a clone of crossdock, "
            f"or `pip install 'FILE.whl[{extra}]'` with its wheel",
            name=error.name,
        ) from error
