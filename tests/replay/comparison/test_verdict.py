"""`compare` on pairs of outcomes. The expected results follow docs/replay-verdict.md."""

from dataclasses import replace

import pytest

from tests.replay.comparison.outcomes import (
    GRANTED,
    LOCALIZING,
    STARTED,
    UNSENT,
    Variants,
    build_exit,
    build_grant,
    build_heartbeat,
    build_node_call,
    build_outcomes,
    build_status_call,
    set_error,
    set_refusal,
    set_response,
)
from tests.replay.helpers import REGISTER, build_allocate, build_ask, build_start, make_container_id
from yarnsniff.replay import compare
from yarnsniff.replay.planning.outcome import CallOutcome
from yarnsniff.replay.session.model import Answer
from yarnsniff.yarn.records import ResourceLocation

YARN = "org.apache.hadoop.yarn.exceptions."
STOP = build_node_call("stopContainers")
POLL = build_node_call("getContainerStatuses")
RUNNING = build_status_call()
EVICTED = set_refusal(
    POLL, "YarnException", f"Container {make_container_id(1)} was recently stopped on node manager."
)
ACCEPTED = set_response(build_start(1), succeeded_requests=[make_container_id(1)])
RELEASE = build_allocate(release=[make_container_id(1)])
UNANSWERED = {"method": "allocate", "request": {}}
KILL = {"method": "forceKillApplication", "request": {}, "status": "SUCCESS"}
FOREIGN_ID = "container_1700000000000_0099_01_000002"
FOREIGN_START = build_start(1) | {
    "request": {"start_container_request": [{"container_token": {"container": FOREIGN_ID}}]}
}
UPDATE_REQUEST = {
    "container_id": make_container_id(1),
    "container_version": 0,
    "update_type": "INCREASE_RESOURCE",
}
UPDATING = [*STARTED, build_allocate(update_requests=[UPDATE_REQUEST])]
FETCH_FAILED = [*LOCALIZING, build_heartbeat("DIE", "FETCH_FAILURE")]
WITHHELD = [*LOCALIZING, build_heartbeat("LIVE"), build_heartbeat("LIVE")]
ASSIGNED_RESOURCES = frozenset({(make_container_id(1), ResourceLocation("", "/apps/job.jar"))})
RESEND = build_allocate(ask=[build_ask(1)])
RESEND_WITH_GRANT = build_allocate(ask=[build_ask(1)], granted=[1])
VCORES_ASK = build_allocate(ask=[build_ask(1, capability={"memory": 128, "virtual_cores": 4})])


def build_vcores_grant(vcores):
    return build_grant(resource={"memory": 128, "virtual_cores": vcores})


def build_update(memory, update_type="INCREASE_RESOURCE"):
    updated = {
        "update_type": update_type,
        "container": {"id": make_container_id(1), "resource": {"memory": memory}},
    }
    return set_response(build_allocate(), updated_containers=[updated])


def build_update_error(reason):
    return set_response(
        build_allocate(), update_errors=[{"reason": reason, "update_request": UPDATE_REQUEST}]
    )


def build_scheduling_request(count, memory=128):
    sizing = {"numAllocations": count, "resources": {"memory": memory}}
    request = {"allocationRequestId": 7, "priority": {"priority": 1}, "resourceSizing": sizing}
    return build_allocate(scheduling_requests=[request])


def build_localization_call(state):
    statuses = [
        {"container_id": make_container_id(1), "localization_statuses": [{"localization_state": state}]}
    ]
    return set_response(build_node_call("getLocalizationStatuses"), cntn_localization_statuses=statuses)


def build_foreign_refusal(exception):
    failure = {"container_id": FOREIGN_ID, "exception": {"class_name": exception}}
    return set_response(FOREIGN_START, failed_requests=[failure])


