"""Response fields and the headroom. The expected results follow docs/replay-verdict.md."""

import pytest

from tests.replay.comparison.outcomes import (
    GRANTED,
    STARTED,
    Variants,
    build_grant,
    build_node_call,
    compare_with_recording,
    set_response,
)
from tests.replay.helpers import REGISTER, build_allocate, make_container_id
from yarnsniff.replay import Answer, compare
from yarnsniff.replay.comparison.field_rules import FIELD_RULES, FieldClass
from yarnsniff.replay.planning.dialect_support import SUPPORT_BY_DIALECT
from yarnsniff.replay.session.model import get_session_methods, is_session_method
from yarnsniff.yarn.protocols import Role

CONTAINER_ID, OTHER_ID = make_container_id(1), make_container_id(2)
REJECTION = {"reason": "RRP_COULD_NOT_SCHEDULE_ON_NODE", "request": {"allocationRequestId": 7}}
# Each compared field, with two values for it. `*` marks a repeated field.
CONTAINER_VALUES = {
    "resource.resource_value_map*": ({"key": "yarn.io/gpu", "value": 1}, {"key": "yarn.io/gpu", "value": 2}),
    "execution_type": ("GUARANTEED", "OPPORTUNISTIC"),
    "version": (1, 2),
    "allocation_tags*": ("a", "b"),
}
SIZE_VALUES = {
    "container_id": (CONTAINER_ID, OTHER_ID),
    "capability.memory": (1, 2),
    "capability.virtual_cores": (1, 2),
    "capability.resource_value_map*": CONTAINER_VALUES["resource.resource_value_map*"],
}
FIELD_VALUES = {
    **{f"allocated_containers*.{path}": values for path, values in CONTAINER_VALUES.items()},
    **{f"updated_containers*.container.{path}": values for path, values in CONTAINER_VALUES.items()},
    **{f"increased_containers*.{path}": values for path, values in SIZE_VALUES.items()},
    **{f"decreased_containers*.{path}": values for path, values in SIZE_VALUES.items()},
    "containers_from_previous_attempts*": ({"id": CONTAINER_ID}, {"id": OTHER_ID}),
    "completed_container_statuses*.executionType": CONTAINER_VALUES["execution_type"],
    "update_errors*.current_container_version": (1, 2),
    "update_errors*.update_request.container_version": (1, 2),
    "update_errors*.update_request.update_type": ("INCREASE_RESOURCE", "DECREASE_RESOURCE"),
    "update_errors*.update_request.execution_type": CONTAINER_VALUES["execution_type"],
    "rejected_scheduling_requests*.reason": ("RRP_COULD_NOT_PLACE_ON_NODE", REJECTION["reason"]),
    "rejected_scheduling_requests*.request.allocationRequestId": (1, 2),
    "rejected_scheduling_requests*.request.priority": ({"priority": 1}, {"priority": 2}),
    "rejected_scheduling_requests*.request.executionType": (
        {"execution_type": "GUARANTEED"},
        {"execution_type": "OPPORTUNISTIC"},
    ),
    "rejected_scheduling_requests*.request.allocationTags*": ("a", "b"),
    "rejected_scheduling_requests*.request.placementConstraint": (
        {"simpleConstraint": {"scope": "node"}},
        {"simpleConstraint": {"scope": "rack"}},
    ),
    "rejected_scheduling_requests*.request.resourceSizing.numAllocations": (1, 2),
    "preempt.strictContract.container*.id": (CONTAINER_ID, OTHER_ID),
    "preempt.contract.container*.id": (CONTAINER_ID, OTHER_ID),
    "status*.executionType": CONTAINER_VALUES["execution_type"],
    "failed_requests*.exception.cause.class_name": ("java.io.IOException", "java.lang.NullPointerException"),
}
NO_DEPENDENCIES = {"unreplayed_dependencies": ()}  # so that a recorded preemption message is compared
LEGACY_PATHS = {"allocated_containers.state", "updated_containers.container.state"}


