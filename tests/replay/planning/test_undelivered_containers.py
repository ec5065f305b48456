"""A container that the RM ends before the AM receives it, as in the recording of YARN-3535."""

import pytest

from tests.replay.comparison.outcomes import build_exit
from tests.replay.helpers import (
    REGISTER,
    build_allocate,
    build_ask,
    build_session_from_calls,
    make_container_id,
)
from yarnsniff.replay import make_plan

ASK = build_allocate(ask=[build_ask(1)])
ABORTED = build_exit(-100)


def set_response_id(call, response_id):
    return call | {"response": call["response"] | {"response_id": response_id}}


@pytest.mark.parametrize("exit_status", [-100, -102])
def test_make_plan_exit_without_grant_in_complete_recording_adds_no_grant(exit_status):
    plan = make_plan(build_session_from_calls(REGISTER, ASK, build_exit(exit_status)))
    assert plan.undelivered_ids == (make_container_id(1),)
    assert not any(call.synthetic_reason for call in plan.planned_calls)


@pytest.mark.parametrize(
    "calls",
    [
        pytest.param([ASK, ABORTED], id="mid_session"),
        pytest.param([REGISTER, ASK, {"method": "allocate", "request": {}}, ABORTED], id="lost_response"),
        pytest.param([REGISTER, set_response_id(ASK, 1), set_response_id(ABORTED, 3)], id="deleted_call"),
        pytest.param(
            [REGISTER, ASK, ABORTED | {"request": {"release": [make_container_id(1)]}}], id="released"
        ),
        pytest.param([REGISTER, ASK, build_exit(1)], id="program_exit"),
    ],
)
def test_make_plan_exit_of_possibly_received_container_adds_its_grant(calls):
    plan = make_plan(build_session_from_calls(*calls))
    assert plan.is_granted(make_container_id(1)) and not plan.undelivered_ids