# name: (calls, *differences). A difference is (kind, index of its call, expected text, actual text).
DIFFERENT = {
    "error_instead_of_success": (
        [Variants(REGISTER, set_error(REGISTER, YARN + "YarnException"))],
        ("call", 0, "SUCCESS", "ERROR YarnException"),
    ),
    "fatal_instead_of_error": (
        [Variants(set_error(REGISTER, "AnError"), set_error(REGISTER, "AnError", "FATAL"))],
        ("call", 0, "ERROR AnError", "FATAL AnError"),
    ),
    "no_response": (
        [Variants(REGISTER, set_error(REGISTER, status="NO_RESPONSE"))],
        ("call", 0, "SUCCESS", "no response"),
    ),
    "exception_class": (
        [Variants(set_error(REGISTER, YARN + "YarnException"), set_error(REGISTER, "java.io.IOException"))],
        ("call", 0, "ERROR YarnException", "ERROR IOException"),
    ),
    "am_command": (
        [
            REGISTER,
            Variants(set_response(build_allocate()), set_response(build_allocate(), a_m_command="AM_RESYNC")),
        ],
        ("call", 1, "SUCCESS", "AM_RESYNC"),
    ),
    "localizer_action": (
        [*LOCALIZING, Variants(build_heartbeat("LIVE"), build_heartbeat("DIE"))],
        ("call", 4, "LIVE", "DIE"),
    ),
    "localizer_action_long_after_stop": (
        [*LOCALIZING, STOP, Variants(build_heartbeat("LIVE", at=9), build_heartbeat("DIE", at=9))],
        ("call", 5, "LIVE", "DIE"),
    ),
    "start_refused": (
        [*GRANTED, Variants(ACCEPTED, set_refusal(build_start(1), "InvalidToken")), build_exit(0)],
        ("call", 3, "container 1 accepted", "container 1 refused with InvalidToken"),
    ),
    "start_accepted": (
        [*GRANTED, Variants(set_refusal(build_start(1)), ACCEPTED), build_exit(0)],
        ("call", 3, "container 1 refused with an exception", "container 1 accepted"),
    ),
    "refusal_instead_of_bare_success": (
        [*GRANTED, Variants(build_start(1), set_refusal(build_start(1), "InvalidToken"))],
        ("call", 3, "SUCCESS", "container 1 refused with InvalidToken"),
    ),
    "bare_success_instead_of_refusal": (
        [*GRANTED, Variants(set_refusal(build_start(1), "InvalidToken"), build_start(1))],
        ("call", 3, "container 1 refused with InvalidToken", "SUCCESS"),
    ),
    "refusal_exception_class": (
        [
            *GRANTED,
            Variants(
                set_refusal(build_start(1), "InvalidToken"), set_refusal(build_start(1), "YarnException")
            ),
        ],
        ("call", 3, "container 1 refused with InvalidToken", "container 1 refused with YarnException"),
    ),
    "reported_container_ids": (
        [
            *STARTED,
            Variants(
                set_response(STOP, succeeded_requests=[make_container_id(1)]),
                set_response(STOP, succeeded_requests=[make_container_id(1), make_container_id(2)]),
            ),
        ],
        ("call", 4, "container 1 accepted", "container 1 accepted, container 2 accepted"),
    ),
    "localization_state": (
        [*STARTED, Variants(build_localization_call("L_COMPLETED"), build_localization_call("L_FAILED"))],
        ("call", 4, "container 1 known", "container 1 failed a fetch"),
    ),
    "running_instead_of_complete": (
        [*STARTED, Variants(build_status_call(0), RUNNING)],
        ("call", 4, "container 1 complete, exit 0", "container 1 running"),
    ),
    "node_exit_status": (
        [*STARTED, build_exit(0), Variants(build_status_call(0), build_status_call(1))],
        ("call", 5, "container 1 complete, exit 0", "container 1 complete, exit 1"),
    ),
    "early_exit_with_other_status": (
        [*STARTED, Variants(RUNNING, build_status_call(1)), build_exit(0)],
        ("call", 4, "container 1 running", "container 1 complete, exit 1"),
        ("exit", 5, "exit 0", "exit 1"),
    ),
    "early_exit_without_recorded_end": (
        [*STARTED, Variants(RUNNING, build_status_call(1))],
        ("call", 4, "container 1 running", "container 1 complete, exit 1"),
        ("exit", 4, "did not end", "exit 1"),
    ),
    "evicted_instead_of_unrecorded_exit": (
        [*STARTED, STOP, Variants(RUNNING, EVICTED, expected=build_status_call(1))],
        ("call", 5, "container 1 complete, exit 1", "container 1 ended and forgotten"),
        ("exit", 5, "exit 1", "did not end"),
    ),
    "evicted_without_recorded_end": (
        [*STARTED, Variants(RUNNING, EVICTED)],
        ("call", 4, "container 1 running", "container 1 ended and forgotten"),
    ),
    "state_of_foreign_container": (
        [
            *STARTED,
            Variants(
                set_response(POLL, status=[{"container_id": FOREIGN_ID}]),
                set_response(
                    POLL, status=[{"container_id": FOREIGN_ID, "state": "C_COMPLETE", "exit_status": 0}]
                ),
            ),
        ],
        ("call", 4, f"{FOREIGN_ID} running", f"{FOREIGN_ID} complete, exit 0"),
    ),
    "missing_grant": (
        [
            REGISTER,
            build_allocate(ask=[build_ask(2)]),
            build_allocate(granted=[1]),
            Variants(build_allocate(granted=[2]), build_allocate()),
        ],
        ("grants", 3, "2 containers granted", "1 container granted"),
    ),
    "missing_grant_after_grant_at_other_priority": (
        [
            *GRANTED,
            build_allocate(ask=[build_ask(1, priority={"priority": 5})]),
            Variants(build_grant(number=2, priority=5), build_allocate()),
        ],
        ("grants", 4, "1 container granted", "0 containers granted"),
    ),
    "grant_for_ask_that_target_rejected": (
        [
            REGISTER,
            Variants(build_allocate(ask=[build_ask(1)]), set_error(build_allocate(), "AnError")),
            Variants(build_allocate(), build_grant()),
        ],
        ("call", 1, "SUCCESS", "ERROR AnError"),
        ("grants", 1, "0 containers granted", "1 container granted"),
    ),
    "grant_for_ask_that_recording_rejected": (
        [
            REGISTER,
            Variants(
                set_error(build_allocate(ask=[build_ask(1)]), "AnError"), build_allocate(ask=[build_ask(1)])
            ),
            Variants(build_allocate(), build_grant()),
        ],
        ("call", 1, "ERROR AnError", "SUCCESS"),
        ("grants", 1, "0 containers granted", "1 container granted"),
    ),
    "grant_beyond_ask": (
        [*GRANTED, Variants(build_allocate(), build_allocate(granted=[2]))],
        ("grants", 1, "1 container granted", "2 containers granted"),
    ),
    "surplus_of_ask_resent_before_any_grant": (
        [*GRANTED[:2], RESEND, Variants(build_allocate(granted=[1]), build_allocate(granted=[1, 2]))],
        ("grants", 2, "1 container granted", "2 containers granted"),
    ),
    "recorded_surplus_with_same_order": (  # YARN-11702, replayed on a release with the fix
        [*GRANTED[:2], RESEND_WITH_GRANT, Variants(build_grant(number=2), build_allocate())],
        ("grants", 3, "2 containers granted", "1 container granted"),
    ),
    "surplus_with_same_order": (  # YARN-11702, recorded on a release with the fix
        [*GRANTED[:2], RESEND_WITH_GRANT, Variants(build_allocate(at=3), build_allocate(at=3, granted=[2]))],
        ("grants", 2, "1 container granted", "2 containers granted"),
    ),
    "failed_fetch_of_container_that_succeeded": (
        [
            *STARTED,
            Variants(build_localization_call("L_COMPLETED"), build_localization_call("L_FAILED")),
            build_exit(0),
        ],
        ("call", 4, "container 1 known", "container 1 failed a fetch"),
    ),
    "missing_failed_fetch": (
        [
            *STARTED,
            Variants(build_localization_call("L_FAILED"), build_localization_call("L_COMPLETED")),
            build_exit(-1000),
        ],
        ("call", 4, "container 1 failed a fetch", "container 1 known"),
    ),
    "vcores_neither_requested_nor_one": (
        [REGISTER, VCORES_ASK, Variants(build_vcores_grant(4), build_vcores_grant(2))],
        ("size", 2, "128 MB, vcores 4", "128 MB, vcores 2"),
    ),
    "grant_of_starved_ask": (
        [
            REGISTER,
            build_allocate(ask=[build_ask(1)]),
            Variants(build_allocate(at=3), build_allocate(at=3, granted=[1])),
        ],
        ("grants", 1, "0 containers granted", "1 container granted"),
    ),
    "grant_at_unrequested_priority": (
        [*GRANTED, Variants(build_allocate(), build_grant(number=2, priority=5))],
        ("grants", 0, "0 containers granted", "1 container granted"),
    ),
    "grant_for_other_request_id": (
        [
            REGISTER,
            build_allocate(ask=[build_ask(1, allocation_request_id=7)]),
            Variants(build_grant(allocation_request_id=7), build_grant(allocation_request_id=8)),
        ],
        ("grants", 0, "0 containers granted", "1 container granted"),
        ("grants", 2, "1 container granted", "0 containers granted"),
    ),
    "scheduling_request_not_granted": (
        [
            REGISTER,
            build_scheduling_request(1),
            Variants(build_grant(allocation_request_id=7), build_allocate()),
        ],
        ("grants", 2, "1 container granted", "0 containers granted"),
    ),
    "scheduling_request_size": (
        [
            REGISTER,
            build_scheduling_request(1, 256),
            Variants(build_grant(256, allocation_request_id=7), build_grant(128, allocation_request_id=7)),
        ],
        ("size", 2, "256 MB", "128 MB"),
    ),
    "size_below_ask": (
        [
            REGISTER,
            build_allocate(ask=[build_ask(1, memory=2048)]),
            Variants(build_grant(2048), build_grant(1024)),
        ],
        ("size", 2, "2048 MB", "1024 MB"),
    ),
    "recorded_size_below_ask": (
        [
            REGISTER,
            build_allocate(ask=[build_ask(1, memory=2048)]),
            Variants(build_grant(1024), build_grant(2048)),
        ],
        ("size", 2, "1024 MB", "2048 MB"),
    ),
    "size_above_rounding": (
        [
            REGISTER,
            build_allocate(ask=[build_ask(2)]),
            build_grant(),
            Variants(build_grant(128, 2), build_grant(384, 2)),
        ],
        ("size", 3, "128 MB", "384 MB"),
    ),
    "update_missing": (
        [*UPDATING, Variants(build_update(256), build_allocate())],
        ("update", 5, "INCREASE_RESOURCE to 256 MB", "no answer to it"),
    ),
    "update_missing_before_unanswered_allocate": (
        [*UPDATING, Variants(build_update(256), build_allocate()), UNANSWERED],
        ("update", 5, "INCREASE_RESOURCE to 256 MB", "no answer to it"),
    ),
    "update_unexpected": (
        [*UPDATING, Variants(build_allocate(), build_update(256))],
        ("update", 5, "no answer to it", "INCREASE_RESOURCE to 256 MB"),
    ),
    "update_unexpected_before_unanswered_poll": (
        [
            *UPDATING,
            Variants(build_allocate(), build_update(256)),
            {"method": POLL["method"], "request": POLL["request"]},
        ],
        ("update", 5, "no answer to it", "INCREASE_RESOURCE to 256 MB"),
    ),
    "update_type": (
        [*UPDATING, Variants(build_update(256), build_update(256, "DECREASE_RESOURCE"))],
        ("update", 5, "INCREASE_RESOURCE to 256 MB", "DECREASE_RESOURCE to 256 MB"),
    ),
    "update_memory": (
        [*UPDATING, Variants(build_update(256), build_update(384))],
        ("update", 5, "INCREASE_RESOURCE to 256 MB", "INCREASE_RESOURCE to 384 MB"),
    ),
    "update_error_instead_of_update": (
        [*UPDATING, Variants(build_update(256), build_update_error("RESOURCE_OUTSIDE_ALLOWED_RANGE"))],
        ("update", 5, "INCREASE_RESOURCE to 256 MB", "refused, RESOURCE_OUTSIDE_ALLOWED_RANGE"),
    ),
    "update_error_reason": (
        [
            *UPDATING,
            Variants(
                build_update_error("INVALID_CONTAINER_ID"), build_update_error("UPDATE_OUTSTANDING_ERROR")
            ),
        ],
        ("update", 5, "refused, INVALID_CONTAINER_ID", "refused, UPDATE_OUTSTANDING_ERROR"),
    ),
    "exit_status": ([*STARTED, Variants(build_exit(0), build_exit(1))], ("exit", 4, "exit 0", "exit 1")),
    "signal_exits_without_stop": (
        [*STARTED, Variants(build_exit(137), build_exit(143))],
        ("exit", 4, "exit 137", "exit 143"),
    ),
    "stop_exit_and_command_exit": (
        [*STARTED, STOP, Variants(build_exit(143), build_exit(1))],
        ("exit", 5, "exit 143", "exit 1"),
    ),
    "exit_missing": (
        [*STARTED, Variants(build_exit(3), build_allocate())],
        ("exit", 4, "exit 3", "did not end"),
    ),
    "exit_missing_after_unsent_start": (
        [*GRANTED, Variants(build_start(1), UNSENT), Variants(build_exit(3), build_allocate())],
        ("exit", 4, "exit 3", "never started"),
    ),
    "exit_status_in_earlier_heartbeat": (
        [*STARTED, Variants(build_allocate(), build_exit(1)), Variants(build_exit(0), build_allocate())],
        ("exit", 5, "exit 0", "exit 1"),
    ),
    "exit_in_one_run_only": (
        [
            *STARTED,
            Variants(build_allocate(), build_exit(0)),
            Variants(build_exit(0), build_allocate(), expected=build_allocate()),
        ],
        ("exit", 5, "did not end", "exit 0"),
    ),
    "abort_before_start": (
        [*GRANTED, Variants(build_allocate(), build_exit(-100))],
        ("exit", 3, "did not end", "exit -100 (aborted or released)"),
    ),
    "abort_without_release": (
        [*STARTED, Variants(build_allocate(), build_exit(-100))],
        ("exit", 4, "did not end", "exit -100 (aborted or released)"),
    ),
    "localization_exit_without_failed_fetch": (
        [*STARTED, Variants(build_allocate(), build_exit(-1000))],
        ("exit", 4, "did not end", "exit -1000 (never launched)"),
    ),
    "command_exit_after_failed_fetch": (
        [*FETCH_FAILED, Variants(build_allocate(), build_exit(1))],
        ("exit", 5, "did not end", "exit 1"),
    ),
}

