"""The parts of a report that qualify a verdict: what was observed, simulated, tolerated or not tested."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from yarnsniff.replay.comparison.results import format_container_name
from yarnsniff.replay.comparison.tolerances import ToleranceKind
from yarnsniff.replay.comparison.verdict import Verdict, VerdictStatus
from yarnsniff.replay.planning.planner import Plan, get_line_number
from yarnsniff.replay.planning.simulations import Simulation
from yarnsniff.replay.reports.common import build_list_section
from yarnsniff.replay.reports.descriptions import join_abbreviated
from yarnsniff.replay.reports.model import JsonRecord, ReportSection, ReportStatus
from yarnsniff.yarn.exit_status import describe_exit_status

_PRECEDENCE = (VerdictStatus.DIFFERENT, VerdictStatus.INCONCLUSIVE, VerdictStatus.SAME)


def combine_statuses(verdicts: Iterable[Verdict]) -> ReportStatus:
    """Return DIFFERENT if any verdict is, else INCONCLUSIVE if any is, else SAME."""
    return ReportStatus(min((verdict.status for verdict in verdicts), key=_PRECEDENCE.index))


def get_inconclusive_message(verdict: Verdict | None) -> str | None:
    """Return the JUnit error message of an inconclusive `verdict`."""
    if verdict and verdict.status is VerdictStatus.INCONCLUSIVE:
        return f"{verdict.status}: {'; '.join(verdict.inconclusive_reasons)}"
    return None


def iter_verdict_sections(verdicts: Sequence[Verdict]) -> Iterator[ReportSection]:
    """Yield the findings, the tolerances and the inconclusive reasons of all `verdicts`."""
    yield build_list_section("Observed", (text for verdict in verdicts for text in verdict.findings))
    yield ReportSection(
        "Tolerances",
        [
            f"{join_abbreviated(subjects)}: {kind.value}"
            for kind, subjects in _group_tolerances(verdicts).items()
        ],
    )
    yield build_list_section("Not tested", (text for each in verdicts for text in each.inconclusive_reasons))


def build_verdict_record(verdicts: Sequence[Verdict]) -> JsonRecord:
    """Return the keys that every kind of run has, for all `verdicts` together."""
    status = combine_statuses(verdicts)
    return {
        "same": status is ReportStatus.SAME,
        "verdict": status,
        "inconclusive_reasons": [*{text: None for each in verdicts for text in each.inconclusive_reasons}],
        "findings": [*{text: None for each in verdicts for text in each.findings}],
        "tolerances": [
            {"kind": kind.name.lower(), "text": kind.value, "subjects": subjects}
            for kind, subjects in _group_tolerances(verdicts).items()
        ],
    }


def _group_tolerances(verdicts: Sequence[Verdict]) -> dict[ToleranceKind, list[str]]:
    subjects: dict[ToleranceKind, dict[str, None]] = defaultdict(dict)
    for verdict in verdicts:
        for tolerance in verdict.tolerances:
            subjects[tolerance.kind][tolerance.subject] = None
    return {kind: list(subjects[kind]) for kind in ToleranceKind if kind in subjects}


def build_simulations_section(plan: Plan) -> ReportSection:
    def describe_simulation(simulation: Simulation) -> str:
        recorded_exit = plan.recorded.state.get_exit(simulation.container_id)
        status = f"{describe_exit_status(recorded_exit.status)}; " if recorded_exit else ""
        name = format_container_name(plan, simulation.container_id)
        return f"{name}, line {get_line_number(plan, simulation.call_index)}: {status}{simulation.kind}"

    return build_list_section("Simulated", map(describe_simulation, plan.simulations))


def build_simulation_record(plan: Plan, simulation: Simulation) -> JsonRecord:
    return {
        "line": get_line_number(plan, simulation.call_index),
        "container": simulation.container_id,
        "kind": simulation.kind.name.lower(),
        "text": simulation.kind.value,
    }
