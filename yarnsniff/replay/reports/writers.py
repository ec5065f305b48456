"""Writes any `ReplayReport` as text, JSON Lines or JUnit XML. Text from the wire is escaped here."""

from typing import Any
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import click
import orjson

from yarnsniff.replay.reports.model import (
    Conclusion,
    JUnitCase,
    ReplayReport,
    ReportBlock,
    ReportLine,
    ReportSection,
    StyledText,
    TextStyle,
    indent_line,
)
from yarnsniff.text import escape_unprintable
from yarnsniff.text_table import format_table

_ANSI_STYLES: dict[TextStyle, dict[str, Any]] = {
    TextStyle.HEADING: {"bold": True},
    TextStyle.EXPECTED: {"fg": "cyan"},
    TextStyle.ACTUAL: {"fg": "yellow"},
    TextStyle.DETAIL: {"dim": True},
    TextStyle.SUCCESS: {"fg": "green", "bold": True},
    TextStyle.FAILURE: {"fg": "red", "bold": True},
}


def format_text(report: ReplayReport, use_color: bool = False) -> str:
    """Return `report` as paragraphs without a final newline. `use_color` adds ANSI styles."""
    paragraphs = [_render_block(block) for block in report.build_blocks()]
    if conclusion := report.build_conclusion():
        paragraphs.append([_render_conclusion(conclusion)])
    return "\n\n".join(
        "\n".join(_format_line(line, use_color) for line in lines) for lines in paragraphs if lines
    )


def _render_block(block: ReportBlock) -> list[ReportLine]:
    """Return the lines of `block`, or none if it is empty."""
    if isinstance(block, ReportSection):
        if not (block.title and block.lines):
            return list(block.lines)
        return [[StyledText(block.title, TextStyle.HEADING)], *map(indent_line, block.lines)]
    prefix = "  " if block.is_section else ""
    rows = [(prefix + first_cell, *other_cells) for first_cell, *other_cells in block.rows]
    header, *lines = format_table([block.header, *rows], block.right_aligned)
    heading: ReportLine = [StyledText(header, TextStyle.HEADING)] if block.is_section else header
    return [*([heading] if lines else []), *lines, *(prefix + line for line in block.footer)]


def _render_conclusion(conclusion: Conclusion) -> ReportLine:
    status, summary, error_count = conclusion
    errors = f"; {error_count:,} could not be run" if error_count else ""
    return [StyledText(status, status.style), f": {summary}{errors}"]


def _format_line(line: ReportLine, use_color: bool) -> str:
    if isinstance(line, str):
        return escape_unprintable(line)
    return "".join(_format_span(span, use_color) for span in line)


def _format_span(span: str | StyledText, use_color: bool) -> str:
    if isinstance(span, str):
        return escape_unprintable(span)
    text = escape_unprintable(span.text)
    return click.style(text, **_ANSI_STYLES[span.style]) if use_color else text


def format_json_lines(report: ReplayReport) -> bytes:
    return b"".join(
        orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE) for record in report.build_records()
    )


def format_junit(report: ReplayReport) -> bytes:
    suite = report.build_suite()
    name = escape_unprintable(suite.name)
    root = Element("testsuite", name=f"yarnsniff replay {name}")
    if suite.duration is not None:
        root.set("time", f"{suite.duration:.3f}")
    root.extend([_build_case_element(name, case) for case in suite.cases])
    root.set("tests", str(len(root)))
    for attribute, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        root.set(attribute, str(len(root.findall(f"testcase/{tag}"))))
    indent(root)
    document: bytes = tostring(root, encoding="utf-8", xml_declaration=True)
    return document + b"\n"


def _build_case_element(class_name: str, case: JUnitCase) -> Element:
    element = Element("testcase", classname=class_name, name=escape_unprintable(case.name))
    if case.duration is not None:
        element.set("time", f"{case.duration:.6f}")
    if failures := [escape_unprintable(failure) for failure in case.failures]:
        SubElement(element, "failure", message=failures[0]).text = "\n".join(failures)
    for tag, message in (("error", case.error), ("skipped", case.skip_reason)):
        if message:
            SubElement(element, tag, message=escape_unprintable(message))
    return element