EQUIVALENT = {
    "error_message": [
        Variants(set_error(REGISTER, "AnError"), set_error(REGISTER, "AnError", error="other"))
    ],
    "exception_package": [
        Variants(set_error(REGISTER, "YarnException"), set_error(REGISTER, YARN + "YarnException"))
    ],
    "exception_not_recorded": [Variants(set_error(REGISTER), set_error(REGISTER, "YarnException"))],
    "headroom": [REGISTER, Variants(build_allocate(), set_response(build_allocate(), limit={"memory": 1}))],
    "response_not_recorded": [REGISTER, Variants(UNANSWERED, set_error(build_allocate(), "YarnException"))],
    "call_unsent": [*STARTED, Variants(RUNNING, UNSENT)],
    "client_call": [REGISTER, Variants(KILL, set_error(KILL, "YarnException"))],
    "localizer_action_not_recorded": [*LOCALIZING, Variants(build_heartbeat(None), build_heartbeat("DIE"))],
    "localizer_action_right_after_stop": [
        *LOCALIZING,
        STOP,
        Variants(build_heartbeat("LIVE"), build_heartbeat("DIE")),
    ],
    "bare_success": [*GRANTED, Variants(build_start(1), ACCEPTED)],
    "refusal_message": [
        *GRANTED,
        Variants(set_refusal(build_start(1), "AnError"), set_refusal(build_start(1), "AnError", "other")),
    ],
    "refusal_without_class": [
        *GRANTED,
        Variants(set_refusal(build_start(1)), set_refusal(build_start(1), "InvalidToken")),
    ],
    "refusal_of_foreign_token": [
        *GRANTED,
        Variants(build_foreign_refusal("YarnException"), build_foreign_refusal("InvalidToken")),
    ],
    "early_exit_with_recorded_status": [*STARTED, Variants(RUNNING, build_status_call(3)), build_exit(3)],
    "early_exit_after_stop": [*STARTED, STOP, Variants(RUNNING, build_status_call(143))],
    "evicted_after_stop": [*STARTED, STOP, Variants(RUNNING, EVICTED)],
    "evicted_before_recorded_exit": [*STARTED, Variants(RUNNING, EVICTED), build_exit(0)],
    "evicted_instead_of_complete": [*STARTED, Variants(build_status_call(3), EVICTED)],
    "complete_instead_of_evicted": [*STARTED, build_exit(3), Variants(EVICTED, build_status_call(3))],
    "node_exit_status_after_stop": [
        *STARTED,
        STOP,
        Variants(build_status_call(-105), build_status_call(143)),
    ],
    "node_exit_status_of_memory_kill": [*STARTED, Variants(build_status_call(-104), build_status_call(-105))],
    "grant_in_later_heartbeat": [
        REGISTER,
        build_allocate(ask=[build_ask(1)]),
        Variants(build_grant(), build_allocate()),
        Variants(build_allocate(), build_grant()),
    ],
    "grant_of_recent_ask": [
        REGISTER,
        build_allocate(ask=[build_ask(1)]),
        Variants(build_allocate(at=1), build_allocate(at=1, granted=[1])),
    ],
    "surplus_of_ask_resent_after_grant": [
        *GRANTED[:2],
        Variants(RESEND, RESEND_WITH_GRANT),
        Variants(build_grant(), build_grant(number=2)),
    ],
    "recorded_surplus_of_ask_resent_after_grant": [
        *GRANTED[:2],
        Variants(RESEND_WITH_GRANT, RESEND),
        Variants(build_grant(number=2), build_grant()),
    ],
    "size_rounded_up": [
        REGISTER,
        build_allocate(ask=[build_ask(1)]),
        Variants(build_grant(128), build_grant(1024)),
    ],
    "one_vcore": [REGISTER, VCORES_ASK, Variants(build_vcores_grant(4), build_vcores_grant(1))],
    "size_equally_below_ask": [REGISTER, build_allocate(ask=[build_ask(1, memory=2048)]), build_grant(1024)],
    "scheduling_request_rounded_up": [
        REGISTER,
        build_scheduling_request(1),
        Variants(build_grant(allocation_request_id=7), build_grant(1024, allocation_request_id=7)),
    ],
    "update_in_later_heartbeat": [
        *UPDATING,
        Variants(build_update(256), build_allocate()),
        Variants(build_allocate(), build_update(256)),
    ],
    "update_rounded_up": [*UPDATING, Variants(build_update(200), build_update(256))],
    "update_in_unrecorded_response": [*UPDATING, Variants(UNANSWERED, build_update(256))],
    "update_error": [*UPDATING, build_update_error("INVALID_CONTAINER_ID")],
    "exit_diagnostics": [*STARTED, Variants(build_exit(1, diagnostics="a"), build_exit(1, diagnostics="b"))],
    "exit_status_after_stop": [*STARTED, STOP, Variants(build_exit(-105), build_exit(137))],
    "exit_status_after_stop_and_release": [
        *STARTED,
        STOP,
        RELEASE,
        Variants(build_exit(-100), build_exit(143)),
    ],
    "unrecorded_exit_after_release": [*STARTED, RELEASE, Variants(build_allocate(), build_exit(-100))],
    "unrecorded_exit_after_failed_fetch": [*FETCH_FAILED, Variants(build_allocate(), build_exit(-1000))],
    "node_exit_in_unsent_call": [*STARTED, Variants(build_status_call(0), UNSENT)],
    "memory_kill": [*STARTED, Variants(build_exit(-104), build_exit(-105))],
}


