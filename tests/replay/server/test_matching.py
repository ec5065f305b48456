"""Matching for a client whose calls differ from the recorded ones."""

import asyncio
import json
import time
from base64 import b64decode

import pytest

from tests.replay.helpers import (
    FINISH,
    REGISTER,
    build_allocate,
    build_ask,
    build_session_from_calls,
    build_start,
    load_recorded_session,
    make_container_id,
)
from tests.replay.server.helpers import run_with_client
from tests.support import CAPTURES, truth
from yarnsniff.replay.rpc.login import TokenLogin
from yarnsniff.replay.session.nodes import get_node_address
from yarnsniff.yarn.tokens import read_credentials

COMPLETED_CONTAINERS = "completed_container_statuses"
TWO_CONTAINERS = build_session_from_calls(
    REGISTER,
    build_allocate(ask=[build_ask(2)]),
    build_allocate(granted=[1, 2]),
    build_start(1),
    build_start(2),
    build_allocate(exit_statuses={1: 0}),
    build_allocate(exit_statuses={2: 3}),
    FINISH,
)


def get_exit_statuses(answer):
    return {
        int(status["container_id"][-6:]): status["exit_status"]
        for status in answer.response.get(COMPLETED_CONTAINERS, ())
    }


def test_scheduler_events_are_withheld_until_triggering_request():
    async def run_client(am):
        await am.register()
        for number in range(1, 6):
            answer = await am.send_heartbeat()
            assert answer.response["response_id"] == number
            assert "allocated_containers" not in answer.response
        assert len(await am.request_containers(build_ask(2))) == 2
        assert get_exit_statuses(await am.send_heartbeat()) == {}
        assert (await am.start_containers(2)).response == {"succeeded_requests": [am.get_container_id(2)]}
        assert get_exit_statuses(await am.send_heartbeat()) == {2: 3}
        await am.start_containers(1)
        assert get_exit_statuses(await am.send_heartbeat()) == {1: 0}
        assert (await am.call("finishApplicationMaster")).response == {"isUnregistered": True}
        assert am.problems == []

    run_with_client(TWO_CONTAINERS, run_client)


def test_node_manager_batch_merges_recorded_responses():
    async def run_client(am):
        await am.register()
        await am.request_containers(build_ask(2))
        assert (await am.start_containers(2, 1)).response["succeeded_requests"] == [
            am.get_container_id(2),
            am.get_container_id(1),
        ]
        assert am.exchanges[-1].lines == (5, 6)

    run_with_client(TWO_CONTAINERS, run_client)


def test_scheduler_unrecorded_priority_gets_requested_count_at_that_priority():
    async def run_client(am):
        await am.register()
        (granted,) = await am.request_containers(
            build_ask(1, priority={"priority": 7}, allocation_request_id=9)
        )
        assert (granted["priority"], granted["allocation_request_id"]) == ({"priority": 7}, 9)
        assert "is matched to the recorded one at priority 1" in am.exchanges[1].note
        assert "allocated_containers" not in (await am.send_heartbeat()).response
        assert "no unmatched ask for the one at priority 8" in (
            (await am.send_heartbeat(ask=[build_ask(1, priority={"priority": 8})])).error
        )

    run_with_client(TWO_CONTAINERS, run_client)


def test_scheduler_request_above_recorded_grants_gets_error():
    async def run_client(am):
        await am.register()
        await am.request_containers(build_ask(5))
        while (await am.send_heartbeat()).ok:
            pass
        assert am.problems == [
            "the AM waits for 3 more at priority 1, but the recording grants only 2 containers"
        ]

    run_with_client(TWO_CONTAINERS, run_client)


def test_scheduler_duplicate_id_repeats_response_and_id_ahead_fails():
    async def run_client(am):
        await am.register()
        await am.request_containers(build_ask(2))
        previous = am.last_reply.answer.response
        assert (await am.send_heartbeat(response_id=am.response_id - 1)).response == previous
        assert (await am.send_heartbeat(response_id=40)).has_exception(
            ".InvalidApplicationMasterRequestException"
        )
        assert am.problems == ["the recording has no allocate with a response id that is ahead"]

    run_with_client(TWO_CONTAINERS, run_client)


