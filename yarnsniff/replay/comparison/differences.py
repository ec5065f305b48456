"""One difference between two outcomes."""

from dataclasses import dataclass
from typing import NamedTuple

from yarnsniff.replay.comparison.results import ResultSummary, ResultValue, SubjectKey, SubjectKind


@dataclass(frozen=True)
class Difference:
    """One difference. `subject`, `expected` and `actual` are the display forms of the last three fields."""

    call_index: int  # the index in `plan.planned_calls` at which it is observed
    subject: str
    expected: ResultSummary
    actual: ResultSummary
    subject_key: SubjectKey
    expected_value: ResultValue
    actual_value: ResultValue

    @property
    def kind(self) -> SubjectKind:
        return self.subject_key.kind


class ComparedValue(NamedTuple):
    """One side of a difference."""

    value: ResultValue
    summary: ResultSummary


def build_difference(
    index: int, subject: str, key: SubjectKey, expected: ComparedValue, actual: ComparedValue
) -> Difference:
    return Difference(index, subject, expected.summary, actual.summary, key, expected.value, actual.value)
