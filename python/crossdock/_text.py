"""Names and words that pass between processes."""

MAX_NAME_BYTES = 255


def check_name(what: str, name: str, least: int = 0) -> str:
    if not isinstance(name, str):
        raise TypeError(f"{what} must be text, not {type(name).__name__}")
    if not least <= (size := len(name.encode())) <= MAX_NAME_BYTES:
        raise ValueError(f"{what} must have {least} to {MAX_NAME_BYTES} bytes of UTF-8, not {size:,}")
    return name


def escaped(text: str) -> str:
    """With its control characters written out, so that they reach no terminal or log."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