def test_scheduler_unrecorded_release_completes_container():
    async def run_client(am):
        await am.register()
        await am.request_containers(build_ask(2))
        assert get_exit_statuses(await am.send_heartbeat(release=[am.get_container_id(1)])) == {1: -100}
        assert am.exchanges[-1].note.startswith("assumed")

    run_with_client(TWO_CONTAINERS, run_client)


def test_scheduler_rejection_applies_only_to_same_request_class():
    rejected = {"method": "allocate", "request": {"ask": [build_ask(1, memory=99999)]}}
    session = build_session_from_calls(
        REGISTER,
        rejected | {"exception": "InvalidResourceRequestException", "error": "too large"},
        build_allocate(ask=[build_ask(1)]),
        build_allocate(granted=[1]),
    )

    async def run_client(am):
        await am.register()
        assert len(await am.request_containers(build_ask(1))) == 1
        for memory in (99999, 50000):
            answer = await am.send_heartbeat(ask=[build_ask(1, memory=memory)])
            assert answer.exception == "org.apache.hadoop.yarn.exceptions.InvalidResourceRequestException"
            assert answer.error == "too large"
        assert am.problems == []

    run_with_client(session, run_client)


@pytest.mark.parametrize(
    ("failure", "expected"),
    [
        ({"status": "NO_RESPONSE"}, ("NO_RESPONSE", None)),
        ({"status": "FATAL", "exception": "a.b.Broken"}, ("FATAL", "a.b.Broken")),
        ({"exception": "NullPointerException"}, ("ERROR", "java.lang.NullPointerException")),
    ],
)
def test_scheduler_unprovoked_failure_is_returned_once(failure, expected):
    session = build_session_from_calls(
        REGISTER, build_allocate(), {"method": "allocate", "request": {}} | failure, build_allocate()
    )

    async def run_client(am):
        await am.register()
        await am.send_heartbeat()
        connection = am.get_client("rm").connection
        answer = await am.send_heartbeat()
        assert (answer.status, answer.exception) == expected
        assert bool(connection.close_error) == (answer.status != "ERROR")
        assert (await am.send_heartbeat()).ok

    run_with_client(session, run_client)


def test_scheduler_final_failure_follows_pending_events_and_persists():
    not_found = {"method": "allocate", "request": {}, "exception": "ApplicationAttemptNotFoundException"}

    async def run_client(am):
        await am.register()
        assert all([(await am.send_heartbeat()).ok for _ in range(3)])
        assert len(await am.request_containers(build_ask(1))) == 1
        assert all([(await am.send_heartbeat()).has_exception("AttemptNotFoundException") for _ in range(2)])

    run_with_client(
        build_session_from_calls(
            REGISTER, build_allocate(ask=[build_ask(1)]), build_allocate(granted=[1]), not_found
        ),
        run_client,
    )


def test_server_speed_scales_latency_and_grant_delay():
    session = build_session_from_calls(
        REGISTER | {"latency": 20}, build_allocate(500, ask=[build_ask(1)]), build_allocate(520, granted=[1])
    )

    async def run_client(am):
        assert (await am.register()).latency >= 0.19
        request_time = time.monotonic()
        await am.send_heartbeat(ask=[build_ask(1)])
        while "allocated_containers" not in (await am.send_heartbeat()).response:
            await asyncio.sleep(0.01)
        assert time.monotonic() - request_time >= 0.19

    run_with_client(session, run_client, speed=100)


def test_server_restarted_am_restarts_recording():
    async def run_client(am):
        for _ in range(2):
            assert (await am.register()).ok
            assert len(await am.request_containers(build_ask(2))) == 2
            assert not (await am.register()).ok
            am.disconnect("rm")

    run_with_client(TWO_CONTAINERS, run_client)


