"""The report of `replay --dry-run`."""

from collections.abc import Iterator
from dataclasses import dataclass

from yarnsniff.replay.comparison.conclusiveness import iter_plan_reasons
from yarnsniff.replay.comparison.results import summarize_response
from yarnsniff.replay.execution.cluster_client import select_user
from yarnsniff.replay.execution.target_runner import AnyTarget, format_target
from yarnsniff.replay.planning.planned_calls import PlannedCall
from yarnsniff.replay.planning.planner import Plan
from yarnsniff.replay.planning.withheld import find_withheld_fields, summarize_withheld_fields
from yarnsniff.replay.reports.common import build_list_section, build_notes_section
from yarnsniff.replay.reports.descriptions import (
    describe_recorded_response,
    describe_request,
    format_line_numbers,
    list_plan_notes,
)
from yarnsniff.replay.reports.model import (
    JsonRecord,
    ReplayReport,
    ReportBlock,
    ReportSection,
    ReportTable,
    StyledText,
    TextStyle,
)
from yarnsniff.replay.reports.verdicts import build_simulation_record, build_simulations_section
from yarnsniff.replay.session.model import Answer
from yarnsniff.text_table import format_table


@dataclass
class PlanReport(ReplayReport):
    """Lists the calls that a replay of `plan` on `target` would send."""

    plan: Plan
    target: AnyTarget | None = None

    def build_blocks(self) -> Iterator[ReportBlock]:
        plan = self.plan
        title = (
            f"Plan for {plan.session.attempt or 'the session'}"
            f" on {format_target(self.target) if self.target else 'a target'},"
            f" as {plan.options.user or select_user(plan.session)} in queue {plan.options.queue}"
        )
        yield ReportSection(None, [[StyledText(title, TextStyle.HEADING)]])
        yield build_plan_table(plan)
        withheld_rows = [
            (path, format_line_numbers(line_numbers), action)
            for (path, action), line_numbers in summarize_withheld_fields(plan).items()
        ]
        yield ReportSection("Not sent as recorded", format_table(withheld_rows))
        yield build_simulations_section(plan)
        yield build_list_section("Cannot be tested", iter_plan_reasons(plan))
        yield build_notes_section(list_plan_notes(plan))
        has_markers = any(call.synthetic_reason or call.skip_reason for call in plan.planned_calls)
        legend = "+ is added and - is skipped. " if has_markers else ""
        yield ReportSection(None, [f"{legend}Nothing was sent."])

    def build_records(self) -> Iterator[JsonRecord]:
        return iter(build_call_records(self.plan))


def build_plan_table(plan: Plan) -> ReportTable:
    """Return one row for each call. "+" marks a synthetic call, and "-" a skipped one."""
    rows = [
        (
            "+" if call.synthetic_reason else f"{'-' if call.skip_reason else ''}{call.step.line}",
            f"{call.step.at / plan.options.speed:.3f}",
            call.step.method,
            describe_request(plan, call),
            describe_recorded_response(plan, call),
        )
        for call in plan.planned_calls
    ]
    return ReportTable(
        ("LINE", "TIME", "CALL", "REQUEST", "RECORDED RESPONSE"), rows, (0, 1), is_section=False
    )


def build_call_records(plan: Plan) -> list[JsonRecord]:
    """Return one record for each planned call."""
    records = [_build_call_record(plan, call) for call in plan.planned_calls]
    for simulation in plan.simulations:
        records[simulation.call_index]["simulated"].append(build_simulation_record(plan, simulation))
    for dependency in plan.unreplayed_dependencies:
        exits = filter(None, map(plan.recorded.state.get_exit, dependency.container_ids))
        for index in {*dependency.call_indexes, *(each.position.index for each in exits)}:
            records[index]["unreplayed_dependencies"].append(dependency.reason.value)
    return records


def _build_call_record(plan: Plan, call: PlannedCall) -> JsonRecord:
    return {
        "line": call.step.line or None,
        "timestamp": call.step.at,
        "method": call.step.method,
        "request": describe_request(plan, call),
        "synthetic_reason": call.synthetic_reason,
        "skip_reason": call.skip_reason,
        "withheld_fields": find_withheld_fields(plan, call),
        "simulated": [],
        "unreplayed_dependencies": [],
        "recorded": None if call.synthetic_reason else build_response_record(plan, call, call.step.answer),
    }


def build_response_record(plan: Plan, call: PlannedCall, answer: Answer | None) -> JsonRecord | None:
    if answer is None:
        return None
    summary = summarize_response(plan, call, answer)._asdict()
    return {"status": answer.status, "exception": answer.exception, "latency": answer.latency, **summary}
