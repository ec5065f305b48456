"""Formats JSON values as the lines of a tree."""

from typing import Any

import click

from yarnsniff.text import escape_unprintable
from yarnsniff.yarn import ids

# By the names of all fields of an id.
ID_FORMATTERS = {
    frozenset({"id", "cluster_timestamp"}): ids.format_application_id,
    frozenset({"application_id", "attemptId"}): ids.format_attempt_id,
    frozenset({"app_attempt_id", "id"}): ids.format_container_id,
    frozenset({"app_id", "app_attempt_id", "id"}): ids.format_container_id,
}


class TreeLevel:
    """Formats sibling fields at `indent`. The last sibling has another branch symbol than the others."""

    def __init__(self, indent: str, use_color: bool) -> None:
        self._indent, self._use_color = indent, use_color

    def get_child_level(self, is_last: bool) -> TreeLevel:
        return TreeLevel(self._indent + ("   " if is_last else "│  "), self._use_color)

    def format_label(self, name: str, is_last: bool) -> bytes:
        name = escape_unprintable(name)
        label = click.style(name, fg="cyan") if self._use_color else name
        return f"{self._indent}{'└─' if is_last else '├─'} {label}".encode()

    def format_fields(self, fields: dict[str, Any], has_last_sibling: bool = True) -> bytes:
        """Return the lines of `fields`, with one for each item of a list."""
        entries: list[tuple[str, Any]] = []
        for name, value in fields.items():
            if type(value) is list:
                entries += [(f"{name}[{index}]", item) for index, item in enumerate(value)]
            else:
                entries.append((name, value))
        parts: list[bytes] = []
        for number, (name, value) in enumerate(entries, 1):
            is_last = has_last_sibling and number == len(entries)
            parts += self.format_label(name, is_last), self.get_child_level(is_last).format_value(value)
        return b"".join(parts)

    def format_value(self, value: Any) -> bytes:
        """Return the text that follows the label of `value`: a scalar, or its fields at this level."""
        leaf = _format_leaf(value)
        if leaf is None:
            return b"\n" + self.format_fields(value)
        lines = leaf.rstrip("\n").expandtabs(4).split("\n")
        return b": %b\n" % f"\n{self._indent}  ".join(map(escape_unprintable, lines)).encode()


def _format_leaf(value: Any) -> str | None:
    """Return a scalar or an id as text, or None if `value` is any other message."""
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, dict):
        return str(value) or '""'
    return format_id(value) if value else "{}"


def format_id(fields: dict[str, Any]) -> str | None:
    """Return the id that consists of `fields` as text, or None if they are any other message."""
    return ID_FORMATTERS[frozenset(fields)](fields) if _is_id(fields) else None


def _is_id(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and frozenset(value) in ID_FORMATTERS
        and all(isinstance(part, int) or _is_id(part) for part in value.values())
    )