def list_differences(verdict):
    return [
        (each.kind, each.call_index, each.expected.text, each.actual.text) for each in verdict.differences
    ]


@pytest.mark.parametrize("name", DIFFERENT)
def test_compare_different_outcomes_reports_each_difference(name):
    calls, *expected_differences = DIFFERENT[name]
    plan, expected, actual = build_outcomes(calls)
    verdict = compare(plan, expected, actual)
    assert list_differences(verdict) == expected_differences
    assert not verdict.same
    assert not (compare(plan, expected, expected).differences or compare(plan, actual, actual).differences)


@pytest.mark.parametrize("name", EQUIVALENT)
def test_compare_equivalent_outcomes_reports_no_difference(name):
    assert list_differences(compare(*build_outcomes(EQUIVALENT[name]))) == []


@pytest.mark.parametrize(
    "name",
    ["exception_not_recorded", "localizer_action_not_recorded", "bare_success", "refusal_without_class"],
)
def test_compare_detail_omitted_in_actual_outcome_reports_no_difference(name):
    plan, expected, actual = build_outcomes(EQUIVALENT[name])
    assert list_differences(compare(plan, actual, expected)) == []


def test_compare_resource_assigned_on_one_side_reports_last_heartbeat():
    plan, expected, actual = build_outcomes(WITHHELD, assigned_resources=ASSIGNED_RESOURCES)
    verdict = compare(plan, expected, actual)
    assert list_differences(verdict) == [("resource", 5, "never handed out", "handed out")]
    assert verdict.differences[0].subject == "resource job.jar of container 1"
    assert list_differences(compare(plan, actual, expected)) == [
        ("resource", 5, "handed out", "never handed out")
    ]
    assert compare(plan, actual, actual).same


