"""Lists the recorded values that a plan drops or replaces, for its report."""

from yarnsniff.replay.planning.allowlist import COMMAND, ENVIRONMENT, Policy, filter_fields, is_safe_user_name
from yarnsniff.replay.planning.planned_calls import PlannedCall
from yarnsniff.replay.planning.planner import Plan
from yarnsniff.replay.session.model import get_session_methods
from yarnsniff.replay.session.principals import get_short_name
from yarnsniff.yarn import ids
from yarnsniff.yarn.protocols import Method, Role

_FOREIGN_ID = "replaced by the id of an attempt that does not exist"


def find_withheld_fields(plan: Plan, call: PlannedCall) -> dict[str, str]:
    """Return the action for each field of `call`'s request that is not sent as recorded, by dotted path."""
    if call.synthetic_reason or call.skip_reason or call.role == Role.CLIENT or call.step.garbled:
        return {}
    changes: dict[str, Policy] = {}
    request_type = get_session_methods(plan.session.era)[call.step.method].request_type
    filter_fields(request_type.descriptor, call.step.request, changes.__setitem__)
    exempt_policies = (COMMAND, ENVIRONMENT) if plan.options.real_commands else ()
    foreign_ids = (
        container_id
        for container_id in call.containers
        if ids.get_application_id(container_id) != plan.session.application
    )
    withheld = {path: policy.description for path, policy in changes.items() if policy not in exempt_policies}
    return withheld | dict.fromkeys(foreign_ids, _FOREIGN_ID)


def summarize_withheld_fields(plan: Plan) -> dict[tuple[str, str], list[int]]:
    """Return the session file's line numbers for each field name and action. The header is line 1."""
    session, changes = plan.session, dict[str, Policy]()
    submission = {"application_submission_context": session.settings}
    filter_fields(
        get_session_methods(session.era)[Method.SUBMIT_APPLICATION].request_type.descriptor,
        submission,
        changes.__setitem__,
    )
    lines = {(_shorten_path(path), policy.description): [1] for path, policy in changes.items()}
    if session.user and not plan.options.user and not is_safe_user_name(get_short_name(session.user)):
        lines["user", "replaced by the current user"] = [1]
    for call in plan.planned_calls:
        for path, action in find_withheld_fields(plan, call).items():
            lines.setdefault((_shorten_path(path), action), []).append(call.step.line)
    return lines


def _shorten_path(path: str) -> str:
    return path.rpartition("container_launch_context.")[2].removeprefix("application_submission_context.")
