"""Formats rows as aligned columns. Lines are never wrapped or truncated, so that ids can be copied."""

from collections.abc import Container, Sequence

from yarnsniff.text import escape_unprintable


def format_table(rows: Sequence[Sequence[str]], right_aligned: Container[int] = ()) -> list[str]:
    cells = [[escape_unprintable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(
            cell.rjust(widths[index]) if index in right_aligned else cell.ljust(widths[index])
            for index, cell in enumerate(row)
        ).rstrip()
        for row in cells
    ]