def build_call(path, value):
    """Return a call whose response has `value` at `path`."""
    for name in reversed(path.split(".")):
        value = {name.removesuffix("*"): [value] if name.endswith("*") else value}
    is_node_call = path.startswith(("status", "failed_requests"))
    return set_response(
        build_node_call("getContainerStatuses") if is_node_call else build_allocate(), **value
    )


def list_field_differences(calls, **options):
    *_, verdict = compare_with_recording(calls, **options)
    return [(each.subject, each.expected.text, each.actual.text) for each in verdict.differences]


def iter_unclassified_paths(message, prefix=""):
    for field in message.fields:
        path = prefix + field.name
        if field.name == "AM_response":  # normalization moves its fields up, and converts `reboot`
            yield from set(iter_unclassified_paths(field.message_type)) - {"reboot"}
        elif field.message_type and any(each.startswith(f"{path}.") for each in FIELD_RULES):
            yield from iter_unclassified_paths(field.message_type, f"{path}.")
        elif path not in FIELD_RULES:
            yield path


@pytest.mark.parametrize("era", sorted({era for each in SUPPORT_BY_DIALECT.values() for era in each.eras}))
def test_field_rules_every_response_field_is_classified(era):
    response_types = [
        method.response_type.descriptor
        for name, method in get_session_methods(era).items()
        if is_session_method(era, name) and (era == "v9" or method.role == Role.RM)
    ]
    assert len(response_types) >= 3
    assert [path for each in response_types for path in iter_unclassified_paths(each)] == []


def test_field_rules_every_compared_field_has_test_values():
    compared_paths = {path for path, rule in FIELD_RULES.items() if rule.field_class is FieldClass.VALUE}
    assert compared_paths - LEGACY_PATHS == {path.replace("*", "") for path in FIELD_VALUES}


@pytest.mark.parametrize("path", FIELD_VALUES)
def test_compare_fields_other_value_is_a_difference(path):
    first, second = (build_call(path, value) for value in FIELD_VALUES[path])
    assert list_field_differences([*STARTED, first]) == []
    *_, verdict = compare_with_recording([*STARTED, Variants(first, second)], plan_fields=NO_DEPENDENCIES)
    field_names = [each.subject_key.field_name for each in verdict.differences if each.kind == "field"]
    assert field_names == [path.split(".")[0].removesuffix("*")]


@pytest.mark.parametrize("is_extracted", [True, False])
def test_compare_fields_rejection_in_extra_heartbeat_is_a_difference(is_extracted):
    extra_answers = ((1, Answer("SUCCESS", {"rejected_scheduling_requests": [REJECTION]})),)
    calls = [REGISTER, build_allocate()]
    assert list_field_differences(calls, is_extracted=is_extracted, extra_answers=extra_answers) == [
        ("rejected_scheduling_requests", "absent", f"reason {REJECTION['reason']}; allocationRequestId 7")
    ]


def test_compare_fields_event_in_another_heartbeat_is_no_difference():
    rejection = build_call("rejected_scheduling_requests*", REJECTION)
    calls = [
        REGISTER,
        Variants(rejection, build_allocate()),
        Variants(build_allocate(), rejection),
        rejection,
    ]
    assert list_field_differences(calls[:3]) == list_field_differences(calls) == []


@pytest.mark.parametrize(
    ("fields", "is_extracted", "is_different"),
    [
        ({"execution_type": "GUARANTEED", "version": 0}, True, False),
        ({"resource": {"memory": 128, "resource_value_map": [{"key": "vcores", "value": 1}]}}, True, False),
        ({"execution_type": "OPPORTUNISTIC"}, True, True),
        ({"allocation_tags": ["a"]}, True, True),
        ({"allocation_tags": ["a"]}, False, False),
    ],
)
def test_compare_fields_absent_field_has_its_default_unless_hand_written(fields, is_extracted, is_different):
    calls = [*GRANTED[:2], Variants(build_grant(), build_grant(**fields))]
    assert bool(list_field_differences(calls, is_extracted=is_extracted)) == is_different


