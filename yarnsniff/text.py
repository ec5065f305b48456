"""Makes text from the wire safe to display."""


def escape_unprintable(text: str) -> str:
    """Return `text` as one line, with control and bidirectional characters as escape sequences."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