def test_server_unrecorded_calls_get_descriptive_errors():
    async def run_client(am):
        answers = [await am.send_heartbeat()]
        await am.register()
        answers += [
            await am.call("finishApplicationMaster"),
            await am.call("stopContainers", container_id=[am.get_container_id(8)]),
            await am.call("getQueueInfo"),
            await am.call("getNewApplication", role="rm"),
            await am.call("getApplicationReport", application_id="application_1_0001"),
        ]
        assert am.problems == [
            "the recording has no allocate before the register",
            "the recording has no finishApplicationMaster",
            f"the recording has no stopContainers for {am.get_container_id(8)}",
            "unsupported method getQueueInfo on the client port",
            "getNewApplication belongs on the client port, and this is the scheduler port",
            "application_1_0001 was not submitted to this server",
        ]
        assert [answer.error for answer in answers] == [
            f"yarnsniff serve cannot answer: {problem}" for problem in am.problems
        ]

    run_with_client(build_session_from_calls(REGISTER), run_client)


def test_node_manager_status_after_stop_is_withheld_until_stop():
    def build_status_call(**status):
        response = {"status": [{"container_id": make_container_id(1), **status}]}
        return {
            "method": "getContainerStatuses",
            "request": {"container_id": [make_container_id(1)]},
            "response": response,
        }

    stop = {
        "method": "stopContainers",
        "request": {"container_id": [make_container_id(1)]},
        "status": "SUCCESS",
    }
    calls = (
        build_start(1),
        build_status_call(state="C_RUNNING"),
        stop,
        build_status_call(state="C_COMPLETE", exit_status=-105),
    )

    async def run_client(am):
        async def get_state():
            answer = await am.call("getContainerStatuses", container_id=[am.get_container_id(1)])
            return answer.response["status"][0]["state"]

        await am.register()
        await am.request_containers(build_ask(1))
        await am.start_containers(1)
        assert [await get_state(), await get_state()] == ["C_RUNNING", "C_RUNNING"]
        await am.call("stopContainers", container_id=[am.get_container_id(1)])
        assert await get_state() == "C_COMPLETE"

    run_with_client(
        build_session_from_calls(
            REGISTER, build_allocate(ask=[build_ask(1)]), build_allocate(granted=[1]), *calls
        ),
        run_client,
    )


def test_localizer_heartbeat_gets_live_until_recorded_failure():
    session = load_recorded_session("incidents/localizer-fetch-failure.pcap")

    async def run_client(am):
        async def send_heartbeat(*statuses):
            resources = [{"status": status} for status in statuses]
            return await am.call("heartbeat", localizer_id=am.get_container_id(2), resources=resources)

        assert {(await send_heartbeat()).response["action"] for _ in range(10)} == {"LIVE"}
        assert not (await send_heartbeat("FETCH_SUCCESS")).ok
        assert am.problems == [
            f"the recording has no heartbeat of {am.get_container_id(2)} with FETCH_SUCCESS"
        ]
        assert (await send_heartbeat("FETCH_FAILURE")).response["action"] == "DIE"

    run_with_client(session, run_client)


def test_server_responses_contain_no_recorded_address_or_token():
    capture = CAPTURES / "3.4.2-kerberos-authentication.pcap"
    recorded_text = json.dumps(truth(capture))

    async def run_client(am):
        key = (await am.send_request("registerApplicationMaster")).decode_with_secrets()[
            "client_to_am_token_master_key"
        ]
        (granted,) = await am.request_containers(build_ask(1))
        (entry,) = am.last_reply.decode_with_secrets()["nm_tokens"]
        live_node = am.get_address("node")
        assert get_node_address(granted["nodeId"]) == get_node_address(entry["nodeId"]) == live_node
        tokens = (granted["container_token"], entry["token"])
        assert {granted["node_http_address"], *(token["service"] for token in tokens)} == {str(live_node)}
        for secret in (key, *(token["password"] for token in tokens)):
            assert b64decode(secret)
            assert secret not in recorded_text
        for node in am.server.nodes:
            assert node.host.encode() not in am.last_reply.body
        am.get_client("node", TokenLogin(entry["token"]))
        assert (await am.start_containers(2)).ok
        (token,) = read_credentials(am.server.credentials())
        assert (token.kind, token.service) == ("YARN_AM_RM_TOKEN", str(am.get_address("rm")))

    run_with_client(load_recorded_session(capture.name), run_client)
