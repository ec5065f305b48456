"""Bounds the values of a label, so that traffic cannot create an unlimited number of time series."""

from yarnsniff.text import escape_unprintable

OVERFLOW_LABEL, UNKNOWN_LABEL = "(other)", "(unknown)"
_MAX_LABEL_LENGTH = 200


def format_label(value: str | None) -> str:
    return escape_unprintable(value[:_MAX_LABEL_LENGTH]) if value else UNKNOWN_LABEL


class BoundedLabel:
    """Admits the first `max_count` distinct values, and maps all later ones to `OVERFLOW_LABEL`."""

    def __init__(self, max_count: int) -> None:
        self._max_count = max_count
        self._admitted: set[str] = set()

    def admit(self, value: str | None) -> str:
        """Return the label for `value`."""
        label = format_label(value)
        if label not in self._admitted:
            if len(self._admitted) >= self._max_count:
                return OVERFLOW_LABEL
            self._admitted.add(label)
        return label
