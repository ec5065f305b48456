"""Compares the responses to the calls of clients and administrators."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property

from yarnsniff.analyze.formatting import get_simple_class_name, summarize_diagnostics
from yarnsniff.replay.cluster.differences import ClusterDifference, ComparisonContext, build_difference
from yarnsniff.replay.cluster.idle_periods import IdlePeriods
from yarnsniff.replay.cluster.model import ClientCall, find_application_id
from yarnsniff.replay.cluster.response_rules import get_response_rule
from yarnsniff.replay.comparison.fields import iter_leaves
from yarnsniff.replay.comparison.results import ResultSummary
from yarnsniff.replay.comparison.tolerances import ToleranceKind
from yarnsniff.replay.planning.outcome import CallOutcome
from yarnsniff.replay.session.model import Answer, Step
from yarnsniff.yarn.protocols import Fields, Method

type _Values = dict[str, Counter[str]]  # by field path

# Whether the RM knows an attempt or a running container depends on the moment of the query.
_TRANSIENT_EXCEPTIONS = ("ContainerNotFoundException", "ApplicationAttemptNotFoundException")
_TRANSIENT_NOTE = "Queries whose attempt or container existed on one side only at that moment"
_BUSY_NOTE = "Responses whose states or counts differ, but were not compared since they may depend on a race"
# The field of an application's report that each method changes.
_CHANGED_FIELDS = {"moveApplicationAcrossQueues": "queue", "updateApplicationPriority": "priority"}
_UNPLACED_STATES = ("NEW", "NEW_SAVING", "SUBMITTED")  # the scheduler may still select another queue
# With these, the applications that a target lists depend on its clock or on its earlier runs.
_UNMAPPED_FILTERS = ("limit", "start_begin", "start_end", "finish_begin", "finish_end")


class CallComparator:
    def __init__(self, context: ComparisonContext) -> None:
        self._context, self._plan, self._idle_periods = context, context.plan, IdlePeriods(context)
        self._assumed_ids = {each.id for each in self._plan.session.applications if each.is_assumed}
        self._recorded_ids = [
            {each.id: key for key, each in outcome.applications.items()} for outcome in context.outcomes
        ]
        nodes = self._plan.session.nodes
        self._is_recording_complete = bool(nodes) and not (
            self._assumed_ids or any(node.is_registered_at_start for node in nodes)
        )
        self._reported_keys: set[tuple[str, str | None, str]] = set()  # method, application id and field path

    def compare_calls(self) -> Iterator[ClusterDifference]:
        context, (expected, actual) = self._context, self._context.outcomes
        for call, *results in zip(self._plan.calls, expected.results, actual.results, strict=True):
            step, (left, right) = call.step, (result.answer for result in results)
            if reason := results[0].unsent_reason or results[1].unsent_reason:
                context.note_counts[f"Calls of {step.method} that were not sent, because {reason}"] += 1
            if left and right:
                context.call_count += 1
                if left.ok and right.ok:
                    yield from self._compare_bodies(call, results)
                else:
                    yield from self._compare_statuses(step, left, right)

    def _compare_statuses(self, step: Step, expected: Answer, actual: Answer) -> Iterator[ClusterDifference]:
        summaries = _summarize_answer(expected), _summarize_answer(actual)
        if expected.status == actual.status and (
            not (expected.exception and actual.exception) or summaries[0].text == summaries[1].text
        ):
            return
        failure = actual if expected.ok else expected
        if (expected.ok or actual.ok) and any(map(failure.has_exception, _TRANSIENT_EXCEPTIONS)):
            self._context.note_counts[_TRANSIENT_NOTE] += 1
        else:
            subject = f"the call at {step.at:.2f} s"
            yield build_difference("call", step.method, subject, summaries, step.line, step.at)

    def _compare_bodies(self, call: ClientCall, results: list[CallOutcome]) -> Iterator[ClusterDifference]:
        """Yield the first difference of each method, application and field."""
        step, responses = call.step, [result.answer.response if result.answer else {} for result in results]
        if not all(responses):  # a file may omit a response, and a long one is not stored
            return
        send_times = [step.at if result.send_time is None else result.send_time for result in results]
        unequal_fields, has_raced = list(self._iter_unequal_fields(call, responses)), False
        is_idle = bool(unequal_fields) and self._idle_periods.is_idle(step.at, send_times)
        for application_id, path, sides in unequal_fields:
            if not self._is_deterministic(application_id, path, sides, is_idle):
                has_raced = True
            elif (key := (step.method, application_id, path)) not in self._reported_keys:
                self._reported_keys.add(key)
                owner = f" of {application_id}" if application_id else ""
                name = "the entry" if path == "applications" else path
                subject = f"{name}{owner} in the call at {step.at:.2f} s"
                summaries = (_summarize_values(side.get(path)) for side in sides)
                yield build_difference("call", step.method, subject, summaries, step.line, step.at)
        if has_raced:
            self._context.note_counts[_BUSY_NOTE] += 1

    def _iter_unequal_fields(
        self, call: ClientCall, responses: list[Fields]
    ) -> Iterator[tuple[str | None, str, list[_Values]]]:
        """Yield the application id, the path and both sides' values of each field that differs."""
        queried_id, is_partial = find_application_id(call), self._plan.session.recorded is None
        values = [
            _collect_values(response, queried_id, recorded_ids)
            for response, recorded_ids in zip(responses, self._recorded_ids, strict=True)
        ]
        is_list_comparable = not any(map(call.step.request.get, _UNMAPPED_FILTERS))
        for application_id in values[0] | values[1]:
            sides = [each.get(application_id, {}) for each in values]
            if application_id in self._assumed_ids:
                continue
            if call.step.method == Method.GET_APPLICATIONS and not all(sides):
                if is_list_comparable:
                    yield (
                        application_id,
                        "applications",
                        [{"applications": Counter(["listed"])} if each else {} for each in sides],
                    )
                continue
            for path in sorted(sides[0] | sides[1]):
                left, right = (side.get(path) for side in sides)
                rule = get_response_rule(path)
                is_omitted = (rule and rule.is_optional and not (left and right)) or (is_partial and not left)
                if left != right and not is_omitted:
                    yield application_id, path, sides

    def _is_deterministic(
        self, application_id: str | None, path: str, sides: list[_Values], is_idle: bool
    ) -> bool:
        """Return True if no race decides the value of `path`."""
        if (rule := get_response_rule(path)) is None or rule.tolerance is ToleranceKind.TIMING:
            return is_idle
        if rule.tolerance is ToleranceKind.CLUSTER:
            return is_idle and self._is_recording_complete
        parent, name, *_ = path.split(".")
        states = {state for side in sides for state in side.get(f"{parent}.yarn_application_state", ())}
        is_unplaced = name == "queue" and not states.isdisjoint(_UNPLACED_STATES)
        is_changing = parent != "applicationPriority" and (application_id, name) in self._changed_fields
        return is_idle or not (is_unplaced or is_changing)

    @cached_property
    def _changed_fields(self) -> set[tuple[str | None, str]]:
        return {
            (find_application_id(call), name)
            for call in self._plan.calls
            if (name := _CHANGED_FIELDS.get(call.step.method))
        }


def _collect_values(
    response: Fields, queried_id: str | None, recorded_ids: Mapping[str | None, str]
) -> dict[str | None, _Values]:
    """Return the values of `response` by recorded application id. Other runs' applications are omitted."""
    values: dict[str | None, _Values] = defaultdict(lambda: defaultdict(Counter))
    for name, value in response.items():
        for item in value if isinstance(value, list) else [value]:
            application_id = queried_id
            if name == "applications" and not (
                application_id := recorded_ids.get(str(item.get("applicationId")))
            ):
                continue
            for path, text in iter_leaves(name, item, get_response_rule):
                values[application_id][path][text] += 1
    return values


def _summarize_values(counts: Counter[str] | None) -> ResultSummary:
    texts = (
        f"{text} ({count:,} times)" if count > 1 else text for text, count in sorted((counts or {}).items())
    )
    return ResultSummary(", ".join(texts) or "absent")


def _summarize_answer(answer: Answer) -> ResultSummary:
    text = f"{answer.status} {get_simple_class_name(answer.exception)}".strip()
    return ResultSummary(text, summarize_diagnostics(answer.error or ""))