@pytest.mark.parametrize(
    ("status", "differences"), [("NO_RESPONSE", [("call", 0, "SUCCESS", "no response")]), ("ERROR", [])]
)
def test_compare_synthetic_call_differs_only_without_response(status, differences):
    plan, expected, actual = build_outcomes([build_allocate()])
    assert plan.planned_calls[0].synthetic_reason
    verdict = compare(
        plan, expected, replace(actual, results=(CallOutcome(Answer(status)), *actual.results[1:]))
    )
    assert (list_differences(verdict), verdict.compared_call_count) == (differences, 1)


def test_compare_two_runs_reports_grants_that_only_one_reproduced():
    calls = [
        REGISTER,
        build_allocate(ask=[build_ask(1)]),
        Variants(build_grant(), build_grant(), expected=build_allocate()),
    ]
    assert [each.kind for each in compare(*build_outcomes(calls)).differences] == ["grants"]


def test_compare_exit_lost_in_target_failover_is_skipped():
    calls = [*STARTED, Variants(build_exit(0), build_exit(-100))]
    plan, expected, actual = build_outcomes(calls, lost_exit_ids=frozenset({make_container_id(1)}))
    assert compare(plan, expected, actual).same and compare(plan, actual, expected).same


def test_compare_with_real_commands_reports_memory_kill():
    verdict = compare(
        *build_outcomes([*STARTED, Variants(build_exit(-104), build_exit(0))], real_commands=True)
    )
    assert list_differences(verdict) == [("exit", 4, "exit -104 (over its physical memory)", "exit 0")]


