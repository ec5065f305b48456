"""Searches the errors that a server reported in a response."""

import re
from collections.abc import Iterator

from yarnsniff.replay.session.model import Answer


def has_remote_error(answer: Answer | None, pattern: re.Pattern[str]) -> bool:
    """Return True if `pattern` occurs in the error of the call, or of any container in its batch."""
    return answer is not None and any(pattern.search(text) for text in _iter_error_texts(answer) if text)


def _iter_error_texts(answer: Answer) -> Iterator[str | None]:
    yield answer.exception
    yield answer.error
    for failure in answer.response.get("failed_requests", ()):
        exception = failure.get("exception")
        while exception:
            yield from (exception.get(name) for name in ("class_name", "message", "trace"))
            exception = exception.get("cause")
