"""Formats a YarnRemoteException and its causes as a Java stack trace."""

from collections.abc import Sequence
from typing import NamedTuple


class ExceptionCause(NamedTuple):
    exception: str | None
    message: str | None
    trace: str | None


def format_exception_chain(causes: Sequence[ExceptionCause]) -> str | None:
    """Return the text of `causes`, outermost first and without its class name; None if it is empty."""
    parts = []
    for depth, (exception, message, trace) in enumerate(causes):
        heading = ": ".join(filter(None, (exception if depth else None, message)))
        parts.append("\n".join(filter(None, (heading, (trace or "").rstrip()))))
    return "\nCaused by: ".join(parts) or None