def test_compare_with_real_commands_accepts_exit_after_recording_ends():
    assert compare(
        *build_outcomes([*STARTED, Variants(build_allocate(), build_exit(0))], real_commands=True)
    ).same


@pytest.mark.parametrize(
    ("name", "kind", "subject"),
    [
        ("error_message", "MESSAGE", "registerApplicationMaster"),
        ("exception_not_recorded", "OMITTED", "registerApplicationMaster"),
        ("localizer_action_not_recorded", "OMITTED", "heartbeat"),
        ("localizer_action_right_after_stop", "TIMING", "heartbeat"),
        ("bare_success", "OMITTED", "startContainers"),
        ("refusal_message", "MESSAGE", "failed_requests.exception.message"),
        ("refusal_without_class", "OMITTED", "startContainers"),
        ("refusal_of_foreign_token", "NOT_REPLAYED", "startContainers"),
        ("early_exit_with_recorded_status", "LATER_STATE", "getContainerStatuses"),
        ("node_exit_status_after_stop", "STOP_STATUS", "getContainerStatuses"),
        ("grant_of_recent_ask", "PENDING_REQUEST", "the ask at priority 1 (1 grant, not 0)"),
        ("surplus_of_ask_resent_after_grant", "GRANT_ORDER", "the ask at priority 1 (2 grants, not 1)"),
        ("size_rounded_up", "ROUNDING", "the size of container 1"),
        ("one_vcore", "ROUNDING", "the size of container 1"),
        ("update_rounded_up", "ROUNDING", "the update of container 1"),
        ("update_in_unrecorded_response", "UNRECORDED", "the update of container 1"),
        ("exit_status_after_stop", "STOP_STATUS", "the end of container 1"),
        ("unrecorded_exit_after_release", "UNRECORDED", "the end of container 1"),
        ("memory_kill", "NOT_REPLAYED", "the end of container 1"),
    ],
)
def test_compare_accepted_deviation_reports_its_tolerance(name, kind, subject):
    plan, expected, actual = build_outcomes(EQUIVALENT[name])
    assert (kind, subject) in [
        (each.kind.name, each.subject) for each in compare(plan, expected, actual).tolerances
    ]
    assert compare(plan, actual, actual).tolerances == ()


def test_compare_several_differences_are_in_plan_order():
    calls = [
        *STARTED,
        Variants(build_exit(0), build_exit(1)),
        Variants(build_allocate(), set_error(build_allocate())),
    ]
    verdict = compare(*build_outcomes(calls))
    assert [(each.kind, each.subject) for each in verdict.differences] == [
        ("exit", "the end of container 1"),
        ("call", "allocate"),
    ]
    assert verdict.compared_call_count == 6
