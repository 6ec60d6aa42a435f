"""Cleaning text that comes from environment variables or from other processes."""

import os


def unquoted(text: str) -> str:
    """The text without surrounding white space, and without the quotes that an env file may have left."""
    text = text.strip()
    return text[1:-1].strip() if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def is_set(variable: str) -> bool:
    """Whether the engine would take a value from this CROSSDOCK_* variable, rather than use its default."""
    values = (value for name, value in os.environ.items() if name.upper().rstrip() == variable)
    return any(unquoted(value).lower() not in ("", "auto", "default") for value in values)


def escaped(text: str) -> str:
    """The text with its control characters escaped, so that it is safe for a terminal or a log."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
