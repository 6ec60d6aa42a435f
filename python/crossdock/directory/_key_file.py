"""Keys and key files. The server and its clients use the user's default key file unless given a key."""

import json
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import crossdock

DEFAULT_PATH = "~/.crossdock/directory.key"
_MAX_FILE_BYTES = 4096


def new_key() -> str:
    """Makes a secret for a server and its clients to share."""
    return secrets.token_hex(32)


def parse_key(key: str, what: str = "the key") -> bytes:
    """Returns the 32 bytes of a key. `what` names the key in errors, which never quote it."""
    if not isinstance(key, str):
        raise TypeError(f"{what} must be a str, not {type(key).__name__}")
    with suppress(ValueError):
        # A caller may pass a file's `read_text()`, which keeps the byte order mark.
        if len(secret := bytes.fromhex(key.removeprefix("\ufeff").strip())) == 32:
            return secret
    raise ValueError(f"{what} must be 64 hex digits, from new_key() or `crossdock directory --new-key FILE`")


def read_key(path: str | Path) -> str:
    """Returns the key in a file, for the argument `key` of a server or a client."""
    with Path(path).expanduser().open("rb") as file:
        data = file.read(_MAX_FILE_BYTES)
    text = data.decode(json.detect_encoding(data), errors="replace")
    return parse_key(text, f"the key in {str(path)!r}").hex()


def find_default_key_file() -> Path | None:
    """Returns the user's key file, if there is one. Raises PermissionError if other users can access it."""
    for path in _default_paths():
        if os.path.exists(path) and path.stat().st_uid == os.geteuid():
            return _require_private(path)
    return None


def make_default_key_file() -> Path:
    """Returns the user's key file, and makes one if there is none. Racing processes get the same key."""
    if found := find_default_key_file():
        return found
    for path in _default_paths():
        try:
            path.parent.mkdir(mode=0o700, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, suppress(FileExistsError):
                print(new_key(), file=draft, flush=True)
                os.fsync(draft.fileno())
                os.link(draft.name, path)
        except OSError:
            continue
        return _require_private(path)
    raise crossdock.Error(
        f"cannot write the directory's key to {DEFAULT_PATH} or a temporary folder; give both sides a key"
    )


def _default_paths() -> Iterator[Path]:
    """Skips a home directory that belongs to another user, as under `sudo -E` and in some containers."""
    user = os.geteuid()
    with suppress(OSError, RuntimeError):
        if Path.home().stat().st_uid == user:
            yield Path(DEFAULT_PATH).expanduser()
    with suppress(OSError):
        yield Path(tempfile.gettempdir(), f"crossdock-directory-{user}.key")


def _require_private(path: Path) -> Path:
    status = path.stat()
    if status.st_uid != os.geteuid():
        raise PermissionError(f"the key file {str(path)!r} is another user's; remove it, or give a key")
    if status.st_mode & 0o077:
        raise PermissionError(f"other users may use the key file {str(path)!r}; run `chmod 600` on it")
    return path
