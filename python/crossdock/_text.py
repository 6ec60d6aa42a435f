"""Names and words that pass between processes."""

import os

MAX_NAME_BYTES = 255


def check_name(what: str, name: str, least: int = 0) -> str:
    if not isinstance(name, str):
        raise TypeError(f"{what} must be text, not {type(name).__name__}")
    if not least <= (size := len(name.encode())) <= MAX_NAME_BYTES:
        raise ValueError(f"{what} must have {least} to {MAX_NAME_BYTES} bytes of UTF-8, not {size:,}")
    return name


def unwrapped(text: str) -> str:
    """Without the white space round it, or the quotes that an env file has left."""
    text = text.strip()
    return text[1:-1].strip() if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def is_set(variable: str) -> bool:
    """Whether the engine would take a value from this CROSSDOCK_* variable."""
    values = (value for name, value in os.environ.items() if name.upper().rstrip() == variable)
    return any(unwrapped(value).lower() not in ("", "auto", "default") for value in values)


def escaped(text: str) -> str:
    """With its control characters written out, so that they reach no terminal or log."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
