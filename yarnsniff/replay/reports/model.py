"""The model that every report provides and every writer reads. Its text is neither escaped nor coloured."""

from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from typing import Any, NamedTuple

from yarnsniff.errors import YarnsniffError

type JsonRecord = dict[str, Any]
type AbortReason = KeyboardInterrupt | YarnsniffError

_ERROR_EXIT_CODE, _INTERRUPT_EXIT_CODE = 2, 130


class TextStyle(Enum):
    HEADING = auto()
    EXPECTED = auto()
    ACTUAL = auto()
    DETAIL = auto()
    SUCCESS = auto()
    FAILURE = auto()


class StyledText(NamedTuple):
    text: str
    style: TextStyle


type ReportLine = str | list[str | StyledText]


def indent_line(line: ReportLine) -> ReportLine:
    return ["  ", line] if isinstance(line, str) else ["  ", *line]


class ReportSection(NamedTuple):
    """A paragraph. Its lines are indented if it has a `title`, and it is omitted if it has no lines."""

    title: str | None
    lines: Sequence[ReportLine]


class ReportTable(NamedTuple):
    """A table that is omitted if it has no rows. If `is_section`, `header` is styled as a section's title."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    right_aligned: Container[int]
    is_section: bool = True
    footer: Sequence[str] = ()


type ReportBlock = ReportSection | ReportTable


class ReportStatus(StrEnum):
    """The overall result, which starts the last line of a text report."""

    SAME = "SAME"
    DIFFERENT = "DIFFERENT"
    INCONCLUSIVE = "INCONCLUSIVE"
    MINIMIZED = "MINIMIZED"
    UNCONFIRMED = "UNCONFIRMED"
    NOT_REPRODUCED = "NOT REPRODUCED"

    @property
    def exit_code(self) -> int:
        return _STATUS_TRAITS[self][0]

    @property
    def style(self) -> TextStyle:
        return _STATUS_TRAITS[self][1]


_STATUS_TRAITS = {
    ReportStatus.SAME: (0, TextStyle.SUCCESS),
    ReportStatus.DIFFERENT: (1, TextStyle.FAILURE),
    ReportStatus.INCONCLUSIVE: (_ERROR_EXIT_CODE, TextStyle.ACTUAL),
    ReportStatus.MINIMIZED: (0, TextStyle.HEADING),
    ReportStatus.UNCONFIRMED: (1, TextStyle.HEADING),
    ReportStatus.NOT_REPRODUCED: (1, TextStyle.HEADING),
}


class Conclusion(NamedTuple):
    status: ReportStatus
    summary: str
    error_count: int = 0  # runs or sessions that could not be executed


class JUnitCase(NamedTuple):
    name: str
    failures: Sequence[str] = ()
    error: str | None = None
    skip_reason: str | None = None
    duration: float | None = None


class JUnitSuite(NamedTuple):
    name: str
    cases: Iterable[JUnitCase]
    duration: float | None = None


@dataclass(kw_only=True)
class ReplayReport(ABC):
    """The result of a command. Each representation is built only when a writer requests it.

    `abort_reason` is the interrupt or error that ended the work early; the report covers what preceded it.
    """

    abort_reason: AbortReason | None = None

    @abstractmethod
    def build_blocks(self) -> Iterable[ReportBlock]:
        """Return the sections and tables that precede the conclusion."""

    @abstractmethod
    def build_records(self) -> Iterable[JsonRecord]:
        """Return one record for each line of JSON output."""

    def build_conclusion(self) -> Conclusion | None:
        """Return the overall result, or None if nothing was compared."""
        return None

    def build_suite(self) -> JUnitSuite:
        """Return the test cases. By default there is one, which fails if the conclusion is negative."""
        conclusion = self.build_conclusion()
        failures = [conclusion.summary] if conclusion and conclusion.status.exit_code else []
        return JUnitSuite("session", [JUnitCase("replay", failures)])

    def list_cleanup_warnings(self) -> Iterable[str | None]:
        """Return the warnings about applications that may still be running. None entries are ignored."""
        return ()

    @property
    def warnings(self) -> list[str]:
        warnings = list(self.list_cleanup_warnings())
        if isinstance(self.abort_reason, KeyboardInterrupt):
            warnings.insert(0, "interrupted; the report covers only the completed work")
        elif self.abort_reason:
            warnings.insert(0, f"stopped early: {self.abort_reason}")
        return list(dict.fromkeys(filter(None, warnings)))

    @property
    def exit_code(self) -> int:
        """An abort takes precedence over the status, and a negative status over errors of single runs."""
        if self.abort_reason:
            is_interrupt = isinstance(self.abort_reason, KeyboardInterrupt)
            return _INTERRUPT_EXIT_CODE if is_interrupt else _ERROR_EXIT_CODE
        if (conclusion := self.build_conclusion()) is None:
            return 0
        return conclusion.status.exit_code or (_ERROR_EXIT_CODE if conclusion.error_count else 0)


@dataclass
class ErrorReport(ReplayReport):
    """The report of a replay that could not be executed, so that CI still receives a JUnit file."""

    error: YarnsniffError

    def build_blocks(self) -> Iterable[ReportBlock]:
        return [ReportSection("Errors", [str(self.error)])]

    def build_records(self) -> Iterable[JsonRecord]:
        return [{"error": str(self.error)}]

    def build_suite(self) -> JUnitSuite:
        return JUnitSuite("session", [JUnitCase("replay", error=str(self.error))])

    @property
    def exit_code(self) -> int:
        return _ERROR_EXIT_CODE
