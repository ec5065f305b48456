"""Describes the calls of a plan in one line each, and lists how the plan deviates from the recording."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from yarnsniff.analyze.formatting import format_count
from yarnsniff.replay.comparison.results import CallResult, format_container_name, summarize_response
from yarnsniff.replay.planning.outcome import Outcome
from yarnsniff.replay.planning.planned_calls import DUPLICATE_OFFSET, PlannedCall
from yarnsniff.replay.planning.planner import SKIP_AM_CONTAINER, SKIP_FAILOVER, Plan
from yarnsniff.yarn.decoding.records import (
    decode_container_id,
    decode_resource,
    decode_resource_location,
    decode_resource_requests,
)
from yarnsniff.yarn.protocols import Method, Role

_MAX_ITEM_COUNT = 4


def join_abbreviated(items: Sequence[str]) -> str:
    """Join the first few `items` with commas, and count the rest."""
    omitted_count = len(items) - _MAX_ITEM_COUNT
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(map(str, items[:_MAX_ITEM_COUNT])) + suffix


def format_line_numbers(line_numbers: Iterable[int]) -> str:
    """Return text such as "line 3" or "lines 3-5, 9"."""
    unique_numbers = sorted(set(line_numbers))
    ranges: list[list[int]] = []
    for number in unique_numbers:
        if ranges and ranges[-1][1] == number - 1:
            ranges[-1][1] = number
        else:
            ranges.append([number, number])
    text = join_abbreviated([str(first) if first == last else f"{first}-{last}" for first, last in ranges])
    return f"lines {text}" if len(unique_numbers) > 1 else f"line {text}"


def describe_request(plan: Plan, call: PlannedCall) -> str:
    """Return what `call` requests: its asks, releases, updates, containers or resource statuses."""
    request = call.step.request
    if call.step.garbled:
        return "a body that is not protobuf"
    if call.role == Role.CLIENT:
        return "a client killed the application; the replay kills its own"
    if call.role == Role.RM:
        final_status = filter(None, [request.get("final_application_status")])
        return join_abbreviated([*_iter_allocate_parts(plan, call), *final_status])
    is_launch = call.step.method == Method.START_CONTAINERS and not call.skip_reason
    describe_container = _describe_stub_container if is_launch else format_container_name
    parts = [describe_container(plan, container_id) for container_id in call.containers]
    for status in request.get("resources", ()):
        path = decode_resource_location(status.get("resource", {})).path
        parts.append(f"{posixpath.basename(path)} {status.get('status')}")
    return join_abbreviated(parts)


def _format_container(plan: Plan, container_id: object) -> str:
    return format_container_name(plan, decode_container_id(container_id))


def _iter_allocate_parts(plan: Plan, call: PlannedCall) -> Iterator[str]:
    request, offset = call.step.request, call.response_id_offset
    if offset == DUPLICATE_OFFSET:
        yield "the previous response_id again"
    elif offset:
        yield f"response_id {abs(offset):,} {'ahead' if offset > 0 else 'behind'}"
    for ask in decode_resource_requests(request):
        yield f"ask for {ask.container_count} x {ask.resource.memory} MB at {ask.key}"
    for container_id in request.get("release", ()):
        yield f"release {_format_container(plan, container_id)}"
    for update in request.get("update_requests", ()):
        container = _format_container(plan, update.get("container_id"))
        memory = decode_resource(update.get("capability", {})).memory
        yield f"{update.get('update_type')} of {container}" + (f" to {memory} MB" if memory else "")


def _describe_stub_container(plan: Plan, container_id: str) -> str:
    stub = plan.stub_containers.get(container_id)
    if stub is None:
        return container_id
    command = "with its recorded command" if plan.options.real_commands else f"as `{stub.command}`"
    counts = {"stubbed resource": len(stub.stubbed_resources), "served resource": len(stub.resources.served)}
    parts = [format_count(count, noun) for noun, count in counts.items() if count]
    resources = f" with {' and '.join(parts)}" if parts else ""
    return f"{format_container_name(plan, container_id)} {command}{resources}"


def describe_recorded_response(plan: Plan, call: PlannedCall) -> str:
    """Return the grants, exits or error in the recorded response, or "" for an empty successful one."""
    answer = call.step.answer
    if answer is None:
        return "not recorded"
    parts = [
        f"{_format_container(plan, container.get('id'))} granted"
        for container in answer.response.get("allocated_containers", ())
    ]
    parts += [
        f"{_format_container(plan, status.get('container_id'))} exit {status.get('exit_status')}"
        for status in answer.response.get("completed_container_statuses", ())
    ]
    if parts or CallResult.from_answer(call, answer) == CallResult("SUCCESS"):
        return join_abbreviated(parts)
    return summarize_response(plan, call, answer).text


def list_plan_notes(plan: Plan) -> list[str]:
    """Return one sentence for each group of calls that `plan` skips, adds or does not compare."""
    calls = plan.planned_calls
    skipped_calls = defaultdict(list)
    for call in calls:
        if call.skip_reason:
            skipped_calls[call.skip_reason].append(call)
    notes = [_describe_skipped_calls(reason, group) for reason, group in skipped_calls.items()]
    synthetic_counts = Counter(
        (call.step.method, call.synthetic_reason)
        for call in calls
        if call.synthetic_reason and call.step.request
    )
    notes += [f"Added {count} {method}: {reason}." for (method, reason), count in synthetic_counts.items()]
    sent_calls = [call for call in calls if not call.skip_reason]
    if lines := [call.step.line for call in sent_calls if call.step.answer is None]:
        notes.append(f"Sent but not compared ({format_line_numbers(lines)}): no response was recorded.")
    return notes + [
        f"Line {call.step.line}: {describe_request(plan, call)} there."
        for call in sent_calls
        if call.role == Role.CLIENT
    ]


def _describe_skipped_calls(reason: str, calls: list[PlannedCall]) -> str:
    lines = format_line_numbers(call.step.line for call in calls)
    if reason == SKIP_FAILOVER:
        return f"The recorded ResourceManager failed over or restarted ({lines}); those calls are not sent."
    has_heartbeats = reason == SKIP_AM_CONTAINER and any(call.role == Role.LOCALIZER for call in calls)
    hint = "; --only localizer replays its heartbeats" if has_heartbeats else ""
    return f"Not sent ({lines}): {reason}{hint}."


def list_unsent_notes(plan: Plan, outcome: Outcome) -> list[str]:
    """Return one sentence for each reason for which the run could not send recorded calls."""
    lines_by_reason = defaultdict(list)
    for call, result in zip(plan.planned_calls, outcome.results, strict=True):
        if result.unsent_reason and not call.synthetic_reason:
            lines_by_reason[result.unsent_reason].append(call.step.line)
    return [
        f"Could not send {format_line_numbers(lines)}: {reason}." for reason, lines in lines_by_reason.items()
    ]