@pytest.mark.parametrize(
    ("recorded", "live", "tolerances"),
    [
        (
            *({"application_priority": {"priority": each}} for each in (3, 0)),
            [("CLUSTER", "application_priority")],
        ),
        (
            *(
                {"rejected_scheduling_requests": [{"request": each}]}
                for each in ({}, {"priority": {"priority": 0}})
            ),
            [("OMITTED", "rejected_scheduling_requests.request.priority")],
        ),
        ({"num_cluster_nodes": 9}, {"num_cluster_nodes": 1}, [("CLUSTER", "num_cluster_nodes")]),
        ({"99": 1}, {"99": 2}, [("UNKNOWN_FIELD", "99")]),
        ({"collector_info": {"collector_addr": "a"}}, {"collector_info": {"collector_addr": "b"}}, []),
        ({"preempt": {"strictContract": {}}}, {}, []),
    ],
)
def test_compare_fields_exception_is_no_difference(recorded, live, tolerances):
    calls = [REGISTER, Variants(*(set_response(build_allocate(), **each) for each in (recorded, live)))]
    *_, verdict = compare_with_recording(calls)
    assert verdict.same
    assert [(each.kind.name, each.subject) for each in verdict.tolerances] == tolerances


def build_headroom_calls(recorded, live):
    return [
        REGISTER,
        *(
            Variants(*(build_call("limit.memory", memory) for memory in pair))
            for pair in zip(recorded, live, strict=True)
        ),
    ]


@pytest.mark.parametrize(
    ("recorded", "live", "texts"),
    [
        ([8192, 8192, 8192], [8192, 4096, 4096], ("8192 MB", "4096 MB")),
        ([8192, 8192, 8192], [2048, 0, 0], ("8192 MB", "0 MB")),  # YARN-3446, on a smaller cluster
        ([8192, 8192, 8192], [2048, 1024, 1024], None),
        ([8192, 0, 0], [2048, 2048, 2048], None),  # the recorded cluster was busy
        ([8192, 8192, 8192], [0, 0, 8192], None),
        ([8192, 8192, 8192], [8192, 4096, 8192], None),
    ],
)
def test_compare_headroom_differs_unless_cluster_or_timing_explains_it(recorded, live, texts):
    plan, actual, _ = compare_with_recording(calls := build_headroom_calls(recorded, live))
    assert list_field_differences(calls) == ([("the headroom", *texts)] if texts else [])
    assert compare(plan, plan.recorded, actual, is_target_shared=True).same


def test_compare_headroom_used_up_by_own_containers_is_no_difference():
    def build_response(memory, **fields):
        return set_response(build_allocate(), limit={"memory": memory}, **fields)

    grant = build_grant()["response"]
    calls = [
        *GRANTED[:2],
        Variants(build_response(8192), build_response(128)),
        Variants(build_response(8064, **grant), build_response(0, **grant)),
        Variants(build_response(8064), build_response(0)),
    ]
    assert list_field_differences(calls) == []


@pytest.mark.parametrize(
    ("recorded_capacity", "live_capacity", "status"),
    [(8192, 1024, "INCONCLUSIVE"), (8192, 4096, "DIFFERENT"), (1024, 1024, "DIFFERENT")],
)
def test_compare_missing_grant_is_inconclusive_if_target_is_too_small(
    recorded_capacity, live_capacity, status
):
    grant = build_grant(2048)
    grant["response"]["limit"] = {"memory": recorded_capacity - 2048}
    calls = [
        *GRANTED[:2],
        Variants(build_call("limit.memory", recorded_capacity), build_call("limit.memory", live_capacity)),
        Variants(grant, build_call("limit.memory", live_capacity)),
    ]
    assert compare_with_recording(calls)[2].status == status
